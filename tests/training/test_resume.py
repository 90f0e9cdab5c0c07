"""A run that was stopped, or is made longer, equals one that never was."""

import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.projects import rows, run_here
from support.stops import (
    LAG,
    calls,
    checkpoints,
    digest,
    flip_a_bit,
    forget,
    full_at,
    stopped_at,
    train,
    unbroken,
    warnings,
)

from rollbook.config.training import CheckpointConfig
from rollbook.errors import RollbookError
from rollbook.learner.torch.learner import TorchLearner
from rollbook.model.hashing import checkpoint_sha256
from rollbook.pipeline.plan import make_plan
from rollbook.record.writer import RecordWriter
from rollbook.rollout.journal import Journal
from rollbook.rollout.rollouts import Rollouts
from rollbook.store import environment
from rollbook.store.manifest import read_manifest
from rollbook.training import loop
from rollbook.training import state as replay
from rollbook.training.resume.checkpoints import Checkpoints
from rollbook.training.state import TrainState

pytestmark = pytest.mark.usefixtures("warm_toy")

EVERY_GROUP = "algorithm.dynamic_sampling.enabled=false"


def planned(*overrides):
    return make_plan(["experiment=toy", *overrides]).of("train")[0]


def stopped_in_step(step, *overrides):
    """Its batch is sampled, and not yet trained."""
    with stopped_at(loop, "learn", step):
        train(*overrides)
    return planned(*overrides)


def sampled_steps(plays):
    return sorted({slot.step for _, _, slot in plays})


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("at_end", [True, False])
def test_two_steps_extended_to_four_equal_four(lag, at_end):
    def outcome(job):
        tables = [rows(job.folder, f"FROM {t} ORDER BY ALL") for t in ("episodes", "segments")]
        weights = checkpoint_sha256(job.folder / "checkpoints" / "step-4")
        return digest(job), weights, tables, rows(job.folder, "FROM steps ORDER BY step")

    settings = [f"{LAG}={lag}", f"train.checkpoint.at_end={at_end}", "train.hash_every_step=false"]
    expected = outcome(job := train("train.steps=4", *settings))
    forget(job)
    short = train("train.steps=2", *settings)
    before = digest(short)
    with calls(Rollouts, "_play") as plays, calls(TrainState, "replay") as replays:
        assert outcome(train("train.steps=4", *settings)) == expected
    assert sampled_steps(plays) == [3, 4]
    assert len(replays) == (lag if at_end else 2)
    assert digest(short) == before


def test_a_shorter_run_is_cut_from_a_longer_one():
    _, expected = unbroken()
    train("train.steps=3")
    with calls(Rollouts, "_play") as plays:
        assert digest(train()) == expected
    assert not plays


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.checkpoint.interval=1", "train.lr_schedule=cosine", "train.lr_horizon=6"],
        [f"{LAG}=2", "train.checkpoint={interval:1,keep:1}", "train.lora={rank:2}"],
        [f"{LAG}=1", "schedule.sync_interval=2", "algorithm.hpt.enabled=true"],
    ],
)
def test_two_steps_a_stop_and_two_more_meet_the_same_tasks(settings):
    settings = ["train.steps=4", *settings]
    query = "SELECT episode_id, step, task_id FROM episodes ORDER BY ALL"
    job = train(*settings)
    tasks, expected = rows(job.folder, query), digest(job)
    forget(job)
    stopped_in_step(3, *settings)
    with calls(Rollouts, "_play") as plays:
        train(*settings)
    assert (rows(job.folder, query), digest(job)) == (tasks, expected)
    assert set(sampled_steps(plays)) <= {4}


def test_tasks_that_were_sent_and_not_trained_are_each_trained_once():
    settings = [f"{LAG}=1", EVERY_GROUP]
    with calls(Rollouts, "_play") as plays:
        job = stopped_in_step(2, *settings)
    sent = [slot.task_id for _, _, slot in plays if slot.sample_index == 0]
    query = "FROM episodes WHERE fate = 'trained' AND sample_index = 0 ORDER BY step, draw"
    assert (len(sent), [row["task_id"] for row in rows(job.folder, query)]) == (8, sent[:4])
    train(*settings)
    assert [row["task_id"] for row in rows(job.folder, query)] == sent


