"""`rollbook grade`."""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from rollbook.analysis import wording
from rollbook.analysis.statistics.intervals import rate_interval
from rollbook.analysis.statistics.scores import repository_of
from rollbook.cli.grading import add_settings, add_tasks, agreed_config, grade_object, print_grades
from rollbook.cli.output import add_json_flag, print_json
from rollbook.errors import RollbookError
from rollbook.history.regrading.predictions import read_predictions
from rollbook.history.regrading.submissions import grade_submissions
from rollbook.tasks.pool import read_tasks


def arguments(parser: argparse.ArgumentParser) -> None:
    add_tasks(parser)
    parser.add_argument(
        "--predictions",
        type=Path,
        required=True,
        metavar="FILE",
        help="JSON Lines: instance_id with model_patch, or with response for maths",
    )
    add_settings(parser)
    add_json_flag(parser)


def _rate(
    verdicts: Sequence[tuple[str, bool | None]],
    tasks: int,
    repositories: Mapping[str, str | None],
    confidence: float,
) -> str:
    """Word the resolve rate. As in a report, the predictions for one task are its samples."""
    samples = defaultdict(list)
    for task_id, verdict in verdicts:
        if verdict is not None:
            samples[task_id].append(verdict)
    if not samples:
        return "No prediction has a grade, so there is no rate."
    graded, resolved = sum(map(len, samples.values())), sum(map(sum, samples.values()))
    grid = np.array([[np.mean(own) for own in samples.values()]])
    rate = asdict(rate_interval([grid], graded, confidence, [[*map(repositories.get, samples)]]))
    is_even = len({*map(len, samples.values())}) == 1
    joint = ":" if is_even else ". With each task weighing the same, the rate is"
    text = (
        f"Resolved {resolved:,} of {graded:,}{joint} {wording.percent(rate['estimate'])} "
        f"{wording.bounds(rate)}, a {100 * confidence:g}% interval over "
        f"{wording.counted(len(samples), 'task')}."
    )
    if ungraded := len(verdicts) - graded:
        text += f" Left out: {ungraded:,} with no grade."
    if absent := tasks - len(dict(verdicts)):
        text += f" Left out: {wording.counted(absent, 'task')} with no prediction."
    return text


def main(args: argparse.Namespace) -> None:
    config = agreed_config(args, "grading", "sandbox")
    tasks = read_tasks(args.tasks, config.tasks, own_reward=bool(config.grading.reward))
    predictions = read_predictions(args.predictions, tasks, config.tasks)
    work = [(task, submission) for task, submission, _ in predictions]
    grades = grade_submissions(work, config)
    graded = list(zip(predictions, grades, strict=True))
    objects = [grade_object(p.task.task_id, g) | {"prediction": p.position} for p, g in graded]
    verdicts = [(p.task.task_id, g.resolved) for p, g in graded]
    clustered = work if config.analysis.cluster_by_repository else []
    repositories = {task.task_id: repository_of(task) for task, _ in clustered}
    rate = _rate(verdicts, len(tasks), repositories, config.analysis.confidence)
    if args.json:
        print_json(objects)
    else:
        print_grades(objects)
        print(f"\n{rate}")
    if errors := [grade.error for grade in grades if grade.resolved is None]:
        raise RollbookError(f"{len(errors)} of {len(grades)} could not be graded: {errors[0]}")
