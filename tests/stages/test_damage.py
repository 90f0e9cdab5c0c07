"""Damage to an unfinished run gets one message and a way on, and costs nothing that is sound."""

import json
import os
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.projects import run_here
from support.stops import calls, digest, flip_a_bit, stopped_at, train, unbroken, warnings

from rollbook.cli.main import main
from rollbook.errors import RollbookError
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.running import execute
from rollbook.rollout.rollouts import Rollouts
from rollbook.stages import grade
from rollbook.training import loop, rft

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_toy")]

RUN = ["train.steps=4", "train.checkpoint.interval=1", "eval.interval=3"]


def contents(*folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files}


def rewrite(path):
    """Another number in a file that is still valid Parquet."""
    table = pq.read_table(path)
    rewards = pa.array([0.5] * len(table))
    pq.write_table(table.set_column(table.column_names.index("reward"), "reward", rewards), path)


def without_sums(table):
    def damage(part):
        for sums in part.parent.glob("*/sha256.json"):
            sums.unlink()
        (part / f"{table}.parquet").unlink()

    return damage


DAMAGES = {
    "gone": shutil.rmtree,
    "no step row": lambda part: (part / "steps.parquet").unlink(),
    "cut short": lambda part: os.truncate(part / "segments.parquet", 99),
    "rewritten": lambda part: rewrite(part / "episodes.parquet"),
    **{f"older, no {t}": without_sums(t) for t in ("steps", "episodes", "segments", "grades")},
}


def refusal(run):
    with pytest.raises(RollbookError) as raised:
        run()
    return str(raised.value)


def take_the_way_on(message):
    assert main(re.search(r"`rollbook (rewind \S+)`", message)[1].split()) == 0


def test_a_damaged_step_stops_every_retry_with_nothing_lost_until_the_run_is_rewound():
    job, expected = unbroken(*RUN)
    with stopped_at(loop, "learn", 4):
        train(*RUN)
    part = job.folder / "parts" / "000002"
    shutil.copytree(job.folder, "backup")
    for name, damage in DAMAGES.items():
        shutil.rmtree(job.folder)
        shutil.copytree("backup", job.folder)
        damage(part)
        before = contents(job.folder, job.state_folder)
        said = [refusal(lambda: train(*RUN)) for _ in range(2)]
        assert said[0] == said[1], name
        assert said[0].startswith(str(part)), name
        assert contents(job.folder, job.state_folder) == before, name
    later = contents(job.folder / "parts/000003", job.folder / "checkpoints/step-3")
    take_the_way_on(said[0])
    assert set(later.values()) <= set(contents(".rollbook/set-aside").values())
    with calls(Rollouts, "_play") as plays:
        assert digest(train(*RUN)) == expected
    assert {slot.step for _, _, slot in plays} == {2, 3, 4}
    assert main(["rewind", str(job.folder)]) == 2


def test_weights_whose_step_is_gone_are_not_kept_for_the_step_that_replaces_it():
    with stopped_at(loop, "learn", 4):
        train(*RUN)
    (part,) = Path().glob("results/train/*/parts/000003")
    shutil.rmtree(part)
    assert refusal(lambda: train(*RUN)).startswith(f"{part}: missing")


def test_a_longer_run_does_not_take_over_the_steps_of_a_damaged_one():
    _, expected = unbroken("train.steps=3")
    with stopped_at(loop, "learn", 3):
        train("train.steps=4")
    rewrite(*Path().glob("results/train/*/parts/000001/episodes.parquet"))
    assert digest(train("train.steps=3")) == expected


@pytest.mark.parametrize("stage", ["rft", "train"])
def test_damaged_weights_of_an_unfinished_run_are_rebuilt(stage):
    settings = ["rft={demonstrations:4,rounds:0}"] * (stage == "rft")
    (job,) = run_here(*settings, until=stage).of(stage)
    expected = digest(job)
    job.manifest_path.unlink()
    flip_a_bit(*job.folder.glob("checkpoints/*/model.safetensors"))
    with warnings() as said, calls(Rollouts, "_play") as plays:
        run_here(*settings, until=stage)
    assert (digest(job), plays) == (expected, [])
    assert len([line for line in said if "model.safetensors: damaged" in line]) == 1


def test_a_lost_note_of_origin_costs_no_step():
    job, expected = unbroken()
    with stopped_at(loop, "learn", 2):
        train()
    for folder in (job.folder, job.state_folder):
        os.truncate(folder / "started.json", 10)
    said = refusal(train)
    assert "started.json: missing or damaged" in said
    with calls(Rollouts, "_play") as plays:
        assert digest(train(re.search(r"on_code_change=\w+", said)[0])) == expected
    assert not plays


def test_an_altered_episode_in_the_journal_is_sampled_again():
    job, expected = unbroken()
    with stopped_at(loop, "learn", 2):
        train()
    path = min(job.state_folder.glob("journal/episodes/*/*.json"))
    entry = json.loads(path.read_bytes())
    entry["segments"][0]["token_ids"][0] += 1
    path.write_text(json.dumps(entry))
    with warnings() as said:
        assert digest(train()) == expected
    assert len([line for line in said if line.startswith(f"{path} is damaged")]) == 1


def test_rft_does_not_sample_a_lost_round_with_later_weights(toy_rft):
    (weights,) = toy_rft.glob("rft/*/checkpoints/rft")
    settings = [f"model.name={weights}", "train.checkpoint.minutes=1e-9"]
    settings += ["rft={demonstrations:4,batch_size:2,rounds:2,tasks_per_round:3,lr:0.0001}"]
    with calls(rft, "learn") as steps:
        (job,) = run_here(*settings, until="rft").of("rft")
    expected = digest(job)
    shutil.rmtree(job.folder)
    with stopped_at(rft, "learn", len(steps)):
        run_here(*settings, until="rft")
    shutil.rmtree(part := job.folder / "parts" / "000001")
    said = refusal(lambda: run_here(*settings, until="rft"))
    assert said.startswith(f"{part}: missing")
    take_the_way_on(said)
    run_here(*settings, until="rft")
    assert digest(job) == expected


@pytest.mark.parametrize(
    ("stage", "owner", "name"), [("dump", Rollouts, "sample"), ("grade", grade, "read_part")]
)
def test_an_evaluation_makes_only_its_damaged_parts_again(stage, owner, name):
    settings = ["schedule.max_in_flight=2", "rft.enabled=false", "eval.base=false", "train.steps=1"]
    settings += ["algorithm.dynamic_sampling.enabled=false"]
    (job,) = run_here(*settings, until=stage).of(stage)
    expected = digest(job)
    job.manifest_path.unlink()
    (job.folder / "parts/000001/segments.parquet").unlink()
    rewrite(job.folder / "parts/000003/episodes.parquet")
    with warnings() as said, calls(owner, name) as made:
        execute.execute(make_plan(["experiment=toy", *settings]), job)
    assert (digest(job), len(made), len(said)) == (expected, 2, 2)
