"""With a reward of the user's own, a worked example is validated and taught as it was written."""

import asyncio
import json
from pathlib import Path

import pytest
from support.episodes import Broken
from support.maths import write_rows
from support.own_code import write_module
from support.projects import rows, run_here

from rollbook.config.grading import GradingConfig
from rollbook.environments.grader import TaskGrader
from rollbook.tasks.pool import read_tasks
from rollbook.tasks.validation import validate

STRICT = """
import json

def same(task, submission):
    return json.loads(submission.response or "0") == json.loads(task.spec.answer)
"""
PEOPLE = [{"question": f"Ben is {age}.", "answer": json.dumps({"age": age})} for age in range(4)]
REPLIES = "SELECT messages->>'$[#-1].content' AS reply FROM episodes ORDER BY ALL"


@pytest.mark.parametrize(
    "settings",
    [
        ["grading.reward=judge:same"],
        ["grading.reward=judge:same", "tasks.validation=none"],
        ["tasks.path=null", "+tasks.mix.a={path:people.jsonl,reward:'judge:same'}"],
        ["tasks.validation=none"],
    ],
)
def test_only_the_built_in_grader_gets_a_closing_line(toy, settings):
    write_module(STRICT, "judge")
    written = [f'{{\n"age": {age}}}' for age in range(4)]
    solved = [
        row | {"solution": text.replace("\n", "\r\n")}
        for row, text in zip(PEOPLE, written, strict=True)
    ]
    write_rows(Path("people.jsonl"), solved)
    pool = ["tasks.path=people.jsonl", "tasks.heldout=training", "harness.max_turn_tokens=64"]
    plan = run_here(*pool, "rft.rounds=0", "rft.epochs=1", *settings, until="rft")
    if "judge" not in str(settings):
        written = [f'{text}\n$\\boxed{{{{"age": {n}}}}}$' for n, text in enumerate(written)]
    assert [row["reply"] for row in rows(plan.of("rft")[0].folder, REPLIES)] == written


@pytest.mark.parametrize(
    ("body", "validated"),
    [
        ("submission.response == task.spec.answer", True),
        ('submission.response.startswith("\\\\boxed")', True),
        ("False", False),
    ],
)
def test_with_no_solution_the_answer_is_tried_boxed_and_bare(toy, body, validated):
    write_module(f"def pay(task, submission):\n    return {body}", "judge")
    (task,) = read_tasks(write_rows(Path("people.jsonl"), PEOPLE[:1]))
    verdict = asyncio.run(validate(task, TaskGrader(GradingConfig(reward="judge:pay"), Broken())))
    assert getattr(verdict, "validated", False) == validated
