"""What `algorithm.routing_replay=auto` comes to. It is settled first, since the keys hold it."""

from rollbook.config.schema import Config
from rollbook.errors import InputError
from rollbook.pipeline.model_facts import layers_of
from rollbook.progress import log

FAMILIES = (
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("mixtral", "olmoe", "gpt_oss", "deepseek_v3", "glm4_moe", "minimax_m2"),
)
"""The mixtures of experts whose replay is tested."""
_SIZES_WITHOUT_ROUTES = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)


def with_routing_replay(config: Config) -> Config:
    """Put true or false in the place of `auto`. A dense model gets false, which is in no key."""
    asked = config.algorithm.routing_replay
    if asked is False:
        return config
    family = layers_of(config.model, "algorithm.routing_replay=false").moe_family
    obstacle = _obstacle(config, family)
    if obstacle and asked is True:
        raise InputError(f"algorithm.routing_replay: is true, but {obstacle}. Set it to false.")
    if obstacle and family:
        log.warning(
            "the sampler's choice of experts is not replayed, since %s; "
            "algorithm.routing_replay=false says so",
            obstacle,
        )
    algorithm = config.algorithm.model_copy(update={"routing_replay": not obstacle})
    return config.model_copy(update={"algorithm": algorithm})


def _obstacle(config: Config, family: str | None) -> str | None:
    if family is None:
        return "the model has no experts"
    if family not in FAMILIES:
        return f"the routers of a {family} model are not supported"
    vllm = config.sampler.vllm
    if config.sampler.kind != "vllm" or vllm.urls:
        return None
    if config.cluster.gpus_per_node == 0 or config.model.device == "cpu":
        return "vLLM returns no routes on a CPU"
    if not config.sampler.share_prefixes:
        return "vLLM returns no routes with sampler.share_prefixes=false"
    for name in _SIZES_WITHOUT_ROUTES:
        if vllm.engine.get(name, 1) != 1:
            return f"vLLM returns no routes with sampler.vllm.engine.{name} above 1"
    return None
