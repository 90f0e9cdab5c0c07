"""Whole runs of the tiny model in a user's environment, alone and in a mix."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support.own_code import write_module
from support.projects import rows, run_here
from support.stops import digest, stopped_at, train, unbroken

from rollbook.cli.main import main
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline import code
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.running.execute import execute
from rollbook.pipeline.state import assess
from rollbook.record.writer import RecordWriter
from rollbook.store.fingerprint import plugin_fingerprint
from rollbook.store.manifest import read_manifest

pytestmark = pytest.mark.slow

GAME = """
import random

def games(count=24):
    for n in range(count):
        yield {"instance_id": f"g{n}", "prompt": "Guess.", "secret": n % 3,
               "demonstration": [f"#### {(n + 1) % 3}", f"#### {n % 3}"]}

class Guess:
    def __init__(self, task, seed):
        self.secret, self.name = task.metadata["secret"], task.task_id

    def reset(self):
        return f"Guess {random.randrange(10)}."

    def step(self, reply):
        if reply.endswith(str(self.secret)):
            return Step(reward={"win": 1}, done=True)
        return Step("No.", reward={"miss": 1})

class Broken(Guess):
    def step(self, reply):
        raise RuntimeError("the board is gone")

def short(task, submission, *, most):
    return float(len(submission.response or "x" * 99) <= most) / 2

def digit(task, submission):
    return (submission.response or "").strip("}").endswith(task.spec.answer)
"""
PLAY = (
    *("tasks.path=null", "tasks.source=game:games", "tasks.environment=game:Guess"),
    *("harness.max_turns=2", "grading.weights={miss:-0.125}", "tasks.options={count:64}"),
    *("rft.demonstrations=56", "rft.epochs=3", "rft.rounds=0"),
)


@pytest.fixture
def game(toy):
    write_module(GAME)


def test_it_is_trained_evaluated_replayed_and_regraded(game, capsys):
    plan = run_here(*PLAY, "grading.weights={win:2,miss:-0.125}")
    (archive,), (analysis,) = plan.of("archive"), plan.of("analysis")
    secrets = {
        task["task_id"]: str(int(task["task_id"][1:]) % 3)
        for task in rows(archive.folder, "FROM tasks")
    }
    query = "FROM episodes JOIN grades USING (episode_id) WHERE source = 'policy'"
    wins, openings = defaultdict(list), defaultdict(set)
    for row in rows(archive.folder, query):
        messages = json.loads(row["messages"])
        replies = [m["content"] for m in messages if m["role"] == "assistant"]
        replies = replies[: len(replies) - row["truncated"]]
        won = sum(reply.endswith(secrets[row["task_id"]]) for reply in replies)
        assert row["raw_reward"] == 2 * won - 0.125 * (len(replies) - won)
        assert (row["resolved"], (row["parts"] or {}).get("win", 0)) == (bool(won), won)
        wins[row["checkpoint"]].append(won)
        openings[row["group_id"]].add(messages[0]["content"])
    assert 0 < sum(wins[None]) < len(wins[None])
    assert {len(found) for found in openings.values()} == {1}
    assert len(set().union(*openings.values())) > 1
    rates = json.loads((analysis.folder / "metrics.json").read_text())["rates"]
    (rate,) = (row["estimate"] for row in rates if row["checkpoint"] == "step-2")
    assert rate == pytest.approx(sum(wins["step-2"]) / len(wins["step-2"]))
    assert rate > 0

    capsys.readouterr()
    settings = ("experiment=toy", *PLAY, "grading.weights={win:0.5}", "--json")
    assert main(["regrade", str(plan.of("train")[0].folder.parents[1]), *settings]) == 0
    flips = json.loads(capsys.readouterr().out)["flips"]
    assert {flip["after"] for flip in flips} == {False}  # A win now pays less than 1.

    sys.modules.pop("game")
    Path("game.py").unlink()
    assert main(["replay", str(plan.of("train")[0].folder), "--step", "2", "--out", "again"]) == 0


def test_it_repeats_bit_for_bit_killed_or_not(game):
    job, expected = unbroken(*PLAY)
    with stopped_at(RecordWriter, "write_part", 2):
        train(*PLAY)
    assert not job.manifest_path.exists()
    assert digest(train(*PLAY)) == expected


def test_an_edit_of_the_class_makes_its_results_stale(game):
    plan = run_here(*PLAY, "rft.enabled=false", "train.steps=1", until="dump")
    assert all("game:Guess" in read_manifest(job.manifest_path).code for job in plan.until("dump"))
    Path("game.py").write_text(Path("game.py").read_text().replace('"No."', '"Wrong."'))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(code, "_plugin_fingerprint", plugin_fingerprint)
        states = assess(plan)
    assert {states[job.key].state for job in plan.until("dump")} == {"stale"}


@pytest.mark.parametrize("stage", ["rft", "train", "dump"])
def test_a_run_in_which_most_steps_raise_stops_with_the_cause(warm_toy, stage):
    write_module(GAME)
    (warm,) = Path("results/rft").glob("*/checkpoints/*")  # Its replies end, so `step` is reached.
    settings = {
        "rft": ["rft.demonstrations=0", "rft.rounds=1"],
        "train": ["rft.enabled=false", "train.steps=9"],
        "dump": ["rft.enabled=false"],
    }[stage]
    broken = [*PLAY, f"model.name={warm}", "tasks.environment=game:Broken", *settings]
    plan = run_here(*broken, until="tasks")
    job = plan.of(stage)[0]
    with pytest.raises(
        RollbookError, match=r"game:Broken\.step raised RuntimeError.*board is gone"
    ):
        execute(plan, job)
    assert len(list(job.folder.glob("parts/*"))) == 2 * (stage == "train")


MIX = """\
# @package _global_
defaults: [toy, _self_]
tasks:
  path: null
  heldout_size: 24
  validation: none
  mix:
    sums: {path: pool.jsonl, weight: 1}
    digits: {path: pool.jsonl, weight: 1, reward: "game:digit", harness: {max_turn_tokens: 2}}
    games:
      {source: "game:games", options: {count: 90}, weight: 1, environment: "game:Guess",
       harness: {max_turns: 2}}
    brief:
      {source: "game:games", options: {count: 90}, weight: 1, environment: "game:Guess",
       reward: "game:short", reward_options: {most: 6}, harness: {max_turns: 1}}
