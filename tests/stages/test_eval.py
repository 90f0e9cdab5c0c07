"""`rollbook eval`, of checkpoints and of endpoints, and the two guides to it."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.endpoint import behind, calls, fails, in_turn, says, serve
from support.guides import follow, read_blocks
from support.own_code import GUESS, write_module
from support.pages import Page
from support.projects import environment, rows, run_here
from support.swe import printed

from rollbook.analysis.viewer.pages import create_app
from rollbook.cli.main import main
from rollbook.config.bundle import bundled
from rollbook.config.tasks import TasksConfig
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.plan_files import save_plan
from rollbook.pipeline.running.execute import execute
from rollbook.sampler.openai import client
from rollbook.tasks.pool import load_pool

pytestmark = pytest.mark.slow

EVAL = ("eval", "experiment=toy", "tasks.limit=24")
ONLY = ("eval.only=true", "tasks.heldout=all")


@pytest.fixture(autouse=True)
def _in_this_process(toy, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(client, "FIRST_WAIT", 0)
    monkeypatch.setattr(
        "rollbook.cli.run.drive", lambda plan, jobs, **_: [execute(plan, job) for job in jobs]
    )


def number(body):
    return int(re.search(r"\d+", body["messages"][-1]["content"])[0])


def knowing(body):
    """The model `good` knows every answer, and any other only that of a multiple of 3."""
    return says(f"#### {number(body) % 3 if body['model'] == 'good' else 0}")


def test_the_whole_pool_is_one_suite_beside_the_named_ones():
    config = TasksConfig(path="pool.jsonl", heldout="all", suites={"again": "pool.jsonl"})
    assert [task.suite for task in load_pool(config).tasks] == ["pool"] * 120 + ["again"] * 120
    repair = TasksConfig(heldout="all", heldout_size=2, repair={"train": 3, "unseen": 1})
    assert [task.suite for task in load_pool(repair).tasks] == ["pool"] * 6


def test_models_are_arms_that_one_seed_compares_and_none_is_asked_twice(capsys):
    with serve(knowing) as server:
        alone = printed(capsys, *EVAL, *behind(server, "good"))
        metrics = printed(capsys, *EVAL, *behind(server, "good,poor"), "schedule.max_in_flight=3")
        assert len(server.requests) == 2 * 24 * 2
        assert server.keys[0] is None
        assert main([*EVAL, *behind(server, "good")]) == 0
        assert "is not asked again" in capsys.readouterr().err
        printed(capsys, *EVAL, *behind(server, "good"), "sampler.openai.revision=later")
        assert len(server.requests) == 3 * 24 * 2
    assert alone in [json.loads(f.read_bytes()) for f in Path("results").rglob("metrics.json")]
    share = sum(number(r) % 3 == 0 for r in server.requests[:48]) / 48
    good, poor = metrics["rates"]
    assert (good["suite"], good["checkpoint"], good["tasks"]) == ("pool", "model", 24)
    assert (good["estimate"], poor["estimate"]) == (1, pytest.approx(share))
    assert [entry["k"] for entry in poor["pass_at_k"]] == [1, 2]
    (contrast,) = metrics["contrasts"]
    assert (contrast["estimate"], contrast["verdict"]) == (pytest.approx(1 - share), "better")
    assert (metrics["warnings"], metrics["gains"], metrics["training"]) == ([], [], [])
    assert {path.name for path in Path("results").iterdir()}.isdisjoint({"rft", "train"})


def test_an_endpoints_failure_is_left_out_of_the_rate_and_a_cut_reply_is_not(capsys):
    def flaky(body):
        return {0: fails(500), 1: says("#### ", "length")}.get(number(body) % 5) or knowing(body)

    with serve(flaky) as server:
        metrics = printed(capsys, *EVAL, *behind(server, "good"), "sampler.openai.max_retries=1")
    asked = {number(request) for request in server.requests}
    lost, cut = (2 * sum(n % 5 == rest for n in asked) for rest in (0, 1))
    (rate,) = metrics["rates"]
    assert (rate["ungraded"], rate["graded"], rate["resolved"]) == (
        lost,
        48 - lost,
        48 - lost - cut,
    )
    assert [warning["code"] for warning in metrics["warnings"]] == ["ungraded", "limits"]
    assert metrics["warnings"][1]["message"].startswith(f"{cut} of {48 - lost} episodes")


def test_an_endpoint_that_mostly_fails_gives_no_rate_until_it_works(capsys):
    with serve(in_turn(fails(400))) as server:
        assert main([*EVAL, *behind(server, "good"), "--json"]) == 1
        out, err = capsys.readouterr()
        assert (out, "48 of 48 episodes were aborted" in err) == ("", True)
        server.answer = knowing
        assert printed(capsys, *EVAL, *behind(server, "good"))["rates"][0]["resolved"] == 48


def test_after_a_kill_only_the_request_that_was_under_way_is_made_again():
    def guess(body):
        if len(server.requests) == 5:
            job.kill()
            job.wait()
            return None
        return says(str((len(body["messages"]) + 1) // 2))

    write_module(GUESS)
    rows_ = (json.dumps({"instance_id": n, "secret": 3}) + "\n" for n in range(2))
    Path("games.jsonl").write_text("".join(rows_))
    with serve(guess) as server:
        game = ("tasks.path=games.jsonl", "tasks.environment=game:Guess", "eval.samples=1")
        settings = (*ONLY, *game, *behind(server), "schedule.max_in_flight=1")
        plan = run_here(*settings, until="tasks")
        module = (sys.executable, "-m", "rollbook.pipeline.running.execute")
        job = subprocess.Popen([*module, save_plan(plan), plan.of("dump")[0].key, "log"])
        assert job.wait(600) == -9
        (grade,) = run_here(*settings, until="grade").of("grade")
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 5, 1, 3, 3, 5]
    found = rows(grade.folder, "SELECT raw_reward, prompt_tokens, response_tokens FROM episodes")
    assert found == [{"raw_reward": 0.75, "prompt_tokens": 10, "response_tokens": 9}] * 2
    for job in (*plan.of("dump"), grade):  # A record with no tokens can be read while it grows.
        job.manifest_path.unlink()
        assert len(rows(job.folder, "FROM episodes")) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run sampler=openai", "RFT and RL cannot sample with it"),
        ("run tasks.heldout=all", "leaves no task to train on"),
        ("eval sampler=openai", "needs sampler.openai.url and sampler.openai.model"),
        ("eval sampler.openai.model=m", "add sampler=openai"),
        ("eval sampler=openai sampler.openai.url=localhost:1", "not like http://HOST:PORT/v1"),
        ("eval sampler=openai sampler.openai.url=http://me:pw@localhost:1/v1", "no credentials"),
        ("eval sampler=openai +sampler.openai.extra_body.n=2", "n cannot be set here"),
        ("eval sampler=openai harness.agent=a:b", "unset harness.agent"),
    ],
)
def test_bad_settings_are_refused_before_any_job(words, cause, capsys):
    assert main([*words.split(), "experiment=toy"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("results").exists()


DEMO = "conf/experiment/demo.yaml"
NEW = {name: bundled(name).read_text() for name in ("params.yaml", "conf/config.yaml", DEMO)}
OWN = "tasks.path=pool.jsonl"


@pytest.mark.parametrize(
    ("files", "words", "tokens"),
    [
        ({}, OWN, 256),
        (NEW, "tasks.mix.a.path=pool.jsonl", 256),
        (
            NEW,
            "sampler=openai sampler.openai.url=http://localhost:1/v1 sampler.openai.model=m",
            256,
        ),
        (NEW, "tasks.limit=4", 256),
        (NEW, "tasks.heldout=split", 32),
        (NEW, f"{OWN} experiment=demo", 32),
        (NEW, f"{OWN} tasks.heldout=split", 256),
        ({"params.yaml": "experiment: math"}, OWN, 128),
        ({DEMO: NEW[DEMO].replace("turn_tokens: 32", "turn_tokens: 99")}, OWN, 99),
    ],
)
def test_the_demos_limits_cut_no_other_pool_unless_chosen(files, words, tokens, monkeypatch):
    plans = []
    monkeypatch.setattr(
        "rollbook.cli.eval.print_pending", lambda plan, *_, **__: plans.append(plan)
    )
    for name, text in files.items():
        Path(name).write_text(text)
    assert main(["eval", "--dry-run", "model.name=model", *words.split()]) == 0
    assert plans[0].of("dump")[0].config.harness.max_turn_tokens == tokens


def test_a_checkpoint_scores_as_it_did_in_its_run(toy_rft, capsys):
    (checkpoint,) = toy_rft.glob("rft/*/checkpoints/*")
    in_a_run = ("rft.enabled=false", f"model.name={checkpoint}")
    plan = make_plan(["experiment=toy", *in_a_run])
    for job in (*plan.of("tasks"), plan.of("dump")[0], plan.of("grade")[0]):
        execute(plan, job)
    printed(capsys, "eval", "experiment=toy", *in_a_run, "tasks.heldout=split")
    query = "SELECT messages, resolved FROM episodes WHERE checkpoint = '{}' ORDER BY episode_id"
    alone, base = (rows("results", query.format(name)) for name in ("model", "base"))
    assert (alone, len(alone)) == (base, 8)


def test_the_guide_compares_two_checkpoints(toy_rft, capsys):
    """It departs from the guide in taking two tiny models, whose folders have one name."""
    source, command, _ = read_blocks("docs/guides/checkpoint.md")
    Path(source.file).write_text(source.text)
    (warm,) = toy_rft.glob("rft/*/checkpoints/*")
    for name, model in (("a", Path("model").resolve()), ("b", warm)):
        Path(name).mkdir()
        Path(name, "last").symlink_to(model)
    words = [*command.text.replace("\\\n", "").split()[1:-1], "tasks.limit=4"]
    assert main([*words, f"model.name={Path.cwd()}/a/last,{Path.cwd()}/b/last"]) == 0
    said = capsys.readouterr().out
    for line in ("model.name=a/last pass@4", "model.name=a/last - model.name=b/last", "Report: "):
        assert line in said

    # Published settings keep only a path's last part, yet these two must not pass for one arm.
    archives = []
    for name in "ab":
        assert main([*words, f"model.name={Path(name, 'last').absolute()}"]) == 0
        archives += re.findall("Archive: (.*)", capsys.readouterr().out)
    assert len(printed(capsys, "compare", *archives)["contrasts"]) == 1


def test_the_guide_evaluates_an_endpoint_and_stores_no_key(tmp_path, capsys):
    """It departs from the guide in its port, and in taking two tasks."""
    key = "k3y-of-this-test"
    mends = {
        task.statement: [(action.name, action.arguments) for action in task.spec.actions]
        for task in load_pool(TasksConfig(heldout="all", limit=2)).tasks
    }

    def mend(body):
        if len(server.requests) == 1:
            return fails(429, key, {"Retry-After": "0"})
        made = sum(message["role"] == "assistant" for message in body["messages"])
        (question,) = (m["content"] for m in body["messages"] if m["role"] == "user")
        return calls([*mends[question], ("submit", {})][made])

    with serve(mend) as server:
        (block,) = read_blocks("docs/guides/endpoint.md")
        text = block.text.replace("http://localhost:8000/v1", server.url)
        text = text.replace("tasks.limit=8", "tasks.limit=2 eval.samples=2")
        _, (said,) = follow([replace(block, text=text)], tmp_path, environment(OPENAI_API_KEY=key))
    assert set(server.keys) == {f"Bearer {key}"}
    assert re.search(r"model +100.0%", "\n".join(said))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if key.encode() in path.read_bytes()] == []

    (report,) = Path("results").rglob("report.html")
    assert "calls submit" in report.read_text()
    lines = [json.loads(line) for line in Path("solved/sft.jsonl").read_text().splitlines()]
    assert [line["tools"] for line in lines] == [server.requests[0]["tools"]] * 4
    assert lines[0]["messages"][-1]["tool_calls"][0]["function"]["name"] == "submit"
    viewer = create_app([Path("results")]).test_client()
    assert "main" in Page(viewer, "/").text
    assert "calls submit" in Page(viewer, Page(viewer, "/episodes").links("/episode?")[0]).text
    query = "SELECT messages, resolved, response_tokens FROM episodes ORDER BY ALL"
    for form in ("atif", "combo2"):
        assert main(["export", "results/archive", "--format", form, "--out", form]) == 0
        assert main(["import", form, "--out", f"{form}-back"]) == 0
        back, stored = (rows(path, query) for path in (f"{form}-back", "results"))
        assert [row | {"messages": 0} for row in back] == [row | {"messages": 0} for row in stored]
    assert main(["verify", "results"]) == 0
