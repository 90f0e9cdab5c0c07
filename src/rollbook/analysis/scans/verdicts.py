"""This module sums a behaviour up for each arm: whether it is paid, and whether it is rising."""

from collections.abc import Sequence
from itertools import groupby

from rollbook.analysis.experiment import Row
from rollbook.analysis.scans.curves import Group, Run, measure
from rollbook.analysis.statistics.pay import rise


def _ends(runs: Sequence[Run]) -> tuple[list[Group], list[Group]]:
    """Return the groups of the first quarter of each run's steps, and those of the last."""
    early: list[Group] = []
    late: list[Group] = []
    for run in runs:
        if len(steps := [groups for step, groups in run.steps.items() if step is not None]) > 1:
            quarter = max(1, len(steps) // 4)
            early += (group for groups in steps[:quarter] for group in groups)
            late += (group for groups in steps[-quarter:] for group in groups)
    return early, late


def _sign(low: float | None, high: float | None, above: str, below: str) -> str:
    if low is None or high is None:
        return "unknown"
    return above if low > 0 else below if high < 0 else "unclear"


def _summary(runs: Sequence[Run], confidence: float) -> Row:
    every = [group for run in runs for groups in run.steps.values() for group in groups]
    row = measure(every, confidence)
    pay = _sign(row["low"], row["high"], "paid", "penalised")
    ends = _ends(runs)
    early, late = (measure(groups, confidence)["share"] if groups else None for groups in ends)
    before, after = ([g.matches / g.episodes for g in groups] for groups in ends)
    low, high = rise(before, after, confidence)
    return row | {
        "pay": pay if any(group.is_rewarded for group in every) else "unmeasured",
        "early_share": early,
        "late_share": late,
        "trend": _sign(low, high, "rising", "falling"),
    }


def summaries(runs: Sequence[Run], confidence: float) -> list[Row]:
    """Return a row for each arm, over all the steps of all its runs."""
    return [
        {"arm": arm} | _summary(list(own), confidence)
        for arm, own in groupby(runs, lambda run: run.arm)
    ]


def pay_text(row: Row) -> str:
    if row["advantage"] is None:
        return "n/a"
    bounds = "" if row["low"] is None else f" [{row['low']:+.3g}, {row['high']:+.3g}]"
    return f"{row['advantage']:+.3g}{bounds}"


def verdict_text(row: Row) -> str:
    if not row["matches"]:
        return "never seen"
    pay = {
        "unclear": "no clear pay",
        "unknown": "too few groups to tell its pay",
        "unmeasured": "a teacher's pay is not measured",
    }
    trend = f", {row['trend']}" if row["trend"] in ("rising", "falling") else ""
    return f"{pay.get(row['pay'], row['pay'])}{trend}"
