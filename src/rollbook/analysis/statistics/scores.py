"""This module counts episodes by seed and task, for each checkpoint and suite or for each step."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection

from rollbook.analysis.experiment import Arm, Seed, query
from rollbook.analysis.statistics.intervals import Grid, pass_at_k
from rollbook.analysis.wording import MEAN, TRAINING_SUITE, UNNAMED
from rollbook.errors import InputError
from rollbook.record.task import Task


class Count(NamedTuple):
    graded: int
    resolved: int
    ungraded: int


Cells = dict[Seed, dict[str, Count]]


@dataclass
class Evaluation:
    """An evaluation holds the results of one checkpoint of one arm, under all its seeds."""

    suites: dict[str, Cells] = field(default_factory=dict)
    runs: dict[Seed, str | None] = field(default_factory=dict)
    rewards: dict[tuple[str, Seed, str], float] = field(default_factory=dict)
    """This is the mean reward of the graded samples, by suite, seed and task."""
    repositories: Mapping[str, str] = field(default_factory=dict)
    """This is the repository of each task that has one."""

    def cells(self, suites: Sequence[str]) -> list[Cells]:
        return [self.suites.get(suite, {}) for suite in suites]

    def graded_seeds(self, suites: Sequence[str]) -> set[Seed]:
        """Return the seeds that have a graded episode in each of the suites."""
        return {
            seed
            for seed in self.runs
            if all(
                any(count.graded for count in cells.get(seed, {}).values())
                for cells in self.cells(suites)
            )
        }


Scores = dict[str, dict[str, Evaluation]]
"""Scores are evaluations by arm, and then by checkpoint."""
TrainingCounts = dict[tuple[Seed, int | None], list[tuple[str, str | None, Count]]]
"""These are an arm's training episodes, counted by seed, step, and task with its repository."""
Spans = dict[str, tuple[float, float]]
"""A span is a suite's lowest and highest reward, widened to take in 0 and 1."""

_COUNTS = """coalesce(task_id, episode_id) AS task, count(resolved) AS graded,
    count(*) FILTER (resolved) AS resolved, count(*) - count(resolved) AS ungraded"""


def step_of(checkpoint: str) -> int | None:
    match = re.fullmatch(r"step-(\d+)", checkpoint)
    return int(match[1]) if match else None


def checkpoint_order(checkpoint: str) -> tuple[int, int, str]:
    return {"base": 0, "rft": 1}.get(checkpoint, 2), step_of(checkpoint) or 0, checkpoint


def repository_of(task: Task) -> str | None:
    """Return what `_repositories` would read for this task."""
    return str(task.metadata.get("repo") or getattr(task.spec, "tree", None) or "") or None


def _repositories(record: DuckDBPyConnection) -> dict[str, str]:
    """Find each task's repository: its column `repo`, or else the local tree that it is in."""
    sql = """
        SELECT task_id, min(coalesce(
            nullif(try(metadata ->> '$.repo'), ''), try(spec ->> '$.tree')
        )) AS repository
        FROM tasks GROUP BY task_id HAVING repository NOT NULL
    """
    return dict(record.execute(sql).fetchall())


def read_scores(
    record: DuckDBPyConnection, arms: Sequence[Arm], source: str | None = None
) -> Scores:
    """Count the evaluation episodes, or only those of one source of a mix."""
    rows = query(
        record,
        f"""
        SELECT run_id, seed, coalesce(checkpoint, 'step-' || step, $1) AS checkpoint,
            coalesce(suite, $1) AS suite, {_COUNTS},
            list_avg(list_sort(list(reward) FILTER (resolved NOT NULL))) AS reward
        FROM outcomes WHERE split = 'eval' AND ($2 IS NULL OR mix = $2) GROUP BY ALL ORDER BY ALL
        """,
        UNNAMED,
        source,
    )
    scores: Scores = {arm.name: {} for arm in arms}
    repositories = _repositories(record)
    users = defaultdict(list)
    for arm in arms:
        for run_id in arm.runs:
            users[run_id].append(arm)
    for row in rows:
        for arm in users[row["run_id"]]:
            evaluation = scores[arm.name].setdefault(
                row["checkpoint"], Evaluation(repositories=repositories)
            )
            first = evaluation.runs.setdefault(row["seed"], row["run_id"])
            if first != row["run_id"]:
                raise InputError(
                    f"runs {first!r} and {row['run_id']!r} both evaluate {row['checkpoint']!r} of "
                    f"arm {arm.name!r}, seed {row['seed']}. Give an archive, which names each "
                    "run's arm, or leave one of them out."
                )
            tasks = evaluation.suites.setdefault(row["suite"], {}).setdefault(row["seed"], {})
            tasks[row["task"]] = Count(row["graded"], row["resolved"], row["ungraded"])
            if row["reward"] is not None:
                evaluation.rewards[row["suite"], row["seed"], row["task"]] = row["reward"]
    return scores


