"""Runs a model's layers over the packs of a prefix tree, forward and backward.

A pack's backward pass leaves its share of the gradient of the trunk above it: that of keys and
values in the stacks, and that of a recurrent state in the state's `grad`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollbook.model import fusion
from rollbook.model.layers.families import network_of
from rollbook.model.layers.network import Network
from rollbook.model.layers.protocol import Recurrence, State
from rollbook.model.layers.runs import plan_runs
from rollbook.model.packed.attention import KeyStack, plan_blocks
from rollbook.model.packed.native import native_method
from rollbook.model.packed.protocol import Method, Stack
from rollbook.model.packed.trie import Pack
from rollbook.model.packed.weights import MasterWeights
from rollbook.model.routers import Choose
from rollbook.model.transfer import sent

BLOCKS: Method = (plan_blocks, KeyStack)


@dataclass(frozen=True)
class Memory:
    """What the open trunks leave to the packs that continue them, for each layer."""

    stacks: dict[int, Stack]
    states: dict[int, dict[int, State]] = field(default_factory=dict)
    """The recurrent states, by the position at which a trunk ends."""


class Decoder:
    """Runs a transformers model's weights; `model.loading.can_share_prefixes` says whose."""

    def __init__(
        self, model: Any, dtype: torch.dtype, fuse: fusion.Fuse, attention: Method = BLOCKS
    ) -> None:
        weights = MasterWeights(model, dtype, fuse)
        self.network = network_of(model, weights, dtype, fuse)
        self.head = weights.linear("lm_head")
        self._products = weights.products
        self._embedding = model.model.embed_tokens
        if attention is BLOCKS and fuse.compiles and self.head.weight.is_cpu:
            attention = native_method(self.network.attention) or BLOCKS
        self._plan, self._new_stack = attention

    def refresh(self) -> None:
        """Cast the master weights anew, after they have moved."""
        for product in self._products:
            product.refresh()

    def matrices(self) -> list[Tensor]:
        return [self._embedding.weight, *(each.weight for each in self._products)]

    def new_memory(self, slots: int, *, backward: bool) -> Memory:
        """Allocate it for packs whose `start` and nodes come to at most `slots`."""
        key_heads, _, size, dtype = self.network.attention
        shape, device = (2 * key_heads, slots, size), self.head.weight.device
        stacks = {
            layer: self._new_stack(shape, dtype, device, backward=backward)
            for layer in self.network.attending
        }
        first = {layer: rule.new_state(1) for layer, rule in self.network.recurrences.items()}
        for state in first.values():
            for tensor in state:  # As any later state does, so that one kernel serves them all.
                tensor.requires_grad_(backward)
        return Memory(stacks, {0: first})

    def forward(
        self, pack: Pack, wanted: Tensor, memory: Memory, choose: Choose | None, *, backward: bool
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Return the head's input at the `wanted` nodes, and the function for its gradient."""
        device = wanted.device
        tokens = sent(pack.tokens, device)
        embedded = self._embedding.weight.detach()[tokens].requires_grad_(backward)
        plan = self._plan(pack, self.network.attention.dtype, device)
        context = _PackContext(pack, plan, memory, choose, self.network, device)
        with torch.set_grad_enabled(backward):
            hidden = self.network(embedded, sent(pack.positions, device), context, wanted)

        def run_backward(grad: Tensor) -> None:
            forked = [(end, fork.grad) for end, fork in context.forks if fork.grad is not None]
            outputs, grads = zip((hidden, grad), *forked, strict=True)
            torch.autograd.backward(outputs, grads)
            if (total := self._embedding.weight.grad) is not None:
                found = embedded.grad
                # As in transformers, the padding id learns as an output but not as an input.
                if self._embedding.padding_idx is not None:
                    found.masked_fill_((tokens == self._embedding.padding_idx)[:, None], 0)
                total.index_add_(0, tokens, found)

        return hidden.detach(), run_backward


class _PackContext:
    def __init__(
        self,
        pack: Pack,
        plan: Any,
        memory: Memory,
        choose: Choose | None,
        network: Network,
        device: torch.device,
    ) -> None:
        self._pack, self._plan, self._stacks, self._choose = pack, plan, memory.stacks, choose
        self._given = memory.states[pack.start]
        self._left: dict[int, State] = {}
        self.forks: list[tuple[Tensor, Tensor]] = []
        """Each tensor of the state at a trunk's end, with the leaf that later packs start from."""
        if pack.is_trunk:
            memory.states[pack.start + len(pack.tokens)] = self._left
        if self._given:
            kept = [0] if pack.is_trunk else []
            self._runs = plan_runs(
                *_runs(pack), given=1, kept=kept, device=device, long_chunks=network.long_chunks
            )

    def attend(self, layer: int, queries: Tensor, states: Tensor) -> Tensor:
        stack, start = self._stacks[layer], self._pack.start
        output: Tensor = _Attend.apply(stack, start, self._plan, queries, states)  # type: ignore[no-untyped-call]
        return output

    def recur(self, layer: int, rule: Recurrence, inputs: Tensor) -> Tensor:
        output, state = rule.scan(inputs, self._runs, self._given[layer])
        if self._pack.is_trunk:
            self._left[layer] = tuple(t.detach().requires_grad_(t.requires_grad) for t in state)
            self.forks += zip(state, self._left[layer], strict=True)
        return output

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        return chosen if self._choose is None else self._choose(layer, chosen)


def _runs(pack: Pack) -> tuple[list[int], list[int]]:
    """Cut the pack where it branches. Return each run's length and the state it continues."""
    parents = np.full(len(pack.tokens), -1)
    for path in pack.paths.values():
        parents[path[1:]] = path[:-1]
    jumps = np.flatnonzero(parents != np.arange(len(parents)) - 1)
    firsts = np.unique([0, *jumps, *(parents[jumps] + 1)])
    sources = np.searchsorted(firsts, parents[firsts], side="right")
    return np.diff(firsts, append=len(parents)).tolist(), sources.tolist()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stack: Stack, start: int, plan: Any, queries: Tensor, states: Tensor
    ) -> Tensor:
        output, ctx.take_back = stack.attend(queries.detach(), states.detach(), start, plan)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query_grads, state_grads = ctx.take_back(grad)
        del ctx.take_back
        # A copy, since the next pack writes to the same slots.
        copy = state_grads.to(grad.dtype, memory_format=torch.contiguous_format, copy=True)
        return None, None, None, query_grads, copy
