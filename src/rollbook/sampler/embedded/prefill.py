"""Computes the tokens of contexts that the cache lacks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollbook.model.inference import InferenceModel
from rollbook.model.layers.protocol import Recurrence, State
from rollbook.model.layers.runs import plan_runs
from rollbook.model.native.tree import Keys, TreeKernel, tree_kernel
from rollbook.model.packed import flex
from rollbook.model.packed.trie import Indices
from rollbook.model.transfer import sent
from rollbook.sampler.embedded.prefixes import Snapshot, Span
from rollbook.sampler.embedded.slots import SCRATCH, SlotPool, Slots

_BLOCK_TOKENS = 128  # Short blocks of queries skip most of the masked half of attention.
_PASS_TOKENS = 512  # Keeps a pass's activations near the processor's cache.
_FUSED_TOKENS = 4096  # A GPU wants few, large passes, and the kernel skips what is masked.
_KEY_STEP = 32  # Counts of keys are rounded up to it, as oneDNN compiles a kernel for each shape.
_LEAST_RUN = 64  # A recurrent layer pads each span to this many tokens.


def passes(spans: deque[Span], *, fused: bool = False) -> Iterator[list[Span]]:
    """Take the spans out in order, cut and gathered to the size of a forward pass."""
    while spans:
        gathered, room = [], _FUSED_TOKENS if fused else _PASS_TOKENS
        while spans and room > 0:
            span = spans.popleft()
            if (stop := span.start + room + -room % _BLOCK_TOKENS) < span.stop:
                between = span.after and Snapshot(b"")
                spans.appendleft(replace(span, start=stop, before=between))
                span = replace(span, stop=stop, after=between)
            gathered.append(span)
            room -= max(span.stop - span.start, _LEAST_RUN if span.after else 0)
        yield gathered


class _Pass:
    """One forward pass. A layer stores before it attends, so a span may build on an earlier one."""

    def __init__(self, model: InferenceModel, pool: SlotPool, spans: Sequence[Span]) -> None:
        self._model, self._pool, self._spans = model, pool, spans
        self._slots = np.concatenate([span.slots[span.start : span.stop] for span in spans])
        self._index = sent(self._slots.astype(np.int64), model.device)
        self._chosen: list[Tensor] = []
        self._ends: list[State] = []
        network = model.network
        # Only its router reads what the last layer's attention gives.
        self._unread = (
            None if pool.routes.size else max(*network.attending, *network.recurrences, 0)
        )
        if network.recurrences:
            self._plan_runs()

    def run(self) -> int:
        """Fill the spans' slots and snapshots, and return the number of tokens."""
        spans, model = self._spans, self._model
        tokens = np.concatenate([span.tokens for span in spans], dtype=np.int64)
        positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        forward = model.hidden if self._pool.routes.size else model.fill
        forward(sent(tokens, model.device), sent(positions, model.device), self)
        for row, span in enumerate(spans):
            if span.after:
                by_part = zip(*self._ends, strict=True)
                span.after.state = tuple(torch.stack([t[row] for t in part]) for part in by_part)
        if self._chosen:
            places = self._slots[:, None], model.network.routed
            self._pool.routes[places] = torch.stack(self._chosen, dim=1).cpu().numpy()
        return len(tokens)

    def attend(self, layer: int, queries: Tensor, states: Tensor) -> Tensor:
        self._pool.layers[layer].index_put_((self._index,), states)
        return queries if layer == self._unread else self._mix(layer, queries)

    def recur(self, layer: int, rule: Recurrence, inputs: Tensor) -> Tensor:
        number, fresh = len(self._ends), rule.new_state(1)
        given = tuple(
            torch.stack([zeros[0], *(each.state[part][number] for each in self._given)])
            for part, zeros in enumerate(fresh)
        )
        output, ends = rule.scan(inputs, self._runs, given)
        self._ends.append(ends)
        return output

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        if self._pool.routes.size:
            self._chosen.append(chosen)
        return chosen

    def _mix(self, layer: int, queries: Tensor) -> Tensor:
        raise NotImplementedError

    def _plan_runs(self) -> None:
        spans = self._spans
        self._given = list({s.before: None for s in spans if s.before and s.before.state})
        states = [None, *self._given, *(span.after for span in spans)]
        self._runs = plan_runs(
            [span.stop - span.start for span in spans],
            [states.index(span.before) for span in spans],
            given=1 + len(self._given),
            kept=range(len(spans)),
            device=self._model.device,
            long_chunks=self._model.network.long_chunks,
        )


