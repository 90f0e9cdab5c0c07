"""When a result stands, and when it does not."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.projects import manifests, redone, rows, run_here, write_toy

from rollbook.cli.main import main
from rollbook.errors import RollbookError
from rollbook.pipeline import code
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.running import execute
from rollbook.pipeline.state import assess
from rollbook.record.episode import Grade
from rollbook.record.writer import part_indices
from rollbook.sandbox.protocol import SandboxError
from rollbook.stages import dump, grade
from rollbook.store.lock import exclusive
from rollbook.store.manifest import read_manifest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    folder = write_toy(tmp_path_factory.mktemp("finished"), tiny_model)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_here()
    return folder / "results"


@pytest.fixture(autouse=True)
def _results(toy, finished):
    shutil.copytree(finished, toy / "results")


def plan(*overrides):
    return make_plan(["experiment=toy", *overrides])


def states(*overrides):
    planned = plan(*overrides)
    found = {}
    for key, state in assess(planned).items():
        found.setdefault(state.state, set()).add(planned.jobs[key].stage)
    return found


def change_code(monkeypatch, package):
    real = code.package_fingerprint
    monkeypatch.setattr(
        code, "package_fingerprint", lambda name: "new" if name == package else real(name)
    )


def test_one_flipped_byte_in_any_file_is_named(capsys):
    assert main(["verify", "results"]) == 0
    rng = random.Random(0)
    for path in sorted(path for path in Path("results").rglob("*") if path.is_file()):
        sound = path.read_bytes()
        at = rng.randrange(len(sound))
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        capsys.readouterr()
        assert main(["verify", str(Path(*path.parts[:3]))]) == 1
        assert capsys.readouterr().out.startswith(f"{path}: damaged")
        path.write_bytes(sound)


@pytest.mark.parametrize("name", ["manifest.json", "parts/000001/grades.parquet"])
def test_a_missing_file_is_named(name, capsys):
    path = plan().of("train")[0].folder / name
    path.unlink()
    assert main(["verify", "results"]) == 1
    assert capsys.readouterr().out.startswith(f"{path}: missing")


def test_a_stage_that_is_a_link_to_another_disk_is_verified(toy, capsys):
    Path("results/train").symlink_to(Path("results/train").rename(toy / "disk"))
    Path("disk/loop").symlink_to(toy / "results")
    path = plan().of("train")[0].folder / "parts/000001/grades.parquet"
    path.unlink()
    assert main(["verify", "results"]) == 1
    assert capsys.readouterr().out == f"{path}: missing\n"


def test_no_stage_builds_on_a_damaged_input():
    weights = next(Path("results/rft").rglob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    with pytest.raises(RollbookError, match=f"{weights}: damaged"):
        run_here("train.lr=0.001")


def test_a_costly_result_with_a_missing_file_is_not_silently_made_again():
    shutil.rmtree(plan().of("train")[0].folder / "checkpoints")
    with pytest.raises(RollbookError, match=r"missing; restore it .* or delete results/train"):
        run_here()


def test_changed_code_rebuilds_a_cheap_stage(toy, monkeypatch):
    before = manifests(toy)
    change_code(monkeypatch, "analysis")
    assert states()["stale"] == {"analysis"}
    run_here()
    assert redone(before, manifests(toy)) == {"analysis"}


def test_changed_code_stops_a_costly_stage_until_the_user_chooses(toy, monkeypatch):
    before = manifests(toy)
    change_code(monkeypatch, "stages/train.py")
    with pytest.raises(RollbookError, match=r"stages/train\.py.*on_code_change=rebuild.*=keep"):
        run_here()
    assert set(states("on_code_change=keep")) == {"done"}
    run_here("on_code_change=rebuild")
    # The same bits came out, so what follows still stands.
    assert redone(before, manifests(toy)) == {"train"}
    assert set(states()) == {"done"}


def test_a_result_whose_input_came_out_differently_is_made_again(toy, monkeypatch):
    before = manifests(toy)
    change_code(monkeypatch, "stages/train.py")
    monkeypatch.setattr("rollbook.training.loop.learning_rate", lambda step, config: 0.01)
    run_here("on_code_change=rebuild", until="train")
    assert states()["stale"] == {"dump", "grade", "archive", "analysis"}
    run_here()
    assert redone(before, manifests(toy)) == {"train", "dump", "grade", "archive", "analysis"}


def test_a_pool_edited_after_planning_is_not_stored_under_the_old_key():
    planned = plan("tasks.limit=9")
    Path("pool.jsonl").write_text(Path("pool.jsonl").read_text().replace("119 mod", "122 mod"))
    with pytest.raises(RollbookError, match="changed since the run was planned"):
        execute.execute(planned, planned.of("tasks")[0])


def test_a_second_process_in_a_run_is_refused(monkeypatch):
    monkeypatch.setattr("rollbook.store.lock.WAIT_SECONDS", 0)
    planned = plan("train.lr=0.001")
    (job,) = planned.of("train")
    with (
        exclusive(job.lock_path, "first"),
        pytest.raises(RollbookError, match="another process"),
    ):
        execute.execute(planned, job)
    assert not job.folder.exists()


def test_status_explains_a_new_key_field_by_field(capsys):
    assert main(["status", "experiment=toy", "train.lr=0.5", "--json"]) == 0
    found = {row["stage"]: row for row in json.loads(capsys.readouterr().out)}
    assert (found["rft"]["state"], found["rft"]["arm"]) == ("done", None)
    assert (
        found["rft"]["digest"] == read_manifest(Path(found["rft"]["path"], "manifest.json")).digest
    )
    assert (found["train"]["state"], found["train"]["arm"]) == ("missing", "main")
    assert found["train"]["reason"].endswith("in train.lr: 0.002 -> 0.5")


@pytest.mark.parametrize(
    ("override", "stage", "field"),
    [
        ("train.steps=3", "train", "train.steps: 2 -> 3"),
        ("seeds=[1]", "rft", "seed: 0 -> 1"),
        ("algorithm.kl.coef=0.1", "train", "algorithm.kl.coef: default -> 0.1"),
    ],
)
def test_status_names_the_setting_as_the_user_typed_it(override, stage, field, capsys):
    assert main(["status", "experiment=toy", override, "--json"]) == 0
    (row,) = (row for row in json.loads(capsys.readouterr().out) if row["stage"] == stage)
    assert row["reason"].endswith(f" in {field}")


def test_a_folder_of_results_counts_each_episode_once():
    query = "SELECT split, count(*) n, count(reward) graded FROM episodes GROUP BY ALL ORDER BY 1"
    assert rows("results", query) == rows("results/archive", query)
    assert rows("results", query)[0] == {"split": "eval", "n": 24, "graded": 24}


def test_no_path_or_password_reaches_a_result(toy):
    secret = "tracking.uri=postgresql://me:hunter2@127.0.0.1/db"
    run_here(
        f"tasks.path={toy / 'pool.jsonl'}", f"model.name={toy / 'model'}", secret, "train.lr=0.001"
    )
    texts = [
        path.read_text()
        for path in Path("results").rglob("*")
        if path.suffix in (".json", ".md", ".html")
    ]
    texts += [row["config"] for row in rows("results", "FROM runs")]
    assert not [text for text in texts if str(toy) in text or "hunter2" in text]


def test_a_forced_job_does_not_seal_a_damaged_file_as_sound():
    planned = plan()
    (job,) = planned.of("rft")
    weights = next(job.folder.rglob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    with pytest.raises(RollbookError, match=f"{weights}: damaged"):
        execute.execute(planned, job)


def test_a_damaged_rate_is_not_printed(capsys):
    path = plan().of("analysis")[0].folder / "metrics.json"
    path.write_text(path.read_text().replace("0.95", "0.99"))
    assert main(["run", "experiment=toy"]) == 1
    assert capsys.readouterr().out == ""


def test_an_evaluation_that_mostly_aborted_is_not_stored(monkeypatch):
    async def abort(self, request):
        raise SandboxError("no room")

    with monkeypatch.context() as patch:
        patch.setattr("rollbook.sampler.embedded.sampler.EmbeddedSampler.generate", abort)
        with pytest.raises(RollbookError, match=r"12 of 12 episodes were aborted.*no room"):
            run_here("eval.samples=3")
    (archive,) = run_here("eval.samples=3").of("archive")
    assert not rows(archive.folder, "FROM episodes WHERE exit_status = 'Aborted'")


def break_tasks(monkeypatch, stage, *draws):
    """Every episode of those held-out tasks meets a failure of that stage's machinery."""
    as_evaluated, grade_episode = dump._as_evaluated, grade.grade_episode

    def abort(episode):
        if episode.slot.draw in draws:
            aborted = replace(episode.transcript, exit_status="Aborted", error="no image")
            episode = replace(episode, transcript=aborted)
        return as_evaluated(episode)

    async def fail(episode, task, grader):
        if episode.slot.draw in draws:
            return replace(episode, grade=Grade(grader="math", resolved=None, error="no image"))
        return await grade_episode(episode, task, grader)

    monkeypatch.setattr(
        *((dump, "_as_evaluated", abort) if stage == "dump" else (grade, "grade_episode", fail))
    )


