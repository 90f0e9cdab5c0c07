"""`rft.data` and RFT's loss curve, through the whole chain."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.endpoint import calls as makes_calls
from support.endpoint import says, serve
from support.guides import read_blocks
from support.learners import plain_model
from support.projects import compose_once, rows, run_here
from support.stops import digest, forget, stopped_at, warnings

from rollbook.cli.main import main
from rollbook.config.tasks import TasksConfig
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline.driver import drive
from rollbook.pipeline.follower import track
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.running.execute import execute
from rollbook.tasks.pool import load_pool
from rollbook.training import rft

pytestmark = pytest.mark.slow

DATA = ("rft.data=chats.jsonl", "rft.rounds=0", "rft.batch_size=4")
TOKENS = "SELECT token_ids, loss_mask FROM segments ORDER BY ALL"


@pytest.fixture(autouse=True)
def _in_this_process(toy, monkeypatch):
    monkeypatch.setattr("rollbook.pipeline.plan.compose", compose_once)
    monkeypatch.setattr(
        "rollbook.cli.run.drive", lambda plan, jobs, **_: [execute(plan, job) for job in jobs]
    )
    write_chats(*(f"Say {n}." for n in range(6)))


def write_chats(*questions):
    chats = (
        [{"role": "user", "content": text}, {"role": "assistant", "content": text[-2:]}]
        for text in questions
    )
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))


def warmed(*overrides, **options):
    return run_here(*overrides, until="rft", **options).of("rft")[0]


def test_the_guide_distils_an_endpoint_in_two_commands():
    """It departs from the guide in its port, and in taking the toy's tasks and model."""

    def answer(body):
        number = int(re.search(r"\d+", body["messages"][-1]["content"])[0])
        return says(f"So #### {number % 3 if number % 5 else 9}")

    (block,) = read_blocks("docs/guides/distil.md")
    with serve(answer) as server:
        text = block.text.replace("\\\n", "").replace("http://localhost:8000/v1", server.url)
        text = text.replace("=math", "=toy eval.samples=1").replace("tokens=256", "tokens=12")
        first, second = (line.split()[1:] for line in text.splitlines())
        assert (main(first), main(second)) == (0, 0)
    plan = make_plan(second[1:])
    assert all(job.manifest_path.exists() for job in plan.jobs.values())
    pool = rows(plan.of("tasks")[0].folder, "SELECT task_id, split FROM tasks")
    solved = [task for task in pool if int(task["task_id"][1:]) % 5]
    expected = {task["task_id"] for task in solved if task["split"] == "train"}
    trained = rows(plan.of("rft")[0].folder, "FROM episodes")
    assert sorted(episode["task_id"] for episode in trained) == sorted(expected)
    assert len(expected) < len(solved)

    report = plan.of("analysis")[0].folder
    (curve,) = json.loads((report / "metrics.json").read_bytes())["rft"]
    losses = [row["loss"] for row in rows(plan.of("rft")[0].folder, "FROM rft_steps ORDER BY step")]
    assert (curve["arms"], curve["curves"]["loss"]) == (["main"], pytest.approx(losses))
    assert losses[-1] < losses[0] / 3
    assert "RFT loss" in (report / "report.html").read_text()


def test_an_endpoints_calls_its_export_and_its_import_all_give_the_students_own_tokens():
    pool = ["tasks.path=null", "tasks.repair={train:2,unseen:0}", "tasks.heldout_size=1"]
    pool += ["tasks.validation=none", "harness.max_turn_tokens=400"]
    tasks = load_pool(TasksConfig(heldout="all", heldout_size=1, repair={"train": 2, "unseen": 0}))
    actions = {task.statement: task.spec.actions for task in tasks.tasks}

    def mend(body):
        made = sum(message["role"] == "assistant" for message in body["messages"])
        action = actions[body["messages"][0]["content"]][made]
        return makes_calls((action.name, action.arguments))

    with serve(mend) as server:
        endpoint = ["sampler=openai", f"sampler.openai.url={server.url}", "sampler.openai.model=m"]
        assert main(["eval", "experiment=toy", *pool, *endpoint, "eval.samples=1"]) == 0
    assert len(rows("results", "FROM episodes WHERE resolved")) == 3
    for form, more in (("sft", ["--include-eval"]), ("atif", [])):
        assert main(["export", "results/archive", "--format", form, "--out", form, *more]) == 0
    assert main(["import", "atif", "--out", "imported"]) == 0
    settings = [*pool, "rft.rounds=0", "rft.epochs=1"]
    expected = rows(warmed(*settings, "rft.demonstrations=2").folder, TOKENS)
    assert len(expected) == 2
    for data in ("results", "sft", "imported"):
        assert rows(warmed(*settings, f"rft.data={data}").folder, TOKENS) == expected


