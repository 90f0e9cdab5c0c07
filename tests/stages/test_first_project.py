"""What a newcomer's pool and reward run into, and what they are told."""

import sys
from pathlib import Path

import pytest
from support.maths import sums, write_rows
from support.projects import rows, run_here
from support.stops import warnings

from rollbook.errors import InputError, RollbookError
from rollbook.pipeline import code
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.state import assess, refuse_obstacles

OWN = "grading.reward=marks:reward"


@pytest.fixture(autouse=True)
def _six_questions(toy, monkeypatch):
    write_rows(Path("pool.jsonl"), sums(6))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(code, "_plugin_fingerprint", code.plugin_fingerprint)  # As a new process.
    yield
    sys.modules.pop("marks", None)


def write_reward(expression):
    Path("marks.py").write_text(f"def reward(task, given):\n    return {expression}\n")


def test_math_on_a_few_bare_questions_says_why_it_learns_nothing():
    settings = ["experiment=math", "tasks.path=pool.jsonl", "model.name=model", "arms=[M5]"]
    settings += ["harness.max_turn_tokens=2", "algorithm.dynamic_sampling.max_draws_factor=1"]
    with warnings() as said, pytest.raises(RollbookError, match=r"no group to train.*easier tasks"):
        run_here(*settings)
    assert len(said) == 3
    assert "too few for tasks.heldout_size=32, so 3 are held out" in said[0]
    assert "the pool has only 0 that fit" in said[1]
    assert "no task has a demonstration" in said[2]


def test_a_reward_that_refuses_every_reference_is_told_what_it_was_given():
    write_reward("given.response == 'It is ' + task.spec.answer")
    with pytest.raises(InputError, match=r"the reply \d or \\boxed\{\d\}.*tasks\.validation=none"):
        run_here(OWN, until="tasks")
    run_here(OWN, "tasks.validation=none", until="tasks")
    assert len(rows("results/tasks", "FROM tasks")) == 6


def test_tasks_that_validation_sets_aside_get_a_warning():
    write_reward("bool(given.response) and task.spec.answer != '2'")
    with warnings() as said:
        run_here(OWN, "tasks.heldout_size=3", until="tasks")
    (line,) = said
    assert line.startswith("validation set 1 tasks aside")
    assert "\\boxed{2}" in line


def test_a_cut_reply_scores_nothing_under_a_reward_that_cannot_take_it():
    write_reward("task.spec.answer in given.response")
    settings = ["tasks.heldout_size=3", "harness.max_turn_tokens=1", "rft.enabled=false"]
    settings += ["train.steps=1", "algorithm.dynamic_sampling.enabled=false"]
    (job,) = run_here(OWN, *settings, until="train").of("train")
    found = rows(job.folder, "SELECT DISTINCT resolved, reward, fate FROM episodes WHERE truncated")
    assert [(row["resolved"], row["reward"]) for row in found] == [(False, 0)]
    assert found[0]["fate"] != "excluded"


def test_a_reward_that_was_not_committed_is_missed_and_not_called_changed():
    write_reward("bool(given.response)")
    run_here(OWN, until="tasks")
    Path("marks.py").unlink()
    plan = make_plan(["experiment=toy", OWN])
    with pytest.raises(RollbookError, match="the module of marks:reward is not here; put it back"):
        refuse_obstacles(plan.of("tasks"), assess(plan))
