"""Compiles a kernel for this processor. It includes no library, and so takes about a second."""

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

_SECONDS = 300
# Tuned for AMD, GCC would split the products of a running sum from their additions.
_FLAGS = ("-O2", "-march=native", "--param=avoid-fma-max-bits=0", "-fno-strict-aliasing")
_LIBRARY = ("-std=gnu++17", "-fopenmp", "-shared", "-fPIC")


def has_products(dtype: torch.dtype) -> bool:
    """Whether the kernels multiply with the same instructions that oneDNN would use here."""
    has = torch.cpu.get_capabilities().get
    if dtype == torch.bfloat16:
        return bool(has("avx512_bf16") and not has("amx_bf16"))
    return dtype == torch.float32 and bool(has("avx2"))


@cache
def build(name: str, **constants: int) -> ctypes.CDLL | None:
    """Return the library of `name`.cpp, or None and a warning if it cannot be built here."""
    source = Path(__file__).with_name(f"{name}.cpp")
    defined = [f"-D{key}={value:d}" for key, value in constants.items()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = f"{folder}/{name}.so"
            compiler = os.environ.get("CXX", "g++")
            command = [compiler, *_FLAGS, *_LIBRARY, *defined, str(source), "-o", target]
            run_program(command, _SECONDS)
            return ctypes.CDLL(target)
    except OSError as error:
        log.warning("%s.cpp gives way to slower kernels, as its build failed: %.200s", name, error)
        note_kernels("eager")
        return None


def words(*fields: Tensor | int) -> ctypes.Array[ctypes.c_int64]:
    """Return a struct of addresses and sizes. The caller keeps the tensors alive."""
    assert all(isinstance(each, int) or (each.is_cpu and each.is_contiguous()) for each in fields)
    found = (each if isinstance(each, int) else each.data_ptr() for each in fields)
    return (ctypes.c_int64 * len(fields))(*found)
