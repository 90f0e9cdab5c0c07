"""For each kind of file that users bring, a function from its path to what rollbook makes of it."""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

from rollbook.archive.importing.collection import Collection
from rollbook.archive.importing.formats import read_members
from rollbook.archive.importing.source import open_source
from rollbook.archive.importing.spool import Spool
from rollbook.archive.importing.steps import read_log
from rollbook.cli.main import command_parser
from rollbook.config.compose import compose
from rollbook.config.overrides import with_params
from rollbook.config.tasks import TasksConfig
from rollbook.environments.harbor.registry import read_dataset
from rollbook.history.regrading.predictions import read_predictions
from rollbook.tasks.pool import read_tasks
from support.harbor import make_task
from support.maths import math_task, write_rows
from support.repo_tasks import repo_task

SWE_ROW = {
    "instance_id": "7",
    "problem_statement": "Größe is wrong.",
    "FAIL_TO_PASS": ["t.py::test_a[é]"],
    "PASS_TO_PASS": ["t.py::test_b"],
}


def _place(path, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, target)


def _command(name, *words):
    """What it prints. A refusal is raised, as by the other functions here."""
    args = command_parser(name).parse_intermixed_args([*map(str, words), "--json"])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        args.main(args)
    return json.loads(printed.getvalue())


def pool(path):
    return read_tasks(str(path))


def predictions(path):
    tasks = [math_task("1", "1"), repo_task().model_copy(update={"task_id": "2"})]
    found = read_predictions(path, tasks, TasksConfig())
    return [(t.task_id, s.response, s.patch) for t, s, _ in found]


def experiment(path):
    _place(path, "conf/experiment/mine.yaml")
    return compose(["experiment=mine"]).config


def params(path):
    _place(path, "params.yaml")
    return with_params([])


def task_toml(path):
    return make_task(Path("task"), {"task.toml": path.read_bytes()})


def instruction(path):
    return make_task(Path("task"), {"instruction.md": path.read_bytes()}).statement


def registry(path):
    return [task.model_dump() for task in read_dataset(path, str(path), "set@1.10")]


def prime_rl(path):
    return _command("config", "--from-prime-rl", path)


def graded_log(path):
    tasks = write_rows(Path("tasks.jsonl"), [SWE_ROW])
    return _command("grade-log", "--tasks", tasks, "--task", "7", path)


def training_log(path):
    return read_log(path, None).markers


def dump(path):
    with tempfile.TemporaryFile() as file:
        collection = Collection(Spool(file))
        read_members(str(path), open_source(str(path), Path()).members, collection, None)
        return [
            {
                **{
                    name: getattr(entry, name) for name in ("task_id", "step", "reward", "resolved")
                },
                **collection.fetch(entry.rest),
                "messages": collection.fetch(entry.messages),
            }
            for entry in collection.entries
        ]
