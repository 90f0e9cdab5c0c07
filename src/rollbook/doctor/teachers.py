"""Checks of what a run learns from besides its rewards: `rft.data`, and a teacher."""

import asyncio
from collections.abc import Iterator

from rollbook.config.schema import Config
from rollbook.doctor.finding import Finding
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline import preflight
from rollbook.pipeline.job import RESULTS
from rollbook.training.data.location import locate_data
from rollbook.training.teacher.identity import teacher_identity


def check_data(config: Config) -> Iterator[Finding]:
    if not (config.rft.enabled and config.rft.data):
        return
    try:
        count = preflight.count_examples(path := locate_data(config.rft.data, RESULTS))
    except RollbookError as error:
        yield Finding("rft.data", "fail", str(error))
        return
    if count:
        message = f"{count:,} conversations are read; held-out and overlong ones will be left out"
        yield Finding("rft.data", "ok", message)
    else:
        yield Finding("rft.data", "fail", f"{path} has no solved conversation to train on")


def check_teacher(config: Config, *, on_slurm: bool) -> Iterator[Finding]:
    if (settings := config.algorithm.distillation) is None:
        return
    try:
        asyncio.run(preflight.check_teacher(config, teacher_identity(settings)))
    except RollbookError as error:
        if on_slurm and settings.url and not isinstance(error, InputError):
            yield Finding("teacher", "warn", f"{error}. The compute nodes may yet reach it.")
        else:
            yield Finding("teacher", "fail", str(error))
    else:
        note = "" if settings.url else "; its memory is not counted"
        yield Finding("teacher", "ok", f"{settings.teacher} can score the student's tokens{note}")
