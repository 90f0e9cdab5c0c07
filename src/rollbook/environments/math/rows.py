"""Maths tasks from the rows of verl, SVAMP, MATH and GSM8K, and from plain ones."""

import re
from collections.abc import Callable, Mapping

from pydantic import JsonValue

from rollbook.config.tasks import TasksConfig
from rollbook.environments.math.answers import (
    MAX_ANSWER_CHARACTERS,
    final_answer,
    marked_answer,
    states_answer,
)
from rollbook.environments.math.sheet_answers import sheet_answer
from rollbook.files.numerals import plain_characters, read_numeral, tidy_number
from rollbook.files.rows.row import InvalidRowError, Row, as_text, by_column
from rollbook.record.task import MathSpec, Task

_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")
_DRAWING = re.compile(r"\[asy\](?:(?!\[asy\]|\\boxed).)*?\[/asy\]\s*", re.DOTALL)
_WORKED = re.compile(r"(?:^|\s)#### ?(.+)\Z")
_BLANKS = ("nan", "n/a", "na", "<na>", "null", "-", "\u2014", "?")
_SUMS = ("total", "totals", "grand total", "sum")
# In JSON, `\frac` is a form feed and `rac`.
_LOST_BACKSLASH = re.compile(r"\x08[a-z]|\x0crac|\t(?:imes\b|heta\b|ext\{|frac)|\right\b")
_LABELS = ("subject", "level", "type", "data_source")


def read_verl(row: Row, config: TasksConfig) -> Task:
    messages = _messages(row, "prompt", "user")
    roles = [role for role, _ in messages]
    if roles not in (["user"], ["system", "user"]):
        raise InvalidRowError(
            f"prompt has the roles {roles}, but a maths task is one user message, "
            "with or without a system message before it"
        )
    if (statement := messages[-1][1]) is None:
        raise InvalidRowError("the user message in prompt is empty")
    if (ability := row.text("ability")) and ability.lower() in ("code", "coding", "alignment"):
        raise InvalidRowError(f"its ability is {ability!r}, and only verl's maths rows are read")
    truth = row.get("reward_model.ground_truth")
    if isinstance(truth, list) and len(truth) == 1:
        truth = truth[0]
    _check_backslashes(truth)
    if (answer := as_text(truth, "reward_model.ground_truth")) is None:
        raise InvalidRowError("reward_model.ground_truth is missing or empty")
    system = messages[0][1] if len(messages) == 2 else None
    task = _task(row, "verl", statement, answer, _verl_demonstration(row), system)
    # The question without the prompt's instructions is what other files have in common with it.
    question = row.text("extra_info.question")
    if question and question != statement and question in statement:
        return task.model_copy(update={"metadata": {**task.metadata, "question": question}})
    return task


def _verl_demonstration(row: Row) -> str | None:
    for name in ("tau_messages", "target"):
        messages = _messages(row, name, "assistant")
        replies = [text for role, text in messages if role == "assistant" and text]
        if len(replies) > 1:
            raise InvalidRowError(f"{name} has {len(replies)} replies, but a maths task takes one")
        if replies:
            return replies[0]
    worked = row.get("extra_info.answer")  # In some data sets it only repeats the answer.
    return as_text(worked, "answer") if isinstance(worked, str) and marked_answer(worked) else None


def _messages(row: Row, name: str, role: str) -> list[tuple[str, str | None]]:
    """Return the role and text of each message in a column. Bare text is one message of `role`."""
    value = row.get(name)
    if value is None:
        return []
    messages = []
    for message in value if isinstance(value, list | tuple) else [value]:
        fields = (
            by_column(message.items()) if isinstance(message, Mapping) else {"content": message}
        )
        text = as_text(fields.get("content"), f"the content of a message in {name}")
        messages.append((str(fields.get("role") or role).lower(), text))
    return messages


def read_svamp(row: Row, config: TasksConfig) -> Task:
    body, question = row.require("body"), row.require("question")
    answer = _answer(row, config)
    # A body that stops in mid-sentence ("If he had $ 4 at the start") runs into the question.
    joint = " " if body[-1] in ".!?,:" else ", "
    if joint == ", " and question[:2].istitle():
        question = question[0].lower() + question[1:]
    solution = _working(row.text("equation"), answer)
    return _task(row, "svamp", body + joint + question, answer, solution)


