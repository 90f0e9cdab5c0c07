"""Results that earlier releases stored, opened by today's code. `make.py` says how they came about.

Expected values are those releases' own answers, or are read from their files with plain pyarrow.
"""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from formats.answers import COMMANDS, ENDPOINT, answer, ask, steady
from formats.learners import assert_same_training
from formats.packing import HERE, unpack
from support.endpoint import behind, fails, in_turn, serve
from support.pages import Page, exported, viewer
from support.projects import manifests, run_here
from support.stops import calls

import rollbook
from rollbook.analysis import metrics
from rollbook.archive.selection import census
from rollbook.cli.main import main
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.project.versioning import open_project
from rollbook.pipeline.state import CHEAP, assess
from rollbook.record import layout
from rollbook.record.pool import stream_pool, task_row
from rollbook.record.tables import TABLES
from rollbook.store import manifest
from rollbook.training.state import TrainState

SAMPLES = sorted(path.stem for path in HERE.glob("*.json"))
KEPT = ("experiment=toy", "on_code_change=keep")
KINDS = {"v1": {"math", "repo"}, "v1b": {"math", "custom", "harbor"}}


@pytest.fixture(params=SAMPLES)
def sample(request):
    return request.param


@pytest.fixture
def project(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(sample, tmp_path) / "finished")
    return Path.cwd()


def one(pattern):
    (path,) = Path().glob(pattern)
    return path


def load(path):
    return json.loads(path.read_bytes())


def stored(folder, table):
    return [row for f in folder.rglob(f"{table}*.parquet") for row in pq.read_table(f).to_pylist()]


def assert_holds(now, then, place="the answer"):
    """`now` may have more keys than `then`, and more warnings."""
    if place.endswith(".warnings"):
        assert {warning["code"] for warning in then} <= {warning["code"] for warning in now}, place
    elif isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key in then:
            assert_holds(now[key], then[key], f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), place


def test_every_format_version_up_to_todays_has_a_sample(tmp_path):
    for sample in SAMPLES:
        unpack(sample, tmp_path / sample)
    for name, key, today in (
        ("record.json", "format_version", layout.FORMAT_VERSION),
        ("manifest.json", "format_version", manifest.FORMAT_VERSION),
        ("metrics.json", "format_version", metrics.FORMAT_VERSION),
        ("selection_metadata.json", "census_schema_version", census.SCHEMA_VERSION),
    ):
        assert {load(path)[key] for path in tmp_path.rglob(name)} == set(range(1, today + 1)), name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_says_what_it_said(sample, project, name):
    said = load(HERE / f"{sample}.json")
    assert_holds(answer(name, project), said[name], name)


def test_every_stored_cell_is_read(project):
    seen = set()
    for folder in (marker.parent for marker in project.rglob("record.json")):
        with rollbook.Record(folder) as record:
            for table in TABLES:
                if then := stored(folder, table):
                    # A run that two releases made has parts with fewer columns.
                    nulls = dict.fromkeys(column for row in then for column in row)
                    then = [nulls | row for row in then]
                    columns = ", ".join(f'"{column}"' for column in nulls)
                    now = record.arrow(f"SELECT {columns} FROM {table}").to_pylist()
                    assert sorted(map(repr, now)) == sorted(map(repr, then)), (folder, table)
                    seen.add((rollbook.read_manifest(folder).stage, table))
    stages = {"tasks", "rft", "train", "dump", "grade", "archive", "import"}
    assert {stage for stage, _ in seen} == stages
    assert {table for _, table in seen} >= {"episodes", "segments", "grades", "steps", "runs"}


def test_manifests_and_pools_lose_nothing(sample, project):
    for path in project.rglob("manifest.json"):
        then = load(path)
        del then["manifest_sha256"]
        assert_holds(rollbook.read_manifest(path).model_dump(mode="json"), then)

    def parsed(row):
        return row | {name: json.loads(row[name]) for name in ("spec", "metadata")}

    pools = list(project.glob("results/tasks/*"))
    now = [parsed(task_row(task)) for pool in pools for task in stream_pool(pool)]
    assert_holds(now, [parsed(row) for pool in pools for row in stored(pool, "tasks")])
    assert {row["kind"] for row in now} == KINDS[sample]


def test_the_plan_has_the_same_keys_and_nothing_costly_to_do(project):
    plan = make_plan(KEPT)
    states = assess(plan)
    for job in plan.jobs.values():
        then = load(job.manifest_path)
        assert (job.key, job.lineage_key) == (then["key"], then["lineage_key"])
        assert job.stage in CHEAP or states[job.key].state == "done"


def test_the_archive_comes_out_with_the_same_digest(project):
    folder = one("results/archive/*")
    then = load(folder / "manifest.json")["digest"]
    shutil.rmtree(folder)
    run_here(*KEPT, until="archive")
    assert rollbook.read_manifest(folder).digest == then


