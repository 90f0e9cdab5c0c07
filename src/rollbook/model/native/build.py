"""Compiles a kernel for this processor. That takes a second, once on each machine."""

import ctypes
import os
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rollbook.programs import run_program
from rollbook.progress import log
from rollbook.store.environment import note_kernels
from rollbook.store.hashing import value_sha256

_SECONDS = 300
# Tuned for AMD, GCC would split the products of a running sum from their additions.
_FLAGS = (
    *("-O2", "-march=native", "--param=avoid-fma-max-bits=0", "-fno-strict-aliasing"),
    *("-std=gnu++17", "-fopenmp", "-shared", "-fPIC"),
)


def has_products(dtype: torch.dtype) -> bool:
    """Whether the kernels multiply with the same instructions that oneDNN would use here."""
    has = torch.cpu.get_capabilities().get
    if dtype == torch.bfloat16:
        return bool(has("avx512_bf16") and not has("amx_bf16"))
    return dtype == torch.float32 and bool(has("avx2"))


@cache
def build(name: str, **constants: int) -> ctypes.CDLL | None:
    """Return the library of `name`.cpp, or None and a warning if it cannot be built here."""
    defined = [f"-D{key}={value:d}" for key, value in constants.items()]
    source = str(Path(__file__).with_name(f"{name}.cpp"))
    try:
        return ctypes.CDLL(str(_library(name, [*_FLAGS, *defined, source])))
    except OSError as error:
        log.warning("%s.cpp gives way to slower kernels, as its build failed: %.200s", name, error)
        note_kernels("eager")
        return None


def _library(name: str, arguments: list[str]) -> Path:
    """Return the compiled file, which is kept beside Inductor's own."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    compiler = os.environ.get("CXX", "g++")
    # The preprocessed text holds the compiler's version and the processor's instructions too.
    text = run_program([compiler, "-E", "-P", "-dD", *arguments], _SECONDS)
    target = Path(cache_dir(), "rollbook", value_sha256([text.decode(), _FLAGS]), f"{name}.so")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            run_program([compiler, *arguments, "-o", f"{folder}/built"], _SECONDS)
            Path(folder, "built").replace(target)
    return target


def words(*fields: Tensor | int) -> ctypes.Array[ctypes.c_int64]:
    """Return a struct of addresses and sizes. The caller keeps the tensors alive."""
    assert all(isinstance(each, int) or (each.is_cpu and each.is_contiguous()) for each in fields)
    found = (each if isinstance(each, int) else each.data_ptr() for each in fields)
    return (ctypes.c_int64 * len(fields))(*found)
