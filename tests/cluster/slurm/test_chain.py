"""The whole chain through the shipped profile, with training across both nodes."""

import contextlib
import json
import re
import sqlite3
import subprocess

import pytest
import torch
from support.projects import call, environment, manifests, run_here, write_toy
from support.slurm import ask, jobs, until

from rollbook.learner.distributed import ranks
from rollbook.pipeline.project.create import create_project

pytestmark = pytest.mark.thorough  # tests/cluster/chains requeues a run on two nodes too.

SETTINGS = [
    "learner=fsdp",
    "learner.ranks=2",
    "grading.reward=digits:reward",
    "train.steps=3",
    "eval.base=false",
    "eval.skip_first_step=true",
]
# One thread a process, as in the unbroken run.
CLUSTER = """\
gpus_per_node: 1
gpu: {partition: gpu, cpus: 1, setup: [export FROM_SETUP=yes]}
cpu: {partition: cpu, cpus: 1}
env: {GLOO_SOCKET_IFNAME: lo, HF_HUB_OFFLINE: "1"}
"""
# While the file `hold` exists, training waits in its second step.
PLUGIN = """\
import asyncio
import os
from pathlib import Path


async def reward(task, submission):
    if Path("hold").exists() and list(Path("results/train").glob("*/parts/[0-9]*/steps.parquet")):
        Path("held").write_text(os.environ["FROM_SETUP"] + " " + os.environ["WORLD_SIZE"])
        while Path("hold").exists():
            await asyncio.sleep(0.1)
    return submission.response.strip().endswith(str(int(task.task_id[1:]) % 3))
"""


def _toy(folder, model):
    write_toy(folder, model)
    (folder / "digits.py").write_text(PLUGIN)
    return folder


def _field(folder, *path):
    found = {}
    for name, text in manifests(folder).items():
        value = json.loads(text)
        for key in path:
            value = value[key]
        found[name] = value
    return found


def _unbroken(folder, model):
    torch.set_num_threads(1)
    with contextlib.chdir(_toy(folder, model)):
        run_here(*SETTINGS)
    ranks.dismiss()
    return _field(folder, "digest")


def _commit(project):
    call(project, "git", "add", "--all")
    call(project, "git", "commit", "--message", "Change")
    return call(project, "git", "rev-parse", "HEAD").stdout.strip()


def _stage(job):
    return job["Comment"].split("_")[1]


def test_a_requeued_run_on_two_nodes_has_the_unbroken_runs_digests(tmp_path, tiny_model):
    create_project(project := tmp_path / "project")
    _toy(project, tiny_model)
    (project / "conf/cluster/two.yaml").write_text(CLUSTER)
    overrides = " ".join([*SETTINGS, "cluster=two", "tracking.enabled=true"])
    (project / "params.yaml").write_text(f"experiment: toy\noverrides: {overrides}\n")
    submitted, earlier = _commit(project), len(jobs())

    (project / "hold").touch()
    command = ["snakemake", "--profile", "slurm", "--config", "until=grade"]
    said = tmp_path / "snakemake.log"
    with said.open("w") as log:
        driver = subprocess.Popen(command, cwd=project, env=environment(), stdout=log, stderr=log)
    try:
        until(lambda: (project / "held").exists() or driver.poll() is not None, 900)
        assert driver.poll() is None, said.read_text()
        # As a `git pull` would. What is queued, and what is requeued, must not see it.
        (project / "digits.py").write_text("raise SystemExit('the newer code ran')\n")
        _commit(project)
        (running,) = jobs("--states=RUNNING")
        ask("scontrol", "requeue", running["JobID"])
        until(lambda: jobs(f"--jobs={running['JobID']}")[0]["State"] == "PENDING")
        (project / "hold").unlink()
        assert driver.wait(900) == 0, said.read_text()
    finally:
        driver.kill()
    assert (project / "held").read_text() == "yes 2"
    assert set(_field(project, "environment", "git_commit").values()) == {submitted}
    assert "localrule fetch" in said.read_text()
    assert "error" not in said.read_text().lower()
    assert not list((project / ".rollbook/code").iterdir())
    (train_log,) = project.glob(".rollbook/logs/train/*.log")
    assert re.search(r"the record ends at step \d+; going on", train_log.read_text())

    (project / "digits.py").write_text(PLUGIN)
    call(project, "dvc", "repro", env=environment(SNAKEMAKE_PROFILE="slurm"))
    assert _field(project, "digest") == _unbroken(tmp_path / "unbroken", tiny_model)
    assert ".rollbook/dvc/analysis" in (project / "dvc.lock").read_text()

    seen = [
        (_stage(job), job["Partition"], job["NodeList"].count("-") + 1, job["RestartCnt"])
        for job in jobs()[earlier:]
    ]
    assert seen == [
        ("tasks", "cpu", 1, "0"),
        ("rft", "gpu", 2, "0"),
        ("train", "gpu", 2, "1"),
        ("dump", "gpu", 1, "0"),
        ("grade", "cpu", 1, "0"),
        ("archive", "cpu", 1, "0"),
        ("analysis", "cpu", 1, "0"),
    ]
    for job in jobs()[earlier:]:
        assert ("gpu" in job["tres-per-node"]) == (job["Partition"] == "gpu")
    with contextlib.closing(sqlite3.connect(project / "mlflow.db")) as store:
        of_rl = "SELECT max(step) FROM metrics WHERE key NOT LIKE 'rft/%'"  # RFT counts its own.
        assert store.execute(of_rl).fetchone() == (3,)
