"""Faults of input, found before any job starts or any model loads."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollbook.config.schema import Config
from rollbook.grading.custom import CustomGrader
from rollbook.model.identity import model_folder
from rollbook.pipeline.code import plugins
from rollbook.pipeline.handover import read_ahead
from rollbook.pipeline.job import RESULTS, Job
from rollbook.pipeline.plan import Plan
from rollbook.pipeline.state import CHEAP
from rollbook.plugins import load_plugin
from rollbook.record.pool import stream_pool
from rollbook.sandbox.factory import open_sandboxes
from rollbook.tasks.readiness import one_of_each_need, try_sandboxes
from rollbook.training.data.location import locate_data


def check_rewards(config: Config) -> None:
    """Raise an InputError if a reward cannot be called with its options."""
    for grading in (config.grading, *map(config.grading_of, config.tasks.mix)):
        if grading.reward:
            CustomGrader(grading.reward, grading.options)


async def check_teacher(config: Config, planned: Mapping[str, str]) -> None:
    """Refuse a teacher now, and not once RFT has run."""
    from rollbook.training.teacher.scoring import open_teacher  # Late, as it imports torch.

    async with open_teacher(config, planned, model_folder(config.model), load=False):
        pass


def count_examples(path: Path) -> int:
    """Read `rft.data` through, so that a bad row or table stops the run before any job."""
    from rollbook.training.data.reading import read_examples  # Late, as it imports DuckDB.

    return sum(1 for _ in read_examples(path, Counter()))


def preflight(plan: Plan, pending: Sequence[Job], *, local: bool) -> None:
    """`local` says that jobs run on this machine, so that its sandbox is the one to try."""
    named = {item for job in pending for item in plugins(job.stage, job.config).items()}
    for key, name in sorted(named):
        load_plugin(name, key)
    for config in {
        id(job.config): job.config for job in pending if job.stage not in CHEAP
    }.values():
        check_rewards(config)
    for value in sorted({str(job.config.rft.data) for job in pending if "data" in job.identity}):
        count_examples(locate_data(value, RESULTS))
    costly = [job for job in pending if job.stage not in CHEAP]
    unread = {job.key for job in costly}
    needs = {(job.inputs.get("tasks", job.key), job.config.sandbox) for job in costly}
    samples = {}
    for pool in (plan.jobs[key] for key in sorted({key for key, _ in needs})):
        tasks = read_ahead(pool).tasks if pool.key in unread else stream_pool(pool.folder)
        samples[pool.key] = one_of_each_need(tasks)
    for key, sandbox in needs:
        if local and samples[key]:
            asyncio.run(try_sandboxes(open_sandboxes(sandbox), samples[key]))
    # A server may be within reach of the compute nodes alone.
    for job in {id(job.config): job for job in pending if "teacher" in job.identity}.values():
        if local or "served" not in job.identity["teacher"]:
            asyncio.run(check_teacher(job.config, job.identity["teacher"]))
