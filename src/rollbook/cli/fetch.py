"""`rollbook fetch`."""

import argparse

from rollbook.cli.experiment import add_overrides
from rollbook.config.compose import compose
from rollbook.config.overrides import with_params
from rollbook.pipeline.slurm.fetch import fetch_images
from rollbook.progress import log


def arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)


def main(args: argparse.Namespace) -> None:
    arms = compose(with_params(args.overrides)).arms.values()
    for arm in {(a.tasks.model_dump_json(), a.sandbox): a for a in arms}.values():
        log.info("tasks whose sandboxes are prepared: %d", fetch_images(arm))
