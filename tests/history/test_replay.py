"""`rollbook replay`."""

import json
import shutil
from pathlib import Path

import pytest
from support.projects import rows, run_here
from support.stops import LAG, flip_a_bit, stopped_at, train

from rollbook.model.hashing import checkpoint_sha256
from rollbook.training import loop

pytestmark = pytest.mark.slow


def delete_checkpoints():
    for folder in (*Path("results").glob("*/*/checkpoints"), Path(".rollbook")):
        shutil.rmtree(folder)


def recorded(path, arm=None):
    where = f"WHERE arm = '{arm}'" if arm else ""
    return {row["step"]: row["weights_sha256"] for row in rows(path, f"FROM steps {where}")}


@pytest.fixture
def no_rollouts(monkeypatch):
    def forbid():
        monkeypatch.delattr("rollbook.sampler.embedded.sampler.EmbeddedSampler.generate")
        monkeypatch.delattr("rollbook.rollout.rollouts.open_sandboxes")

    return forbid


@pytest.mark.parametrize(
    ("settings", "shown_by"),
    [
        ([], "TRUE"),
        (["algorithm.hpt={enabled:true,gate:1}"], "groups_sft > 0"),
        (["train.lora={rank:4}", "algorithm.kl.coef=0.1"], "reference_kl > 0"),
        (["train.sampling={top_p:0.9,top_k:8}", "train.mini_batches=2"], "len(batches) = 2"),
        (["schedule=eager"], "staleness > 0"),
    ],
    ids=["plain", "hpt", "lora", "top-p", "eager"],
)
def test_every_step_is_rebuilt_from_the_archive_alone(rollbook, no_rollouts, settings, shown_by):
    plan = run_here("train.steps=3", "eval={base:false,limit:1}", *settings, until="archive")
    shutil.move(plan.of("archive")[0].folder, "published")
    shutil.rmtree("results")
    shutil.rmtree(".rollbook")
    no_rollouts()
    assert rows("published", f"FROM steps WHERE {shown_by}")
    assert len(set(recorded("published").values())) == 3
    for step, expected in recorded("published").items():
        found = rollbook("replay", "published", "--step", step, "--out", f"out{step}")
        assert (found["step"], found["weights_sha256"], found["drift"]) == (step, expected, None)
        assert checkpoint_sha256(Path(f"out{step}")) == expected


def test_lost_checkpoints_are_put_back_byte_for_byte(rollbook):
    plan = run_here("train.hash_every_step=false", until="train")
    (rft,), (job,) = plan.of("rft"), plan.of("train")
    delete_checkpoints()
    assert "`rollbook replay --step 0`" in rollbook("run", "experiment=toy", code=1, text=True)
    rollbook("replay", "results", "--step", 0, "--out", rft.folder / "checkpoints" / "rft")
    out = job.folder / "checkpoints" / "step-2"
    assert "as on record" in rollbook("replay", job.folder, "--step", 2, "--out", out, text=True)
    rollbook("verify", "results", text=True)
    assert rollbook("replay", job.folder, "--step", 1, "--out", "one")["recorded_sha256"] is None


def test_an_unfinished_run_is_replayed_as_far_as_it_got(rollbook):
    with stopped_at(loop, "learn", 2):
        train()
    delete_checkpoints()
    found = rollbook("replay", "results", "--step", 1, "--out", "one")
    assert found["weights_sha256"] == recorded("results")[1]
    assert "its last is 1" in rollbook("replay", "results", "--step", 2, "--out", "two", code=2)


def test_a_fork_of_a_fork_is_replayed_under_each_forebears_settings(rollbook):
    Path("conf/arm").mkdir()
    for name, text in {
        "a": "train: {steps: 3, lr: 0.001, fork: {arm: main, step: 1}}",
        "b": "train: {steps: 3, betas: [0.5, 0.9], fork: {arm: a, step: 2}}",
    }.items():
        Path(f"conf/arm/{name}.yaml").write_text(f"# @package _global_\n{text}\n")
    with Path("conf/arm/a.yaml").open("a") as file:
        file.write("learner: {micro_batch_tokens: 64}\n")
    plan = run_here("arms=[main,a,b]", f"{LAG}=1", "eval={base:false,limit:1}", until="archive")
    archive = plan.of("archive")[0].folder
    delete_checkpoints()
    assert "3 runs fit" in rollbook("replay", archive, "--step", 3, "--out", "out", code=2)
    for step, owner in enumerate(["main", "a", "b"], 1):
        found = rollbook("replay", archive, "--arm", "b", "--step", step, "--out", f"out{step}")
        assert (found["weights_sha256"], found["drift"]) == (recorded(archive, owner)[step], None)


