"""Files of submissions, as SWE-bench's harness and the agents that feed it write them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rollbook.config.tasks import TasksConfig
from rollbook.environments.kinds import environment_of
from rollbook.errors import InputError
from rollbook.files.rows.read import read_rows
from rollbook.files.rows.row import InvalidRowError, Row, column_name, own_id
from rollbook.grading.protocol import Submission
from rollbook.record.task import Task

_HEADERS = (("instance_id", "model_patch"), ("instance_id", "response"))


class Prediction(NamedTuple):
    task: Task
    submission: Submission
    position: str
    """Where it is in its file, which tells several for one task apart."""


def read_predictions(path: Path, tasks: Sequence[Task], config: TasksConfig) -> list[Prediction]:
    by_id, found = {task.task_id: task for task in tasks}, []
    for row in _rows(path):
        try:
            found.append(_prediction(row, by_id, config))
        except InvalidRowError as error:
            raise InputError(f"{row.place}: {error}") from error
    if not found:
        raise InputError(f"{path}: it holds no predictions")
    return found


def _rows(path: Path) -> Iterator[Row]:
    for row in read_rows(path, _HEADERS):
        inner = list(row.fields.values())
        # One object, with a prediction under each id.
        if inner and all(map(_has_an_id, inner)):
            yield from (Row.of(row.file, f"entry {n}", item) for n, item in enumerate(inner, 1))
        else:
            yield row


def _has_an_id(item: object) -> bool:
    return isinstance(item, Mapping) and "instance_id" in map(column_name, item)


def _prediction(row: Row, tasks: Mapping[str, Task], config: TasksConfig) -> Prediction:
    if row.fault:
        raise InvalidRowError(row.fault)
    if (task_id := own_id(row)) is None:
        raise InvalidRowError("instance_id is missing or empty")
    if task_id not in tasks:
        raise InvalidRowError(f"no task has the id {task_id!r}")
    task = tasks[task_id]
    return Prediction(task, environment_of(task).prediction(task, row, config), row.position)
