"""Which of Megatron's kernels run, and what keeps their results the same from run to run."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tuning
from megatron.core.extensions.transformer_engine import HAVE_TE, HAVE_TE_GDN
from megatron.core.ssm import gated_delta_net, gdn_kernel_backend
from megatron.core.transformer.moe import moe_utils

from rollbook.config.megatron import MegatronConfig, cudnn_obstacle
from rollbook.errors import InputError
from rollbook.learner.megatron.architecture import Architecture
from rollbook.progress import log
from rollbook.store.environment import note_delta_net

# Hopper and Blackwell. On other GPUs cuDNN needs cuTile, which the CUDA recipes leave out.
_CUDNN_GENERATIONS = (9, 10)


@dataclass(frozen=True)
class Kernels:
    uses_te: bool
    fuses: bool
    delta_net: str | None
    """Megatron's name for the kernel of recurrent layers, if the model has any."""

    @property
    def is_deterministic(self) -> bool:
        return self.delta_net != "fla"

    def settings(self, architecture: Architecture) -> dict[str, Any]:
        """Return the arguments of `TransformerConfig` that say how it is computed."""
        return {
            "transformer_impl": "transformer_engine" if self.uses_te else "local",
            "moe_grouped_gemm": self.uses_te,
            "gdn_kernel_backend": self.delta_net or "torch",
            "deterministic_mode": self.is_deterministic,
            "bias_activation_fusion": self.fuses,
            "apply_rope_fusion": self.fuses and self.uses_te,
            "moe_permute_fusion": self.fuses and self.uses_te and bool(architecture.experts),
        }

    def prepare(self) -> None:
        """Set what Megatron's own training script would, for the whole process."""
        if self.is_deterministic:
            os.environ.setdefault("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
            # Triton and the compiler would choose tiles, and so the order of sums, by a trial.
            inductor: Any = import_module("torch._inductor.config")
            inductor.deterministic = True
            tuning.install(deterministic=True)
        # megatron-core 0.21 wants these two libraries even where it calls neither.
        if not HAVE_TE:
            moe_utils.te_general_gemm = None
        gated_delta_net.common.HAVE_FLA = True


def choose_kernels(
    config: MegatronConfig,
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    *,
    uses_te: bool,
) -> Kernels:
    delta_net = None
    if architecture.is_recurrent:
        delta_net = _delta_net(config, architecture, dtype, device)
        note_delta_net(delta_net)
    return Kernels(uses_te, fuses=config.fusions and device.type == "cuda", delta_net=delta_net)


def _delta_net(
    config: MegatronConfig, architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> str:
    named = config.delta_net_kernel
    if named == "fla" and gated_delta_net.common.chunk_gated_delta_rule is None:
        raise InputError(
            "learner.megatron.delta_net_kernel: fla cannot be imported. Install "
            "flash-linear-attention, or set it to auto."
        )
    if named != "auto":
        return named
    if device.type != "cuda":
        return "torch"
    is_bf16 = dtype == torch.bfloat16
    obstacle = cudnn_obstacle(config, architecture.hf.to_dict(), is_bf16) or _lack(device)
    if obstacle and dist.get_rank() == 0:
        log.warning(
            "recurrent layers run as a Python loop, which is many times slower, since %s; "
            "learner.megatron.delta_net_kernel=fla is fast, but does not repeat bit for bit",
            obstacle,
        )
    return "torch" if obstacle else "transformer_engine"


def _lack(device: torch.device) -> str | None:
    """Return what this machine lacks for cuDNN's kernel."""
    found = gdn_kernel_backend.installed_cudnn_frontend_version()
    least = gdn_kernel_backend.MIN_CUDNN_FRONTEND_VERSION
    if not HAVE_TE_GDN:
        return "no Transformer Engine with GatedDeltaNetAttention is installed"
    if found is None or found < least:
        return f"nvidia-cudnn-frontend {least} or later is not installed"
    if torch.cuda.get_device_capability(device)[0] not in _CUDNN_GENERATIONS:
        return "cuDNN's kernel needs a Hopper or Blackwell GPU"
    return None
