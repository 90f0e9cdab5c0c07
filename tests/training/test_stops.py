"""What stops a run, what is only its result, and what is left out of training."""

import json
import math
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.maths import write_rows
from support.projects import rows, run_here
from support.stops import LAG, train, warnings

from rollbook.errors import InputError, RollbookError
from rollbook.history.replay import replay
from rollbook.history.runs import select
from rollbook.model.hashing import checkpoint_sha256
from rollbook.rollout.schedules.base import Schedule
from rollbook.store.manifest import read_manifest

pytestmark = pytest.mark.slow

FROM_RFT = ["rft.enabled=false", "model.name=start"]
REWARD = """\
import os
def reward(task, given):
    if task.statement.startswith("rare") and task.split in {splits}:
        os.stat("licence")
    return given.response == "#### 1"
"""


@pytest.fixture(autouse=True)
def start(warm_toy):
    Path("start").symlink_to(next(Path("results/rft").glob("*/checkpoints/rft")))


def questions(prefix, count, padding=""):
    return [
        {"question": f"{prefix}{n} mod 3?", "answer": n % 3, "solution": f"{padding}#### {n % 3}"}
        for n in range(count)
    ]


def failing_source(module, *splits):
    """A mix of which a quarter is a source that the reward raises on, until `licence` exists."""
    Path(f"{module}.py").write_text(REWARD.format(splits=splits))
    write_rows(Path("rare.jsonl"), questions("rare ", 40))
    mix = "{common:{path:pool.jsonl,weight:3},rare:{path:rare.jsonl,weight:1}}"
    settings = ["tasks.path=null", f"tasks.mix={mix}", "tasks.validation=none"]
    settings += ["algorithm.dynamic_sampling.enabled=false", "train.max_empty_steps=9"]
    return [*FROM_RFT, *settings, f"grading.reward={module}:reward", "on_code_change=keep"]


RARE = r'source "rare": (\d+) of its \1 episodes .*licence'


def test_a_small_source_that_keeps_failing_stops_training_until_it_is_mended():
    settings = [*failing_source("in_training", "train"), "train.steps=4"]
    with pytest.raises(RollbookError, match=f"step 2: {RARE}.*same command goes on"):
        train(*settings)
    Path("licence").touch()
    query = "SELECT DISTINCT step FROM episodes WHERE fate = 'excluded' ORDER BY 1"
    assert rows(train(*settings).folder, query) == [{"step": 1}, {"step": 2}]


def test_a_run_whose_source_never_worked_does_not_end_complete_however_often_it_is_run():
    settings = [*failing_source("to_the_end", "train"), "train.steps=1", "train.groups_per_step=8"]
    for _ in range(2):
        with pytest.raises(RollbookError, match=f"{RARE}.*last step"):
            train(*settings)


def test_a_source_that_has_worked_gets_the_runs_patience(monkeypatch):
    settings = [*failing_source("later", "train"), "train.steps=6", "train.patience=3"]
    Path("licence").touch()
    load = Schedule._load

    async def lose_licence(self, policy):
        if policy.version == 1:
            Path("licence").unlink()
        return await load(self, policy)

    monkeypatch.setattr(Schedule, "_load", lose_licence)
    with pytest.raises(RollbookError, match=f"step 4: {RARE}"):
        train(*settings)


def test_a_small_source_that_keeps_failing_stops_rft():
    settings = [*failing_source("in_rft", "train"), "rft.enabled=true", "rft.demonstrations=0"]
    settings += ["rft.tasks_per_round=24", "rft.samples=2", "rft.epochs=1"]
    with pytest.raises(RollbookError, match=f"rft round 1: {RARE}"):
        run_here(*settings, until="rft")
    Path("licence").touch()
    (job,) = run_here(*settings, until="rft").of("rft")
    assert not rows(job.folder, "FROM episodes WHERE reward IS NULL")


def test_a_small_source_that_keeps_failing_stops_an_evaluation():
    settings = [*failing_source("in_eval", "heldout"), "tasks.heldout_size=24", "train.steps=1"]
    settings += ["eval.base=false"]
    with pytest.raises(RollbookError, match=f'suite "heldout", {RARE}'):
        run_here(*settings, until="grade")
    Path("licence").touch()
    (job,) = run_here(*settings, until="grade").of("grade")
    assert rows(job.folder, "SELECT count(reward) n FROM episodes") == [{"n": 48}]


def test_an_arm_whose_logits_are_not_finite_has_diverged_and_the_other_gets_its_report():
    plan = run_here("train.lr=0.002,1e30", "eval.base=false", "eval.skip_first_step=true")
    sound, lost = (read_manifest(job.manifest_path) for job in plan.of("train"))
    assert (sound.status, lost.status) == ("complete", "diverged")
    assert "logits are not finite after step 1" in lost.detail
    assert_only_the_second_arm_diverged(plan)


