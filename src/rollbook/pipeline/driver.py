"""Runs Snakemake for `rollbook run`, and turns its outcome into one message."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rollbook.config.bundle import bundled
from rollbook.config.cluster import Stage
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline.job import WORK, Job
from rollbook.pipeline.plan import Plan
from rollbook.pipeline.plan_files import PLAN_VARIABLE, plan_lock, plan_path, save_plan
from rollbook.pipeline.slurm.submission import require_slurm
from rollbook.progress import log
from rollbook.sandbox.slots import usable_cores
from rollbook.store.atomic import UNFINISHED, remove
from rollbook.store.lock import exclusive

_LOG = WORK / "logs" / "snakemake.log"


def check_writable(jobs: Iterable[Job], room: int = 1) -> None:
    """Refuse a full or read-only folder, which Snakemake would answer with a traceback."""
    wanted = {WORK, *(job.folder for job in jobs)}
    for folder in sorted({next(p for p in (w, *w.parents) if p.exists()) for w in wanted}):
        try:
            with tempfile.TemporaryFile(prefix=UNFINISHED, dir=folder) as probe:
                probe.write(bytes(room))
        except OSError as error:
            raise RollbookError(
                f"{folder}: cannot write there: {error.strerror}; what was finished is kept, "
                "and once that is mended the same command goes on"
            ) from error


def read_failures(jobs: Iterable[Job]) -> list[dict[str, Any]]:
    return [json.loads(job.failure_path.read_bytes()) for job in jobs if job.failure_path.exists()]


def asked_threads() -> int | None:
    """Read `OMP_NUM_THREADS`, which Snakemake would replace with its own count of cores."""
    if not (given := os.environ.get("OMP_NUM_THREADS", "").strip()):
        return None
    outermost = given.partition(",")[0].strip()  # OpenMP takes a number for each level of nesting.
    if not outermost.isdecimal() or int(outermost) < 1:
        raise InputError(f"OMP_NUM_THREADS={given}: it takes a whole number from 1, or unset it")
    return int(outermost)


def _placement(profile: str | None, cores: int | None) -> list[str]:
    if cores is not None and cores < 1:
        raise InputError(f"--cores {cores}: it takes 1 or more")
    if profile is None:
        return ["--cores", str(cores or asked_threads() or usable_cores())]
    shipped = bundled("workflow") / "profiles" / profile
    chosen = shipped if shipped.is_dir() and not Path(profile).exists() else profile
    return ["--profile", str(chosen), *(["--cores", str(cores)] if cores else [])]


def _terminate(snakemake: int) -> None:
    """Send SIGTERM to Snakemake and to its local jobs, for which it would only wait."""
    with suppress(psutil.Error):
        process = psutil.Process(snakemake)
        jobs = process.children(recursive=True)
        process.terminate()
        for job in jobs:
            with suppress(psutil.Error):
                if "rollbook.pipeline.running.execute" in job.cmdline():
                    job.terminate()


def _announce(plan: Plan, pending: Sequence[Job]) -> None:
    """Name the experiment and its limits, which could otherwise apply unnoticed."""
    log.info("experiment %s: jobs to run: %d", plan.config.experiment, len(pending))
    limits = ("max_turns", "max_turn_tokens", "max_context_tokens")
    for line in dict.fromkeys(
        " ".join(f"harness.{name}={getattr(job.config.harness, name)}" for name in limits)
        for job in pending
        if job.stage in ("rft", "train", "dump")
    ):
        log.info("limits: %s", line)


def drive(
    plan: Plan, pending: Sequence[Job], *, until: Stage, profile: str | None, cores: int | None
) -> None:
    from rollbook.pipeline.preflight import preflight

    profile = profile or os.environ.get("SNAKEMAKE_PROFILE") or None  # As under `dvc repro`.
    placement = _placement(profile, cores)
    if profile and Path(profile).name == "slurm":
        require_slurm()
        log.info("jobs go to Slurm; see squeue, and %s", _LOG)
    preflight(plan, pending, local=profile is None)
    check_writable(pending)
    _announce(plan, pending)
    # A Snakemake that outlived its driver carries on, and this one starts from where that ends.
    with exclusive(plan_lock(plan_path(plan)), "this experiment"):
        for job in pending:
            remove(job.failure_path)
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(bundled("Snakefile"))]
    command += ["--workflow-profile", str(bundled("workflow/profiles/default"))]
    command += [*placement, "--config", f"until={until}"]
    environment = os.environ | {PLAN_VARIABLE: str(save_plan(plan))}
    environment.pop("SNAKEMAKE_PROFILE", None)
    _LOG.parent.mkdir(parents=True, exist_ok=True)
    # Jobs speak on Snakemake's stdout. Its own account, on stderr, is for when something breaks.
    with (
        _LOG.open("wb") as account,
        subprocess.Popen(command, env=environment, stdout=2, stderr=account) as snakemake,
    ):
        previous = signal.signal(signal.SIGTERM, lambda *_: _terminate(snakemake.pid))
        try:
            code = snakemake.wait()
        finally:
            signal.signal(signal.SIGTERM, previous)
    if failures := read_failures(pending):
        for failure in failures[:-1]:
            log.error("error: %s", failure["message"])
        is_input = all(failure["exit_code"] == InputError.exit_code for failure in failures)
        raise (InputError if is_input else RollbookError)(failures[-1]["message"])
    unfinished = [job.title for job in pending if not job.manifest_path.exists()]
    if unfinished or code:
        # On a full disk a job cannot even note why it failed, and then frees a few bytes.
        check_writable(pending, room=1 << 20)
        what = unfinished[0] if unfinished else "Snakemake"
        raise RollbookError(f"{what} did not finish; see {_LOG}, and run the same command to go on")
