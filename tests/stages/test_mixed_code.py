"""No run, and no comparison, meets two versions of a plug-in unless it is told to, and says so."""

import json
from pathlib import Path

import pytest
from support.plugins import REWARD, new_process, run, states, write
from support.projects import rows
from support.stops import calls, stopped_at

from rollbook.errors import RollbookError
from rollbook.pipeline import code
from rollbook.store.manifest import read_manifest
from rollbook.training import loop

pytestmark = pytest.mark.slow

SMALL = ("rft.enabled=false", "tasks.validation=none", "eval.base=false", "eval.limit=1", REWARD)
SOURCE = """\
import zlib
def reward(task, given):
    return {} + int(open("w.txt").read()) + zlib.crc32(ascii(given).encode()) % 2
"""
EDITS = {
    "marks:reward": lambda: write("marks.py", SOURCE.format(10)),
    "w.txt": lambda: write("w.txt", "10"),
}
edits = pytest.mark.parametrize("edited", EDITS)


@pytest.fixture(autouse=True)
def _project(toy, monkeypatch):
    put_back()
    with new_process(monkeypatch):
        yield


def put_back():
    write("marks.py", SOURCE.format(0))
    write("w.txt", "0")


def versions(job):
    """For each step, the versions of the reward that paid for it: 0 is the old and 1 the new."""
    query = (
        "SELECT list(DISTINCT floor(reward / 10)) AS v FROM episodes GROUP BY step ORDER BY step"
    )
    return [row["v"] for row in rows(job.folder, query)]


def said_of_code(plan):
    metrics = json.loads((plan.of("analysis")[0].folder / "metrics.json").read_text())
    return [row["message"] for row in metrics["warnings"] if row["code"] == "mixed_code"]


@edits
@pytest.mark.parametrize("mode", ["stop", "keep", "rebuild"])
def test_a_run_is_not_graded_by_a_reward_that_was_edited_while_it_trained(edited, mode):
    settings = (*SMALL, f"on_code_change={mode}")
    with pytest.raises(RollbookError, match=f"{edited}.* has changed since results/train/"):
        run(*settings, before=lambda job: job.stage == "dump" and EDITS[edited]())
    assert not list(Path("results").glob("grade/*/parts"))
    put_back()
    assert said_of_code(run(*settings)) == []


def test_a_file_that_is_edited_between_two_steps_pays_for_none():
    with (
        calls(loop, "learn", lambda _: EDITS["w.txt"]()),
        pytest.raises(RollbookError, match=r"w\.txt, which marks:reward reads, has changed"),
    ):
        run(*SMALL, until="train")
    put_back()
    assert versions(*run(*SMALL, until="train").of("train")) == [[0], [0]]


def test_seeds_that_met_different_rewards_are_not_archived():
    run(*SMALL, "seeds=[0]", until="grade")
    with pytest.raises(RollbookError, match=r"different versions of w\.txt"):
        run(*SMALL, "seeds=[0,1]", before=lambda job: EDITS["w.txt"]())


@edits
def test_keep_does_not_add_a_seed_beside_another_version(edited):
    run(*SMALL)
    EDITS[edited]()
    assert said_of_code(run(*SMALL, "on_code_change=keep")) == []
    with pytest.raises(RollbookError, match=f"{edited}.*would mix its two versions"):
        run(*SMALL, "seeds=[0,1]", "on_code_change=keep")
    (said,) = said_of_code(run(*SMALL, "seeds=[0,1]", "on_code_change=mix"))
    assert said.startswith(f"Different versions of {edited}")


@edits
def test_keep_takes_over_no_step_that_had_another_reward(edited):
    run(*SMALL, until="train")
    EDITS[edited]()
    (job,) = run(*SMALL, "train.steps=3", "on_code_change=keep", until="train").of("train")
    assert versions(job) == [[1], [1], [1]]


@edits
def test_a_stopped_run_goes_on_with_another_reward_only_under_mix(edited):
    with stopped_at(loop, "learn", 2):
        run(*SMALL)
    EDITS[edited]()
    with pytest.raises(RollbookError, match=f"the code has changed: {edited}"):
        run(*SMALL)
    with pytest.raises(RollbookError, match="would mix its two versions"):
        run(*SMALL, "on_code_change=keep")
    plan = run(*SMALL, "on_code_change=mix")
    assert versions(*plan.of("train")) == [[0], [1]]
    (said,) = said_of_code(plan)
    assert "train of main under seed 0, step 1 had other code" in said
    assert edited in said
    put_back()  # Neither version made all of it.
    assert states(*SMALL)["train"][0].state == "stale"


def test_a_run_says_which_steps_had_which_code_however_often_it_is_lengthened(monkeypatch):
    real = code.package_fingerprint

    def release(number):
        monkeypatch.setattr(
            code, "package_fingerprint", lambda name: number if name == "learner" else real(name)
        )

    for number, steps in (("1", 2), ("2", 3), ("3", 4), ("3", 5)):
        release(number)
        settings = (*SMALL, f"train.steps={steps}", "on_code_change=keep")
        plan = run(*settings, until="train" if steps < 5 else "analysis")
    manifest = read_manifest(plan.of("train")[0].manifest_path)
    said = [
        "steps 1 to 2 had other code (rollbook/learner)",
        "step 3 had other code (rollbook/learner)",
    ]
    assert states(*settings)["train"][0].reason == "; ".join(said)
    assert said_of_code(plan) == [f"In train of main under seed 0, {part}." for part in said]
    spans = [(s.first_step, s.last_step, s.code["rollbook/learner"]) for s in manifest.other_code]
    assert (spans, manifest.code["rollbook/learner"]) == ([(1, 2, "1"), (3, 3, "2")], "3")


def test_a_longer_run_depends_on_the_files_that_its_first_steps_read():
    run(*SMALL, "train.steps=3", until="train")
    run(*SMALL, until="train")  # It takes over both steps, and never calls the reward.
    EDITS["w.txt"]()
    assert states(*SMALL)["train"][0].state == "stale"


def test_a_file_that_a_loss_reads_makes_only_training_stale(warm_toy):
    loss = "def loss(t):\n    return -int(open('s.txt').read()) * t.advantages * t.logprobs\n"
    write("aide.py", loss)
    write("s.txt", "1")
    run("algorithm.loss.kind=aide:loss", until="train")
    write("s.txt", "2")
    found = states("algorithm.loss.kind=aide:loss")
    assert found["rft"][0].state == "done"
    assert found["train"][0].reason == "the code has changed: s.txt (read by aide:loss)"
