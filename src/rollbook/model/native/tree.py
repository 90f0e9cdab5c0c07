"""Calls `tree.cpp`."""

import ctypes
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rollbook.model.layers.protocol import AttentionShape
from rollbook.model.native.build import build, has_products, words

_QUERIES, _TILE = 64, 4  # As in the kernel.
_LARGEST_HEAD = 512  # A block lies on a thread's stack.
_MOST_PARTS = 8  # Each is a copy of the keys' and values' gradient.


class Keys(NamedTuple):
    """Each key's slot in the pool, and the range of the new tokens that see it, all in int32."""

    slots: Tensor
    firsts: Tensor
    ends: Tensor


class TreeKernel:
    def __init__(self, library: ctypes.CDLL, shape: AttentionShape) -> None:
        self._library, self._shape = library, shape
        library.backward.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int] * 2

    def __call__(
        self, queries: Tensor, pool: Tensor, keys: Keys
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """Attend to a pool of [slots, 2 × key heads, size].

        Also return the function from the output's gradient to that of the queries, and that of
        the keys and values, which is fp32 and [2 × key heads, keys, size].
        """
        heads, group, size, dtype = self._shape
        queries, count, threads = queries.contiguous(), len(keys.slots), torch.get_num_threads()
        assert (queries.shape[1:], pool.shape[1:]) == ((heads, group, size), (2 * heads, size))
        assert queries.dtype == pool.dtype == dtype
        assert all((each.dtype, len(each)) == (torch.int32, count) for each in keys)
        output = torch.empty_like(queries)
        log_totals = torch.empty(heads, len(queries) * group + _QUERIES, dtype=torch.float32)
        # Autograd links the output to the function below, so that holds an alias and no cycle.
        call = (queries, pool, *keys, output.detach(), log_totals, len(queries), count)

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad, query_grads = grad.contiguous(), torch.empty_like(queries)
            assert (grad.shape, grad.dtype) == (queries.shape, dtype)
            parts = min(threads // math.gcd(threads, heads), _MOST_PARTS)
            sums = log_totals.new_empty(parts, 2 * heads, count + _TILE, size)
            pointers = map(Tensor.data_ptr, (grad, query_grads, sums))
            self._library.backward(words(*call), *pointers, parts, threads)
            for other in sums[1:]:
                sums[0] += other
            return query_grads, sums[0, :, :count]

        self._library.forward(words(*call), threads)
        return output, backward


def tree_kernel(shape: AttentionShape) -> TreeKernel | None:
    """Return the kernel for heads of this shape, if there is one that beats torch's products."""
    heads, group, size, dtype = shape
    if size % 32 or size > _LARGEST_HEAD or not has_products(dtype):
        return None
    library = build("tree", HEADS=heads, GROUP=group, SIZE=size, BF16=dtype == torch.bfloat16)
    return TreeKernel(library, shape) if library else None
