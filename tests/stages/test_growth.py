"""What must not be read, or done again, as an experiment grows. Benchmarks have the times."""

import shutil
from pathlib import Path

import pytest
from support.projects import compose_once, run_here, write_toy

from rollbook.cli.main import main
from rollbook.errors import RollbookError
from rollbook.pipeline import handover
from rollbook.pipeline.explain import Explainer
from rollbook.pipeline.plan import make_plan, parse_plan
from rollbook.pipeline.preflight import preflight
from rollbook.pipeline.running.execute import execute
from rollbook.record.pool import stream_pool, write_pool
from rollbook.record.task import MathSpec, Task
from rollbook.store.hashing import file_sha256, value_sha256
from rollbook.store.manifest import FileEntry, read_manifest, write_manifest
from rollbook.training.state import RunningHistory, history

SMALL = ("rft.enabled=false", "eval.interval=1", "eval.base=false", "train.lr=0.001,0.002")
CHECKPOINT_BYTES = 64 << 20


@pytest.fixture(scope="module")
def finished_results(tmp_path_factory, tiny_model):
    folder = write_toy(tmp_path_factory.mktemp("growth"), tiny_model)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_here(*SMALL)
    return folder / "results"


@pytest.fixture
def finished(toy, finished_results, monkeypatch):
    monkeypatch.setattr("rollbook.pipeline.plan.compose", compose_once)
    shutil.copytree(finished_results, toy / "results")
    return make_plan(["experiment=toy", *SMALL])


def bytes_read(*words):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    assert main(words) == 0
    return so_far() - before


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of reads")
def test_planning_reads_no_checkpoint(finished):
    job = finished.of("train")[0]
    manifest, name = read_manifest(job.manifest_path), "checkpoints/step-2/model.safetensors"
    with (job.folder / name).open("ab") as file:
        file.truncate(CHECKPOINT_BYTES)
    entry = FileEntry(sha256=file_sha256(job.folder / name), bytes=CHECKPOINT_BYTES)
    files = manifest.files | {name: entry}
    write_manifest(job.manifest_path, manifest.model_copy(update={"files": files}))

    assert bytes_read("verify", "results") > CHECKPOINT_BYTES
    for command in (["run"], ["status"], ["run", "--dry-run", "train.steps=3"]):
        assert bytes_read(*command, "experiment=toy", *SMALL) < CHECKPOINT_BYTES / 8


def test_an_evaluation_checks_the_checkpoint_that_it_uses_and_no_other(finished):
    first, second = finished.of("dump")[:2]
    weights = finished.input(second, "weights").folder / "checkpoints/step-2/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    execute(finished, first)
    for job in (second, *finished.of("archive")):
        with pytest.raises(RollbookError, match=f"{weights}: damaged"):
            execute(finished, job)


def test_a_missing_job_is_compared_with_the_nearest_of_several_results(finished):
    changed = make_plan(["experiment=toy", *SMALL, "train.group_size=5"])
    for old, new in zip(finished.of("train"), changed.of("train"), strict=True):
        reason = f"differs from {old.folder.name} in train.group_size: 4 -> 5"
        assert Explainer().missing(new) == reason


def test_a_plan_comes_back_as_it_was_written(toy):
    grid = "model.chat_template_kwargs.x=1,true"  # Equal in Python, and not to a template.
    plan = make_plan(["experiment=toy", "seeds=[0,1]", grid])
    parsed = parse_plan(plan.model_dump_json().encode())
    assert parsed == plan
    assert parsed.model_dump_json() == plan.model_dump_json()


def test_a_run_reads_its_pool_once_and_stores_the_same(finished, monkeypatch):
    (job,) = finished.of("tasks")
    digest, loads, load_pool = read_manifest(job.manifest_path).digest, [], handover.load_pool
    shutil.rmtree("results")
    monkeypatch.setattr(
        handover, "load_pool", lambda *a, **k: loads.append(1) or load_pool(*a, **k)
    )
    preflight(finished, [job], local=True)
    execute(finished, job)
    assert len(loads) == 1
    assert read_manifest(job.manifest_path).digest == digest
    assert not list(Path(".rollbook/pools").iterdir())


def test_a_pool_that_was_edited_after_planning_is_not_handed_over(finished):
    (job,), sound = finished.of("tasks"), Path("pool.jsonl").read_text()
    Path("pool.jsonl").write_text(sound.replace("119 mod", "122 mod"))
    handover.read_ahead(job)
    Path("pool.jsonl").write_text(sound)
    assert not any("122 mod" in task.statement for task in handover.take_pool(job).tasks)


def test_the_suites_are_found_in_any_row_group(tmp_path):
    task = Task(task_id="", source="test", statement="?", spec=MathSpec(answer="1"))
    suites = {5: "a", 127: "a", 399: "b"}
    tasks = [
        task.model_copy(update={"task_id": str(n), "suite": suites.get(n)}) for n in range(400)
    ]
    write_pool(tmp_path, tasks)
    assert list(stream_pool(tmp_path)) == tasks
    assert list(stream_pool(tmp_path, evaluated=True)) == [tasks[n] for n in suites]


def test_a_running_history_is_the_hash_of_all_its_rows():
    rows = [{"step": n, "lr": 1e-5 * n, "loss": float("nan") if n == 3 else 0.1} for n in range(5)]
    parted = [*rows[:2], {"step": 2, "lr": 0.5, "loss": 0.2}, *rows[3:4]]
    running = RunningHistory()
    for some in ([], rows[:1], rows[:3], rows[:3], parted, rows[:2], rows):
        expected = value_sha256([[r["step"], r["lr"], r["loss"], None, None, None] for r in some])
        assert running.of(some) == history(some) == expected