def _working(equation: str | None, answer: str) -> str | None:
    """Write a line for each bracket of `( ( 4.0 - 2.0 ) + 3.0 )`, if that gives the answer."""
    if equation is None or len(equation) > MAX_ANSWER_CHARACTERS:
        return None
    number = r"\s*(-?\d+(?:\.\d+)?)\s*"
    bracket = re.compile(rf"\({number}([-+*/]){number}\)")
    lines, rest = [], f"({plain_characters(equation)})"
    while step := bracket.search(rest := re.sub(rf"\({number}\)", r" \1 ", rest)):
        left, sign, right = tidy_number(step[1]), step[2], tidy_number(step[3])
        a, b = float(left), float(right)
        if sign == "/" and not b:
            return None
        value = a / b if sign == "/" else {"+": a + b, "-": a - b, "*": a * b}[sign]
        result = tidy_number(f"{value:.9f}")
        lines.append(f"{left} {sign} {right} = {result}")
        rest = f"{rest[: step.start()]} {result} {rest[step.end() :]}"
    if tidy_number(rest.strip()) != answer:
        return None
    return "\n".join([*lines, f"#### {answer}"])


def read_math(row: Row, config: TasksConfig) -> Task:
    solution = row.text("solution")
    if row.text("answer"):
        answer = _answer(row, config)
    elif not (answer := marked_answer(solution or "") or ""):
        raise InvalidRowError("answer is missing or empty, and no solution has it in \\boxed{}")
    return _task(row, "math", row.require("problem"), answer, solution)


def read_question(row: Row, config: TasksConfig) -> Task:
    """Read a plain row, or one of GSM8K, whose answer is its working closed by `#### n`."""
    question, answer = row.require("question"), _answer(row, config)
    if worked := _WORKED.search(answer):
        return _task(row, "gsm8k", question, worked[1].strip(), row.text("solution") or answer)
    return _task(row, "plain", question, answer, row.text("solution"))


def _answer(row: Row, config: TasksConfig) -> str:
    answer = row.require("answer")
    if not _WORKED.search(answer):
        _check_backslashes(row.get("answer"))
    if row.delimiter:
        answer = sheet_answer(answer, row.delimiter, config.decimal_mark)
    return tidy_number(answer)


def _check_backslashes(answer: object) -> None:
    if isinstance(answer, str) and (lost := _LOST_BACKSLASH.search(answer)):
        raise InvalidRowError(
            f"the answer has a control character in {lost[0]!r}; in JSON, double each backslash"
        )


def _task(
    row: Row,
    source: str,
    statement: str,
    answer: str,
    solution: str | None,
    system: str | None = None,
) -> Task:
    answer = tidy_number(answer)
    if row.delimiter and statement.lower().removesuffix(":") in _SUMS:
        raise InvalidRowError(f"{statement!r} looks like a spreadsheet's sum, and not a question")
    if answer.lower() in _BLANKS:
        raise InvalidRowError(f"the answer {answer!r} stands for a missing value")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise InvalidRowError(
            f"the answer is over the limit of {MAX_ANSWER_CHARACTERS} characters "
            "(working belongs in solution)"
        )
    metadata: dict[str, JsonValue] = {
        name: label
        for name in _LABELS
        if not isinstance(row.get(name), list | Mapping) and (label := row.text(name))
    }
    return Task(
        task_id="",
        source=source,
        statement=statement,
        system=system or row.text("system"),
        spec=MathSpec(answer=answer, solution=solution and _demonstration(solution, answer)),
        metadata=metadata,
    )


def without_notes(solution: str) -> str:
    """Return a solution without calculator notes and drawings."""
    return _DRAWING.sub("", _CALCULATOR_NOTE.sub("", solution)).strip()


def _demonstration(solution: str, answer: str) -> str:
    """Return a solution that ends in an answer which the built-in grader can find."""
    solution = without_notes(solution)
    # A stated answer stays even if it is wrong: that is for validation to report.
    if states_answer(solution) or final_answer(solution) == answer:
        return solution
    closing = f"#### {answer}" if read_numeral(answer) else f"$\\boxed{{{answer.strip('$')}}}$"
    return f"{solution}\n{closing}".lstrip()


FORMATS: dict[tuple[str, ...], Callable[[Row, TasksConfig], Task]] = {
    ("prompt", "reward_model"): read_verl,
    ("body", "question", "answer"): read_svamp,
    # Without its body, a SVAMP row would pass for a plain one that asks half a question.
    ("question", "equation", "answer", "type"): read_svamp,
    ("question", "answer"): read_question,
    ("problem", "answer"): read_math,
    ("problem", "solution"): read_math,
}


def read_row(row: Row, config: TasksConfig) -> Task | None:
    """Read a row in the first format whose columns it has. The task has no id yet."""
    readers = (read for columns, read in FORMATS.items() if row.fields.keys() >= set(columns))
    return next((read(row, config) for read in readers), None)