rft: {rounds: 0}
"""


def test_each_source_of_a_mix_has_its_own_environment_reward_and_limits(game):
    Path("conf/experiment/mixed.yaml").write_text(MIX)
    (archive,) = run_here(experiment="mixed", until="archive").of("archive")
    query = """SELECT split_part(task_id, ':', 1) AS mix, list(DISTINCT grader) AS graders,
        list(DISTINCT split ORDER BY split) AS splits, max(n_steps) AS turns,
        max(response_tokens) <= 2 AS is_cut
        FROM episodes JOIN grades USING (episode_id) GROUP BY ALL ORDER BY ALL"""
    both = ["eval", "train"]
    assert [tuple(row.values()) for row in rows(archive.folder, query)] == [
        ("brief", ["game:short"], both, 1, False),
        ("digits", ["game:digit"], both, 1, True),
        ("games", ["custom"], both, 2, False),
        ("sums", ["math"], both, 1, False),
    ]


def test_whatever_a_source_sets_is_in_the_keys(game):
    Path("conf/experiment/mixed.yaml").write_text(MIX)
    changes = [
        "sums.harness.max_turns=8",
        "digits.harness.max_turn_tokens=3",
        "digits.reward=null",
        "games.options.count=91",
        "games.environment=game:Broken",
        "brief.reward_options.most=7",
    ]
    overrides = [[], *([f"tasks.mix.{change}"] for change in changes)]
    keys = {make_plan(["experiment=mixed", *own]).of("train")[0].key for own in overrides}
    assert len(keys) == len(overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.path=null", "tasks.environment=game:Guess"], "needs rows to play"),
        ([*PLAY, "harness.agent=game:short"], "outside agent cannot play"),
        (["tasks.path=null", "tasks.mix={a:{weight:1}}"], "tasks.mix.a.*either path or source"),
    ],
)
def test_settings_that_cannot_work_are_refused(game, overrides, message):
    with pytest.raises(InputError, match=message):
        make_plan(["experiment=toy", *overrides])
