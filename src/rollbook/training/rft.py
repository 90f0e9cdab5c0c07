"""Rejection fine-tuning warms up on demonstrations, then trains on the policy's own successes.

The method is from "Scaling Relationship on Learning Mathematical Reasoning with Large Language
Models" (arXiv:2308.01825).
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rollbook.config.algorithm import FINE_TUNING
from rollbook.config.training import RftConfig
from rollbook.errors import InputError, RollbookError
from rollbook.learner.protocol import DivergedError, Learner
from rollbook.progress import Progress, log
from rollbook.record.episode import Episode, Slot, Transcript
from rollbook.record.layout import part_folder
from rollbook.record.rows import Row
from rollbook.record.task import Task
from rollbook.record.writer import RecordWriter, read_part, read_rft_steps
from rollbook.rollout.batch import with_fate
from rollbook.rollout.concurrency import to_the_end
from rollbook.rollout.demonstrations import Demonstrations
from rollbook.rollout.first_use import FirstUse
from rollbook.rollout.order import TaskOrder
from rollbook.rollout.rewards import mostly_failed
from rollbook.rollout.rollouts import Draw, Rollouts
from rollbook.rollout.sources import SourceTally, source_labels
from rollbook.sampler.protocol import NonFiniteLogitsError
from rollbook.seeds import derive_seed
from rollbook.training.resume.checkpoints import Checkpoints
from rollbook.training.resume.drift import Drift, logprob_drift, note_drift
from rollbook.training.update import learn


def _kept(episode: Episode) -> Episode:
    return replace(episode, fate="trained", route="sft", advantage=1.0)


def keep_solved(group: Sequence[Episode], most: int) -> list[Episode]:
    """Keep up to `most` solved episodes that differ in their tokens, and reject the others."""
    seen: set[tuple[int, ...]] = set()
    judged = []
    for episode in with_fate(group, "rejected"):
        tokens = tuple(t for segment in episode.transcript.segments for t in segment.token_ids)
        if episode.resolved and tokens not in seen and len(seen) < most:
            seen.add(tokens)
            episode = _kept(episode)
        judged.append(episode)
    return judged


def rounds(config: RftConfig) -> range:
    """Round 0 is the warm-up."""
    return range(0 if config.demonstrations or config.data else 1, config.rounds + 1)


def _is_scored(episode: Episode) -> bool:
    return any(segment.learner_logprobs is not None for segment in episode.transcript.segments)


class Round:
    """A round is the optimiser steps that follow from its episodes, in whatever order they come."""

    def __init__(
        self, number: int, episodes: Sequence[Episode], config: RftConfig, seed: int
    ) -> None:
        self.number, self._lr = number, config.lr
        self.episodes = {episode.episode_id: episode for episode in episodes}
        """Each has the log-probs that the learner gave it when they first met."""
        self.drift = Drift(step=number, logprob=0.0)
        """This is the distance from the recorded log-probs, if the episodes came with any."""
        self.batches: list[list[Episode]] = []
        self.rows: list[Row] = []
        """These are the rows of `rft_steps` for the steps that it has taken."""
        kept, size = [e for e in episodes if e.fate == "trained"], config.batch_size
        for epoch in range(config.epochs):
            key = (seed, "fine-tune", number, epoch)
            kept.sort(key=lambda e: derive_seed(*key, e.slot.draw, e.slot.sample_index))
            self.batches += [kept[i : i + size] for i in range(0, len(kept), size)]
        self._first_epoch = len(self.batches) // config.epochs

    def step(self, learner: Learner, index: int) -> Row:
        """Take a step, and return what it adds to the loss curve."""
        batch = self.batches[index]
        result = learn(learner, [batch], FINE_TUNING, self._lr)
        if index < self._first_epoch:
            self._keep_logprobs(batch, result.episodes)
        return {
            "round": self.number,
            "epoch": index // self._first_epoch + 1,
            "loss": result.updates[0].loss,
            "grad_norm": result.updates[0].grad_norm,
            "trained_tokens": sum(episode.transcript.response_tokens for episode in batch),
        }

    def write(self, record: RecordWriter) -> None:
        record.write_part(self.number, list(self.episodes.values()), rft_steps=self.rows)

    def _keep_logprobs(self, batch: Sequence[Episode], scored: Sequence[Episode]) -> None:
        if _is_scored(batch[0]):
            worst = max(self.drift.logprob, logprob_drift(scored, batch))
            self.drift = replace(self.drift, logprob=worst)
        else:
            self.episodes |= {episode.episode_id: episode for episode in scored}


@dataclass
class Rft:
    config: RftConfig
    seed: int
    tasks: Sequence[Task]
    learner: Learner
    rollouts: Rollouts
    demonstrations: Demonstrations
    first_use: FirstUse
    record: RecordWriter
    checkpoints: Checkpoints
    """Each is of an optimiser step, and holds the episodes of its round as scored so far."""
    data: Callable[[], Awaitable[Sequence[tuple[str, Transcript]]]]
    """It gives the conversations of `rft.data`, each after its task's id."""
    _passed: int = 0
    """The rounds so far have this many optimiser steps."""
    _taken: int = 0
    """The learner has taken this many, which after a restore may be more."""

    async def run(self) -> None:
        """Weights that fine-tuning has moved may diverge. The initial ones are damaged."""
        try:
            await self._run_rounds()
        except NonFiniteLogitsError as error:
            if not self._taken:
                raise
            raise DivergedError("the logits are not finite; try a lower learning rate") from error
        except DivergedError as error:
            if self._taken > 1:
                raise
            raise NonFiniteLogitsError from error

    async def _run_rounds(self) -> None:
        """A round that is on record, or in the checkpoint, is not sampled again."""
        self._taken = self.checkpoints.newest(at_most=math.inf)
        state = self.checkpoints.path(self._taken)
        if self._taken:
            self.checkpoints.warn_if_moved(self._taken)
            self.learner.load_state(state)
            log.info("going on from optimiser step %d", self._taken)
        sources = SourceTally(source_labels(self.tasks))
        for version, number in enumerate(rounds(self.config)):
            holders = [f for f in (self.record.folder, state) if part_folder(f, number).exists()]
            if holders:
                episodes = read_part(holders[0], number)[0]
            else:
                episodes = await (self._sample(number, version) if number else self._warm_up())
            sources.add(number, (e for e in episodes if e.slot.source == "policy"))
            if not holders and (failing := sources.failing()):
                raise RollbookError(f"rft round {number}: {failing[0]}")
            current = Round(number, episodes, self.config, self.seed)
            current.rows = read_rft_steps(state, number)
            await self._fine_tune(current)
            if not self.record.has_part(number):
                current.write(self.record)
            elif current.drift:
                note_drift(self.record.folder, current.drift, "round")

    def _draw(self, number: int, index: int, task: Task) -> Draw:
        return Draw.at(task, self.record.run_id, self.seed, "rft", number, index)

    async def _warm_up(self) -> list[Episode]:
        if not self.config.data:
            return await self._demonstrate()
        slot = partial(Slot, run_id=self.record.run_id, seed=self.seed, split="rft", step=0)
        return [
            _kept(
                Episode(
                    slot=slot(draw=index, task_id=task_id, sample_index=0, source="demonstration"),
                    transcript=transcript,
                )
            )
            for index, (task_id, transcript) in enumerate(await self.data())
        ]

    async def _demonstrate(self) -> list[Episode]:
        wanted = self.config.demonstrations
        candidates = [task for task in self.tasks if task.has_demonstration]
        order = TaskOrder(candidates, self.seed, "warm-up")
        episodes = []
        for index in range(len(candidates)):
            if episode := await self.demonstrations.play(self._draw(0, index, order[index])):
                episodes.append(_kept(episode))
            if len(episodes) == wanted:
                break
        self.demonstrations.report()
        if not episodes and not self.config.rounds:
            raise InputError(
                "rft.demonstrations: no task has a demonstration that fits the harness's limits; "
                "raise harness.max_turn_tokens, set rft.rounds above 0, or set rft.enabled=false"
            )
        if len(episodes) < wanted:
            log.warning(
                "rft.demonstrations is %d, but the pool has only %d that fit", wanted, len(episodes)
            )
        return episodes

    async def _sample(self, number: int, version: int) -> list[Episode]:
        if version:
            await self.rollouts.sampler.load(self.learner, version)
        order, count = TaskOrder(self.tasks, self.seed, "rft"), self.config.tasks_per_round
        draws = [self._draw(number, i, order[(number - 1) * count + i]) for i in range(count)]
        with Progress(f"rft round {number}", count * self.config.samples, "episodes") as progress:
            groups = await self.rollouts.sample(
                draws, self.config.samples, progress.advance, sound=self.first_use.sound
            )
        episodes = [e for group in groups for e in keep_solved(group, self.config.keep_per_task)]
        if why := mostly_failed(episodes):
            raise RollbookError(f"rft round {number}: {why}")
        solved = sum(bool(episode.resolved) for episode in episodes)
        log.info("rft round %d: %d of %d episodes resolved", number, solved, len(episodes))
        return episodes

    async def _fine_tune(self, current: Round) -> None:
        def save(folder: Path) -> None:
            self.learner.save_state(folder)
            current.write(RecordWriter(folder, self.record.run_id))

        def step(index: int) -> None:
            row = current.step(self.learner, index)
            current.rows.append(row | {"seed": self.seed, "step": self._taken})

        with Progress("fine-tuning", sum(map(len, current.batches)), "episodes") as progress:
            for index, batch in enumerate(current.batches):
                self._passed += 1
                if self._passed > self._taken:
                    self._taken = self._passed
                    try:
                        await to_the_end(partial(step, index))
                    except asyncio.CancelledError:  # As on SIGTERM. The step is complete.
                        self.checkpoints.save(self._taken, save, needed=self._taken)
                        raise
                    if self.checkpoints.is_due(self._taken):
                        self.checkpoints.save(self._taken, save, needed=self._taken)
                progress.advance(len(batch))
        if len(rows := current.rows) > 1:
            losses = (rows[0]["loss"], rows[-1]["loss"])
            log.info("rft round %d: the loss went from %.3g to %.3g", current.number, *losses)
