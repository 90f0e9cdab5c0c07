"""`rollbook fetch` is broken and typed again, with the real Apptainer."""

import subprocess
import sys
import threading

import psutil
import pytest
from support.own_code import write_module
from support.sandboxes import LONG

from rollbook.cli.main import main


@pytest.fixture
def fetch(apptainer, registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_module(
        "from rollbook.record.task import RepoSpec, Task\n"
        "def tasks(image):\n"
        "    spec = RepoSpec(files={}, test_files={}, fail_to_pass=('a',), pass_to_pass=(),\n"
        "                    test_cmd='true', log_parser='unittest', image=image)\n"
        "    return [Task(task_id='a', source='s', statement='Fix.', spec=spec)]",
        "one_image",
    )
    pool = ["tasks.source=one_image:tasks", f"+tasks.options.image='{registry.publish('ahead')}'"]
    settings = [*pool, "tasks.heldout=training", "sandbox=apptainer"]
    return lambda cache: ["fetch", *settings, f"sandbox.image_cache={cache}"]


def image_in(cache):
    (folder,) = (path for path in (cache / "apptainer").iterdir() if path.is_dir())
    files = {path.relative_to(folder): path.lstat().st_mode for path in folder.rglob("*")}
    return files, (folder / "root/usr/bin/bash").read_bytes()


def test_a_download_that_outlives_a_killed_fetch_does_not_spoil_the_next(
    fetch, registry, tmp_path, monkeypatch
):
    assert main(fetch("unbroken")) == 0
    downloading, retyped, orphans = threading.Event(), threading.Event(), []

    def before_layer():
        if not downloading.is_set():
            downloading.set()
            retyped.wait(LONG)
        else:
            retyped.set()
            psutil.wait_procs(orphans, LONG)

    monkeypatch.setattr(registry, "before_layer", before_layer)
    with subprocess.Popen([sys.executable, "-m", "rollbook", *fetch("broken")]) as first:
        assert downloading.wait(LONG)
        orphans += psutil.Process(first.pid).children()
        first.kill()
    assert main(fetch("broken")) == 0
    assert image_in(tmp_path / "broken") == image_in(tmp_path / "unbroken")


def test_an_image_whose_size_is_lost_is_fetched_again(fetch, tmp_path):
    assert main(fetch("cache")) == 0
    whole, (size,) = image_in(tmp_path / "cache"), tmp_path.glob("cache/apptainer/*/size")
    for damage in (size.unlink, lambda: size.write_text("")):
        damage()
        assert main(fetch("cache")) == 0
        assert image_in(tmp_path / "cache") == whole
