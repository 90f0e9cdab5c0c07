"""`rft`: the checkpoint that RL starts from."""

from dataclasses import replace

from rollbook.errors import RollbookError
from rollbook.learner.factory import open_rft_learner
from rollbook.learner.protocol import DivergedError
from rollbook.model.loading import longest_segment
from rollbook.pipeline.job import RESULTS, checkpoint_folder
from rollbook.pipeline.running.context import Context, Outcome
from rollbook.record.episode import Transcript
from rollbook.record.writer import RecordWriter
from rollbook.rollout.concurrency import run_until_terminated
from rollbook.rollout.demonstrations import Demonstrations
from rollbook.rollout.first_use import FirstUse
from rollbook.rollout.journal import Journal
from rollbook.rollout.rollouts import Rollouts, open_rollouts
from rollbook.store.atomic import atomic
from rollbook.store.sums import write_sums
from rollbook.training.data.location import data_identity, locate_data
from rollbook.training.data.transcripts import data_transcripts
from rollbook.training.resume.checkpoints import Checkpoints
from rollbook.training.resume.drift import noted_drift
from rollbook.training.rft import Rft


async def _data(context: Context, rollouts: Rollouts) -> list[tuple[str, Transcript]]:
    config = context.config
    path = locate_data(config.rft.data or "", RESULTS)
    longest = longest_segment(context.weights(), config.longest_context)
    found = await data_transcripts(path, context.tasks(), rollouts.harness, rollouts.chat, longest)
    if data_identity(path) != context.job.identity["data"]:
        raise RollbookError(f"rft.data: {path} has changed since the run was planned; run it again")
    return found


async def _run(context: Context) -> None:
    config, job, weights = context.config, context.job, context.weights()
    record = RecordWriter(job.folder, job.run_id)
    if (target := checkpoint_folder(job.folder, "rft")).exists():
        return
    async with open_rollouts(
        config, weights, config.rft.sampling, state=job.state_folder, training=config.rft
    ) as rollouts:
        learner = rollouts.beside(lambda: open_rft_learner(config, weights, context.seed))
        context.weights()  # It fails if the model's files were changed while they were loaded.
        by_timer = config.train.checkpoint.model_copy(update={"interval": None})
        tasks = context.training_tasks()
        # This state goes with its result, so the step alone says what led to it.
        checkpoints = Checkpoints(job.state_folder / "checkpoints", by_timer, str)
        try:
            await Rft(
                config=config.rft,
                seed=context.seed,
                tasks=tasks,
                learner=learner,
                rollouts=replace(rollouts, journal=Journal.of(config, job.state_folder)),
                demonstrations=Demonstrations(rollouts.harness, config),
                first_use=FirstUse(config, rollouts.grader, tasks),
                record=record,
                checkpoints=checkpoints,
                data=lambda: _data(context, rollouts),
            ).run()
        finally:
            checkpoints.wait()
    with atomic(target) as scratch:
        scratch.mkdir()
        learner.export(scratch)
        write_sums(scratch)


def run(context: Context) -> Outcome:
    try:
        run_until_terminated(_run(context))
    except DivergedError as error:
        return Outcome("diverged", str(error))
    return Outcome(detail=noted_drift(context.job.folder, "round"))