def reward_spans(record: DuckDBPyConnection, source: str | None = None) -> Spans:
    """Find the suites whose rewards say more than their verdicts, and how far those range."""
    sql = """
        SELECT coalesce(suite, $1), least(0, min(reward)), greatest(1, max(reward)) FROM outcomes
        WHERE split = 'eval' AND resolved NOT NULL AND ($2 IS NULL OR mix = $2)
        GROUP BY ALL HAVING bool_or(reward <> resolved::INT)
    """
    rows = record.execute(sql, [UNNAMED, source]).fetchall()
    return {suite: (low, high) for suite, low, high in rows}


def mixed_suites(record: DuckDBPyConnection) -> tuple[list[str], set[str]]:
    """Find the sources of a mix, and the suites that hold tasks of any of them."""
    sql = (
        "SELECT DISTINCT mix, split, coalesce(suite, $1) AS suite FROM outcomes WHERE mix NOT NULL"
    )
    rows = query(record, sql, UNNAMED)
    return sorted({r["mix"] for r in rows}), {r["suite"] for r in rows if r["split"] == "eval"}


def read_training_counts(
    record: DuckDBPyConnection, arms: Sequence[Arm]
) -> dict[str, TrainingCounts]:
    """Count the training episodes of each arm that has any."""
    sql = f"SELECT run_id, seed, step, {_COUNTS} FROM outcomes WHERE split = 'train' GROUP BY ALL"
    by_step: dict[str, TrainingCounts] = {}
    repositories = _repositories(record)
    for run_id, seed, step, task, *counts in record.execute(sql).fetchall():
        for arm in (arm for arm in arms if arm.used(run_id, "train", step)):
            met = by_step.setdefault(arm.name, {}).setdefault((seed, step), [])
            met.append((task, repositories.get(task), Count(*counts)))
    return by_step


def pooled(by_step: TrainingCounts, steps: Iterable[tuple[Seed, int | None]]) -> Evaluation:
    """Pool these steps into one evaluation, in which all episodes of a task are its samples."""
    cells: Cells = {}
    repositories: dict[str, str] = {}
    for seed, step in steps:
        tasks = cells.setdefault(seed, {})
        for task, repository, count in by_step[seed, step]:
            repositories |= {task: repository} if repository else {}
            tasks[task] = Count(*map(add, tasks.get(task, (0, 0, 0)), count))
    return Evaluation({TRAINING_SUITE: cells}, dict.fromkeys(cells), repositories=repositories)


def suite_members(scores: Scores) -> dict[str, list[str]]:
    """Map each reported name to its suites: every suite alone, and the held-out ones' mean."""
    names = {name for arm in scores.values() for found in arm.values() for name in found.suites}
    heldout = sorted(names - {TRAINING_SUITE})
    members = {name: [name] for name in heldout}
    if len(heldout) > 1:
        members[MEAN] = heldout
    if TRAINING_SUITE in names:
        members[TRAINING_SUITE] = [TRAINING_SUITE]
    return members


def task_ids(cells: Cells) -> set[str]:
    return {task for tasks in cells.values() for task in tasks}


def grid(cells: Cells, seeds: Sequence[Seed], tasks: Sequence[str], k: int = 1) -> Grid:
    """Tabulate pass@k by seed and task. pass@1 is the resolve rate."""

    def score(count: Count | None) -> float:
        return pass_at_k(count.graded, count.resolved, k) if count else math.nan

    values = [[score(cells.get(seed, {}).get(task)) for task in tasks] for seed in seeds]
    return np.array(values, dtype=np.float64).reshape(len(seeds), len(tasks))


def graded_tasks(grids: Sequence[Grid]) -> int:
    return sum(int((~np.isnan(values)).any(axis=0).sum()) for values in grids)
