"""Real SWE-bench tasks in bubblewrap, on source releases that pip fetches once into the cache."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest
from filelock import FileLock
from support.episodes import SUBMIT, bash, edit, play
from support.imports import imported
from support.maths import write_rows
from support.swe import grades, printed

from rollbook.cli.main import main
from rollbook.environments.repo.grading.grader import NULL_PATCH
from rollbook.environments.repo.swe.patches import file_diffs, touched
from rollbook.store.hashing import cache_folder, value_sha256
from rollbook.tasks.pool import read_tasks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real-tasks")]

# The release, and the number of fail-to-pass and of pass-to-pass tests.
SOUND = {
    "marshmallow-code__marshmallow-1359": ("marshmallow==3.0.0", 1, 76),
    "marshmallow-code__marshmallow-1702": ("marshmallow==3.9.1", 28, 71),
    "marshmallow-code__marshmallow-2123": ("marshmallow==3.19.0", 23, 145),
    "pallets__flask-4992": ("flask==2.2.3", 1, 18),
}
RELEASES = {name: facts[0] for name, facts in SOUND.items()} | {
    "pallets__flask-5014": "flask==2.2.3"
}
PACKAGES = """pytest==7.4.4 pytz simplejson packaging click==8.1.3 itsdangerous==2.1.2 Jinja2==3.1.2
MarkupSafe==2.1.1 Werkzeug==2.3.7 blinker"""


def _python(*arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()


def _fetch(folder):
    _python("venv", "--clear", "--without-pip", folder / "env")
    _python("pip", "--python", folder / "env/bin/python", "install", *PACKAGES.split())
    for release in sorted(set(RELEASES.values())):
        place = folder / release
        only_sources = ("--no-deps", "--no-binary", ":all:", "--no-build-isolation")
        _python("pip", "download", *only_sources, "--dest", place, release)
        with tarfile.open(next(place.glob("*.tar.gz"))) as archive:
            archive.extractall(place / "unpacked", filter="data")
    (folder / "done").touch()


@pytest.fixture(scope="module")
def real_rows(reference_data):
    folder = cache_folder() / "tests" / value_sha256([RELEASES, PACKAGES, sys.base_prefix])[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock", timeout=1200):
        if not (folder / "done").exists():
            _fetch(folder)
    rows = {}
    for path in reference_data.glob("swe_runnable/*.json"):
        row = json.loads(path.read_text())
        (tree,) = (folder / RELEASES[path.stem] / "unpacked").iterdir()
        files = [name for name in touched(row["test_patch"]) if name.endswith(".py")]
        rows[path.stem] = row | {
            "repo_path": str(tree),
            "test_cmd": f"pytest -rA {' '.join(files)}",
            "python": str(folder / "env/bin/python"),
            "env": {"PYTHONPATH": "src"},
        }
    return rows


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edits(patch):
    """One call of the edit tool for each hunk."""
    for file in file_diffs(patch):
        for _, *lines in file.hunks:
            old, new = ("".join(line[1:] for line in lines if line[0] != s) for s in "+-")
            yield edit(file.paths[0], old.rstrip("\n"), new.rstrip("\n"))


@pytest.mark.parametrize("name", SOUND)
def test_the_reference_and_an_agents_edits_resolve_and_no_change_does_not(
    name, real_rows, tmp_path, capsys
):
    row, (_, fixed, kept) = real_rows[name], SOUND[name]
    (task,) = read_tasks(write_rows(tmp_path / "task.jsonl", [row]))
    script = [bash("git log --oneline; python -c 'import pytest'"), *edits(row["patch"]), SUBMIT]
    limits = {"max_turns": 20, "max_turn_tokens": 10_000, "max_context_tokens": 50_000}
    transcript = play(script, task, **limits)
    assert transcript.exit_status == "Submitted"

    found = grades(capsys, row, [row["patch"], transcript.model_patch, NULL_PATCH, ""])
    assert [(f["resolved"], f["f2p_passed"], f["p2p_passed"], f["flags"]) for f in found] == [
        (True, fixed, kept, []),
        (True, fixed, kept, []),
        (False, 0, kept, []),
        (False, None, None, ["no_patch"]),
    ]


def test_the_task_whose_reference_fails_here_is_set_aside(real_rows, tmp_path, capsys):
    path = write_rows(tmp_path / "pool.jsonl", [r for n, r in real_rows.items() if "flask" in n])
    found = printed(capsys, "validate", f"tasks.path={path}", "tasks.heldout=training")
    assert {row["task_id"]: (row["state"], row["reason"]) for row in found} == {
        "pallets__flask-4992": ("validated", None),
        "pallets__flask-5014": (
            "set_aside",
            "its reference solution does not resolve it "
            "(1 of 1 fail-to-pass tests pass, 14 of 59 pass-to-pass tests pass)",
        ),
    }


def test_an_imported_agents_patch_is_regraded_as_swebench_graded_it(
    real_rows, reference_data, tmp_path, capsys
):
    name = "marshmallow-code__marshmallow-1359"
    theirs = reference_data / "graded_logs" / "swebench" / "lite_dev" / name / "report.json"
    (source := tmp_path / "source").mkdir()
    shutil.copy(reference_data / "mini_swe_agent_v2" / f"lite_dev__{name}.traj.json", source)
    shutil.copy(theirs, source)
    archive = imported(source, tmp_path / "archive")
    capsys.readouterr()
    tasks = write_rows(tmp_path / "task.jsonl", [real_rows[name]])
    assert main(["regrade", str(archive), "--tasks", str(tasks), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["regraded"], report["newly_graded"], report["flips"]) == (1, 0, [])
