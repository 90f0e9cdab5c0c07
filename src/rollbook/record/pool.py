"""The task pool as stored."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollbook.record.layout import write_marker
from rollbook.record.rows import Row
from rollbook.record.tables import SET_ASIDE, TASKS
from rollbook.record.task import SetAside, Task
from rollbook.record.writer import stream_table, write_table
from rollbook.store.atomic import atomic


def task_row(task: Task) -> Row:
    row = task.model_dump(mode="json")
    as_text = {name: json.dumps(row[name], ensure_ascii=False) for name in ("spec", "metadata")}
    return row | as_text | {"kind": task.spec.kind}


def write_pool(folder: Path, tasks: Sequence[Task], set_aside: Sequence[SetAside] = ()) -> None:
    with atomic(folder / "tasks.parquet") as scratch:
        write_table(scratch, TASKS, [task_row(task) for task in tasks])
    with atomic(folder / "set_aside.parquet") as scratch:
        write_table(scratch, SET_ASIDE, [entry.model_dump() for entry in set_aside])
    write_marker(folder, "pool")


def task_from_row(row: Row) -> Task:
    return Task.model_validate(
        {name: row[name] for name in Task.model_fields if name in row}
        | {name: json.loads(row[name] or "{}") for name in ("spec", "metadata")}
    )


def stream_pool(folder: Path, *, evaluated: bool = False) -> Iterator[Task]:
    """Yield a pool's tasks, or with `evaluated` only the suites', at little cost from the rest."""
    rows = stream_table(folder / "tasks.parquet", having="suite" if evaluated else None)
    return map(task_from_row, rows)
