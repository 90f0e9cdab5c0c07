"""A shipped experiment at a tiny size, run through Slurm with a requeue, and what must hold."""

import asyncio
import json
import os
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from rollbook.pipeline.project.create import create_project
from rollbook.record.writer import read_steps
from rollbook.rollout.journal import Journal
from support.modal_server import serve_modal
from support.projects import CHECKOUT, call, environment, rows
from support.sampling import reference_model
from support.slurm import ask, jobs, until
from support.vllm import CPU_ENGINE, CPU_ENV

STEPS = 3
GAP = 1e-4
"""In fp32, sampler and learner agree to this. A stale sampler must be seen to miss it."""
_CLUSTER = CHECKOUT / "tests" / "cluster"
_SECONDS = 3000


def engine_python(name, folder):
    root = Path(os.environ.get(f"ROLLBOOK_{name.upper()}_ENV", CHECKOUT / ".venv" / name))
    python = root.absolute() / folder / "bin" / "python"
    assert python.exists(), f"run make setup-{name} first"
    return str(python)


def write_project(folder, experiment, **settings):
    """Each setting is an override of the shipped experiment, as `params.yaml` gives them."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("vLLM's CPU kernels need AVX2 or AVX-512")
    create_project(folder)
    plugins = os.pathsep.join(str(_CLUSTER / name) for name in ("chains/plugin", "vllm/transfer"))
    vllm = {
        "python": engine_python("vllm", "venv"),
        "engine": CPU_ENGINE | {"max_num_seqs": 16},
        "env": CPU_ENV | {"PYTHONPATH": plugins},
    }
    small = {"cpus": 1, "memory_mb": 4000}
    common = {
        "model": {"name": "model", "revision": None, "precision": "fp32"},
        "sampler": {"vllm": vllm},
        "harness": {"max_context_tokens": 2048, "max_turn_tokens": 8, "max_turns": 4},
        "train": {"steps": STEPS, "hash_every_step": True},
        "eval": {"base": False, "skip_first_step": True},
        "tracking": {"enabled": False},
        "cluster": {
            "gpu": small | {"partition": "gpu"},
            "cpu": small | {"partition": "cpu"},
            "env": {"GLOO_SOCKET_IFNAME": "lo"},
        },
    }
    params = {"experiment": experiment} | _merged(common, settings)
    (folder / "params.yaml").write_text(yaml.dump(params))


def _merged(ours, theirs):
    return ours | {
        key: _merged(ours[key], value) if isinstance(value, dict) and key in ours else value
        for key, value in theirs.items()
    }


def result(project, stage):
    (folder,) = project.glob(f"results/{stage}/*")
    return folder


@dataclass
class Run:
    project: Path
    jobs: list
    """The stage, the nodes and the restarts of each Slurm job."""
    steps_before: list
    """The steps that were on record at the requeue."""
    episodes_before: list
    """The episodes that had ended by then, and were waiting for their step."""


class _Gate:
    """Stops training midway, with episodes that have ended and are not yet on record.

    After the first step one sandbox does not start, which keeps its group from ending. The next
    ones do, until its group's other episodes have had theirs.
    """

    def __init__(self, modal, project):
        self._modal, self._project, self._start = modal, project, modal.on_SandboxCreateV2
        self._asked = self._starting = 0
        self._is_shut = self.is_lifted = False
        modal.on_SandboxCreateV2 = self._start_or_wait

    def _shuts(self):
        ended = self._project.glob(".rollbook/state/*/journal/episodes/*/*.json")
        self._is_shut = self._is_shut or (self._asked > 4 and any(ended))
        return self._is_shut

    def has_stopped_all(self):
        return self._shuts() and not self._starting and not self._modal.running()

    async def _start_or_wait(self, request):
        has_a_step = any(self._project.glob("results/train/*/parts/000001"))
        if has_a_step and (self._shuts() or not self._asked):
            self._asked += 1
            while not self.is_lifted:
                await asyncio.sleep(0.1)
        self._starting += 1
        self._asked += has_a_step
        try:
            return await self._start(request)
        finally:
            self._starting -= 1


def run_with_a_requeue(project):
    said, earlier = project.with_name("snakemake.log"), len(jobs())
    with serve_modal() as modal, said.open("w") as log:
        gate = _Gate(modal, project)
        env = {name: value for name, value in environment().items() if "MODAL_" not in name}
        env |= {"MODAL_SERVER_URL": modal.url, "MODAL_CONFIG_PATH": f"{os.devnull}.absent"}
        env |= {"MODAL_TOKEN_ID": "loopback", "MODAL_TOKEN_SECRET": "loopback"}
        command = ["snakemake", "--profile", "slurm"]
        driver = subprocess.Popen(command, cwd=project, env=env, stdout=log, stderr=log)
        try:
            until(lambda: gate.has_stopped_all() or driver.poll() is not None, _SECONDS)
            assert driver.poll() is None, said.read_text()
            (job_id,) = (job["JobID"] for job in jobs("--states=RUNNING"))
            ask("scontrol", "requeue", job_id)
            gate.is_lifted = True
            until(lambda: jobs(f"--jobs={job_id}")[0]["State"] != "COMPLETING")
            (journal,) = project.glob(".rollbook/state/*/journal")
            before = read_steps(result(project, "train")), Journal(journal, True).episodes()
            orphans = modal.running()  # Slurm may have killed the job before it could end them.
            assert driver.wait(_SECONDS) == 0, said.read_text()
            assert modal.running() == orphans
        finally:
            driver.kill()
            modal.pass_time(86_400)
    assert "error" not in said.read_text().lower()
    assert not any((project / ".rollbook/code").iterdir())
    seen = [
        (job["Comment"].split("_")[1], job["NodeList"].count("-") + 1, int(job["RestartCnt"]))
        for job in jobs()[earlier:]
    ]
    return Run(project, seen, *before)


def check_nothing_is_lost_or_doubled(run):
    train = result(run.project, "train")
    steps, episodes = read_steps(train), rows(train, "select * from episodes")
    assert 0 < len(run.steps_before) < STEPS
    assert steps[: len(run.steps_before)] == run.steps_before
    assert [step["step"] for step in steps] == [1, 2, 3]
    (log,) = run.project.glob(".rollbook/logs/train/*")
    assert all(log.read_text().count(f"step {step['step']}/{STEPS}: ") == 1 for step in steps)
    assert f"the record ends at step {len(run.steps_before)}; going on" in log.read_text()
    manifest = json.loads((train / "manifest.json").read_bytes())
    assert (manifest["status"], manifest["detail"]) == ("complete", None)  # No drift in a replay.

    by_id = {episode["episode_id"]: episode for episode in episodes}
    assert len(by_id) == len(episodes)
    query = "select seconds from timings where name = 'rollout'"
    kept = Counter(row["seconds"] for row in rows(train, query))
    assert run.episodes_before
    # One that was played again would have the same tokens, by its seed, but not the same time.
    assert all(kept[episode.timings["rollout"]] == 1 for episode in run.episodes_before)

    for step in steps:
        own = [episode for episode in episodes if episode["step"] == step["step"]]
        counted = {name[2:]: count for name, count in step.items() if name[:2] == "n_" and count}
        assert counted == Counter(episode["fate"] for episode in own)
        trained = [episode for episode in own if episode["fate"] == "trained"]
        assert sorted(*step["batches"]) == sorted(episode["episode_id"] for episode in trained)
        sizes = Counter(episode["group_id"] for episode in trained).values()
        assert list(sizes) == [4] * step["groups_rl"] != []
    assert "excluded" not in {episode["fate"] for episode in episodes}
    query = "select episode_id, fate from episodes where split = 'train' order by 1"
    assert rows(result(run.project, "archive"), query) == rows(train, query)
    assert (result(run.project, "analysis") / "report.html").exists()
    call(run.project, "rollbook", "verify", "results")


def check_rewards_follow_the_sandboxes(run):
    """An episode is solved just when it ran the one command that solves a task, and submitted."""
    query = "select * from episodes where resolved is not null"
    verdicts = Counter()
    for episode in rows(result(run.project, "archive"), query):
        messages = json.loads(episode["messages"])
        answered = {message.get("tool_call_id") for message in messages}
        calls = (each for message in messages for each in message.get("tool_calls", ()))
        ran = [each["function"]["arguments"] for each in calls if each["id"] in answered]
        is_due = episode["exit_status"] == "Submitted" and any("echo 1" in each for each in ran)
        verdicts[episode["resolved"], is_due] += 1
    assert verdicts.keys() == {(True, True), (False, False)}


def check_weights_reach_the_sampler(run, start):
    """Against plain transformers: RL sampled first from `start`, and evaluation from its end."""
    train, end = result(run.project, "train"), f"checkpoints/step-{STEPS}"
    steps = read_steps(train)
    assert len({step["weights_sha256"] for step in steps}) == STEPS
    assert all(step["logprob_gap"] < GAP for step in steps)
    first, last = (_distances(train, start), _distances(result(run.project, "grade"), train / end))
    print([step["logprob_gap"] for step in steps], first, last)
    assert max(first.pop(0), last[STEPS]) < GAP
    assert min(first.values()) > 10 * GAP


@torch.no_grad()
def _distances(record, weights):
    """By the version that sampled them, how far the recorded log-probs are from those weights'."""
    model, found = reference_model(weights), {}
    # A few segments for each version are enough.
    query = """select * from segments qualify
        row_number() over (partition by list_max(versions) order by episode_id, segment) < 5"""
    for segment in rows(record, query):
        ids = segment["token_ids"]
        logits = model(torch.tensor([ids]), use_cache=False).logits[0].double()
        for at, version in enumerate(segment["versions"]):
            if version is not None:
                row, kept = logits[at - 1], segment["kept_tokens"]
                logprob = row[ids[at]] - (row[kept[at]] if kept else row).logsumexp(0)
                distance = abs(float(logprob) - segment["sampler_logprobs"][at])
                found[version] = max(found.get(version, 0), distance)
    return found
