"""A run's record, written a part at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.record.episode import Episode
from rollbook.record.layout import part_folder, table_files, write_marker
from rollbook.record.rows import Row, episode_rows, episodes_from_rows
from rollbook.record.tables import TABLES
from rollbook.store.atomic import atomic
from rollbook.store.manifest import DamagedError
from rollbook.store.sums import SUMS, write_sums

# An agent's episode can reach a megabyte, and a reader takes in a row group whole.
_ROWS_PER_GROUP = 128


def write_table(path: Path, schema: pa.Schema, rows: Sequence[Row]) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for start in range(0, len(rows), _ROWS_PER_GROUP):
            writer.write_table(pa.Table.from_pylist(rows[start : start + _ROWS_PER_GROUP], schema))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with pa.OSFile(str(path)) as file:
        try:
            yield pq.ParquetFile(file, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).split())
            raise DamagedError(
                f"{path}: damaged ({cause}); restore it, or delete the result that it is part of"
            ) from error


def read_table(path: Path, columns: list[str] | None = None) -> list[Row]:
    with _opened(path) as file:
        rows: list[Row] = file.read(columns).to_pylist()
    return rows


def stream_table(path: Path, *, having: str | None = None) -> Iterator[Row]:
    """Yield rows a row group at a time; with `having`, only those where that column is not null."""
    with _opened(path) as file:
        for group in range(file.num_row_groups):
            if having is None or file.read_row_group(group, [having])[having].drop_null():
                rows = file.read_row_group(group).to_pylist()
                yield from (row for row in rows if having is None or row[having] is not None)


def as_stored(episodes: Sequence[Episode]) -> list[Episode]:
    """Return episodes in the order and at the precision at which `read_part` would give them."""
    tables = episode_rows(sorted(episodes, key=lambda episode: episode.episode_id))
    typed = {name: pa.Table.from_pylist(rows, TABLES[name]) for name, rows in tables.items()}
    return episodes_from_rows({name: table.to_pylist() for name, table in typed.items()})


class RecordWriter:
    """Writes a record's parts (a step, an RFT round, a slice of an evaluation), each atomically."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self.folder, self.run_id = folder, run_id
        write_marker(folder, "record", [run_id])

    def has_part(self, index: int) -> bool:
        return part_folder(self.folder, index).is_dir()

    def write_part(
        self,
        index: int,
        episodes: Sequence[Episode],
        step: Row | None = None,
        timings: Mapping[str, float] | None = None,
        rft_steps: Sequence[Row] = (),
    ) -> None:
        """Write a part. `step` is its row of `steps`, and `timings` are of the whole part."""
        if without_fate := [episode.episode_id for episode in episodes if episode.fate is None]:
            raise ValueError(f"episodes with no fate: {without_fate}")
        if unknown := set(step or ()) - set(TABLES["steps"].names):
            raise ValueError(f"not columns of steps: {sorted(unknown)}")
        tables = episode_rows(sorted(episodes, key=lambda episode: episode.episode_id))
        tables["steps"] = [step | {"run_id": self.run_id}] if step else []
        tables["rft_steps"] = [row | {"run_id": self.run_id} for row in rft_steps]
        tables["timings"] += [
            {"run_id": self.run_id, "step": index, "name": name, "seconds": seconds}
            for name, seconds in (timings or {}).items()
        ]
        with atomic(part_folder(self.folder, index)) as scratch:
            scratch.mkdir()
            for name, rows in tables.items():
                if rows:
                    write_table(scratch / f"{name}.parquet", TABLES[name], rows)
            write_sums(scratch)

    def amend_step(self, index: int, values: Row) -> None:
        """Change columns of a step's row, such as a hash that a longer run no longer takes."""
        path = part_folder(self.folder, index) / "steps.parquet"
        (row,) = read_table(path)
        if row | values != row:
            (path.parent / SUMS).unlink(missing_ok=True)  # Or a kill could look like damage.
            with atomic(path) as scratch:
                write_table(scratch, TABLES["steps"], [row | values])
        if not (path.parent / SUMS).exists():
            write_sums(path.parent)


def read_steps(folder: Path) -> list[Row]:
    return [row for file in table_files(folder, "steps") for row in read_table(file)]


def read_rft_steps(folder: Path, index: int) -> list[Row]:
    path = part_folder(folder, index) / "rft_steps.parquet"
    return read_table(path) if path.exists() else []


def read_part(folder: Path, index: int) -> tuple[list[Episode], Row | None]:
    """Return what `write_part` was given: the episodes, and the step's row."""
    tables = {}
    for name in ("episodes", "segments", "grades", "timings", "steps"):
        path = part_folder(folder, index) / f"{name}.parquet"
        tables[name] = read_table(path) if path.exists() else []
    return episodes_from_rows(tables), next(iter(tables["steps"]), None)


def part_indices(folder: Path) -> list[int]:
    return sorted(int(part.name) for part in folder.glob("parts/*") if part.name.isdecimal())