def test_under_eager_a_stop_costs_only_the_episodes_in_flight():
    settings = ["schedule=eager", "train.steps=3", EVERY_GROUP]
    with calls(Journal, "add") as ended, stopped_at(Journal, "add", 22):
        train(*settings)
    with calls(Rollouts, "_play") as plays:
        job = train(*settings)
    kept = {episode.episode_id for _, episode in ended}
    assert len(kept) >= 21
    assert not kept & {slot.episode_id for _, _, slot in plays}
    found = rows(job.folder, "SELECT draw, sample_index FROM episodes ORDER BY ALL")
    assert [tuple(row.values()) for row in found] == [divmod(n, 4) for n in range(len(found))]


def test_a_longer_eager_run_takes_up_what_the_shorter_left_over():
    first = train("schedule=eager", "train.steps=2")
    assert rows(first.folder, "FROM episodes WHERE step IS NULL")
    job = train("schedule=eager", "train.steps=4")
    draws = [row["draw"] for row in rows(job.folder, "FROM episodes WHERE sample_index = 0")]
    assert sorted(draws) == list(range(len(draws)))


def test_a_resume_on_an_epoch_boundary_goes_on_with_the_next_epoch():
    settings = ["train.groups_per_step=58", "train.group_size=2", EVERY_GROUP, "train.steps=4"]
    with stopped_at(Rollouts, "sample", 3):
        train(*settings, "train.checkpoint.interval=2")
    job = train(*settings)
    met = rows(job.folder, "SELECT (step + 1) // 2 AS epoch, task_id FROM episodes")
    counts = Counter((row["epoch"], row["task_id"]) for row in met)
    assert (len(counts), set(counts.values())) == (2 * 116, {2})


def test_a_row_changed_under_the_same_name_size_and_time_is_not_resumed():
    settings = ["rft.enabled=false", EVERY_GROUP, "train.checkpoint.interval=1"]
    old = stopped_in_step(2, *settings)
    pool = Path("pool.jsonl")
    stat = pool.stat()
    pool.write_text(pool.read_text().replace('"119 mod', '"122 mod'))
    os.utime(pool, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with calls(Rollouts, "_play") as plays, calls(TorchLearner, "load_state") as loads:
        new = train(*settings)
    assert (checkpoints(old), loads, sampled_steps(plays)) == ([1], [], [1, 2])
    assert new.run_id != old.run_id


def test_the_one_checkpoint_survives_a_disk_that_fills_during_the_next():
    settings = ["train.steps=3", "train.checkpoint={interval:1,keep:1}"]
    job, expected = unbroken(*settings)
    with (
        warnings() as said,
        full_at(TorchLearner, "save_state", 2),
        pytest.raises(OSError, match=r"File too large: '\.rollbook/state/.*/journal/"),
    ):
        train(*settings)
    assert said[0].startswith("no checkpoint was saved")
    assert "checkpoints/000002" in said[0]
    assert [path.name for path in job.state_folder.glob("checkpoints/*")] == ["000001"]
    with calls(TorchLearner, "load_state") as loads:
        assert digest(train(*settings)) == expected
    assert [folder.name for _, folder in loads] == ["000001"]


@pytest.mark.parametrize(
    ("owner", "name", "call", "file"),
    [
        (RecordWriter, "write_part", 2, "parts/000002"),
        (TorchLearner, "export", 1, "checkpoints/step-2"),
    ],
)
def test_a_full_disk_is_named_and_costs_no_episode(owner, name, call, file):
    job, expected = unbroken()
    with full_at(owner, name, call), pytest.raises(OSError, match=f"{job.folder}/{file}'"):
        train()
    with calls(Rollouts, "_play") as plays:
        assert (digest(train()), plays) == (expected, [])


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 99), Path.unlink])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(damage):
    settings = ["train.steps=3", "train.checkpoint.interval=1"]
    job, expected = unbroken(*settings)
    stopped_in_step(3, *settings)
    damage(job.state_folder / "checkpoints" / "000002" / "learner.safetensors")
    with warnings() as said, calls(TrainState, "replay") as replays:
        assert digest(train(*settings)) == expected
    assert said[0].startswith(f"{job.state_folder}/checkpoints/000002 is damaged")
    assert len(replays) == 1


