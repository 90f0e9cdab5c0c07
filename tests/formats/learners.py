"""Checks of the stored state of each learner, which `make_learners.py` made."""

from contextlib import chdir
from pathlib import Path

import numpy as np
from formats.answers import ask
from formats.packing import HERE, unpack
from safetensors.numpy import load_file
from support.projects import run_here
from support.stops import calls

from rollbook.training.state import TrainState

SAMPLES = sorted(path.name.partition(".")[0] for path in HERE.glob("*-learners.tar.xz"))


def assert_same_training(found, expected, start, file="model.safetensors"):
    """Another CPU gives other bits, so the error is measured against how far training went."""
    weights = [load_file(folder / file) for folder in (found, expected, start)]
    assert weights[0].keys() == weights[1].keys()
    found, expected, start = (np.concatenate([w[n].ravel() for n in sorted(w)]) for w in weights)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected - start)


def assert_resumes(sample, arm, folder):
    """Finish the arm's stopped run. Returns its last checkpoint, and that of the unbroken run."""
    unpack(sample, folder)
    (unbroken,) = folder.glob(f"finished/results/train/{arm}-*")
    assert ask("verify", unbroken)["faults"] == []
    with chdir(folder / "unfinished"), calls(TrainState, "start") as started:
        (job,) = run_here(f"arm={arm}", "on_code_change=keep", until="train").of("train")
        assert ask("verify", job.folder)["faults"] == []
        assert job.folder.name == unbroken.name
        ends = [run / "checkpoints/step-2" for run in (Path.cwd() / job.folder, unbroken)]
    # A run that could not use the state would replay its first step, and end in the same place.
    assert [version for _, version, _ in started] == [1]
    assert_same_training(*ends, folder / "finished/model")
    return ends
