"""Calls `linear.cpp`.

oneDNN compiles anew for each number of rows, and cannot add a bf16 product to an fp32 sum.
"""

import ctypes

import torch
from torch import Tensor

from rollbook.model.native.build import build, has_products, words

_DEPTH = 4096  # A panel of so many terms fits the second-level cache.
_WIDEST_PANEL = 32


class LinearKernel:
    """All matrices have contiguous rows. In bf16, those of `product`'s `a` have an even length."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library, self._dtype = library, dtype

    def product(self, a: Tensor, b: Tensor, out: Tensor, *, transposed: bool) -> Tensor:
        """Write a b, or a bᵀ, to `out`."""
        assert (len(out), a.shape[1], out.shape[1]) == (len(a), *(b.T if transposed else b).shape)
        assert a.shape[1] * a.itemsize % 4 == a.stride(0) * a.itemsize % 4 == 0
        if not out.numel():
            return out
        if a.shape[1] <= _DEPTH:
            self._library.product(self._matrices(a, b, out), transposed, 0, torch.get_num_threads())
            return out
        total = torch.zeros_like(out, dtype=torch.float32)
        for parts in zip(a.split(_DEPTH, 1), b.split(_DEPTH, int(transposed)), strict=True):  # type: ignore[no-untyped-call]
            matrices = self._matrices(*parts, total)
            self._library.product(matrices, transposed, 1, torch.get_num_threads())
        return out.copy_(total)

    def add_outer_products(self, a: Tensor, b: Tensor, total: Tensor) -> None:
        """Add aᵀ b to the fp32 `total`, with no rounding to bf16 between."""
        assert (len(a), a.shape[1], b.shape[1], total.dtype) == (
            len(b),
            *total.shape,
            torch.float32,
        )
        packed = b.new_empty(min(len(b) + 1, _DEPTH), b.shape[1] + _WIDEST_PANEL)
        address = ctypes.c_void_p(packed.data_ptr())
        for first in range(0, len(a), _DEPTH):
            matrices = self._matrices(a[first : first + _DEPTH], b[first : first + _DEPTH], total)
            self._library.add_outer_products(matrices, address, torch.get_num_threads())

    def _matrices(self, a: Tensor, b: Tensor, out: Tensor) -> ctypes.Array[ctypes.c_int64]:
        assert a.dtype == b.dtype == self._dtype
        assert out.dtype in (self._dtype, torch.float32)
        fields: list[int] = []
        for each in (a, b, out):
            assert each.is_cpu
            assert each.stride(1) == 1 or each.shape[1] == 1
            fields += [each.data_ptr(), *each.shape, each.stride(0), each.itemsize == 4]
        return words(*fields)


def linear_kernel(dtype: torch.dtype) -> LinearKernel | None:
    if not has_products(dtype):
        return None
    library = build("linear", BF16=dtype == torch.bfloat16, DEPTH=_DEPTH)
    return LinearKernel(library, dtype) if library else None
