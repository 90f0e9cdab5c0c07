"""The curriculum draws mastered tasks less often, by the record alone."""

import importlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from scipy.stats import chisquare
from support.projects import CHECKOUT, rows
from support.records import make_episode, make_slot, make_task
from support.stops import LAG, calls, digest, stopped_at, train, unbroken

from rollbook.cli.main import main
from rollbook.config.algorithm import CurriculumConfig
from rollbook.model.chat import Chat
from rollbook.model.hashing import checkpoint_sha256
from rollbook.pipeline.plan import make_plan
from rollbook.record.writer import RecordWriter
from rollbook.rollout.curriculum import Curriculum
from rollbook.rollout.rollouts import Draw, Rollouts
from rollbook.training import loop

ON = "algorithm.curriculum={enabled:true,mastered_at:0.25,weight:0.01}"


def write_step(folder, step, **groups):
    episodes = [
        replace(make_episode(make_slot("run", step, draw, n, task_id=name), verdict), fate="flat")
        for draw, (name, verdicts) in enumerate(groups.items())
        for n, verdict in enumerate(verdicts)
    ]
    RecordWriter(folder, "run").write_part(step, episodes)


def test_a_tasks_chance_follows_its_latest_rate_within_its_source(tmp_path):
    parent, own = tmp_path / "parent", tmp_path / "own"
    write_step(parent, 1, a=[True, True], b=[True, True], c=[True, False], d=[True, None])
    write_step(parent, 2, e=[True, True])  # Left over at the fork, and no step of this run.
    write_step(own, 2, b=[True, False], c=[True, True], d=[None, None])
    tasks = [make_task(name).model_copy(update={"metadata": {"mix": "one"}}) for name in "abcde"]
    elsewhere = make_task("f").model_copy(update={"metadata": {"mix": "two"}})
    curriculum = Curriculum(CurriculumConfig(weight=0.2), [*tasks, elsewhere], [parent, own])
    draws = [Draw.at(tasks[n % 5], "run", 0, "train", 3, n) for n in range(3000)]
    for known, mastered in ((2, "acd"), (1, "abd"), (0, "")):
        chosen = [curriculum.choose(draw, known) for draw in draws]
        pairs = zip(chosen, draws, strict=True)
        assert all(new == old for new, old in pairs if old.task.task_id not in mastered)
        counts = Counter(draw.slot.task_id for draw in chosen)
        assert sorted(counts) == list("abcde")
        weights = [0.2 if name in mastered else 1 for name in "abcde"]
        due = [3000 * weight / sum(weights) for weight in weights]
        assert chisquare([counts[name] for name in "abcde"], due).pvalue > 0.01


def drawn(job):
    """The task of each step and draw that has verdicts, and its pass rate."""
    query = """SELECT step, draw, task_id, avg(resolved::INT) AS rate FROM episodes
        WHERE resolved NOT NULL AND step NOT NULL GROUP BY ALL ORDER BY ALL"""
    return {(r["step"], r["draw"]): (r["task_id"], r["rate"]) for r in rows(job.folder, query)}


@pytest.fixture
def small(toy, toy_rft):
    """The toy run on so few tasks that they come round again, from its warmed-up model."""
    (warm,) = toy_rft.glob("rft/*/checkpoints/*")
    Path("warm").symlink_to(warm)
    return ["model.name=warm", "rft.enabled=false", "tasks.limit=8", "train.steps=4"]


@pytest.mark.slow
@pytest.mark.parametrize("lag", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_a_run_repeats_resumes_and_replays(small, lag):
    settings = [*small, ON, f"{LAG}={lag}", "algorithm.dynamic_sampling.max_draws_factor=1.5"]
    _, expected = unbroken(*settings)
    with stopped_at(loop, "learn", 3):
        train(*settings)
    job = train(*settings)
    assert digest(job) == expected
    assert main(["replay", str(job.folder), "--step", "4", "--out", "again"]) == 0
    assert checkpoint_sha256(Path("again")) == checkpoint_sha256(job.folder / "checkpoints/step-4")
    ours, plain = drawn(job), drawn(train(*settings, "algorithm.curriculum.enabled=false"))
    moved = [
        step for step, n in ours.keys() & plain.keys() if ours[step, n][0] != plain[step, n][0]
    ]
    assert min(moved) >= 2 + lag


def test_an_eager_run_takes_its_journal_back_whatever_it_has_learnt_since(small):
    settings = [*small, ON, "schedule=eager", "train.steps=3"]
    with stopped_at(loop, "learn", 3):
        train(*settings)
    job = make_plan(["experiment=toy", *settings]).of("train")[0]
    kept = {f"{p.parent.name}-{int(p.stem):04d}" for p in job.state_folder.rglob("episodes/*/*")}
    with calls(Rollouts, "_play") as plays:
        train(*settings)
    assert kept
    assert kept.isdisjoint(slot.episode_id for _, _, slot in plays)


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_with_run_ahead_timing_has_no_say_in_the_draws(tmp_path, tiny_model, monkeypatch, lag):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(CHECKOUT)
    scripted = importlib.import_module("benchmarks.scripted")
    scripted.write_project(tiny_model, tasks=12)
    sizes = "train.steps=4 train.groups_per_step=2 train.group_size=2 tasks.heldout_size=2"
    settings = [*scripted.SETTINGS, *sizes.split(), "sampler=vllm", f"{LAG}={lag}"]
    settings.append("tasks.validation=on_first_use")

    def tasks(*more):
        plan = make_plan([*settings, *more])
        machines = scripted.Machines(scripted.Script(1, group_size=2), Chat.load(tiny_model))
        with scripted.standing_in(machines):
            for job in (*plan.of("tasks"), *plan.of("train")):
                scripted.execute(plan, job)
        return drawn(job)

    assert tasks(ON, "schedule.max_in_flight=1") == tasks(ON) != tasks()
