"""Whether a model's recurrent layers will run on fused kernels, and not as a Python loop."""

import re
import shlex
import sys
from collections.abc import Iterator

from rollbook.config.megatron import cudnn_obstacle
from rollbook.config.schema import Config
from rollbook.doctor.finding import Finding
from rollbook.doctor.services import installed
from rollbook.doctor.shape import Shape

# The least releases. Earlier ones of the last two do not repeat bit for bit.
_LEAST = {
    "transformer-engine": (2, 21),
    "flash-linear-attention": (0, 5),
    "causal-conv1d": (1, 6),
    "nvidia-cudnn-frontend": (1, 33),
}
_OUTSIDE_MEGATRON = ("flash-linear-attention", "causal-conv1d")


def check_kernels(config: Config, shape: Shape, *, on_slurm: bool) -> Iterator[Finding]:
    """Check the packages of a learner that runs on GPUs."""
    if not hasattr(shape.text, "linear_num_key_heads"):
        return
    settings, needs = config.learner.megatron, list(_OUTSIDE_MEGATRON)
    if config.learner.kind == "megatron" and settings.delta_net_kernel == "fla":
        needs = ["flash-linear-attention"]
    elif config.learner.kind == "megatron":
        needs = ["transformer-engine", "nvidia-cudnn-frontend"]
        if why := cudnn_obstacle(settings, shape.text.to_dict(), config.model.precision != "fp32"):
            yield Finding("kernels", "warn", f"recurrent layers run as a slow loop, since {why}")
            needs = []
    if (teacher := config.algorithm.distillation) and not teacher.url:
        needs += [package for package in _OUTSIDE_MEGATRON if package not in needs]
    own = config.cluster.resources("train").python if on_slurm else None
    for package in needs:
        state, said = installed(
            config, own or shlex.quote(sys.executable), package, on_slurm=on_slurm
        )
        least = _LEAST[package]
        if state == "ok" and tuple(map(int, re.findall(r"\d+", said)[:2])) >= least:
            yield Finding("kernels", "ok", f"{package} {said}")
            continue
        yield Finding(
            "kernels",
            "fail" if state == "ok" else state,
            f"recurrent layers need {package} {least[0]}.{least[1]} or later on a GPU (found: "
            f"{said}). Install it, as workflow/envs/cuda.sh does.",
        )
