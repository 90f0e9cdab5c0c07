"""A lengthened run takes over the evaluations of the checkpoints that it shares."""

import shutil
from pathlib import Path

import pytest
from support.projects import run_here
from support.stops import calls, digest, flip_a_bit

from rollbook.pipeline.state import assess
from rollbook.stages import dump, grade

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_toy")]

EACH_STEP = ("eval.interval=1", "eval.base=false", "eval.skip_first_step=true")


def evaluate(steps, *settings):
    """The plan, and the checkpoints that were rolled out and that were graded."""
    with calls(dump, "_dump") as dumped, calls(grade, "_grade") as graded:
        plan = run_here(*EACH_STEP, f"train.steps={steps}", *settings, until="grade")
    return plan, *([call[0].job.checkpoint for call in seen] for seen in (dumped, graded))


def test_old_checkpoints_are_not_evaluated_again_and_the_result_is_as_if_they_were():
    evaluate(2)
    plan, dumped, graded = evaluate(3)
    assert dumped == graded == ["step-3"]
    assert {assess(plan)[job.key].state for job in plan.until("grade")} == {"done"}
    copied = [digest(job) for job in plan.until("grade")]
    for stage in ("dump", "grade"):
        shutil.rmtree(Path("results", stage))
    plan, dumped, _ = evaluate(3)
    assert len(dumped) == 3
    assert [digest(job) for job in plan.until("grade")] == copied


def test_an_evaluation_that_is_damaged_or_has_other_settings_is_not_taken():
    (old,) = evaluate(1)[0].of("grade")
    flip_a_bit(old.folder / "parts/000001/grades.parquet")
    assert evaluate(2)[1:] == (["step-2"], ["step-1", "step-2"])
    assert evaluate(1, "train.max_empty_steps=9", "eval.samples=1")[1] == ["step-1"]


def test_an_evaluation_of_other_weights_is_not_taken(monkeypatch):
    (short,) = evaluate(1)[0].of("train")
    # The same settings go another way, as they may on other hardware.
    shutil.rmtree(short.state_folder)
    monkeypatch.setattr("rollbook.pipeline.running.adoption.adopt_steps", lambda *_: None)
    monkeypatch.setattr("rollbook.training.loop.learning_rate", lambda *_: 0.001)
    assert evaluate(2)[1] == ["step-1", "step-2"]


def test_a_grade_that_was_taken_over_goes_stale_with_what_its_reward_read():
    Path("wanted.txt").write_text("#### 1")
    Path("reads_wanted.py").write_text(
        "def reward(task, given):\n"
        "    wanted = open('wanted.txt').read() if task.suite else '#### 1'\n"
        "    return given.response == wanted\n"
    )
    settings = ["grading.reward=reads_wanted:reward", "tasks.validation=none", "rft.enabled=false"]
    evaluate(1, *settings)
    plan, _, graded = evaluate(2, *settings)
    assert graded == ["step-2"]
    Path("wanted.txt").write_text("#### 2")
    assert [assess(plan)[job.key].state for job in plan.of("grade")] == ["stale"] * 2
