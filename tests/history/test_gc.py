"""`rollbook gc`."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest
from support.projects import CHECKOUT, manifests, rows, run_here
from support.stops import stopped_at, train

from rollbook.pipeline import plan as planning
from rollbook.pipeline import tool_format
from rollbook.pipeline.handover import read_ahead
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.state import assess
from rollbook.store.lock import exclusive
from rollbook.store.manifest import read_manifest
from rollbook.training import loop

pytestmark = pytest.mark.slow


def listed(rollbook, *words, kind="result"):
    return {Path(item["path"]) for item in rollbook("gc", *words) if item["kind"] == kind}


def runs(rollbook):
    return {Path(item["path"]): item for item in rollbook("gc") if "score" in item}


def test_a_run_is_listed_with_its_overrides_date_and_score_and_goes_only_by_name(rollbook, toy):
    named, tried = run_here(), run_here("train.steps=4", "eval.interval=1", "train.lr=0.001")
    (job,), before = tried.of("train"), manifests(toy)
    (notes := Path("results/train/my-notes")).mkdir()
    rollbook("gc", "--remove")
    rollbook("gc", "experiment=toy", "--only", "--remove")
    assert manifests(toy) == before

    shown = runs(rollbook)
    (grade,) = (found for found in tried.of("grade") if found.checkpoint == "step-4")
    (rate,) = rows(grade.folder, "SELECT avg(resolved::INT) AS rate FROM episodes")
    assert shown[job.folder]["score"] == pytest.approx(rate["rate"])
    assert shown[job.folder]["date"] == read_manifest(job.manifest_path).created_at
    typed = ["eval.interval=1", "experiment=toy", "train.lr=0.001", "train.steps=4"]
    assert sorted(shown[job.folder]["overrides"].split()) == typed
    assert shown[named.of("train")[0].folder]["overrides"] == "experiment=toy"
    assert "train.steps=4" in rollbook("gc", text=True)

    its_own = {made.folder for key, made in tried.jobs.items() if key not in named.jobs}
    assert listed(rollbook, "--run", job.key[:12]) == its_own
    assert manifests(toy) == before
    rollbook("gc", "--run", job.folder, "--remove")
    assert [folder for folder in (*its_own, notes) if folder.exists()] == [notes]
    assert {state.state for state in assess(named).values()} == {"done"}
    assert "no such result" in rollbook("gc", "--run", notes, "--remove", code=2)


def test_it_resolves_no_model_and_no_pool(rollbook, monkeypatch):
    job = train()
    for name in ("model_identity", "pool_identity"):
        monkeypatch.setattr(planning, name, lambda _: pytest.fail("this may ask the hub"))
    assert job.folder in runs(rollbook)


def test_runs_that_an_earlier_release_stored_are_told_apart(rollbook, monkeypatch):
    with tarfile.open(CHECKOUT / "tests/formats/v1.tar.xz") as tar:
        tar.extractall(filter="data")
    monkeypatch.chdir("finished")
    for _ in range(2):
        fast = next(run for path, run in runs(rollbook).items() if path.name.startswith("fast"))
        assert "train.lr=0.05" in fast["overrides"].split()
        assert not re.search("lifetime|correction.kind=none|tool_format=fenced", fast["overrides"])
        assert (fast["date"][:10], fast["score"]) == ("2026-12-25", pytest.approx(1 / 3))
        shutil.rmtree("conf", ignore_errors=True)


def test_resume_state_stays_for_unfinished_runs_and_for_named_experiments(rollbook):
    train("train.steps=1")
    tried = train("train.lr=0.001")
    with stopped_at(loop, "learn", 2):
        train("train.lr=0.003")
    assert listed(rollbook, kind="state") == {tried.state_folder}
    assert not listed(rollbook, "--keep", "experiment=toy train.lr=0.001", kind="state")
    assert not listed(rollbook)
    assert [run["state"] for run in runs(rollbook).values()].count("unfinished") == 1
    assert "name what to keep" in rollbook("gc", "--only", "--remove", code=2)


def test_it_stays_for_a_run_whose_template_chose_its_tool_format(rollbook, monkeypatch):
    monkeypatch.setattr(tool_format, "_written_by", lambda _: "hermes")
    monkeypatch.setattr(tool_format, "_offers_no_tools", lambda _: False)
    job = train("train.steps=1")
    assert (job.config.harness.tool_format, job.state_folder.exists()) == ("hermes", True)
    assert not listed(rollbook, kind="state")


def test_a_pool_that_was_read_for_a_job_that_never_ran_is_listed(rollbook):
    (job,) = make_plan(["experiment=toy", "tasks.heldout_size=1"]).of("tasks")
    read_ahead(job)
    (unused,) = listed(rollbook, kind="note")
    assert unused.name.startswith(job.key)


def test_what_a_kept_run_or_an_experiment_starts_from_cannot_be_named(rollbook):
    job = train()
    (rft,) = Path("results/rft").iterdir()
    assert f"needed to replay {job.folder}" in rollbook("gc", "--run", rft, "--remove", code=2)
    assert listed(rollbook, "--run", rft, "--run", job.folder) == {rft, job.folder}
    Path("best").symlink_to(job.folder / "checkpoints" / "step-2")
    Path("conf/experiment/next.yaml").write_text(
        "# @package _global_\ndefaults: [toy, _self_]\nmodel: {name: best}\n"
    )
    assert "experiment next points into it" in rollbook("gc", "--run", job.folder, code=2)


def test_an_archive_with_the_last_copy_of_a_run_stays(rollbook):
    plan = run_here("train.lr=0.001,0.002", until="archive")
    gone, named = plan.of("train")
    shutil.rmtree(gone.folder)
    assert {path.parent.name for path in listed(rollbook, "--run", named.folder)} == {
        *("train", "dump", "grade")
    }


def test_a_run_under_way_cannot_be_named(rollbook):
    job = train()
    with exclusive(job.lock_path, job.title):
        assert "running now" in rollbook("gc", "--run", job.folder, "--remove", code=2)
    assert job.manifest_path.exists()