def test_the_report_has_the_stored_metrics(project):
    assert main(["report", "results/archive", "--out", "report", "--title", "toy"]) == 0
    then = load(one("results/analysis/*/metrics.json"))
    assert then["contrasts"]
    for row in then["contrasts"]:  # Release 0.1.0 judged two arms on one seed.
        row.update(p_value=None, p_adjusted=None, verdict="one seed")
    assert_holds(steady(load(Path("report/metrics.json"))), steady(then))


def test_the_viewer_shows_the_stored_episodes(project):
    client = viewer(Path("results"), Path("imported"))
    episodes = [*stored(Path("results/archive"), "episodes"), *stored(Path("imported"), "episodes")]
    listed = {row["episode_id"]: row["reward"] for row in exported(client)}
    assert {key: float(reward) if reward else None for key, reward in listed.items()} == {
        row["episode_id"]: row["reward"] for row in episodes
    }
    solved = next(row for row in episodes if row["split"] == "train" and row["resolved"])
    messages, key = json.loads(solved["messages"]), solved["episode_id"]
    assert client.get("/messages.json", query_string={"id": key}).json == messages
    for path in ("/episode", "/tokens"):
        assert messages[-1]["content"] in Page(client, path, id=key).text
    assert (
        messages[-1]["content"] in Page(client, "/compare", task=solved["task_id"], left=key).text
    )
    assert "fast" in Page(client, "/").text
    assert any(key in link for link in Page(client, "/groups", group=solved["group_id"]).links())


def test_an_export_has_the_stored_messages(project):
    ask("export", "results", "--format", "sft", "--include-eval", "--out", "solved")
    lines = map(json.loads, Path("solved/sft.jsonl").read_text().splitlines())
    episodes = stored(Path("results/archive"), "episodes")

    def chat(row):
        return [{key: m[key] for key in ("role", "content")} for m in json.loads(row["messages"])]

    assert {line["episode_id"]: line["messages"] for line in lines} == {
        row["episode_id"]: chat(row) for row in episodes if row["resolved"]
    }


@pytest.mark.parametrize("path", ["results/archive", "results/train"])
def test_replay_gives_the_stored_checkpoint(project, path):
    said = ask("replay", path, "--arm", "main", "--step", 2, "--out", "again")
    run = one("results/train/main-*")
    (last,) = (row for row in stored(run, "steps") if row["step"] == 2)
    assert said.keys() >= {"step", "weights_sha256", "recorded_sha256", "drift"}
    assert said["recorded_sha256"] == last["weights_sha256"]
    start = one("results/rft/*/checkpoints/rft")
    assert_same_training(Path("again"), run / "checkpoints/step-2", start)


def test_a_stopped_run_goes_on_from_its_checkpoint_and_its_journal(project, monkeypatch):
    unbroken = one("results/train/main-*").resolve()
    monkeypatch.chdir(project.parent / "unfinished")
    journal = Path(".rollbook/state").glob("*/journal/episodes/*/*.json")
    clocks = [row for path in journal for row in load(path)["timings"]]
    assert {row["step"] for row in clocks} == {2}
    with calls(TrainState, "replay") as replayed:
        (job,) = run_here(*KEPT, "arms=[main]", until="train").of("train")
    assert not replayed
    # An episode that was sampled again would have taken another time.
    timings = stored(job.folder, "timings")
    assert all(any(row.items() <= kept.items() for kept in timings) for row in clocks)
    final, start = "checkpoints/step-2", one("results/rft/*/checkpoints/rft")
    assert_same_training(job.folder / final, unbroken / final, start)
    assert ask("verify", "results")["faults"] == []


@pytest.mark.parametrize("sample", ["v1b"])
def test_an_endpoint_is_not_asked_again_for_stored_replies(project):
    with serve(in_turn(fails(401))) as server:
        settings = (*ENDPOINT, *behind(server))
        (job,) = make_plan(["experiment=blank", *settings]).of("dump")
        with pytest.raises(rollbook.InputError, match="answered 401"):
            run_here(*settings, until="dump", experiment="blank")
        shutil.copytree("replies", job.state_folder / "replies")
        run_here(*settings, until="dump", experiment="blank")
    now, then = (
        {row["task_id"]: row["messages"] for row in stored(folder, "episodes")}
        for folder in (job.folder, Path("evaluated"))
    )
    assert len(then) == 6
    assert now == then


@pytest.mark.parametrize("sample", ["v1b"])
def test_results_come_back_from_dvcs_snapshot(project):
    before = manifests(project)
    shutil.rmtree("results")
    open_project()
    after = manifests(project)
    assert after.items() <= before.items()
    assert {f"results/{name}" for name in after} == {
        str(job.folder) for job in make_plan(KEPT).jobs.values()
    }
