"""Reads conversations: the rows of a file, or the solved episodes of records."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from rollbook.errors import InputError
from rollbook.files.rows.cells import unpacked
from rollbook.files.rows.read import read_rows
from rollbook.files.rows.row import InvalidRowError, Row, own_id
from rollbook.files.text import MAX_BYTES, opened
from rollbook.record.conversations import conversations
from rollbook.record.episode import Message, Tool
from rollbook.record.pool import task_from_row
from rollbook.record.queries import unreadable
from rollbook.record.reader import open_record
from rollbook.record.task import Task
from rollbook.training.data.messages import read_chat


@dataclass(frozen=True)
class Example:
    """An example is one conversation to learn from."""

    place: str
    messages: list[Message]
    tools: list[Tool]
    task_id: str | None
    tasks: tuple[Task, ...] = ()
    """These are the tasks of that id, where a record holds them whole."""


def read_examples(path: Path, left_out: Counter[str]) -> Iterator[Example]:
    """`left_out` counts by reason. A bad row is an error, but nobody can mend a record."""
    return _of_records(path, left_out) if path.is_dir() else _of_file(path, left_out)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _of_file(path: Path, left_out: Counter[str]) -> Iterator[Example]:
    with opened(path, MAX_BYTES, str(path)) as stream:
        is_parquet = stream.peek(4).startswith(b"PAR1")
    for row in read_rows(path, [("messages",)]):
        try:
            if example := _of_row(row, is_parquet):
                yield example
            else:
                left_out["that are not marked as resolved"] += 1
        except InvalidRowError as error:
            raise InputError(f"{row.place}: {error}. Mend the row, or remove it.") from error


def _of_row(row: Row, is_parquet: bool) -> Example | None:
    if row.fault:
        raise InvalidRowError(row.fault)
    if not row.get("messages"):
        raise InvalidRowError(f"messages is missing or empty; its fields are {[*row.fields][:20]}")
    verdict = (row.text("resolved") or "false").lower() if "resolved" in row.fields else "true"
    if verdict in ("false", "no", "0", "0.0"):
        return None
    if verdict not in ("true", "yes", "1", "1.0"):
        raise InvalidRowError(f"resolved is {verdict!r}, and must be true or false")
    tools = row.get("tools") or row.get("functions")
    tools = None if tools != tools else tools  # pandas writes NaN for none.
    given = [unpacked(cell) if row.delimiter else cell for cell in (row.get("messages"), tools)]
    # Parquet gives each call the arguments of all the others, as nulls.
    return Example(
        row.place, *read_chat(*(_without_nulls(given) if is_parquet else given)), own_id(row)
    )


def _of_records(path: Path, left_out: Counter[str]) -> Iterator[Example]:
    with open_record(path) as record:
        try:
            tasks = _solved_tasks(record)
            record.execute(
                "SELECT episode_id, task_id, messages, tools, truncated FROM episodes "
                "WHERE resolved ORDER BY episode_id"
            )
            for name, task_id, messages, tools, truncated in iter(record.fetchone, None):
                if not (chats := conversations(json.loads(messages or "[]"))):
                    left_out["with no reply"] += 1
                elif truncated:  # The student would learn to end its turn where the limit fell.
                    left_out["with a reply that a token limit cut"] += len(chats)
                    continue
                for chat in chats:
                    place = f"{path}, episode {name}"
                    try:
                        yield Example(place, *read_chat(chat, tools), task_id, (*tasks[task_id],))
                    except InvalidRowError as error:
                        cause = str(error).rpartition(": ")[2]
                        left_out[f"with messages that cannot be read ({cause})"] += 1
        except duckdb.Error as error:
            raise InputError(f"{path}: {unreadable(error)}") from error


def _solved_tasks(record: duckdb.DuckDBPyConnection) -> dict[str, list[Task]]:
    query = "FROM tasks WHERE task_id IN (SELECT task_id FROM episodes WHERE resolved)"
    found = defaultdict(list)
    for row in record.sql(query).to_arrow_table().to_pylist():
        with suppress(ValueError):  # An import knows little more of a task than its id.
            found[row["task_id"]].append(task_from_row(row))
    return found
