"""The stage `selection`, which an experiment has only when it sets a target."""

import json

import pytest
import yaml
from support.projects import CHECKOUT, call, manifests, redone, run_here, status

from rollbook.errors import InputError
from rollbook.pipeline.job import ALL_STAGES, STAGES
from rollbook.pipeline.plan import make_plan

ARMS = ("train.lr=0.001,0.002", "rft.enabled=false", "algorithm.dynamic_sampling.enabled=false")
TARGET = "selection.target_groups=12"


def window(last, other="train.lr=0.002"):
    return f"selection.paired_windows=[[early,'train.lr=0.001','{other}',0,{last}]]"


def test_it_is_off_until_a_target_is_set_and_changes_no_other_key(toy):
    plain = make_plan(["experiment=toy", "selection.pair_quota=3"]).jobs
    assert {job.stage for job in plain.values()} == set(STAGES)
    added = make_plan(["experiment=toy", TARGET]).jobs
    assert [job.stage for key, job in added.items() if key not in plain] == ["selection"]
    threaded = make_plan(["experiment=toy", TARGET, "selection.zstd_threads=9"]).jobs
    assert threaded.keys() == added.keys()


def test_a_window_on_no_arm_is_refused_before_anything_runs(toy):
    with pytest.raises(InputError, match="window early: no arm is called M5"):
        make_plan(["experiment=toy", *ARMS, TARGET, window(0, "M5")])


def test_dvc_has_every_stage():
    outs = yaml.safe_load((CHECKOUT / "dvc.yaml").read_text())["stages"]["experiment"]["outs"]
    assert {f".rollbook/dvc/{stage}" for stage in ALL_STAGES} <= {p for out in outs for p in out}


@pytest.mark.slow
def test_new_windows_rerun_only_the_selection_under_snakemake(toy):
    run_here(*ARMS, TARGET)
    before = manifests(toy)
    overrides = ("experiment=toy", *ARMS, TARGET, window(0))
    printed = call(toy, "rollbook", "run", *overrides).stdout
    assert redone(before, manifests(toy)) == {"selection"}
    (row,) = (row for row in status(toy, *overrides) if row["stage"] == "selection")
    assert row["state"] == "done"
    assert f"Selection: {row['path']}" in printed
    assert not any(row["digest"].encode() in manifest for manifest in before.values())
    metadata = json.loads((toy / row["path"] / "selection_metadata.json").read_text())
    assert metadata["groups_by_reason"]["pair"] == 8
    assert (metadata["rollout_n"], metadata["response_cap"]) == (4, 10)
    assert (metadata["prompt_dataset"], len(metadata["prompt_dataset_sha256"])) == (
        "pool.jsonl",
        64,
    )
