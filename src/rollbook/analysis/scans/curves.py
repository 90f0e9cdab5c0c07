"""This module turns the episodes that show a behaviour into its share and its pay at each step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from duckdb import DuckDBPyConnection

from rollbook.analysis.experiment import Row, Seed, read_arms
from rollbook.analysis.statistics.pay import Gap, gap, pay

TRAINING = """coalesce(split, 'train') = 'train' AND source IS DISTINCT FROM 'demonstration'
    AND (fate IS DISTINCT FROM 'surplus' OR resolved NOT NULL)"""
"""These are the policy's episodes in RL, less those that were started in vain."""
_UNREWARDED = """SELECT run_id FROM steps WHERE teacher_kl NOT NULL
    EXCEPT SELECT run_id FROM episodes WHERE advantage <> 0 AND route IS DISTINCT FROM 'sft'"""
"""A teacher alone has taught these runs. Settings cannot tell, as only an archive holds them."""


@dataclass(frozen=True)
class Group:
    episodes: int
    matches: int
    gap: Gap | None
    """It is None unless RL trained episodes of both sorts on their rewards."""
    is_rewarded: bool = True
    """A run that learns from a teacher alone stores advantages of 0, which say nothing of pay."""


@dataclass(frozen=True)
class Run:
    arm: str
    seed: Seed
    run_id: str | None
    steps: dict[int | None, list[Group]]


def _group(members: Sequence[tuple[bool, float | None]], *, is_rewarded: bool) -> Group:
    showing, others = (
        [value for shows, value in members if shows == sort and value is not None]
        for sort in (True, False)
    )
    matches = sum(shows for shows, _ in members)
    measured = gap(showing, others) if showing and others and is_rewarded else None
    return Group(len(members), matches, measured, is_rewarded)


def read_runs(record: DuckDBPyConnection, shown: Mapping[str, bool]) -> list[Run]:
    """Count each group of each arm's runs. Episodes that `shown` does not name are left out."""
    unrewarded = {run_id for (run_id,) in record.execute(_UNREWARDED).fetchall()}
    cursor = record.execute(f"""
        SELECT run_id, seed, step, list((episode_id, CASE
            WHEN route IS DISTINCT FROM 'sft' AND isfinite(advantage) THEN advantage END))
        FROM episodes WHERE {TRAINING}
        GROUP BY run_id, seed, step, coalesce(group_id, episode_id) ORDER BY seed, run_id, step
    """)
    found: dict[tuple[str | None, Seed], dict[int | None, list[Group]]] = defaultdict(dict)
    for run_id, seed, step, episodes in iter(cursor.fetchone, None):
        if members := [(shown[name], value) for name, value in episodes if name in shown]:
            group = _group(members, is_rewarded=run_id not in unrewarded)
            found[run_id, seed].setdefault(step, []).append(group)
    runs = []
    for arm in read_arms(record):
        for run_id, seed in (run for run in found if run[0] in arm.runs):
            steps = {
                step: groups
                for member in arm.ancestry(run_id)
                for step, groups in found.get((member, seed), {}).items()
                if arm.used(member, "train", step)
            }
            runs.append(Run(arm.name, seed, run_id, steps))
    return runs


def measure(groups: Sequence[Group], confidence: float) -> Row:
    episodes, matches = sum(g.episodes for g in groups), sum(g.matches for g in groups)
    counts = {"episodes": episodes, "matches": matches, "share": matches / episodes}
    return counts | pay([group.gap for group in groups if group.gap], confidence)


def step_rows(runs: Sequence[Run], confidence: float) -> list[Row]:
    return [
        {"arm": run.arm, "seed": run.seed, "run_id": run.run_id, "step": step}
        | measure(groups, confidence)
        for run in runs
        for step, groups in run.steps.items()
    ]
