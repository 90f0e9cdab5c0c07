"""A user's class as an environment: any row is a task, and the class gives it its meaning."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path

from rollbook.config.grading import GradingConfig
from rollbook.config.tasks import TasksConfig
from rollbook.environments.columns import with_columns
from rollbook.environments.custom.attempt import CustomAttempt
from rollbook.environments.custom.definition import Definition
from rollbook.environments.custom.grader import StepsGrader
from rollbook.environments.protocol import Environment, Headers, Reader, SandboxNeed
from rollbook.files.rows.cells import unpacked
from rollbook.files.rows.row import ID_COLUMNS, InvalidRowError, Row, as_text, own_id
from rollbook.grading.protocol import Grader, Submission
from rollbook.record.task import CustomSpec, Task
from rollbook.sandbox.protocol import SandboxProvider

_STATEMENTS = ("prompt", "question")
_FOOTER = re.compile(r"((grand )?totals?|sum):?|```", re.IGNORECASE)


def _demonstration(row: Row) -> tuple[str, ...]:
    replies = unpacked(row.get("demonstration"))
    if isinstance(replies, str):
        replies = replies.strip() or None
    if not isinstance(replies, list | tuple | None):
        raise InvalidRowError('demonstration must be a list of replies, as in ["4", "6"]')
    return tuple(as_text(reply, "a reply of demonstration") or "" for reply in replies or ())


def _refuse_margins(row: Row) -> None:
    """Any row can be a task here, so a sheet's row of units or of totals would pass for one."""
    for names in (ID_COLUMNS, _STATEMENTS):
        if present := [name for name in names if name in row.fields]:
            row.require(*present)
    if _FOOTER.fullmatch(name := own_id(row) or ""):
        raise InvalidRowError(f"{name!r} looks like the sheet's last line, and not a task's id")


def _read(row: Row, environment: str) -> Task:
    if row.delimiter:
        _refuse_margins(row)
    texts = (row.text(name) for name in _STATEMENTS if isinstance(row.get(name), str))
    task = Task(
        task_id="",
        source=environment,
        statement=next(filter(None, texts), ""),
        system=row.text("system"),
        spec=CustomSpec(environment=environment, demonstration=_demonstration(row)),
    )
    return with_columns(task, row)


class CustomEnvironment(Environment):
    attempt = CustomAttempt
    reads = "messages"
    grades_quickly = True
    answered_in_text = True

    def headers(self, config: TasksConfig) -> Headers:
        return [(name,) for name in (*ID_COLUMNS, *_STATEMENTS)] if config.environment else []

    def reader(self, config: TasksConfig, file: Path | None, *, trusted: bool) -> Reader:
        return lambda row: _read(row, config.environment) if config.environment else None

    def content(self, task: Task) -> object:
        """Any column may matter to the class, the id too."""
        return [task.statement, task.metadata or task.task_id]

    def expectation(self, task: Task) -> Hashable:
        return None

    def likenesses(self, task: Task) -> list[str]:
        return [f"overlap {key}"] if (key := task.metadata.get("overlap_key")) else []

    def known_answer(self, task: Task) -> tuple[Hashable, str] | None:
        given, turns = task.metadata.get("answer"), self.demonstration(task)
        answer = turns[-1] if given in (None, "") and turns else given
        return None if answer in (None, "") else (str(answer), str(answer))

    def sandbox_need(self, task: Task) -> SandboxNeed | None:
        if (spec := Definition(task).sandbox) is None:
            return None
        return SandboxNeed((task.source, spec.image is None), repr(spec), lambda: spec)

    def demonstration(self, task: Task) -> Sequence[str]:
        return task.spec_as(CustomSpec).demonstration

    def grader(self, config: GradingConfig, sandboxes: SandboxProvider) -> Grader:
        return StepsGrader(config.weights)

    def prediction(self, task: Task, row: Row, config: TasksConfig) -> Submission:
        raise InvalidRowError(
            f'task "{task.task_id}" is played turn by turn in {task.source}, so one response '
            "cannot stand for an episode"
        )
