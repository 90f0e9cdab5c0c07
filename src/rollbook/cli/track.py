"""`rollbook track`."""

import argparse

from rollbook.cli.experiment import add_overrides, plan_from
from rollbook.errors import InputError
from rollbook.pipeline.follower import track
from rollbook.progress import log


def arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)


def main(args: argparse.Namespace) -> None:
    plan = plan_from(args)
    if not any(job.folder.exists() for job in plan.of("train")):
        raise InputError(f"experiment {plan.config.experiment} has no training record here yet")
    track(plan)
    log.info("MLflow is up to date with experiment %s", plan.config.experiment)
