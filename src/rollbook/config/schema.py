"""The whole configuration of one arm."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollbook.config.algorithm import AlgorithmConfig
from rollbook.config.analysis import AnalysisConfig, ArchiveConfig, TrackingConfig
from rollbook.config.cluster import ClusterConfig
from rollbook.config.grading import GradingConfig
from rollbook.config.harness import HarnessConfig
from rollbook.config.layout import Layout, rank_layout
from rollbook.config.model import LearnerConfig, ModelConfig, SamplerConfig
from rollbook.config.redact import public_settings
from rollbook.config.sandbox import SPARE_LIFETIME, SandboxConfig
from rollbook.config.section import Name, Section
from rollbook.config.selection import SelectionConfig
from rollbook.config.tasks import TasksConfig
from rollbook.config.training import EvalConfig, RftConfig, ScheduleConfig, TrainConfig
from rollbook.config.vllm import LEAST_TEMPERATURE, LORA_RANKS

EXPERIMENT_WIDE = (
    "experiment",
    "arms",
    "grid",
    "on_code_change",
    "archive",
    "selection",
    "analysis",
    "tracking",
)
"""Keys that all the arms share."""


class Config(Section):
    experiment: Name
    """The file in `conf/experiment/` that the rest starts from."""
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)
    """Each arm runs once for each seed."""
    arms: tuple[Name, ...] = ()
    """Files in `conf/arm/`. With none, the experiment is one arm, called `main`."""
    grid: dict[str, Annotated[tuple[JsonValue, ...], Field(min_length=1)]] = {}
    """Keys with several values; each combination becomes an arm. `key=a,b` adds to it."""
    on_code_change: Literal["stop", "rebuild", "keep", "mix"] = "stop"
    """What a costly stage does when its code has changed. Only `mix` goes on with a changed
    plug-in."""
    model: ModelConfig
    tasks: TasksConfig = TasksConfig()
    harness: HarnessConfig = HarnessConfig()
    sandbox: SandboxConfig = SandboxConfig()
    grading: GradingConfig = GradingConfig()
    sampler: SamplerConfig = SamplerConfig()
    learner: LearnerConfig = LearnerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    algorithm: AlgorithmConfig = Field(default=AlgorithmConfig(), validate_default=True)
    rft: RftConfig = RftConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    archive: ArchiveConfig = ArchiveConfig()
    selection: SelectionConfig = SelectionConfig()
    analysis: AnalysisConfig = AnalysisConfig()
    tracking: TrackingConfig = TrackingConfig()
    cluster: ClusterConfig = ClusterConfig()

    @field_validator("seeds", "arms")
    @classmethod
    def _no_repeats(cls, values: tuple[object, ...], info: ValidationInfo) -> tuple[object, ...]:
        if len(set(values)) < len(values):
            raise ValueError(f"an entry is repeated, and equal {info.field_name} are one run")
        return values

    @field_validator("algorithm")
    @classmethod
    def _off_policy_is_corrected(
        cls, algorithm: AlgorithmConfig, info: ValidationInfo
    ) -> AlgorithmConfig:
        """Resolved here, so that keys and stored settings hold the correction that was applied."""
        # Either is absent if it was itself refused. `eager` and `sync_interval` each need a lag.
        sampler, schedule = info.data.get("sampler"), info.data.get("schedule")
        lags = bool(schedule and schedule.max_off_policy_steps)
        return algorithm.resolved(off_policy=lags or bool(sampler and sampler.kind == "vllm"))

    @model_validator(mode="after")
    def _gate_leaves_room_for_rl(self) -> Self:
        if self.algorithm.hpt.enabled and self.algorithm.hpt.gate >= self.train.group_size:
            raise ValueError("algorithm.hpt.gate must be below train.group_size")
        return self

    @model_validator(mode="after")
    def _training_has_tasks(self) -> Self:
        if self.tasks.heldout == "all" and not self.eval.only:
            raise ValueError("tasks.heldout=all leaves no task to train on; use `rollbook eval`")
        return self

    @model_validator(mode="after")
    def _megatron_has_no_adapters(self) -> Self:
        if self.learner.kind == "megatron" and (
            self.train.lora or (self.rft.enabled and self.rft.lora)
        ):
            raise ValueError("learner=megatron trains all the weights; for lora use learner=fsdp")
        return self

    @model_validator(mode="after")
    def _sandboxes_outlast_their_work(self) -> Self:
        longest = {
            "harness.episode_timeout": self.harness.episode_timeout,
            "grading.test_timeout": self.grading.test_timeout,
            **{
                f"tasks.mix.{name}.harness.episode_timeout": source.harness.episode_timeout
                for name, source in self.tasks.mix.items()
            },
        }
        lifetime = self.sandbox.lifetime or SPARE_LIFETIME
        for key, seconds in longest.items():
            if self.sandbox.kind == "modal" and (seconds or 0) >= lifetime:
                raise ValueError(f"sandbox.lifetime must be above {key} ({seconds:g} s)")
        return self

    @model_validator(mode="after")
    def _harness_suits_each_source(self) -> Self:
        sources = self.tasks.mix.items()
        if self.harness.agent and (
            self.tasks.environment or any(s.environment for _, s in sources)
        ):
            raise ValueError(
                "an outside agent cannot play your own environment; unset harness.agent"
            )
        threshold = self.harness.compaction.summarize_at_tokens or 0
        for name, source in sources:
            if source.limits(self.harness).max_context_tokens <= threshold:
                raise ValueError(
                    f"tasks.mix.{name}.harness.max_context_tokens must be above "
                    f"harness.compaction.summarize_at_tokens ({threshold})"
                )
        return self

    @property
    def longest_context(self) -> int:
        """The most tokens that a segment of any source may have."""
        limits = [source.limits(self.harness) for source in self.tasks.mix.values()]
        return max(found.max_context_tokens for found in (self.harness, *limits))

    @model_validator(mode="after")
    def _fits_its_nodes(self) -> Self:
        self.layout()
        return self

    @model_validator(mode="after")
    def _vllm_can_serve_it(self) -> Self:
        if self.sampler.kind != "vllm":
            return self
        vllm, schedule = self.sampler.vllm, self.schedule
        if self.cluster.gpus_per_replica % vllm.other_parallel_size and not vllm.urls:
            raise ValueError(
                "the parallel sizes in sampler.vllm.engine must divide cluster.gpus_per_replica"
            )
        if self.cluster.placement == "colocated":
            if vllm.urls or vllm.weight_update == "nccl":
                raise ValueError(
                    "cluster.placement=colocated rules out sampler.vllm.urls and weight_update=nccl"
                )
            if schedule.kind != "fixed" or schedule.max_off_policy_steps:
                raise ValueError(
                    "under cluster.placement=colocated, sampler and learner take turns; "
                    "set schedule=fixed and schedule.max_off_policy_steps=0"
                )
        for name in ("rft", "train", "eval"):
            stage = getattr(self, name)
            if 0 < stage.sampling.temperature < LEAST_TEMPERATURE:
                raise ValueError(
                    f"{name}.sampling.temperature is below vLLM's least, {LEAST_TEMPERATURE}"
                )
            lora = getattr(stage, "lora", None)
            if lora and lora.rank > LORA_RANKS[-1] and vllm.weight_update == "auto":
                raise ValueError(
                    f"{name}.lora.rank is above vLLM's greatest, {LORA_RANKS[-1]}; "
                    "set sampler.vllm.weight_update=checkpoint"
                )
        return self

    def grading_of(self, mix_source: str) -> GradingConfig:
        """Return the settings that grade a source of `tasks.mix`, or any other task."""
        source = self.tasks.mix.get(mix_source)
        return source.grading(self.grading) if source else self.grading

    def layout(self, *, training: bool = True) -> Layout:
        """Of a job that trains, or of one that only samples, as `dump` does."""
        return rank_layout(self.cluster, self.learner, self.sampler, training=training)

    def public(self, *without: str) -> dict[str, Any]:
        """The config as it may be published: no absolute path, secret, address or account."""
        values = self.model_dump(mode="json", exclude={"tracking", "cluster", *without})
        return dict(public_settings(values))
