"""Rebuilding a checkpoint from the record, with no sampler and no sandbox."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollbook.archive.output import check_new, making
from rollbook.config.schema import Config
from rollbook.config.validation import validate
from rollbook.errors import InputError
from rollbook.history.origins import base_model, given_checkpoint, stored_init
from rollbook.history.runs import StoredRun, descent, init_run_id, related
from rollbook.learner.protocol import Learner
from rollbook.progress import Progress, log
from rollbook.store.atomic import UNFINISHED, remove
from rollbook.store.choices import PRECISION, recorded_choices
from rollbook.store.environment import recorded_hardware
from rollbook.store.sums import write_sums
from rollbook.training.resume.drift import Drift
from rollbook.training.state import Phase, TrainState

_LEARNING = ("model", "learner", "algorithm", "rft", "train")


@dataclass(frozen=True)
class Replayed:
    weights_sha256: str
    recorded_sha256: str | None
    rft_drifts: list[Drift]
    drifts: list[Drift]
    """Of the steps that were not repeated exactly."""


def _config(run: StoredRun, device: str | None, ranks: int | None) -> Config:
    sections = {name: run.config[name] for name in _LEARNING}
    # Settings that lack the key were stored by a release whose k1 had no other form.
    kl = {"k1_ignores_reference": True} | sections["algorithm"]["kl"]
    sections["algorithm"] = sections["algorithm"] | {"kl": kl}
    if device is None:
        gpus = recorded_hardware(run.provenance).get("gpus")
        on_cpu = gpus == [] or sections["model"]["device"] == "cpu"
        device = "cpu" if on_cpu else "auto"
    sections["model"] = sections["model"] | {"device": device}
    if precision := recorded_choices(run.provenance, run.config).get(PRECISION):
        sections["model"] = sections["model"] | {"precision": precision}
    if ranks is not None:
        sections["learner"] = sections["learner"] | {"ranks": ranks}
    return validate({"experiment": "replay", **sections}, {}, f"{run.folder}, run {run.run_id}")


def _phases(
    line: Sequence[StoredRun], step: int, device: str | None, ranks: int | None
) -> list[tuple[StoredRun, Phase]]:
    phases: list[tuple[StoredRun, Phase]] = []
    first = 1
    for run, end in zip(line, [*(child.fork_step for child in line[1:]), step], strict=True):
        steps = range(first, min(end or 0, step) + 1)
        config = _config(run, device, ranks)
        if lacking := [n for n in steps if n not in run.rows]:
            raise InputError(
                f"--step {step}: run {run.label} has no step {lacking[0]} on record; "
                f"its last is {max(run.rows, default=first - 1)}"
            )
        if steps or not phases:
            phases.append((run, Phase(config, [run.rows[n] for n in steps], run.episodes)))
        first = steps.stop
    return phases


@contextmanager
def _arithmetic_restored() -> Iterator[None]:
    import torch

    from rollbook.model.fusion import may_compile

    before, compiled = torch.get_num_threads(), may_compile.get()
    try:
        yield
    finally:
        torch.set_num_threads(before)
        may_compile.set(compiled)


def _use_arithmetic_of(run: StoredRun) -> None:
    """The thread count and the kernels decide how sums are split, and so the last bits."""
    import torch

    from rollbook.model.fusion import may_compile

    hardware = recorded_hardware(run.provenance)
    if threads := hardware.get("threads"):
        torch.set_num_threads(threads)
    may_compile.set(hardware.get("kernels") != "eager")


def _rebuild_init(rft: StoredRun, config: Config, base: Path, out: Path) -> list[Drift]:
    from rollbook.learner.factory import open_rft_learner
    from rollbook.training.rft import Round, rounds

    log.info("the RFT checkpoint is gone; rebuilding it from %s", base)
    _use_arithmetic_of(rft)
    seed, drifts = rft.seed or 0, []
    learner = open_rft_learner(config, base, seed)
    for number in rounds(config.rft):
        current = Round(number, rft.episodes(number), config.rft, seed)
        with Progress(f"rft round {number}", len(current.batches), "steps") as progress:
            for index in range(len(current.batches)):
                current.step(learner, index)
                progress.advance()
        drifts.append(current.drift)
    learner.export(out)
    return list(filter(None, drifts))


def replay(
    run: StoredRun,
    step: int,
    out: Path,
    *,
    init: Path | None,
    base: Path | None,
    device: str | None,
    ranks: int | None = None,
) -> Replayed:
    """Step 0 is the checkpoint that RL started from."""
    if step < 0:
        raise InputError(f"--step {step}: steps count from 1, and 0 is the start")
    if run.stage != "train":
        raise InputError(f"{run.folder}: run {run.run_id} is no training run; give the archive")
    check_new(out)
    phases = _phases(descent(run), step, device, ranks)
    root, rft = phases[0][0], None
    if init:
        init = given_checkpoint(init, "--init")
    elif (rft_id := init_run_id(root)) is None:
        init = base_model(root, base)
    elif (init := stored_init(root, rft_id)) is None:
        rft = related(root, rft_id, "rft")
        if rft is None or not rft.provenance.get("environment"):  # Only a finished one has that.
            raise InputError(
                f"{root.folder}: RFT run {rft_id}, which it started from, is not here; "
                "give its checkpoint as --init, or the experiment's archive"
            )
        base = base_model(root, base)
    sources = [member for member, _ in phases] + ([rft] if rft else [])
    for source in {source.folder: source for source in sources}.values():
        source.check()

    from rollbook.learner.factory import open_rl_learner

    with _arithmetic_restored(), making(out) as scratch:
        work = scratch / f"{UNFINISHED}work"  # Inside, so that it goes with a killed attempt.
        work.mkdir()
        start, rft_drifts = init or work / "rft", []
        if rft and base:
            rft_drifts = _rebuild_init(rft, _config(rft, device, ranks), base, start)

        def open_learner(phase: Phase) -> Learner:
            _use_arithmetic_of(next(member for member, known in phases if known is phase))
            return open_rl_learner(phase.config, start, run.seed or 0)

        state = TrainState([phase for _, phase in phases], open_learner, work)
        state.start()
        drifts = []
        with Progress("replay", step, "steps") as progress:
            while state.version < step:
                drifts.append(state.replay())
                progress.advance()
        sha256 = state.learner.export(scratch)
        remove(work)
        write_sums(scratch)  # As in a result, so that it can take a lost one's place.
    return Replayed(
        weights_sha256=sha256,
        recorded_sha256=drifts[-1].recorded_sha256 if drifts else None,
        rft_drifts=rft_drifts,
        drifts=list(filter(None, drifts)),
    )
