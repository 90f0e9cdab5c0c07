"""The collector draws tasks, and samples their groups until a batch is full."""

import math
from collections.abc import Sequence

from rollbook.algorithms.routing import wants_demonstration
from rollbook.config.schema import Config
from rollbook.errors import InputError
from rollbook.record.episode import Episode
from rollbook.record.task import Task
from rollbook.rollout.batch import Batch
from rollbook.rollout.curriculum import Curriculum
from rollbook.rollout.demonstrations import Demonstrations
from rollbook.rollout.first_use import FirstUse
from rollbook.rollout.order import TaskOrder, WeightedOrder
from rollbook.rollout.rollouts import Draw, PlayingGroup, Rollouts


class Collector:
    def __init__(
        self,
        config: Config,
        rollouts: Rollouts,
        tasks: Sequence[Task],
        run_id: str,
        seed: int,
        curriculum: Curriculum | None,
    ) -> None:
        self._config, self._rollouts, self._run_id, self._seed = config, rollouts, run_id, seed
        self._size = config.train.groups_per_step
        factor = config.algorithm.dynamic_sampling.max_draws_factor
        self.budget = math.floor(self._size * (factor if config.algorithm.drops_flat_groups else 1))
        # Top-ups have an order of their own, so arms meet the same tasks at every step however
        # many groups each has dropped.
        weights = {name: part.weight for name, part in config.tasks.mix.items() if part.weight}
        self._first, self._top_ups = (
            WeightedOrder(tasks, weights, seed, use) if weights else TaskOrder(tasks, seed, use)
            for use in ("train", "top-up")
        )
        self.tasks, self.curriculum = tasks, curriculum
        self._by_id = {task.task_id: task for task in tasks}
        self._first_use = FirstUse(config, rollouts.grader, tasks)
        self.demonstrations = Demonstrations(rollouts.harness, config)

    def new_batch(self) -> Batch:
        return Batch(self._size, self._config.algorithm, self._config.grading.weights)

    async def collect(self, step: int) -> Batch:
        """Draw in rounds until the batch is full or the budget is spent. Timing has no say."""
        batch, drawn = self.new_batch(), 0
        while batch.lacking and drawn < self.budget:
            # As many at once as the share kept so far says it will take.
            wanted = math.ceil(batch.lacking * (drawn + 1) / (batch.groups + 1))
            draws = [self.draw(step, i) for i in range(drawn, min(drawn + wanted, self.budget))]
            for draw, group in zip(draws, await self.sample(draws), strict=True):
                await self.add(batch, draw, group)
            drawn += len(draws)
        return batch

    def draw(self, step: int, index: int) -> Draw:
        if index < self._size:
            task = self._first[(step - 1) * self._size + index]
        else:
            task = self._top_ups[(step - 1) * (self.budget - self._size) + index - self._size]
        # These steps are on record whenever this one starts, in a resumed run as in any other.
        known_steps = step - 1 - self._config.schedule.max_off_policy_steps
        return self._chosen(self._draw_at(task, step, index), known_steps)

    def draw_without_step(self, index: int, known_steps: int = 0) -> Draw:
        """Draw for a schedule that learns a group's step only when it is trained."""
        return self._chosen(self._draw_at(self._first[index], None, index), known_steps)

    def draw_again(self, episode: Episode) -> Draw:
        """Return the draw of an episode that has no step yet."""
        return self._draw_at(self._by_id[episode.slot.task_id], None, episode.slot.draw)

    def _chosen(self, draw: Draw, known_steps: int) -> Draw:
        return self.curriculum.choose(draw, known_steps) if self.curriculum else draw

    def _draw_at(self, task: Task, step: int | None, index: int) -> Draw:
        return Draw.at(task, self._run_id, self._seed, "train", step, index)

    async def sample(self, draws: Sequence[Draw]) -> list[list[Episode]]:
        size = self._config.train.group_size
        return await self._rollouts.sample(draws, size, sound=self._first_use.sound)

    async def sound(self, draw: Draw) -> Draw:
        return (await self._first_use.sound([draw]))[0]

    async def play(self, group: PlayingGroup) -> list[Episode]:
        return await self._rollouts.play(group)

    async def add(self, batch: Batch, draw: Draw, group: Sequence[Episode]) -> None:
        # The group is a stand-in's, if the task that was drawn is unsound.
        draw = draw.with_task(self._by_id[group[0].slot.task_id])
        self.judge(batch, draw, group, await self.demonstration(draw, group))

    async def demonstration(self, draw: Draw, group: Sequence[Episode]) -> Episode | None:
        return await self.demonstrations.play(draw) if self._wants_demonstration(group) else None

    def judge(
        self, batch: Batch, draw: Draw, group: Sequence[Episode], demonstration: Episode | None
    ) -> None:
        if demonstration is None and self._wants_demonstration(group):
            batch.missing_demonstrations += 1
            if self._config.algorithm.hpt.on_missing == "error":
                raise InputError(
                    f'task "{draw.task.task_id}" has no demonstration that fits the harness; '
                    "give it one, or set algorithm.hpt.on_missing=keep"
                )
        batch.add(group, demonstration)

    def _wants_demonstration(self, group: Sequence[Episode]) -> bool:
        return wants_demonstration([e.resolved for e in group], self._config.algorithm.hpt)