class Prefill(_Pass):
    """Attends block by block, in matrix products."""

    def __init__(self, model: InferenceModel, pool: SlotPool, spans: Sequence[Span]) -> None:
        super().__init__(model, pool, spans)
        self._sizes, self._views = [], []
        for span in spans:
            for start in range(span.start, span.stop, _BLOCK_TOKENS):
                stop = min(start + _BLOCK_TOKENS, span.stop)
                slots = np.pad(span.slots[:stop], (0, -stop % _KEY_STEP), constant_values=SCRATCH)
                shape = (stop - start, len(slots) - start)
                mask = torch.full(shape, -torch.inf, device=model.device).triu(1)
                causal = mask.to(model.network.attention.dtype)[:, None]
                self._sizes.append(stop - start)
                self._views.append((pool.locate(slots), start, causal))

    def _mix(self, layer: int, queries: Tensor) -> Tensor:
        _, heads, share, size = queries.shape
        mixed = []
        for own, (places, start, mask) in zip(
            torch.split(queries, self._sizes), self._views, strict=True
        ):
            keys, values = self._pool.read(layer, places)
            scores = torch.bmm(own.transpose(0, 1).contiguous().view(heads, -1, size), keys.mT)
            scores.view(heads, len(own), share, -1)[..., start:].add_(mask)
            found = torch.bmm(scores.softmax(-1), values)
            mixed.append(found.view(heads, -1, share, size).transpose(0, 1))
        return torch.cat(mixed)


class FusedPrefill(_Pass):
    """Attends in one kernel, to the spans' keys laid end to end."""

    def __init__(self, model: InferenceModel, pool: SlotPool, spans: Sequence[Span]) -> None:
        super().__init__(model, pool, spans)
        slots, firsts, ends = _end_to_end(spans)
        self._mask = flex.plan_mask(firsts, ends, model.device)
        slots = np.pad(slots, (0, len(self._mask.ends) - len(slots)), constant_values=SCRATCH)
        self._places = pool.locate(slots).mT.contiguous()

    def _mix(self, layer: int, queries: Tensor) -> Tensor:
        keys, values = (flex.by_head(self._pool.read(layer, each)) for each in self._places)
        mixed = flex.attend(flex.pad_queries(queries), keys, values, self._mask)
        return flex.unpad_queries(mixed, queries.shape)


class NativePrefill(_Pass):
    """Attends in one C++ kernel, which reads the keys where they lie in the pool."""

    def __init__(
        self, kernel: TreeKernel, model: InferenceModel, pool: SlotPool, spans: Sequence[Span]
    ) -> None:
        super().__init__(model, pool, spans)
        self._kernel = kernel
        self._keys = Keys(*torch.from_numpy(np.array(_end_to_end(spans), np.int32)))

    def _mix(self, layer: int, queries: Tensor) -> Tensor:
        return self._kernel(queries, self._pool.layers[layer], self._keys)[0]


def prefill_for(
    model: InferenceModel, *, fused: bool
) -> Callable[[InferenceModel, SlotPool, Sequence[Span]], _Pass]:
    if fused:
        return FusedPrefill
    on_cpu = model.compiles and model.device.type == "cpu"
    kernel = tree_kernel(model.network.attention) if on_cpu else None
    return partial(NativePrefill, kernel) if kernel else Prefill


def _end_to_end(spans: Sequence[Span]) -> tuple[Slots, Indices, Indices]:
    """Return the slot of each key of each span, and the range of the pass's tokens that see it."""
    slots, firsts, ends = [], [], []
    for span, end in zip(spans, np.cumsum([s.stop - s.start for s in spans]), strict=True):
        slots.append(span.slots[: span.stop])
        firsts.append(end - span.stop + np.arange(span.stop).clip(min=span.start))
        ends.append(np.full(span.stop, end))
    return np.concatenate(slots), np.concatenate(firsts), np.concatenate(ends)
