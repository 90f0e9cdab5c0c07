"""Where a stage ran. It explains a difference between runs and is no part of their identity."""

import json
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rollbook.programs import ProgramError, run_program

GIT_VARIABLE = "ROLLBOOK_GIT"
"""The variable that gives a queued job the state of the checkout when its code was copied."""

_LIBRARIES = ("rollbook", "torch", "transformers", "peft", "math-verify", "pyarrow", "duckdb")

_kernels: set[str] = set()
_delta_net: dict[str, str] = {}


def note_kernels(kind: str) -> None:
    """Note that a model in this process runs on `compiled` or on `eager` kernels."""
    _kernels.add(kind)


def note_delta_net(kernel: str) -> None:
    """Note the kernel that Megatron's recurrent layers run on in this process."""
    _delta_net["delta_net_kernel"] = kernel


def _git(*arguments: str) -> str | None:
    with suppress(ProgramError):
        output = run_program(["git", "--no-optional-locks", *arguments], seconds=20)
        return output.decode(errors="replace").strip()
    return None


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


@cache
def _versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version()} | libraries


def _hardware() -> dict[str, Any]:
    hardware: dict[str, Any] = {"machine": platform.machine(), "processor": _processor()}
    if torch := sys.modules.get("torch"):  # Only a stage that used it depends on it.
        hardware |= {
            "threads": torch.get_num_threads(),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        }
    if _kernels:
        hardware["kernels"] = " and ".join(sorted(_kernels))
    return hardware | _delta_net


def describe_arithmetic() -> dict[str, Any]:
    """Return what decides the last bits of a model's numbers."""
    return _hardware() | {name: _versions()[name] for name in ("torch", "transformers")}


def describe_git() -> dict[str, Any]:
    if at_submission := os.environ.get(GIT_VARIABLE):
        return dict(json.loads(at_submission))
    changes = _git("status", "--porcelain", "--untracked-files=no")
    return {
        "git_commit": _git("rev-parse", "HEAD"),
        "git_dirty": None if changes is None else bool(changes),
    }


def describe_environment() -> dict[str, Any]:
    return {"versions": _versions(), **describe_git(), "hardware": _hardware()}


def recorded_hardware(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's hardware, which is empty for an import and for an unfinished run."""
    return dict(provenance.get("environment", {}).get("hardware", {}))
