"""Sampling that computes each distinct prefix once, and refills its batch as replies end."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollbook.config.model import AttentionKind
from rollbook.model.inference import InferenceModel
from rollbook.model.packed import flex
from rollbook.model.routers import RouteShape
from rollbook.progress import log
from rollbook.sampler.embedded.decoding import RUN, DecodeRow, Decoding
from rollbook.sampler.embedded.engine import Generation, checked_weights
from rollbook.sampler.embedded.limits import (
    ALONE,
    ON_CPU,
    Limits,
    Neighbour,
    free_memory,
    limits_on_gpu,
)
from rollbook.sampler.embedded.prefill import passes, prefill_for
from rollbook.sampler.embedded.prefixes import Entry, PrefixCache, Span, as_text
from rollbook.sampler.embedded.slots import SlotPool
from rollbook.sampler.embedded.step import DecodeStep


class _Waiting(NamedTuple):
    """Replies to one context, which join the batch together."""

    replies: list[Generation]
    text: bytes
    """The context without its last token. That is left to a step, so only steps compute logits."""
    entry: Entry


def _slots_to_come(reply: Generation) -> int:
    return reply.max_tokens - len(reply.tokens) + RUN


class SharingEngine:
    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        device: torch.device,
        attention: AttentionKind = "blocks",
        weights: Iterable[tuple[str, Tensor]] | None = None,
        *,
        routes: bool = False,
        neighbour: Neighbour = ALONE,
        limits: Limits | None = None,
    ) -> None:
        """Copy `weights` or the model's own. They are unrounded, so opening equals loading."""
        self.computed_tokens = 0
        self._fused = flex.prepare("sampler", attention, model, dtype, device)
        self._model = InferenceModel(model, dtype, device)
        self._prefill = prefill_for(self._model, fused=self._fused)
        self._routes = RouteShape.of(model.config) if routes else None
        on_gpu = device.type == "cuda"
        # A learner that waits for the device, as it does to compile, would spoil a capture.
        captures = on_gpu and not (self._model.may_wait or neighbour.overlaps)
        if on_gpu and limits is None:
            limits = limits_on_gpu(self._model, free_memory(device), neighbour)
            how = "as CUDA graphs" if captures else "without CUDA graphs"
            log.info("the sampler decodes up to %d replies or %d tokens, %s", *limits[:2], how)
        self._limits = limits or ON_CPU
        self._pool = SlotPool(self._model, self._routes, self._limits.cached_tokens)
        self._step = DecodeStep(self._model, self._pool, pads=on_gpu, captures=captures)
        self.load(weights or model.named_parameters())
        self.clear()

    def run(self, replies: Sequence[Generation]) -> Iterator[None]:
        groups = list(self._grouped(replies))
        texts = [as_text(group[0].context[:-1]) for group in groups]
        # Every live episode is in every wave, so what this one does not use is of no more use.
        waiting = deque(map(_Waiting, groups, texts, self._cache.begin_wave(texts)))
        self._step.reserve(min(len(replies), self._limits.rows))
        routed = self._model.network.routed
        batch = Decoding(self._step, self._pool, self._cache, self._routes, routed, [])
        has_room = True
        while waiting or batch.rows:
            if waiting and has_room:
                yield from self._refill(batch, waiting)
            batch.decode()
            self.computed_tokens += len(batch.rows)
            has_room = batch.regroup()
            yield

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._step.forget_graphs()
        self._model.set_weights(checked_weights(weights, self._model.shapes))

    def unload(self) -> None:
        self._step.forget_graphs()
        self._model.drop_weights()

    def clear(self) -> None:
        self._step.clear()
        self._pool.clear()
        recurrent = bool(self._model.network.recurrences)
        self._cache = PrefixCache(self._pool, self._limits, recurrent=recurrent)

    def _grouped(self, replies: Sequence[Generation]) -> Iterator[list[Generation]]:
        """Yield the replies by context, in groups that an empty batch has room for."""
        alike: dict[tuple[int, ...], list[Generation]] = {}
        for reply in replies:
            alike.setdefault(tuple(reply.context), []).append(reply)
        for context, members in alike.items():
            fitting = (self._limits.tokens - len(context)) // max(map(_slots_to_come, members))
            size = max(1, min(self._limits.rows, fitting))
            yield from (members[start : start + size] for start in range(0, len(members), size))

    def _refill(self, batch: Decoding, waiting: deque[_Waiting]) -> Iterator[None]:
        """Seat groups in the wave's order, while there is room for them to reach their limits.

        Only tokens decide when there is, so no reply is ever cut short and no clock has a say.
        """
        live = [reply for row in batch.rows for reply in row.replies]
        count, tokens = len(live), self._pool.in_rows + sum(map(_slots_to_come, live))
        spans: deque[Span] = deque()
        joining = []
        while waiting:
            replies, text, entry = waiting[0]
            context, known = replies[0].context, self._cache.known(text)
            tokens += self._pool.outside_rows(known) + len(context) - 1 - len(known)
            tokens += sum(map(_slots_to_come, replies))
            if count and (count + len(replies) > self._limits.rows or tokens > self._limits.tokens):
                break
            waiting.popleft()
            count += len(replies)
            slots, own, snapshot = self._cache.extend(text, entry)
            spans += [span for span in own if span.start < span.stop]
            joining.append((DecodeRow(replies, slots, context[-1], len(slots)), snapshot))
        self._pool.grow()
        for gathered in passes(spans, fused=self._fused):
            self.computed_tokens += self._prefill(self._model, self._pool, gathered).run()
            yield
        for row, snapshot in joining:
            batch.seat(row, snapshot)
