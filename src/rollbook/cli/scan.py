"""`rollbook scan`."""

import argparse
import re
from pathlib import Path

import duckdb

from rollbook.analysis.experiment import Row
from rollbook.analysis.messages import SCOPES
from rollbook.analysis.scans import judging
from rollbook.analysis.scans.curves import read_runs, step_rows
from rollbook.analysis.scans.shipped import SHIPPED
from rollbook.analysis.scans.verdicts import pay_text, summaries, verdict_text
from rollbook.analysis.wording import percent
from rollbook.cli.output import add_json_flag, print_json, print_table
from rollbook.errors import InputError
from rollbook.plugins import is_plugin, load_plugin
from rollbook.record.queries import unreadable
from rollbook.record.reader import open_record

_STEP = ("arm", "seed", "step", "episodes", "matches", "share", "advantage")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a record, an archive, or a folder of them")
    parser.add_argument("--match", metavar="REGEX", help="a Python regular expression")
    parser.add_argument(
        "--in", dest="scope", choices=SCOPES, help="whose text it is sought in; assistant"
    )
    parser.add_argument(
        "--function",
        metavar="NAME",
        help=f"your own, as module:function, or one of {', '.join(SHIPPED)}",
    )
    parser.add_argument(
        "--summary",
        action="store_true",
        help="only a row for each arm, as when nothing is named and all shipped scans run",
    )
    parser.add_argument(
        "--intervals", action="store_true", help="add low, high and groups to each step in JSON"
    )
    parser.add_argument(
        "--confidence", type=float, default=0.95, metavar="C", help="of the intervals; 0.95"
    )
    add_json_flag(parser)


def _judge(record: duckdb.DuckDBPyConnection, args: argparse.Namespace) -> dict[str, judging.Shown]:
    if args.match is not None:
        try:
            pattern = re.compile(args.match, re.MULTILINE)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise InputError(f"--match {args.match!r}: no regular expression: {error}") from error
        return {args.match: judging.by_pattern(record, pattern, args.scope or "assistant")}
    if (name := args.function) is None:
        return judging.by_shipped(record)
    if is_plugin(name):
        return {name: judging.by_function(record, load_plugin(name, "--function"), name)}
    if name not in SHIPPED:
        raise InputError(f"--function {name}: give module:function, or one of {', '.join(SHIPPED)}")
    return {name: judging.by_shipped(record)[name]}


def _print(steps: list[Row], arms: list[Row], confidence: float) -> None:
    if steps:
        cells = [
            (
                *(row[name] for name in _STEP[:5]),
                percent(row["share"]),
                pay_text(row),
                row["groups"],
            )
            for row in steps
        ]
        print_table((*_STEP, "groups"), cells)
        print()
    cells = [
        (
            *(row["scan"], row["arm"], f"{row['matches']} of {row['episodes']}"),
            *(percent(row["early_share"]), percent(row["late_share"])),
            *(pay_text(row), row["groups"], verdict_text(row)),
        )
        for row in arms
    ]
    print_table(
        ("scan", "arm", "matches", "early", "late", "advantage", "groups", "verdict"), cells
    )
    print(
        "\nEarly and late are the shares in the first and the last quarter of the steps. Advantage "
        "is that of\nthe episodes that match less that of their group mates, in the trained groups "
        f"that hold both,\nwith a {100 * confidence:g}% interval."
    )


def main(args: argparse.Namespace) -> None:
    if args.match is not None and args.function is not None:
        raise InputError("--match and --function: choose one")
    if args.scope and args.match is None:
        raise InputError("--in says where --match looks; give --match too")
    if not 0.5 < args.confidence < 1:
        raise InputError(f"--confidence {args.confidence}: it must be over 0.5 and under 1")
    with open_record(args.path) as record:
        try:
            runs = {name: read_runs(record, shown) for name, shown in _judge(record, args).items()}
        except duckdb.Error as error:
            raise InputError(f"{args.path}: {unreadable(error)}") from error
    arms = [{"scan": n} | row for n, own in runs.items() for row in summaries(own, args.confidence)]
    if not arms:
        raise InputError(
            f"{args.path}: no episodes of RL training that this scan can read; "
            "search other episodes in `rollbook view`"
        )
    steps = []
    if len(runs) == 1 and not args.summary:
        steps = step_rows(next(iter(runs.values())), args.confidence)
    if args.json:
        names = (*_STEP, "low", "high", "groups") if args.intervals else _STEP
        print_json([{name: row[name] for name in names} for row in steps] or arms)
    else:
        _print(steps, arms, args.confidence)
