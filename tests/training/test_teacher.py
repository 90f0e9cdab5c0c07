"""On-policy distillation through the whole chain. tests/cluster/vllm has a served teacher."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.learners import plain_model
from support.models import save_tiny_model, tiny_tokenizer
from support.projects import rows, run_here
from support.stops import calls, digest, stopped_at, train, unbroken

from rollbook.analysis.scans.curves import read_runs
from rollbook.analysis.scans.judging import by_pattern
from rollbook.analysis.scans.verdicts import summaries
from rollbook.cli.main import main
from rollbook.errors import InputError
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.preflight import preflight
from rollbook.record.reader import open_record
from rollbook.rollout.rollouts import Rollouts
from rollbook.training.teacher.local import LocalTeacher

pytestmark = pytest.mark.slow

KEY = "algorithm.distillation"
TAUGHT = f"{KEY}.teacher=teacher"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=5, head_dim=8)


@pytest.fixture(autouse=True)
def _with_teacher(warm_toy, teacher):
    shutil.copytree(teacher, warm_toy / "teacher")


def planned(*overrides):
    return make_plan(["experiment=toy", *overrides])


@torch.no_grad()
def test_the_record_has_the_teachers_logprobs_and_replays_without_it(teacher, capsys):
    job = train(TAUGHT, f"{KEY}.coef=0.5", "train.sampling.temperature=0.8")
    model = plain_model(teacher)
    segments = rows(job.folder, "FROM segments JOIN episodes USING (episode_id) WHERE step = 1")
    advantages, gaps = [], []
    for row in segments:
        ids, start = row["token_ids"], row["prompt_tokens"]
        logprobs = (model(torch.tensor([ids])).logits[0] / 0.8).log_softmax(-1)
        expected = [logprobs[at - 1, ids[at]].item() for at in range(start, len(ids))]
        assert row["teacher_logprobs"] == pytest.approx([None] * start + expected, abs=1e-4)
        own = [p - q for p, q in zip(row["learner_logprobs"][start:], expected, strict=True)]
        gaps += own
        advantages += [row["advantage"] - 0.5 * gap for gap in own]
    assert len(segments) == 16
    assert any(row["advantage"] for row in segments)
    (step,) = rows(job.folder, "FROM steps WHERE step = 1")
    assert step["teacher_kl"] == pytest.approx(sum(gaps) / len(gaps), abs=1e-4)
    assert step["loss"] == pytest.approx(-sum(advantages) / len(advantages), abs=1e-4)

    shutil.rmtree("teacher")
    capsys.readouterr()
    assert main(["replay", str(job.folder), "--step", "2", "--out", "again", "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["weights_sha256"], replayed["drift"]) == (replayed["recorded_sha256"], None)


def test_groups_with_equal_rewards_are_trained():
    job = train(TAUGHT, "rft.enabled=false")
    assert rows(job.folder, "SELECT DISTINCT fate, reward, advantage FROM episodes") == [
        {"fate": "trained", "reward": 0, "advantage": 0}
    ]
    steps = rows(job.folder, "FROM steps ORDER BY step")
    assert {(step["groups_sampled"], step["groups_rl"]) for step in steps} == {(4, 4)}
    assert all(step["grad_norm"] > 0.1 for step in steps)


def test_alone_the_reward_moves_nothing_and_an_equal_teacher_nothing_either():
    (start,) = Path("results/rft").glob("*/checkpoints/rft")
    job = train(f"{KEY}.teacher={start}", f"{KEY}.alone=true", "train.steps=1")
    assert len(rows(job.folder, "SELECT DISTINCT reward FROM episodes")) == 2
    (step,) = rows(job.folder, "FROM steps")
    assert step["grad_norm"] < 1e-4
    assert abs(step["teacher_kl"]) < 1e-5
    with open_record(job.folder) as record:
        runs = read_runs(record, by_pattern(record, re.compile("1"), "assistant"))
    assert [arm["pay"] for arm in summaries(runs, 0.95)] == ["unmeasured"]


def test_a_run_whose_teacher_failed_goes_on_with_the_batch_that_it_had_sampled():
    _, expected = unbroken(TAUGHT)
    with stopped_at(LocalTeacher, "score", 2):
        train(TAUGHT)
    with calls(Rollouts, "_play") as plays:
        assert digest(train(TAUGHT)) == expected
    assert plays == []


def test_the_key_holds_the_teachers_content_and_leaves_rft_alone():
    def keys(*overrides):
        return [planned(*overrides).of(stage)[0].key for stage in ("rft", "train")]

    first = keys(TAUGHT)
    shutil.copytree("teacher", "moved")
    assert keys(f"{KEY}.teacher=moved") == first
    save_tiny_model(Path("moved"), seed=6)
    others = [keys(f"{KEY}.teacher=moved"), keys(), keys(TAUGHT, f"{KEY}.alone=true")]
    assert {rft for rft, _ in others} == {first[0]}
    assert len({key for _, key in [first, *others]}) == 4


def refused(*overrides):
    with pytest.raises(InputError) as error:  # noqa: PT012
        plan = planned(*overrides)
        preflight(plan, plan.of("train"), local=True)
    return str(error.value)


def test_a_teacher_that_cannot_score_the_student_is_refused_before_any_job():
    assert refused(f"{KEY}.teacher=./nowhere").startswith(f"{KEY}.teacher: './nowhere' is neither")
    save_tiny_model(Path("short"), max_position_embeddings=64)
    assert refused(f"{KEY}.teacher=short").endswith("set harness.max_context_tokens=64")
    tiny_tokenizer(merges=[("a", "b")]).save_pretrained("teacher")
    assert "another tokenizer than the student (they differ at id 259)" in refused(TAUGHT)
    with pytest.raises(InputError, match="another tokenizer"):  # As under plain Snakemake.
        run_here(TAUGHT, until="train")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([f"{KEY}.url=localhost:1"], "is not like http://HOST:PORT"),
        ([f"{KEY}.alone=true", "algorithm.overlong={limit:8,buffer:2}"], "leaves unused"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, cause):
    assert cause in refused(TAUGHT, *settings)