@torch.no_grad()
def test_the_curve_is_the_loss_on_the_replies_and_survives_a_stop(tiny_model):
    settings = [*DATA, "rft.batch_size=6", "rft.epochs=3", "train.checkpoint.minutes=1e-9"]
    job, model, losses = warmed(*settings), plain_model(tiny_model), []
    for row in rows(job.folder, TOKENS):
        ids = torch.tensor(row["token_ids"])
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        losses += (-logprobs[-3:]).tolist()  # A digit, a full stop and the end of the turn.
    steps = rows(job.folder, "FROM rft_steps ORDER BY step")
    assert steps[0]["loss"] == pytest.approx(sum(losses) / 18, abs=1e-5)
    assert [(s["step"], s["round"], s["epoch"], s["trained_tokens"]) for s in steps] == [
        (n, 0, n, 18) for n in (1, 2, 3)
    ]
    expected = digest(job)
    forget(job)
    with stopped_at(rft, "learn", 3):
        warmed(*settings)
    Path("chats.jsonl").touch()
    assert digest(warmed(*settings)) == expected


def test_mlflow_has_the_curve_before_rl_starts(monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    uri = f"sqlite:///{Path.cwd()}/mlflow.db"
    track(plan := run_here(*DATA, f"tracking.uri='{uri}'", until="rft"))
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("toy").experiment_id
    (child,) = client.search_runs([experiment], "tags.`rollbook.arm` = 'main'")
    points = sorted(
        (p.step, p.value) for p in client.get_metric_history(child.info.run_id, "rft/loss")
    )
    steps = rows(plan.of("rft")[0].folder, "SELECT step, loss FROM rft_steps ORDER BY step")
    assert (points, len(points)) == ([tuple(step.values()) for step in steps], 4)


def test_a_replay_needs_neither_the_data_nor_the_checkpoint(capsys):
    plan = run_here(*DATA, "train.steps=1", until="train")
    Path("chats.jsonl").unlink()
    shutil.rmtree(plan.of("rft")[0].folder / "checkpoints")
    capsys.readouterr()
    folder = str(plan.of("train")[0].folder)
    assert main(["replay", folder, "--step", "1", "--out", "again", "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["weights_sha256"], replayed["drift"]) == (replayed["recorded_sha256"], None)


def test_the_key_holds_the_datas_content_and_a_job_refuses_other_content():
    def key(*overrides):
        return make_plan(["experiment=toy", *overrides]).of("rft")[0].key

    plan = run_here(*DATA, until="tasks")
    shutil.copy("chats.jsonl", "moved.jsonl")
    first = plan.of("rft")[0].key
    assert key(*DATA, "rft.data=moved.jsonl", "rft.demonstrations=3") == first
    write_chats("Another.")
    assert len({first, key(*DATA), key(*DATA[1:])}) == 3
    with pytest.raises(RollbookError, match="has changed since the run was planned"):
        execute(plan, plan.of("rft")[0])


def test_what_is_left_out_is_counted_and_nothing_left_is_an_error():
    held = [
        t.statement for t in load_pool(TasksConfig(path="pool.jsonl", heldout_size=4)).tasks[-4:]
    ]
    write_chats(*held, "x" * 99, "Kept.")
    with warnings() as lines:
        job = warmed(*DATA, "harness.max_context_tokens=64")
    assert len(rows(job.folder, "FROM episodes")) == 1
    assert any("left out: 4 of held-out tasks, 1 of over 64 tokens" in line for line in lines)
    write_chats(*held)
    with pytest.raises(InputError, match="all are left out: 4 of held-out tasks"):
        warmed(*DATA)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["rft.data=nowhere"], "rft.data: nowhere: no such file or folder"),
        (["rft.data=conf"], "rft.data: conf: no record or archive here"),
        (["rft.data=."], "is where this run writes too; name one archive"),
        (["rft.data=pool.jsonl"], "pool.jsonl, line 1: messages is missing"),
        (["rft.data=chats.jsonl", "rft.enabled=false"], "data is set, but RFT is off"),
    ],
)
def test_data_that_cannot_be_used_stops_the_run_before_any_job(
    settings, cause, monkeypatch, capsys
):
    monkeypatch.setattr("rollbook.cli.run.drive", drive)
    assert main(["run", "experiment=toy", *settings]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("results").exists()


def test_a_record_that_lacks_a_table_stops_the_run_before_any_job(monkeypatch, capsys):
    shutil.move(warmed(*DATA).folder, "teacher")
    shutil.rmtree("results")
    (lost,) = Path("teacher").glob("parts/*/episodes.parquet")
    lost.unlink()
    monkeypatch.setattr("rollbook.cli.run.drive", drive)
    assert main(["run", "experiment=toy", "rft.data=teacher"]) == 2
    assert str(lost) in capsys.readouterr().err
    assert not Path("results").exists()
