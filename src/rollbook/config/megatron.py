"""Settings of the Megatron-Core learner, and whether its parallel sizes divide."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveInt

from rollbook.config.section import Section


class MegatronConfig(Section):
    """Settings for when `learner.kind` is `megatron`. The ranks left over share the data."""

    tensor_parallel: PositiveInt = 1
    """Ranks that share each layer's heads and matrices. Above 1, sequence parallelism is on."""
    pipeline_parallel: PositiveInt = 1
    """Stages, each with an equal share of the layers."""
    context_parallel: PositiveInt = 1
    """Ranks that share each row's tokens."""
    expert_parallel: PositiveInt = 1
    """Ranks that share each layer's experts."""
    expert_tensor_parallel: PositiveInt = 1
    """Ranks that share each expert's matrices."""
    transformer_engine: Literal["auto", "required", "unused"] = "auto"
    """Whether linear layers, experts and attention use it. `auto` does where it is installed."""
    delta_net_kernel: Literal["auto", "torch", "fla"] = "auto"
    """Qwen3.5's recurrent kernel. `auto` is cuDNN's on a GPU, else the loop that `torch` names.
    `fla` needs flash-linear-attention; it lets rows be packed, and does not repeat bit for bit."""
    fusions: bool = True
    """On a GPU, fuse SwiGLU; with Transformer Engine, also RoPE and the sorting by expert."""

    def identity(self, *without: str) -> dict[str, Any]:
        """Where `auto` is not the loop, which only the model can tell, the planner keys it."""
        is_released = self.delta_net_kernel == "torch"
        return super().identity(*without, *(["delta_net_kernel"] if is_released else []))


def cudnn_obstacle(config: MegatronConfig, model: Mapping[str, Any], is_bf16: bool) -> str | None:
    """Return what in the settings or the model rules out cuDNN's recurrent kernel."""
    sizes = {model["linear_key_head_dim"], model["linear_value_head_dim"]}
    obstacles = {
        "learner.megatron.delta_net_kernel is torch": config.delta_net_kernel == "torch",
        "learner.megatron.transformer_engine is unused": config.transformer_engine == "unused",
        "cuDNN's kernel needs model.precision=bf16": not is_bf16,
        "cuDNN's kernel needs heads of size 128": sizes != {128},
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def rank_problems(config: MegatronConfig, ranks: int) -> list[str]:
    """Return why so many training ranks cannot be laid out. Empty if they can."""
    problems = []
    for keys in (
        ("tensor_parallel", "context_parallel", "pipeline_parallel"),
        ("expert_tensor_parallel", "expert_parallel", "pipeline_parallel"),
    ):
        problems += _undivided(config, keys, ranks, "learner.ranks")
    return problems


def model_problems(config: MegatronConfig, model: Mapping[str, Any]) -> list[str]:
    """Return why the model that this `config.json` describes cannot be split. Empty if it can."""
    model = model.get("text_config") or model
    experts = model.get("num_experts") or model.get("num_local_experts")
    needs: dict[str, tuple[str, ...]] = {
        "num_hidden_layers": ("pipeline_parallel",),
        "num_attention_heads": ("tensor_parallel",),
        "intermediate_size": () if experts else ("tensor_parallel",),
        "shared_expert_intermediate_size": ("tensor_parallel",),
        "moe_intermediate_size": ("expert_tensor_parallel",),
        "linear_num_key_heads": ("tensor_parallel", "context_parallel"),
    }
    # More ranks than key heads are fine, if each head has as many ranks as the next.
    if config.tensor_parallel % (model.get("num_key_value_heads") or 1):
        needs["num_key_value_heads"] = ("tensor_parallel",)
    problems = []
    for name, keys in needs.items():
        problems += _undivided(config, keys, model.get(name) or 0, f"the model's {name}")
    if experts:
        return problems + _undivided(config, ("expert_parallel",), experts, "the model's experts")
    return problems + [
        f"learner.megatron.{key} is {getattr(config, key)}, but the model has no experts"
        for key in ("expert_parallel", "expert_tensor_parallel")
        if getattr(config, key) > 1
    ]


def _undivided(config: MegatronConfig, keys: tuple[str, ...], whole: int, what: str) -> list[str]:
    sizes = {key: size for key in keys if (size := getattr(config, key)) > 1}
    if whole % math.prod(sizes.values()) == 0:
        return []
    product = " × ".join(f"learner.megatron.{key}={size}" for key, size in sizes.items())
    return [f"{product} does not divide {what}, {whole}"]
