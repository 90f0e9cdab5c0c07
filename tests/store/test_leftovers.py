"""What a killed writer leaves is cleared away or mended by the next, and nothing else is."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.projects import run_here

from rollbook.archive.output import making
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.plan_files import save_plan
from rollbook.pipeline.project.versioning import SNAPSHOT, open_project
from rollbook.record.writer import RecordWriter, read_steps
from rollbook.store.hashing import cache_folder, cached_for_file
from rollbook.store.lock import BusyError
from rollbook.store.manifest import read_manifest
from rollbook.store.sums import SUMS, sums_fault

KILLED = """
import os, pathlib, sys
from rollbook.archive.output import making
with making(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half").touch()
    os.kill(os.getpid(), 9)
"""


def test_an_output_clears_away_its_killed_attempt_and_no_other(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert [*tmp_path.glob("*/half")]
    (other := tmp_path / ".unfinished-7-my-out").mkdir()
    with making(tmp_path / "out") as folder:
        (folder / "whole").touch()
    assert sorted(tmp_path.rglob("*")) == [other, tmp_path / "out", tmp_path / "out" / "whole"]


def test_a_second_writer_of_an_output_is_refused_and_spoils_nothing(tmp_path):
    with making(tmp_path / "out") as folder:
        (folder / "first").touch()
        with pytest.raises(BusyError, match=r"--out \S+/out is running"), making(tmp_path / "out"):
            pass
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out" / "first"]


def test_a_result_that_was_half_taken_from_the_snapshot_leaves_nothing(warm_toy):
    (pool,) = Path("results/tasks").iterdir()
    (SNAPSHOT / "tasks").mkdir(parents=True)
    pool.rename(SNAPSHOT / "tasks" / pool.name)
    pool.with_name(f".unfinished-7-{pool.name}").mkdir()
    open_project()
    assert [*pool.parent.iterdir()] == [pool]


def test_a_warm_up_that_lacks_only_its_marker_and_manifest_is_sealed_as_before(warm_toy):
    (manifest,) = Path("results/rft").glob("*/manifest.json")
    digest = read_manifest(manifest).digest
    manifest.unlink()
    manifest.with_name("record.json").unlink()
    run_here(until="rft")
    assert read_manifest(manifest).digest == digest


def test_a_plan_is_private_before_it_takes_its_name(toy, monkeypatch):
    plan, modes = make_plan(["experiment=toy"]), []
    monkeypatch.setattr("rollbook.store.atomic.flush", lambda p: modes.append(p.stat().st_mode))
    path = save_plan(plan)
    assert modes[0] & 0o777 == path.stat().st_mode & 0o777 == 0o600


def test_a_step_whose_amendment_was_killed_gets_its_hashes_back(tmp_path):
    record = RecordWriter(tmp_path, "run")
    record.write_part(1, [], {"seed": 0, "step": 1})
    record.amend_step(1, {"weights_sha256": "abc"})
    (tmp_path / "parts" / "000001" / SUMS).unlink()
    record.amend_step(1, {"weights_sha256": "abc"})
    assert sums_fault(tmp_path / "parts" / "000001") is None
    assert read_steps(tmp_path)[0]["weights_sha256"] == "abc"


@pytest.mark.parametrize("length", [0, 3])
def test_a_cached_value_that_was_cut_short_is_computed_again(tmp_path, monkeypatch, length):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    old = Path(os.__file__)  # Only a file that has stood for a while gets an entry.
    assert cached_for_file("kind", old, lambda _: "12345") == "12345"
    assert cached_for_file("kind", old, lambda _: "not asked for") == "12345"
    os.truncate(*(cache_folder() / "kind").iterdir(), length)
    assert cached_for_file("kind", old, lambda _: "12345") == "12345"
