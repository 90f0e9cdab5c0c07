"""Every check that applies to an experiment. One that fails does not hide the others."""

from collections.abc import Iterator

from rollbook.config.compose import Experiment
from rollbook.config.forks import resolve_forks
from rollbook.config.schema import Config
from rollbook.doctor import capacity, services, teachers
from rollbook.doctor.finding import Finding
from rollbook.doctor.kernels import check_kernels
from rollbook.doctor.memory import check_memory
from rollbook.doctor.shape import Shape, check_model, check_parallel_sizes, read_shape
from rollbook.errors import RollbookError


def wants_slurm(config: Config) -> bool:
    cluster = config.cluster
    named = (cluster.account, cluster.gpu.partition, cluster.cpu.partition, cluster.gpu.memory_mb)
    return any(named) or config.layout().nodes > 1


def examine(experiment: Experiment, *, on_slurm: bool, gpu_gb: float | None) -> list[Finding]:
    """Run every check. What several arms have in common is said once."""
    return list(dict.fromkeys(_findings(experiment, on_slurm, gpu_gb)))


def _findings(experiment: Experiment, on_slurm: bool, gpu_gb: float | None) -> Iterator[Finding]:
    arms = list(resolve_forks(experiment.arms).values())

    def distinct(*sections: str) -> list[Config]:
        return list({arm.model_dump_json(include=set(sections)): arm for arm in arms}.values())

    for arm in arms:
        yield from services.check_plugins(arm)
    for arm in distinct("tasks", "sandbox"):
        yield from services.check_tasks_and_sandbox(arm, on_slurm=on_slurm)
    arms = [arm for arm in arms if arm.sampler.kind != "openai"]  # They load no model.
    for arm in distinct("cluster", "sampler", "learner", "rft", "model"):
        yield from services.check_slurm(arm) if on_slurm else capacity.check_gpus(arm)
        if arm.sampler.kind == "vllm":
            yield from services.check_vllm(arm, on_slurm=on_slurm)
        if arm.learner.kind == "megatron":
            yield from services.check_megatron(arm, on_slurm=on_slurm)
    for arm in {(a.rft.enabled, a.rft.data): a for a in arms if not a.eval.only}.values():
        yield from teachers.check_data(arm)
    shapes: dict[str, Shape] = {}
    for arm in distinct("model"):
        try:
            shapes[arm.model.model_dump_json()] = read_shape(arm.model)
        except RollbookError as error:
            yield Finding("model", "fail", f"{error} Parallel sizes and memory are not checked.")
    known = [(arm, shape) for arm in arms if (shape := shapes.get(arm.model.model_dump_json()))]
    for arm, shape in known:
        found = [*check_model(arm, shape), *check_parallel_sizes(arm, shape)]
        yield from found
        is_here = not on_slurm and capacity.local_gpus(arm)
        if gpu_gb is not None or arm.cluster.gpus_per_node or is_here:
            yield from check_kernels(arm, shape, on_slurm=on_slurm)
        if arm.eval.only:  # The estimate of memory is the learner's.
            continue
        yield from teachers.check_teacher(arm, on_slurm=on_slurm)
        can_run = all(finding.state != "fail" for finding in found)
        yield from check_memory(arm, shape, on_slurm=on_slurm, gpu_gb=gpu_gb, can_run=can_run)
    yield from capacity.check_disk([(arm, shape) for arm, shape in known if not arm.eval.only])
