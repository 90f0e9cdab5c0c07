"""Compiled kernels. Compiling takes seconds, so most of this runs only under `-m thorough`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.families import save_family
from support.learners import (
    branching_rows,
    gradient,
    learner_for,
    plain_model,
    plain_policy_gradient,
    relative_error,
    trained,
)
from support.stops import warnings

from rollbook.model import compiling, fusion
from rollbook.model.layers.norm import rms
from rollbook.model.layers.runs import plan_runs
from rollbook.store import environment

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(fusion, "_SMALLEST_MODEL", 0)
    monkeypatch.setattr(environment, "_kernels", set())
    compiling.obstacle.cache_clear()
    fusion._say.cache_clear()
    yield
    compiling.obstacle.cache_clear()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("CXX", "absent++", "absent++ is not on the PATH"), ("TORCH_COMPILE_DISABLE", "1", "is 1")],
)
def test_without_a_compiler_it_runs_and_says_so(tiny_model, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with warnings() as said:
        update = learner_for(tiny_model).step(branching_rows(1, turn=5), divisor=1, lr=0)
    assert update.grad_norm > 0
    assert any("eager kernels" in line and cause in line for line in said)
    assert environment.describe_environment()["hardware"]["kernels"] == "eager"


def test_a_compiler_that_fails_is_as_none(monkeypatch):
    def failing(*arguments):
        raise RuntimeError("C++ compile error\n\nPython.h: No such file")

    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(compiling, "compile_for", failing)
    with warnings() as said:
        assert fusion.choose(torch.nn.Linear(1, 1), CPU) == fusion.eager
    assert "error Python.h: No such file" in said[0]


def normed(rows, *, weight):
    return rms(rows, weight, 1e-6)


def test_two_kernels_serve_any_number_of_rows_forward_and_backward(monkeypatch):
    monkeypatch.setattr(fusion, "_kernels", {})
    torch.manual_seed(0)
    weight = torch.randn(20, requires_grad=True)
    for count in (1, 20, 5000):
        rows = torch.randn(count, 40)[:, ::2].requires_grad_()
        grad = torch.randn(count, 20)
        found = fusion.compiled(normed)(rows, weight=weight)
        expected = torch.rms_norm(rows.double(), [20], weight.double(), 1e-6).float()
        pair = ([y, *torch.autograd.grad(y, [rows, weight], grad)] for y in (found, expected))
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-5 * count**0.5)
    assert len(fusion._kernels) == 2
    with pytest.raises(ValueError, match="got 2 rows and 3"):
        fusion.compiled(torch.add)(torch.ones(2), torch.ones(3))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "bf16"), ("qwen2", "fp32"), ("qwen3_5_moe", "fp32")]
)
def test_the_compiled_learner_matches_transformers(tmp_path, family, precision):
    model, rows = plain_model(save_family(tmp_path, family)), branching_rows(1)
    model.set_experts_implementation("eager")
    logprobs, expected = plain_policy_gradient(model, rows)
    learner = learner_for(tmp_path, precision=precision, pack=48)
    update, found = gradient(learner, rows)
    assert environment.describe_environment()["hardware"]["kernels"] == "compiled"
    distances = (trained(update.logprobs) - logprobs).abs()
    assert distances.max() < 5e-5 if precision == "fp32" else distances.mean() < 0.03
    assert relative_error(found, expected) < (2e-5 if precision == "fp32" else 0.05)
    learning = [row for row in rows if row.advantages[0]]  # A step packs the others apart.
    assert learner.score(learning) == gradient(learner, learning)[0].logprobs
    for rule in learner._current._decoder.network.recurrences.values():
        assert_steps_equal_a_scan(rule, width=2 * 16 + 2 * 32 + 2 * 4)


@torch.inference_mode()
def assert_steps_equal_a_scan(rule, width):
    inputs, state = torch.randn(70, width), rule.new_state(1)
    scanned = rule.scan(inputs, plan_runs([70], [0], given=1, kept=[0], device=CPU), state)
    stepped = torch.cat([rule.step(token[None], state) for token in inputs])
    torch.testing.assert_close((stepped, state), scanned)


STEP = """
import sys, torch
from pathlib import Path
from support.learners import branching_rows, learner_for
from rollbook.model import fusion

fusion._SMALLEST_MODEL = 0
folder, first = Path(sys.argv[1]), int(sys.argv[2])
if first:
    learner_for(folder).step(branching_rows(2, count=2, turn=first), divisor=1, lr=0)
    torch.set_num_threads(2)
learner = learner_for(folder, pack=300)
learner.step(branching_rows(1, turn=140), divisor=1, lr=0.01)
print(torch.get_num_threads(), len(fusion._kernels) > 5, learner.weights_sha256())
"""


@pytest.mark.thorough
def test_bits_depend_neither_on_the_cache_nor_on_what_ran_first(tiny_model, tmp_path):
    def step(cache, first):
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache),
            "OMP_NUM_THREADS": "1" if first else "2",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
        }
        words = [sys.executable, "-c", STEP, str(tiny_model), str(first)]
        return subprocess.check_output(words, env=os.environ | variables, text=True, timeout=900)

    cold = step("one", 0)
    assert cold.startswith("2 True ")
    assert step("other", 1) == cold  # After a few tokens, on one thread.
    assert step("other", 0) == cold
