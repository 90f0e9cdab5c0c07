"""The `rollbook` command.

A command is a module here with `arguments(parser)` and `main(args) -> None`. It is imported only
when it is called, so that `--help` is instant and no command pays for another's libraries.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from rollbook.cli.output import only_json
from rollbook.errors import InputError, RollbookError
from rollbook.progress import show_messages

COMMANDS = {
    "run": "run an experiment, or what is left of it",
    "eval": "evaluate a model, or one behind an endpoint, on a whole pool",
    "status": "say which stages are done, and why the others will run",
    "config": "print the resolved configuration",
    "doctor": "check what an experiment needs, before it waits in a queue",
    "init": "start a project of your own",
    "upgrade": "rewrite a dvc.yaml under which DVC could delete results",
    "snapshot": "run the experiment of params.yaml and hand its results to DVC",
    "sql": "query records and archives",
    "verify": "check every hash of stored results",
    "pool": "count the rows of a pool that load, and say why the others do not",
    "validate": "check a pool's tasks ahead of a run, or one shard of them",
    "fetch": "fetch a pool's images ahead of a run, until the cache is full",
    "grade": "grade a file of patches or answers",
    "grade-log": "grade an existing test log",
    "regrade": "grade a record again, and report what would have changed",
    "replay": "rebuild the checkpoint of a step from the record",
    "diff": "find where two runs part, and how they were set up differently",
    "rewind": "take a damaged, unfinished run back to its last sound step",
    "gc": "list training runs and what can be freed, or remove them",
    "compare": "compare arms, with intervals",
    "report": "write the HTML report of archives",
    "scan": "follow a behaviour through training, and say how it is paid",
    "checkpoints": "list checkpoints, with their paths and held-out rates",
    "power": "say from a pilot how many seeds and tasks a study needs",
    "select": "take a census of groups, and sample them across arms",
    "prevalence": "estimate a share of groups from a selection's random holdout",
    "view": "browse curves, groups, episodes and tokens in a local web page",
    "import": "make an archive of another system's rollouts",
    "export": "write episodes as combo2, ATIF or chat data",
    "track": "bring MLflow up to date from the record",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def command_parser(name: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"rollbook {name}", description=COMMANDS[name], allow_abbrev=False)
    module = importlib.import_module(f"rollbook.cli.{name.replace('-', '_')}")
    module.arguments(parser)
    parser.set_defaults(main=module.main)
    return parser


def _dispatch(argv: Sequence[str]) -> None:
    top = _Parser(
        prog="rollbook",
        description="Reproducible RL post-training of language models.",
        epilog="commands:\n" + "\n".join(f"  {name:11} {does}" for name, does in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = top.parse_args(argv[:1]).command
    args = command_parser(name).parse_intermixed_args(argv[1:])
    if Path("dvc.yaml").exists():
        from rollbook.pipeline.project.versioning import open_project

        open_project(warn=name != "upgrade")
    with only_json() if getattr(args, "json", False) else nullcontext():
        args.main(args)


def main(argv: Sequence[str] | None = None) -> int:
    show_messages()
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except RollbookError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: out of memory; split the input, or allow more", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
