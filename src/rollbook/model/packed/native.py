"""Attention over a prefix tree, in one C++ kernel on a CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollbook.model.layers.protocol import AttentionShape
from rollbook.model.native.tree import Keys, TreeKernel, tree_kernel
from rollbook.model.packed.protocol import Method
from rollbook.model.packed.trie import Pack


def native_method(shape: AttentionShape) -> Method | None:
    kernel = tree_kernel(shape)
    return (plan_keys, partial(NativeStack, kernel)) if kernel else None


def plan_keys(pack: Pack, _dtype: torch.dtype, _device: torch.device) -> Keys:
    slots = np.arange(pack.start + len(pack.tokens))
    ends = np.concatenate([np.full(pack.start, len(pack.tokens)), pack.ends])
    return Keys(*torch.from_numpy(np.array([slots, slots - pack.start, ends], np.int32)))


class NativeStack:
    """As `attention.KeyStack`. For the backward pass it keeps no probabilities."""

    def __init__(
        self,
        kernel: TreeKernel,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        *,
        backward: bool,
    ) -> None:
        heads, slots, size = shape
        self._kernel, self._backward = kernel, backward
        self._states = torch.empty(slots, heads, size, dtype=dtype, device=device)
        self._grads = self._states.new_empty(shape if backward else 0, dtype=torch.float32)

    def attend(
        self, queries: Tensor, states: Tensor, start: int, keys: Keys
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        own = slice(start, start + len(states))
        self._states[own] = states
        if self._backward:
            self._grads[:, own] = 0
        output, take_back = self._kernel(queries, self._states, keys)

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            query_grads, state_grads = take_back(grad)
            self._grads[:, : own.stop] += state_grads
            return query_grads, self._grads[:, own].transpose(0, 1)

        return output, backward
