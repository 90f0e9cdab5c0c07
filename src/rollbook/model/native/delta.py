"""Calls `delta.cpp`, by the signature of flash-linear-attention's kernel."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollbook.model.layers.runs import CHUNK
from rollbook.model.native.build import build, words

_LARGEST_HEAD = 256  # A chunk lies on a thread's stack.


class DeltaKernel:
    """Queries, keys, values and β are [rows, tokens, heads, ...], of at most `CHUNK` tokens."""

    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._library, self._shape, self._dtype = library, shape, dtype

    def __call__(
        self, *qkv: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Return what each query reads, and the matrices after the last token."""
        given = (each.contiguous() for each in (*qkv, beta, g, initial_state))
        found: tuple[Tensor, Tensor] = _Rule.apply(self, *given)  # type: ignore[no-untyped-call]
        return found

    def forward(self, given: Sequence[Tensor], after: Tensor) -> tuple[Tensor, Tensor]:
        """Write the last matrices to `after`, which may be the first. Also return the errors."""
        (rows, tokens), (heads, keys, values) = given[0].shape[:2], self._shape
        shapes = [(rows, tokens, heads, *size) for size in ([keys], [keys], [values], [], [])]
        assert [each.shape for each in (*given, after)] == shapes + 2 * [(rows, *self._shape)]
        assert [each.dtype for each in (*given, after)] == 4 * [self._dtype] + 3 * [torch.float32]
        assert 0 < tokens <= CHUNK
        read, errors = torch.empty_like(given[2]), after.new_empty(shapes[2])
        call = words(*given, read, after, errors, rows, tokens)
        self._library.forward(call, torch.get_num_threads())
        return read, errors

    def backward(self, given: Sequence[Tensor], errors: Tensor, *grads: Tensor) -> list[Tensor]:
        found, grads = list(map(torch.empty_like, given)), tuple(g.contiguous() for g in grads)
        call = words(*given, 0, 0, errors, *errors.shape[:2])
        self._library.backward(call, words(*found, *grads), torch.get_num_threads())
        return found


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: DeltaKernel, *given: Tensor) -> tuple[Tensor, Tensor]:
        read, errors = kernel.forward(given, after := torch.empty_like(given[-1]))
        ctx.kernel = kernel
        ctx.save_for_backward(*given, errors)
        return read, after

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        *given, errors = ctx.saved_tensors
        return None, *ctx.kernel.backward(given, errors, *grads)


def delta_kernel(heads: int, keys: int, values: int, dtype: torch.dtype) -> DeltaKernel | None:
    """Return the kernel for heads whose keys and values have these sizes, if there is one."""
    if keys % 32 or values % 32 or max(keys, values) > _LARGEST_HEAD:
        return None
    sizes = {"HEADS": heads, "KEYS": keys, "VALUES": values, "CHUNK": CHUNK}
    library = build("delta", **sizes, BF16=dtype == torch.bfloat16)
    return DeltaKernel(library, (heads, keys, values), dtype) if library else None