def test_a_damaged_part_of_an_unfinished_record_is_not_trained_on():
    path = stopped_in_step(2).folder / "parts" / "000001" / "segments.parquet"
    chunk = pq.ParquetFile(path).metadata.row_group(0).column(6)
    end = (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size
    flip_a_bit(path, at=(end - 4) / path.stat().st_size)
    with pytest.raises(RollbookError, match=f"{path}: damaged"):
        train()


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (["train.checkpoint={interval:2,at_end:false}"], [2, 4]),
        (["train.checkpoint={minutes:1e-9,keep:3}"], [3, 4, 5]),
        (["train.checkpoint={interval:1,keep:1}", f"{LAG}=2"], [3, 4, 5]),
        (["train.checkpoint.at_end=false"], []),
    ],
)
def test_checkpoints_by_count_by_timer_and_how_many_stay(settings, kept):
    job = train("train.steps=5", *settings)
    assert checkpoints(job) == kept
    assert (job.folder / "checkpoints" / "step-5").exists()


def test_sigterm_lets_the_step_end_and_saves_it():
    job, expected = unbroken("train.steps=3")
    with (
        calls(loop, "learn", lambda n: n == 2 and os.kill(os.getpid(), signal.SIGTERM)),
        pytest.raises(RollbookError, match="stopped by SIGTERM"),
    ):
        train("train.steps=3")
    assert checkpoints(job) == [2]
    with calls(TrainState, "replay") as replays:
        assert (digest(train("train.steps=3")), replays) == (expected, [])


def test_a_resume_that_cannot_match_goes_on_and_says_how_far_it_drifted(monkeypatch):
    stopped_in_step(3, "train.steps=3")
    monkeypatch.setattr(replay, "learning_rate", lambda step, config: config.lr * 1.001)
    with warnings() as said:
        manifest = read_manifest(train("train.steps=3").manifest_path)
    assert manifest.status == "complete"
    assert said[0].startswith("replay drifted from the record from step 1 on")
    assert 0 < float(manifest.detail.split("log-probs by up to ")[1].split(",")[0]) < 0.1


def test_a_resume_with_other_threads_and_nothing_to_replay_says_so(monkeypatch):
    import torch

    train()
    threads = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads + 1)
    with warnings() as said:
        train("train.steps=3")
    assert f"other conditions (threads: {threads} -> {threads + 1})" in said[0]


def test_a_resume_whose_learner_takes_other_kernels_says_so(monkeypatch):
    def compiling(state, *resume_point):
        start(state, *resume_point)
        environment.note_kernels("compiled")

    monkeypatch.setattr(environment, "_kernels", set())
    train()
    start = TrainState.start
    monkeypatch.setattr(TrainState, "start", compiling)
    with warnings() as said:
        train("train.steps=3")
    assert "other conditions (kernels: eager -> compiled and eager)" in said[0]


def test_a_checkpoint_of_a_release_that_noted_no_kernels_is_called_so(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_kernels", set())
    checkpoints = Checkpoints(tmp_path / "saved", CheckpointConfig(), str)
    checkpoints.save(1, lambda _: None, needed=1)
    checkpoints.wait()
    environment.note_kernels("eager")
    with warnings() as said:
        checkpoints.warn_if_moved(1)
    assert "(kernels: an earlier release's -> eager)" in said[0]


def test_the_state_of_a_deleted_run_is_not_resumed(monkeypatch):
    _, expected = unbroken("train.steps=3")
    with monkeypatch.context() as patch:  # As other hardware would, this gives other bits.
        patch.setattr(loop, "learning_rate", lambda step, config: 0.01)
        shutil.rmtree(train().folder)
    train()
    assert digest(train("train.steps=3")) == expected


def test_neither_a_second_try_nor_a_laxer_run_gets_a_run_past_its_guards():
    settings = ["rft.enabled=false", "train.steps=3", "train.checkpoint.interval=1"]
    train(*settings, "train.max_empty_steps=9")
    for _ in range(2):
        with pytest.raises(RollbookError, match="step 2: 2 steps in a row had no group"):
            run_here(*settings, "train.max_empty_steps=2", until="train")
