"""Maths as an environment: one question, one reply."""

from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path

from rollbook.config.grading import GradingConfig
from rollbook.config.tasks import TasksConfig
from rollbook.environments.calls import Reply
from rollbook.environments.math.rows import FORMATS, read_row, without_notes
from rollbook.environments.math.sheet_answers import sheet_answer
from rollbook.environments.protocol import (
    Answer,
    Attempt,
    Budget,
    Environment,
    Headers,
    Reader,
    Trials,
    require_column,
)
from rollbook.files.numerals import read_numeral
from rollbook.files.rows.row import Row, as_text, flat, verbatim
from rollbook.grading.protocol import Grader, Submission
from rollbook.record.task import MathSpec, Task
from rollbook.sandbox.protocol import SandboxProvider


class MathAttempt(Attempt):
    single_turn = True

    async def answer(self, reply: Reply, budget: Budget, *, is_last: bool) -> Answer:
        return Answer(ending="Submitted")


class MathEnvironment(Environment):
    attempt = MathAttempt
    reads = "response"
    grades_quickly = True
    answered_in_text = True

    def headers(self, config: TasksConfig) -> Headers:
        return tuple(FORMATS)

    def reader(self, config: TasksConfig, file: Path | None, *, trusted: bool) -> Reader:
        return partial(read_row, config=config)

    def content(self, task: Task) -> object:
        question = str(task.metadata.get("question") or "")
        return flat(question if question and question in task.statement else task.statement)

    def expectation(self, task: Task) -> Hashable:
        answer = task.spec_as(MathSpec).answer
        numeral = read_numeral(answer)
        return numeral.value if numeral else "".join(answer.split())

    def demonstration(self, task: Task) -> Sequence[str]:
        return [task.spec_as(MathSpec).solution or ""]

    def as_written(self, task: Task) -> Task:
        spec, cell = task.spec_as(MathSpec), task.metadata.get("solution")
        written = isinstance(cell, str) and without_notes(as_text(cell, "solution") or "")
        if not (written and spec.solution and spec.solution.startswith(f"{written}\n")):
            return task
        return task.model_copy(update={"spec": spec.model_copy(update={"solution": written})})

    def grader(self, config: GradingConfig, sandboxes: SandboxProvider) -> Grader:
        from rollbook.environments.math.grader import MathGrader

        return MathGrader(config)

    def trials(self, task: Task) -> Trials:
        spec = task.spec_as(MathSpec)
        reference = spec.solution or f"\\boxed{{{spec.answer}}}"
        bare = None if spec.solution else Submission(response=spec.answer)
        return Trials(Submission(response=reference), Submission(response=""), bare=bare)

    def known_answer(self, task: Task) -> tuple[Hashable, str]:
        return self.expectation(task), f"\\boxed{{{task.spec_as(MathSpec).answer}}}"

    def well_formed(self, task: Task) -> list[Submission]:
        spec = task.spec_as(MathSpec)
        written = self.as_written(task).spec_as(MathSpec).solution
        replies = dict.fromkeys((written, spec.solution, spec.answer, f"\\boxed{{{spec.answer}}}"))
        return [Submission(response=reply) for reply in replies if reply]

    def prediction(self, task: Task, row: Row, config: TasksConfig) -> Submission:
        require_column(row, "response")
        response = verbatim(row, "response")
        if response and row.delimiter:
            number = sheet_answer(response.strip(), row.delimiter, config.decimal_mark)
            response = response.replace(response.strip(), number)
        return Submission(response=response)
