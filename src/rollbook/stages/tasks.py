"""`tasks`: read the pool, and check that each task can tell a solution from none."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from rollbook.config.schema import Config
from rollbook.environments.grader import TaskGrader
from rollbook.environments.kinds import environment_of
from rollbook.errors import InputError, RollbookError
from rollbook.files.rows.row import InvalidRowError
from rollbook.pipeline.handover import take_pool
from rollbook.pipeline.running.context import Context
from rollbook.progress import Progress, log
from rollbook.record.pool import write_pool
from rollbook.record.task import SetAside, Task
from rollbook.rollout.concurrency import gather, run_until_terminated
from rollbook.sandbox.factory import open_sandboxes
from rollbook.tasks.identity import pool_identity
from rollbook.tasks.junk import Junk
from rollbook.tasks.losses import ValidationTally, counted
from rollbook.tasks.pool import check_mix
from rollbook.tasks.readiness import one_of_each_need, prepare_sandboxes
from rollbook.tasks.validation import NoVerdictError, lacks_reference
from rollbook.tasks.validator import Validator

# Images are fetched a batch at a time, since no disk holds those of a large pool.
_BATCH = 128


async def validate_all(
    tasks: Sequence[Task], config: Config, tally: ValidationTally | None = None
) -> list[Task | SetAside | NoVerdictError]:
    """One image that cannot be had does not hold up the other tasks. A whole batch of them does.

    With a `tally`, no batch is started once most of a source is being set aside.
    """
    sandboxes = open_sandboxes(config.sandbox)
    grader = TaskGrader(config.grading, sandboxes, config.tasks.mix)
    validator = Validator(config, grader)
    verdicts: list[Task | SetAside | NoVerdictError] = []

    async def check(task: Task) -> Task | SetAside | NoVerdictError:
        try:
            verdict = await validator.check(task)
        except NoVerdictError as error:
            return error
        finally:
            progress.advance()
        if tally:
            tally.start(task)
            if isinstance(verdict, SetAside):
                tally.fail(task, verdict)
        return verdict

    try:
        with Progress("validating", len(tasks), "tasks") as progress:
            for start in range(0, len(tasks), _BATCH):
                if tally:
                    tally.check()
                batch = tasks[start : start + _BATCH]
                with suppress(InputError):  # Each task that this concerns meets the fault again.
                    await prepare_sandboxes(sandboxes, (t for t in batch if not validator.known(t)))
                found = await gather(map(check, batch))
                if all(isinstance(verdict, NoVerdictError) for verdict in found):
                    require_verdicts(found)
                verdicts += found
        return verdicts
    finally:
        await grader.close()


@asynccontextmanager
async def junk_for(pool: Sequence[Task], config: Config) -> AsyncIterator[Junk]:
    sandboxes = open_sandboxes(config.sandbox)
    grader = TaskGrader(config.grading, sandboxes, config.tasks.mix)
    try:
        yield Junk(pool, config, sandboxes, grader)
    finally:
        await grader.close()


def require_verdicts(found: Sequence[Task | SetAside | NoVerdictError]) -> list[Task | SetAside]:
    """A failure of the machinery must not decide what is in the pool."""
    if errors := [verdict for verdict in found if isinstance(verdict, NoVerdictError)]:
        raise RollbookError(
            f"{str(errors[0]).rstrip('.')}. {len(errors)} of {len(found)} tasks have no verdict; "
            "the same command tries only those again"
        )
    return [verdict for verdict in found if not isinstance(verdict, NoVerdictError)]


async def _verdicts(
    tasks: Sequence[Task], config: Config, tally: ValidationTally
) -> Sequence[Task | SetAside]:
    await prepare_sandboxes(open_sandboxes(config.sandbox), one_of_each_need(tasks))
    if config.tasks.validation == "none":
        return tasks
    async with junk_for((), config) as junk:
        await junk.refuse_blind_rewards(tasks)
    # Every evaluation uses all the tasks of the suites, so those cannot wait.
    due = [task for task in tasks if config.tasks.validation == "all" or task.suite is not None]
    verdicts = require_verdicts(await validate_all(due, config, tally))
    checked = {found.task_id: found for found in verdicts}
    return [checked.get(t.task_id) or t.model_copy(update={"validated": None}) for t in tasks]


def _example(aside: SetAside, tasks: Sequence[Task], config: Config) -> str:
    text = f'"{aside.task_id}", for one: {aside.reason}'
    task = next(task for task in tasks if task.task_id == aside.task_id)
    if config.grading_of(task.mix_source).reward and not task.has_demonstration:
        with suppress(InvalidRowError):
            trials = environment_of(task).trials(task)
            if trials and trials.reference and trials.bare:
                text += (
                    f"; it has no solution, so grading.reward must resolve the reply "
                    f"{trials.bare.response} or {trials.reference.response}, and not an empty one; "
                    "mend it, or set tasks.validation=none"
                )
    return text


def run(context: Context) -> None:
    config = context.config
    pool = take_pool(context.job)
    if pool_identity(config.tasks) != context.job.identity["pool"]:
        raise RollbookError("the pool has changed since the run was planned; run it again")
    tally = ValidationTally(config.tasks, pool.tasks)
    verdicts = run_until_terminated(_verdicts(pool.tasks, config, tally))
    tasks = [verdict for verdict in verdicts if isinstance(verdict, Task)]
    failed = [verdict for verdict in verdicts if isinstance(verdict, SetAside)]
    training = sum(task.split == "train" for task in tasks)
    evaluated = sum(task.suite is not None for task in tasks)
    if failed and not (evaluated and (training or config.tasks.heldout == "all")):
        raise InputError(
            f"{config.tasks.path or 'the pool'}: validation leaves {training} training and "
            f"{evaluated} held-out tasks [{counted(failed)}]; "
            f"{_example(failed[0], pool.tasks, config)}"
        )
    tally.check()
    if failed:
        example = _example(failed[0], pool.tasks, config)
        log.warning("validation set %d tasks aside; %s", len(failed), example)
    unproven = sum(t.validated is not True and lacks_reference(t) for t in tasks)
    if unproven and config.tasks.validation != "none":
        log.warning(
            "%d tasks have no reference, so nothing shows that they can be solved", unproven
        )
    check_mix(config.tasks, tasks)
    set_aside = [*pool.set_aside, *failed]
    write_pool(context.job.folder, tasks, set_aside)
    log.info(
        "tasks: %d to train on, %d to evaluate, %d set aside", training, evaluated, len(set_aside)
    )