# Four held-out tasks, each alone in its part.
ALONE = ("rft.enabled=false", "eval.base=false", "train.steps=1", "schedule.max_in_flight=2")
ALONE += ("train.groups_per_step=1", "algorithm.dynamic_sampling.enabled=false")


@pytest.mark.parametrize("stage", ["dump", "grade"])
def test_one_broken_task_alone_in_its_part_does_not_block_an_evaluation(monkeypatch, stage):
    break_tasks(monkeypatch, stage, 0, 3)
    (job,) = run_here(*ALONE, until="grade").of("grade")
    found = rows(job.folder, "SELECT draw, count(reward) AS n FROM episodes GROUP BY 1 ORDER BY 1")
    assert [row["n"] for row in found] == [0, 2, 2, 0]


@pytest.mark.parametrize(("draws", "kept"), [((0, 1), []), ((1, 2), [1, 2])])
def test_two_broken_tasks_in_a_row_stop_an_evaluation(monkeypatch, draws, kept):
    break_tasks(monkeypatch, "dump", *draws)
    with pytest.raises(RollbookError, match=r"2 of 2 episodes were aborted.*no image"):
        run_here(*ALONE, until="dump")
    assert part_indices(plan(*ALONE).of("dump")[0].folder) == kept


def test_eager_arms_that_differ_only_in_length_are_archived():
    (archive,) = run_here("schedule=eager", "train.steps=2,4").of("archive")
    assert rows(archive.folder, "SELECT max(step) AS last FROM steps") == [{"last": 4}]


def test_an_old_archive_of_a_rebuilt_run_is_not_mixed_in(monkeypatch):
    change_code(monkeypatch, "stages/train.py")
    monkeypatch.setattr("rollbook.training.loop.learning_rate", lambda step, config: 0.05)
    run_here("on_code_change=rebuild", until="train")
    with pytest.raises(RollbookError, match=r"results/archive/.* and results/train/.* disagree"):
        rows("results", "FROM episodes")
