"""A checkpoint is evaluated while its training goes on, with the results of a plain run."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from support.projects import manifests, rows, run_here

from rollbook.errors import RollbookError
from rollbook.pipeline.evaluator import Evaluator
from rollbook.pipeline.follower import track
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.running.early import is_done
from rollbook.pipeline.running.execute import execute
from rollbook.pipeline.state import assess
from rollbook.tracking.store import connect
from rollbook.training.loop import Trainer

pytestmark = pytest.mark.slow

SETTINGS = ("train.steps=3", "eval.interval=1", "eval.base=false", "eval.skip_first_step=true")


class ByHand:
    poll_seconds = 0.0

    def __init__(self):
        self.jobs, self.stopped = {}, []

    def start(self, job):
        self.jobs[job.key] = job

    def running(self):
        return set(self.jobs)

    def stop(self, key):
        self.stopped.append(self.jobs.pop(key).title)

    def run(self, plan):
        titles = [job.title for job in self.jobs.values()]
        for key in list(self.jobs):
            execute(plan, self.jobs.pop(key), early=True)
        return titles


def evaluator(plan, place, most=1):
    states = assess(plan)
    pending = [job for job in plan.jobs.values() if states[job.key].state != "done"]
    return Evaluator(plan, pending, states, place, most)


def train_to(step, monkeypatch, *overrides):
    take = Trainer._step

    async def until_then(self):
        if self.state.version == step:
            raise RollbookError("held")
        await take(self)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", until_then)
        with pytest.raises(RollbookError, match="held"):
            run_here(*SETTINGS, *overrides, until="train")
    return make_plan(["experiment=toy", *SETTINGS, *overrides])


def digests(folder):
    return {name: json.loads(text)["digest"] for name, text in manifests(folder).items()}


def logged():
    with connect("sqlite:///mlflow.db") as (client, _):
        experiment = client.get_experiment_by_name("toy").experiment_id
        (run,) = client.search_runs([experiment], "tags.`rollbook.arm` = 'main'")
        (name,) = [name for name in run.data.metrics if name.startswith("eval/")]
        return sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, name))


def test_early_work_is_shown_meanwhile_and_taken_over(warm_toy, tmp_path_factory, monkeypatch):
    plain = tmp_path_factory.mktemp("plain")
    shutil.copytree(warm_toy, plain, symlinks=True, dirs_exist_ok=True)
    plan, place = train_to(2, monkeypatch), ByHand()
    watcher, ran = evaluator(plan, place), []
    for _ in range(2):
        watcher.look()
        ran += place.run(plan)
    assert ran == ["dump main step-1 seed 0", "grade main step-1 seed 0"]
    query = "SELECT avg(resolved::INT) AS rate, count(*) AS n FROM episodes WHERE split = 'eval'"
    (seen,) = rows(Path("results"), query)
    track(plan, live=True)
    assert (logged(), seen["n"]) == ([(1, pytest.approx(seen["rate"]))], 8)

    watcher.look()
    parts = [*Path("results").glob("*/main-step-1-*/parts/*/episodes.parquet")]
    before = [part.stat().st_ino for part in parts], [part.read_bytes() for part in parts]
    run_here(*SETTINGS, until="train")
    watcher.look()
    assert (place.stopped, place.jobs) == (["dump main step-2 seed 0"], {})
    run_here(*SETTINGS)
    assert len(parts) == 2
    assert before == ([p.stat().st_ino for p in parts], [p.read_bytes() for p in parts])
    track(plan)
    assert [step for step, _ in logged()] == [1, 2, 3]
    with contextlib.chdir(plain):
        run_here(*SETTINGS)
    assert digests(warm_toy) == digests(plain)


def test_an_evaluation_of_weights_that_were_replaced_is_made_again(warm_toy, monkeypatch):
    plan = train_to(1, monkeypatch)
    dump, grade = plan.of("dump")[0], plan.of("grade")[0]
    checkpoint = plan.of("train")[0].folder / "checkpoints" / "step-1"
    shutil.rmtree(checkpoint)
    shutil.copytree(plan.of("rft")[0].folder / "checkpoints" / "rft", checkpoint)
    for job in (dump, grade):
        execute(plan, job, early=True)
    assert is_done(plan, grade)
    logprobs = "SELECT sampler_logprobs FROM segments ORDER BY episode_id"
    early = rows(grade.folder, logprobs)
    shutil.rmtree(checkpoint)  # Training exports it again, with the weights of its first step.
    assert not is_done(plan, grade)
    run_here(*SETTINGS, until="grade")
    assert rows(grade.folder, logprobs) == rows(dump.folder, logprobs) != early


def test_a_longer_run_copies_a_shorter_ones_evaluation_early(warm_toy, monkeypatch):
    run_here(*SETTINGS, "train.steps=1", until="grade")
    plan = train_to(1, monkeypatch)
    monkeypatch.delattr("rollbook.stages.dump._dump")
    monkeypatch.delattr("rollbook.stages.grade._grade")
    for stage in ("dump", "grade"):
        execute(plan, job := plan.of(stage)[0], early=True)
        assert is_done(plan, job)
    assert rows(job.folder, "SELECT count(reward) AS n FROM episodes") == [{"n": 8}]


def test_servers_that_training_holds_are_left_alone(warm_toy):
    def started(*overrides):
        plan = make_plan(["experiment=toy", *SETTINGS, "sampler=vllm", *overrides])
        checkpoint = plan.of("train")[0].folder / "checkpoints" / "step-1"
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / "sha256.json").write_text("{}")
        evaluator(plan, place := ByHand()).look()
        return len(place.jobs)

    assert (started(), started("sampler.vllm.urls=[http://127.0.0.1:1]")) == (1, 0)