def test_an_arm_whose_last_checkpoint_cannot_be_sampled_has_diverged():
    plan = run_here("train.lr=0.002,1e30", "train.steps=1", "eval.base=false")
    assert read_manifest(plan.of("grade")[-1].manifest_path).status == "diverged"
    assert_only_the_second_arm_diverged(plan)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        (["rft.rounds=0", "rft.epochs=2"], "diverged"),
        (["rft.rounds=1", "rft.epochs=1"], "diverged"),
        (["rft.rounds=0", "rft.epochs=1"], "complete"),
    ],
    ids=["found by its loss", "found by its sampler", "found by RL"],
)
def test_an_arm_whose_rft_diverges_leaves_the_other_its_report(settings, status):
    one_batch = ["rft.demonstrations=4", "rft.batch_size=4", "rft.tasks_per_round=2"]
    start = ["model.name=start", "train.steps=1", "eval.base=false"]
    plan = run_here("rft.lr=1e-6,1e30", *start, *one_batch, *settings)
    assert [read_manifest(j.manifest_path).status for j in plan.of("rft")] == ["complete", status]
    assert_only_the_second_arm_diverged(plan)


def assert_only_the_second_arm_diverged(plan):
    metrics = json.loads((plan.of("analysis")[0].folder / "metrics.json").read_text())
    rates = {r["arm"]: r for r in metrics["rates"] if r["checkpoint"].startswith("step-")}
    found = [(rates[arm]["graded"], rates[arm]["diverged_seeds"]) for arm in plan.arms]
    assert found == [(8, []), (0, [0])]


@pytest.mark.parametrize("schedule", [f"{LAG}=1", "schedule=eager"])
@pytest.mark.parametrize("probed", [True, False])
def test_so_has_one_that_samples_while_it_trains(schedule, probed, monkeypatch):
    async def no_probe(self, policy):
        return 0.0

    if not probed:
        monkeypatch.setattr(Schedule, "_probe", no_probe)
    job = train(schedule, "train.lr=1e30", "train.steps=4")
    assert read_manifest(job.manifest_path).status == "diverged"


@pytest.mark.parametrize("schedule", ["schedule=fixed", "schedule=eager"])
def test_a_damaged_base_model_is_an_error(schedule):
    weights = load_file("start/model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, "start/model.safetensors", {"format": "pt"})
    with pytest.raises(RollbookError, match="its weights are damaged"):
        train(*FROM_RFT, schedule)


def test_so_it_is_in_rft():
    weights = load_file("start/model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, "start/model.safetensors", {"format": "pt"})
    with pytest.raises(RollbookError, match="its weights are damaged"):
        run_here("model.name=start", "eval.base=false")


def test_a_lagging_run_learns_what_a_corrected_one_does():
    def weights(*settings):
        return checkpoint_sha256(train(f"{LAG}=1", *settings).folder / "checkpoints/step-2")

    assert weights() == weights("algorithm=grpo", "algorithm.correction.kind=truncate")
    assert weights() != weights("algorithm.correction.kind=none")


def test_stale_and_surplus_rows_store_the_shaped_reward(monkeypatch):
    async def never_sync(self, policy):
        return 0.0

    real = Schedule._load

    async def miss_one(self, policy):
        # The sampler catches up only once the learner has had to drop a group.
        return await (never_sync if policy.version == 1 else real)(self, policy)

    monkeypatch.setattr(Schedule, "_load", miss_one)
    job = train("schedule=eager", "train.steps=3", "algorithm.overlong={limit:10,buffer:10}")
    episodes = rows(job.folder, "FROM episodes")
    assert {"stale", "surplus"} <= {episode["fate"] for episode in episodes}
    for e in episodes:
        assert e["reward"] == pytest.approx(e["raw_reward"] - e["response_tokens"] / 10)


def test_the_warm_up_takes_only_demonstrations_that_the_policy_can_finish():
    # With its stop token, the first kind is exactly as long as a turn may be.
    write_rows(Path("pool.jsonl"), questions("a", 10, "So ") + questions("b", 10, "So, "))
    settings = ["rft.rounds=0", "rft.epochs=1", "tasks.heldout=training"]
    with warnings() as said:
        (job,) = run_here(*settings, until="rft").of("rft")
    assert rows(job.folder, "SELECT response_tokens n FROM episodes") == [{"n": 10}] * 10
    assert any("max_turn_tokens=10" in line and "10 so far" in line for line in said)
    with pytest.raises(InputError, match="no task has a demonstration that fits"):
        run_here(*settings, "harness.max_response_tokens=9", until="rft")


def test_hpt_counts_a_demonstration_that_is_too_long_as_missing():
    write_rows(Path("pool.jsonl"), questions("", 40, "Let us see. "))
    with warnings() as said:
        job = train("rft.enabled=false", "algorithm.hpt.enabled=true", "train.steps=1")
    assert rows(job.folder, "SELECT missing_demonstrations m, groups_sft s FROM steps") == [
        {"m": 12, "s": 0}
    ]
    assert any("max_turn_tokens=10" in line for line in said)


def test_a_k1_run_stored_without_the_setting_replays_as_it_was_trained_and_says_so():
    job = train("algorithm.kl={coef:0.5,estimator:k1,k1_ignores_reference:true}")
    run = select(job.folder)
    del run.config["algorithm"]["kl"]["k1_ignores_reference"]
    with warnings() as said:
        done = replay(run, 2, Path("again"), init=None, base=None, device=None)
    assert (done.weights_sha256, done.drifts) == (done.recorded_sha256, [])
    assert any("does not pull the policy towards the reference" in line for line in said)
    regularised = train("algorithm.kl={coef:0.5,estimator:k1}")
    assert checkpoint_sha256(regularised.folder / "checkpoints/step-2") != done.weights_sha256
