"""Joins the records of an experiment into one folder that is fit to publish."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from rollbook.archive.card import write_card
from rollbook.archive.output import write_checksums
from rollbook.archive.pools import joined_set_aside, joined_tasks
from rollbook.archive.scan import count_rows, sorted_rows
from rollbook.archive.shards import write_shards
from rollbook.config.analysis import ArchiveConfig
from rollbook.config.redact import HOST_TRACES, public_message, public_settings
from rollbook.errors import RollbookError
from rollbook.progress import Progress, log
from rollbook.record.episode import is_arms_own
from rollbook.record.layout import read_marker, table_files, write_marker
from rollbook.record.tables import RUNS, SET_ASIDE, TABLES, TASKS
from rollbook.store.atomic import remove

# Within a run. An episode id holds its step and draw, so a step's rows and a group's lie together.
_ORDER = {
    "episodes": ("episode_id",),
    "segments": ("episode_id", "segment"),
    "grades": ("episode_id", "grader"),
    "steps": ("step",),
    "rft_steps": ("step",),
    "timings": ("step", "episode_id", "name"),
}


@dataclass(frozen=True, kw_only=True)
class Member:
    """One arm's use of one run: a row of the `runs` table."""

    folder: Path
    """The run's record. For an evaluation, the graded one."""
    run_id: str
    stage: Literal["rft", "train", "eval"]
    arm: str
    seed: int
    checkpoint: str | None = None
    status: Literal["complete", "diverged"] = "complete"
    config: dict[str, Any]
    """The arm's settings. Absolute paths and secrets are taken out here."""
    parent_run_id: str | None = None
    fork_step: int | None = None
    provenance: str | None = None


@dataclass(frozen=True)
class _Run:
    run_id: str
    folder: Path
    label: str | None


def build_archive(
    out: Path,
    *,
    title: str,
    members: Sequence[Member],
    pools: Sequence[Path],
    config: ArchiveConfig,
) -> None:
    """Fill the folder `out`. The bytes do not depend on the order of members or pools.

    It is empty, or holds what a killed build of the same left, whose large tables are kept.
    """
    runs = _runs(members)
    for name in ("tasks", "set_aside", "runs", "SHA256SUMS"):
        remove(out / name)
    counts = {t: sum(count_rows(table_files(run.folder, t)) for run in runs) for t in _ORDER}
    lacking = [table for table in _ORDER if not _is_whole(out, table, counts[table])]
    pools = sorted(set(pools))
    disputed: Counter[str] = Counter()
    write_shards(out, "tasks", TASKS, joined_tasks(pools, disputed), config)
    for column, count in sorted(disputed.items()):
        log.warning("the arms' pools disagree on `%s` of %d tasks; it is null there", column, count)
    write_shards(out, "set_aside", SET_ASIDE, [joined_set_aside(pools)], config)
    write_shards(out, "runs", RUNS, [_runs_table(members)], config)

    with Progress("archive", sum(counts[table] for table in lacking), "rows") as progress:
        for table in lacking:
            remove(out / table)
            write_shards(out, table, TABLES[table], _rows(table, runs, progress), config)

    write_marker(out, "archive", (run.run_id for run in runs))
    write_card(out, title=title, disputed=disputed)
    write_checksums(out)


def _is_whole(out: Path, table: str, rows: int) -> bool:
    """Tell whether a killed build left this table, and it has lost nothing since."""
    try:
        return bool(shards := table_files(out, table)) and count_rows(shards) == rows
    except RollbookError:
        return False


def _runs(members: Sequence[Member]) -> list[_Run]:
    uses = defaultdict(list)
    for member in members:
        if (held := read_marker(member.folder).runs) != (member.run_id,):
            raise RollbookError(f"{member.folder}: holds {list(held)}, not run {member.run_id}")
        uses[member.run_id].append(member)
    runs = []
    for run_id, users in sorted(uses.items()):
        first = users[0]
        trained = first.stage == "train" or is_arms_own(first.checkpoint)
        label = first.arm if trained and len({user.arm for user in users}) == 1 else None
        runs.append(_Run(run_id, _longest(run_id, {user.folder for user in users}), label))
    return runs


def _longest(run_id: str, folders: set[Path]) -> Path:
    """Return the longest copy of a run, which arms that differ only in their steps share."""
    if len(folders) == 1:
        return next(iter(folders))
    # One evaluation graded in two ways has equal ids, and must not pass for one run.
    names = ("episode_id", "step", "response_tokens", "fate", "reward", "resolved")
    schema = pa.schema([TABLES["episodes"].field(name) for name in names])
    held = {}
    for folder in sorted(folders):
        windows = sorted_rows(table_files(folder, "episodes"), schema, ["episode_id"])
        held[folder] = {
            tuple(row.values())
            for window in windows
            for row in window.to_pylist()
            # What an eager run had left over at its end, a longer one goes on to train.
            if row["step"] is not None or row["fate"] == "eval"
        }
    longest = max(held, key=lambda folder: len(held[folder]))
    for folder, episodes in held.items():
        if not episodes <= held[longest]:
            raise RollbookError(
                f"{folder} and {longest} hold different episodes or grades of run {run_id}, "
                "which an archive stores once; run these arms as separate experiments"
            )
    return longest


def _runs_table(members: Sequence[Member]) -> pa.Table:
    rows = {
        (member.run_id, member.arm, member.seed, member.checkpoint or ""): vars(member)
        | {"config": json.dumps(public_settings(member.config), sort_keys=True, ensure_ascii=False)}
        for member in members
    }
    return pa.Table.from_pylist([rows[key] for key in sorted(rows)], RUNS)


def _rows(table: str, runs: Sequence[_Run], progress: Progress) -> Iterator[pa.Table]:
    for run in runs:
        for window in sorted_rows(table_files(run.folder, table), TABLES[table], _ORDER[table]):
            yield _published(window, run.label)
            progress.advance(len(window))


def _published(rows: pa.Table, label: str | None) -> pa.Table:
    """Return the rows with the arm's label, and without the host's traces."""
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    if "arm" in columns:
        columns["arm"] = pa.repeat(pa.scalar(label, pa.string()), len(rows))
    return without_host_traces(pa.Table.from_pydict(columns, rows.schema))


def without_host_traces(rows: pa.Table) -> pa.Table:
    """Redact the host's paths and secrets from errors and output. Prompts and replies stay."""
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    if "error" in columns:
        errors = [error and public_message(error) for error in columns["error"].to_pylist()]
        columns["error"] = pa.array(errors, pa.string())
    if "output" in columns:
        for pattern, replacement in HOST_TRACES:
            columns["output"] = pc.replace_substring_regex(columns["output"], pattern, replacement)
    return pa.Table.from_pydict(columns, rows.schema)
