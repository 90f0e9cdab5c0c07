"""What the commands that grade have in common."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rollbook.cli.output import print_table
from rollbook.config.compose import compose
from rollbook.config.overrides import with_params
from rollbook.config.schema import Config
from rollbook.errors import InputError
from rollbook.record.episode import Grade


def add_tasks(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument(
        "--tasks", required=required, metavar="FILE", help="a file of tasks, or a hub data set"
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="such as grading.test_timeout=1800"
    )


def agreed_config(args: argparse.Namespace, *sections: str) -> Config:
    """The first arm's, if all the arms agree in these sections."""
    first, *others = compose(with_params(args.overrides)).arms.values()
    for name in sections:
        if any(getattr(arm, name) != getattr(first, name) for arm in others):
            raise InputError(f"the arms differ in {name}; choose one, as in arms=[NAME]")
    rewards = [
        {n: (s.reward, s.reward_options) for n, s in arm.tasks.mix.items() if s.reward}
        for arm in (first, *others)
    ]
    if any(found != rewards[0] for found in rewards):
        raise InputError("the arms differ in a source's reward; choose one, as in arms=[NAME]")
    return first


def _cells(grade: dict[str, Any]) -> dict[str, object]:
    def share(kind: str) -> str | None:
        passed = grade[f"{kind}_passed"]
        return None if passed is None else f"{passed}/{grade[f'{kind}_total']}"

    return {
        "task": grade["instance_id"],
        "resolved": grade["resolved"],
        "reward": grade["score"],
        "parts": " ".join(f"{n}={part:g}" for n, part in (grade["parts"] or {}).items()) or None,
        "fail-to-pass": share("f2p"),
        "pass-to-pass": share("p2p"),
        "flags": " ".join(grade["flags"]) or None,
        "error": grade["error"],
        "prediction": grade.get("prediction"),
    }


def print_grades(grades: Sequence[dict[str, object]]) -> None:
    """Print a row for each, without the columns that these graders leave empty."""
    rows = [*map(_cells, grades)]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    print_table(columns, [[row[name] for name in columns] for row in rows])


def grade_object(task_id: str, grade: Grade) -> dict[str, object]:
    """A grade as commands print it. The rate of no tests, or of tests not run, is unknown."""

    def rate(passed: int | None, total: int | None) -> float | None:
        return passed / total if passed is not None and total else None

    return {
        "instance_id": task_id,
        **asdict(grade),
        "reward": grade.reward,
        "fail_to_pass_rate": rate(grade.f2p_passed, grade.f2p_total),
        "pass_to_pass_rate": rate(grade.p2p_passed, grade.p2p_total),
    }
