"""One workload: the trainers take turns, and their steps become figures."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.step.models import model_of
from benchmarks.step.search import best_known, search
from benchmarks.step.turns import Step, Trainer
from benchmarks.step.workloads import Workload
from rollbook.config.model import ModelConfig
from rollbook.model.loading import load_config
from rollbook.model.precision import compute_dtype, pick_device
from rollbook.store.environment import describe_environment

_GIB = 2**30
_ROUNDS = 3
# TRL's first step loses some ten seconds to fresh memory. One of this many seconds is not repeated.
_LONG_STEP = 130
_AUTO = ModelConfig(name="")


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """FLOP/s of the quickest of ten square matrix products."""
    size = 2048 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        torch.mm(a, b.T, out=out)[0, 0].item()  # Reading waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def rival_of(workload: Workload) -> str:
    """TRL's trainer has no turns of a fixed length, so those are held against our own release."""
    return "trl" if workload.turns == 1 else "released"


def _rounds(side: str, workload: Workload, device: torch.device) -> int:
    """rollbook compiles in its first step, and meets its optimiser's state in the second."""
    if device.type != "cpu":
        return _ROUNDS
    return {"rollbook": 5 if workload.turns == 1 else _ROUNDS, "trl": 2, "released": 1}[side]


def _for_all_groups(step: Step, groups: int) -> Step:
    """Scale the release's step on one group. It learns row by row, so that part multiplies.

    Its sampling is counted once, which understates it.
    """
    more = (groups - 1) * step.learning_seconds
    return replace(step, seconds=step.seconds + more, learning_seconds=step.learning_seconds + more)


def figures(steps: dict[str, list[Step]], flop: float, rate: float) -> dict[str, Any]:
    """Return the medians of each side that has taken a step, and what follows from them."""
    found: dict[str, Any] = {"product_gflops": rate / 1e9, "necessary_seconds": flop / rate}
    for side, taken in steps.items():
        for name in ("seconds", "sampling_seconds", "learning_seconds"):
            found[f"{side}_{name}"] = median(getattr(step, name) for step in taken)
        found[f"{side}_each_seconds"] = [step.seconds for step in taken]
        found[f"{side}_peak_gib"] = taken[-1].peak_bytes / _GIB
        found[f"{side}_share_of_rate"] = flop / rate / found[f"{side}_seconds"]
    if "rollbook" in steps:
        found["computed_tokens"] = max(step.computed_tokens for step in steps["rollbook"])
        for rival in steps.keys() - {"rollbook"}:
            found["ratio"] = found[f"{rival}_seconds"] / found["rollbook_seconds"]
    return found


def compare(
    name: str, workload: Workload, scratch: Path, options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Yield the figures so far after each step. The last ones say that they are `complete`."""
    device = pick_device(_AUTO)
    dtype, model = compute_dtype(_AUTO, device), model_of(workload, scratch, tiny=options.tiny)
    sides = [options.alone] if options.alone else ["rollbook", rival_of(workload)]
    rounds = {side: options.rounds or _rounds(side, workload, device) for side in sides}
    own: dict[str, dict[str, Any]] = {
        "rollbook": {"hashes": options.repeat},
        "released": {"tree": scratch / "released"},
    }
    found: dict[str, Any] = {
        "complete": False,
        "workload": asdict(workload) | {"tiny": options.tiny},
        "distinct_tokens": workload.distinct_tokens,
        "rollbook_dtype": str(dtype),
        "environment": describe_environment(),
    }
    # On two cores the release's whole step would take as long as the rest of the benchmark.
    if device.type == "cpu" and sides == ["rollbook", "released"] and not options.rounds:
        own["released"]["workload"], found["released_groups"] = replace(workload, groups=1), 1
    if "trl" in sides:
        if options.search:
            settings, trials = search(workload, model, scratch / "slice", device, options.threads)
            found |= {"trl_settings_from": "searched now", "trl_trials": list(map(asdict, trials))}
        else:
            settings, found["trl_settings_from"] = best_known(name, workload, device)
        found |= {"trl_settings": asdict(settings), "trl_version": version("trl")}
        own["trl"] = {"settings": settings}
        yield found

    def trainer(side: str, **changes: Any) -> Trainer:
        common = {"workload": workload, "model": model, "threads": options.threads}
        return Trainer(side, steps=max(2, rounds[side]), **common | own[side] | changes)

    steps: dict[str, list[Step]] = {}
    flop, rates = workload.necessary_flop(load_config(model)), []
    with ExitStack() as stack:
        started = {side: stack.enter_context(trainer(side)) for side in sides}
        for each in started.values():
            each.wait_until_ready()  # So that no start falls into another's step.
        for number in range(max(rounds.values())):
            for side in (side for side in sides if number < rounds[side]):
                rates.append(product_rate(dtype, device))
                step = started[side].step()
                print(f"  {side}: {step}", flush=True)
                if side == "released" and "released_groups" in found:
                    step = _for_all_groups(step, workload.groups)
                steps.setdefault(side, []).append(step)
                if side == "trl" and step.seconds > _LONG_STEP and not options.rounds:
                    rounds[side] = 0
                found |= figures(steps, flop, median(rates))
                yield found
    if options.master_memory and "trl" in sides:
        with_master = steps["trl"]
        if settings.precision == "bf16":
            with trainer("trl", settings=replace(settings, precision="mixed")) as theirs:
                with_master = [theirs.step(), theirs.step()]  # Adam's moments come with the first.
        found["trl_fp32_master_peak_gib"] = with_master[-1].peak_bytes / _GIB
    if options.repeat and "rollbook" in sides:
        hashes = [step.weights_sha256 for step in steps["rollbook"]]
        with trainer("rollbook") as again:
            found["repeats"] = hashes == [again.step().weights_sha256 for _ in hashes]
    yield found | {"complete": True}
