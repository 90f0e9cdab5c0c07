"""An arm that starts from a step of another."""

from pathlib import Path

import pytest
from support.projects import rows, run_here
from support.stops import LAG, calls, digest, forget, stopped_at

from rollbook.errors import InputError
from rollbook.learner.protocol import DivergedError
from rollbook.pipeline.plan import make_plan
from rollbook.rollout.rollouts import Rollouts
from rollbook.store.manifest import read_manifest
from rollbook.training import loop
from rollbook.training.state import TrainState

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_toy")]

BOTH = ["arms=[main,late]", "train.steps=4"]


def write_arm(name="late", fork="{arm: main, step: 2}", more="", sections=""):
    Path("conf/arm").mkdir(exist_ok=True)
    text = f"# @package _global_\ntrain: {{fork: {fork}, {more}}}\n{sections}"
    Path(f"conf/arm/{name}.yaml").write_text(text)


def trained(*overrides, until="train"):
    return {job.arm: job for job in run_here(*overrides, until=until).of("train")}


def hashes(job):
    return {row["step"]: row["weights_sha256"] for row in rows(job.folder, "FROM steps")}


@pytest.mark.parametrize("lag", [0, 1])
def test_a_fork_that_changes_nothing_is_its_parent(lag):
    write_arm()
    with calls(Rollouts, "_play") as plays:
        jobs = trained(*BOTH, f"{LAG}={lag}")
    assert hashes(jobs["late"]) == {step: hashes(jobs["main"])[step] for step in (3, 4)}
    assert {s.step for _, _, s in plays if s.run_id == jobs["late"].run_id} == {3, 4}
    assert len(plays) == len({slot.episode_id for _, _, slot in plays})


def test_a_fork_meets_its_parents_batch_and_goes_its_own_way_from_there():
    write_arm(more="lr: 0.0001")
    plan = run_here(*BOTH)
    query = """SELECT task_id, token_ids, learner_logprobs FROM episodes JOIN segments
        USING (episode_id) WHERE split = 'train' AND step = 3 AND arm = '{}' ORDER BY episode_id"""
    archive = plan.of("archive")[0].folder
    assert rows(archive, query.format("late")) == rows(archive, query.format("main")) != []
    jobs = {job.arm: job for job in plan.of("train")}
    assert hashes(jobs["late"])[3] != hashes(jobs["main"])[3]
    assert rows(archive, "SELECT arm, parent_run_id, fork_step FROM runs WHERE fork_step > 0") == [
        {"arm": "late", "parent_run_id": jobs["main"].run_id, "fork_step": 2}
    ]


def test_a_stopped_fork_resumes_to_the_same_bits_whatever_state_is_left():
    write_arm(more="sampling: {temperature: 0.7}")
    settings = [*BOTH, f"{LAG}=1", "train.steps=5", "train.checkpoint.interval=1"]
    expected = digest((jobs := trained(*settings))["late"])
    forget(jobs["late"])
    with stopped_at(loop, "learn", 5 + 2):
        trained(*settings)
    with calls(TrainState, "replay") as replays:
        assert digest(trained(*settings)["late"]) == expected
    assert len(replays) == 1


def test_a_forks_key_does_not_depend_on_how_far_its_parent_goes():
    def key(steps):
        Path("conf/arm/first.yaml").write_text(f"# @package _global_\ntrain: {{steps: {steps}}}")
        jobs = make_plan(["experiment=toy", "arms=[late,first]"]).of("train")
        return next(job.key for job in jobs if job.arm == "late")

    write_arm(fork="{arm: first, step: 2}", more="steps: 4")
    assert key(2) == key(3) == key(9)


def test_a_fork_from_a_step_that_its_parent_never_reached_is_a_result(monkeypatch):
    def diverge(*_):
        raise DivergedError("the loss is nan")

    write_arm()
    monkeypatch.setattr(loop, "learn", diverge)
    manifest = read_manifest(trained(*BOTH, until="analysis")["late"].manifest_path)
    assert manifest.status == "diverged"
    assert manifest.detail.startswith("main diverged by step 2")


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"fork": "{arm: mian, step: 1}"}, "no other arm is called mian"),
        ({"fork": "{arm: late, step: 1}"}, "no other arm is called late"),
        ({"fork": "{arm: main, step: 3}", "more": "steps: 4"}, "takes steps 1 to 2, not 3"),
        ({"fork": "{arm: main, step: 2}"}, "leaves the fork none of steps=2"),
        ({"more": "steps: 4, lora: {rank: 2}"}, "train.lora must be as in main"),
        ({"more": "steps: 4", "sections": "seeds: [1]"}, "main has no run with seed 1"),
    ],
)
def test_a_fork_that_cannot_be_is_refused(arm, message):
    write_arm(**arm)
    with pytest.raises(InputError, match=message):
        make_plan(["experiment=toy", "arms=[main,late]"])