def test_drift_is_measured_and_the_checkpoint_is_written_all_the_same(rollbook):
    from safetensors.torch import load_file, save_file

    job = train("train.hash_every_step=false")
    shutil.copytree(next(Path("results/rft").glob("*/checkpoints/rft")), "near")
    weights = load_file("near/model.safetensors")
    save_file({name: tensor * 1.0001 for name, tensor in weights.items()}, "near/model.safetensors")
    words = ["replay", job.folder, "--step", 2, "--init", "near", "--out"]
    found = rollbook(*words, "out")
    assert checkpoint_sha256(Path("out")) == found["weights_sha256"] != found["recorded_sha256"]
    assert found["drift"]["first_step"] == 1
    assert 0 < found["drift"]["logprob"] < 0.05
    assert 0 < found["drift"]["grad_norm"] < 0.05
    assert "drifted from the record from step 1" in rollbook(*words, "again", "--exact", code=1)


def test_a_run_on_eager_kernels_is_replayed_on_them_where_a_compiler_works(rollbook, monkeypatch):
    monkeypatch.setattr("rollbook.store.environment._kernels", set())
    job = train()
    manifest = json.loads(job.manifest_path.read_text())
    assert manifest["environment"]["hardware"]["kernels"] == "eager"
    monkeypatch.setattr("rollbook.model.fusion._SMALLEST_MODEL", 0)
    monkeypatch.setattr("rollbook.model.compiling.obstacle", lambda device: None)
    monkeypatch.setattr("rollbook.model.compiling.compile_for", None)
    assert rollbook("replay", job.folder, "--step", 2, "--out", "out")["drift"] is None


def test_a_base_model_that_has_moved_is_asked_for_and_checked(rollbook, tiny_model):
    job = train()
    (other,) = (shutil.move(path, "other") for path in Path("results/rft").glob("*/*/rft"))
    delete_checkpoints()
    Path("model").unlink()
    words = ["replay", job.folder, "--step", 1, "--out", "out"]
    assert "give its folder as --base" in rollbook(*words, code=2)
    assert "not those that the run started from" in rollbook(*words, "--base", other, code=2)
    assert rollbook(*words, "--base", tiny_model)["weights_sha256"] == recorded(job.folder)[1]


def test_what_cannot_be_replayed_gets_one_line_and_no_folder(rollbook):
    job = train()
    for path, step, out, message in (
        (job.folder, 3, "out", "has no step 3 on record; its last is 2"),
        (job.folder, -1, "out", "steps count from 1"),
        (job.folder, 1, "conf", "it exists"),
        (job.folder, 1, "pool.jsonl/out", "is not a folder"),
        ("results/rft", 1, "out", "is no training run"),
        ("results/tasks", 1, "out", "holds no run"),
        ("nowhere", 1, "out", "no such folder"),
    ):
        (line,) = rollbook("replay", path, "--step", step, "--out", out, code=2).splitlines()
        assert message in line
    flip_a_bit(damaged := job.folder / "parts" / "000001" / "episodes.parquet")
    assert f"{damaged}: damaged" in rollbook("replay", job.folder, "--step=1", "--out=out", code=1)
    assert not Path("out").exists()


def test_copies_of_a_run_that_disagree_are_not_chosen_between(rollbook, monkeypatch):
    shutil.rmtree(run_here(until="archive").of("train")[0].folder)
    monkeypatch.setattr(loop, "learning_rate", lambda step, config: 0.01)
    train()
    assert "disagree on step 1" in rollbook("replay", "results", "--step=1", "--out=out", code=2)
