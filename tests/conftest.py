import contextlib
import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from support.models import save_tiny_model

from rollbook.pipeline.running.imports import uncollected

# Tests run side by side, and a waiting thread that spins would take the core from the other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# No test reaches this machine's Docker engine, or Docker Hub.
os.environ["DOCKER_HOST"] = f"unix://{os.devnull}"
os.environ["CONTAINERS_REGISTRIES_CONF"] = str(Path(__file__).parent / "support/registries.conf")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

collect_ignore = ["cluster"]  # Each folder there has a set-up of its own: see `make test-cluster`.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with uncollected():
        return (yield)


def pytest_itemcollected(item):
    """Whatever needs a container engine is slow. Some tests ask for theirs by its `kind`."""
    kind = item.callspec.params.get("kind") if hasattr(item, "callspec") else None
    has_engine = {"podman_storage", "apptainer_cache"}.intersection(item.fixturenames)
    if has_engine or kind in ("podman", "apptainer"):
        item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    """What outlives a test is mostly libraries, and each full collection would walk them again."""
    if not item.get_closest_marker("gpu"):  # A frozen learner would never free its GPU.
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch
        from support.ladder import REHEARSAL

        if not torch.cuda.is_available() and not (REHEARSAL and "device" in item.fixturenames):
            pytest.skip("needs a GPU, and torch sees none")


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Only a power cut could tell. The programs that tests start still flush."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _as_a_new_process():
    """A process remembers a plug-in's fingerprint by its name, which tests' plug-ins share."""
    if code := sys.modules.get("rollbook.pipeline.code"):
        code._plugin_fingerprint.cache_clear()


@pytest.fixture(scope="session")
def reference_data():
    """Public files with known answers. They are not part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ROLLBOOK_REFERENCE_DATA", default))
    if not folder.is_dir():
        reason = f"no reference data in {folder}; set ROLLBOOK_REFERENCE_DATA"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder.resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random two-layer Llama and a byte-level chat tokenizer."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def toy(tmp_path, tiny_model, monkeypatch):
    """The current folder, holding the experiment `toy`."""
    from support.projects import write_toy

    monkeypatch.chdir(tmp_path)
    return write_toy(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def toy_rft(tmp_path_factory, tiny_model):
    from support.projects import run_here, write_toy

    folder = write_toy(tmp_path_factory.mktemp("toy-rft"), tiny_model)
    with contextlib.chdir(folder):
        run_here(until="rft")
    return folder / "results"


@pytest.fixture
def warm_toy(toy, toy_rft, monkeypatch):
    """`toy`, with its tasks and RFT done."""
    from support.projects import compose_once

    monkeypatch.setattr("rollbook.pipeline.plan.compose", compose_once)
    shutil.copytree(toy_rft, toy / "results")
    return toy
