"""`rollbook verify`."""

import argparse
from dataclasses import asdict
from pathlib import Path

from rollbook.cli.output import add_json_flag, print_json
from rollbook.errors import RollbookError
from rollbook.store.verify import UNSEALED, verify


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a result, or a folder of results")
    parser.add_argument(
        "--finished-only",
        action="store_true",
        help="pass over stages that are under way, and accept a folder with no result",
    )
    add_json_flag(parser)


def main(args: argparse.Namespace) -> None:
    verdict = verify(args.path, finished_only=args.finished_only)
    if args.json:
        print_json(asdict(verdict))
    else:
        print(
            "\n".join(verdict.faults)
            or f"{verdict.files} files in {verdict.results} results are sound"
        )
    if count := len(verdict.faults):
        message = f"{args.path}: {count} damaged or missing file{'s' * (count > 1)}"
        if any(fault.endswith(UNSEALED) for fault in verdict.faults):
            message += (
                "; --finished-only passes over an unfinished result, "
                "and `rollbook gc --run FOLDER --remove` removes one"
            )
        raise RollbookError(message)
