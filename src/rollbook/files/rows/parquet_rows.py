"""Rows from Parquet."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.errors import InputError
from rollbook.files.nesting import MAX_DEPTH, TOO_DEEP
from rollbook.files.rows.row import Row

MAX_UNPACKED_BYTES = 8 << 30
MAX_ROWS = 10_000_000
_BATCH_BYTES, _BATCH_ROWS = 1 << 30, 1024


def parquet_rows(data: bytes, file: str) -> Iterator[Row]:
    try:
        table = pq.ParquetFile(pa.BufferReader(data))
        _check_schema(table.schema_arrow, file)
        _check_size(table, file)
        batches = map(_with_own_digits, table.iter_batches(batch_size=_BATCH_ROWS))
        values = (value for batch in batches for value in batch.to_pylist(maps_as_pydicts="strict"))
        for number, value in enumerate(values, 1):
            yield Row.of(file, f"row {number}", value)
    except MemoryError:  # Arrow's is also an ArrowException, but says nothing of the file.
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{file}: the Parquet data is damaged or cut short: {cause}") from error


def _check_schema(schema: Any, file: str) -> None:
    for name in schema.names:
        if schema.names.count(name) > 1:
            raise InputError(f"{file}: two columns are called {name!r}")
    level = schema.types
    for _ in range(MAX_DEPTH - 1):  # The row is the first level.
        level = [kind.field(n).type for kind in level for n in range(kind.num_fields)]
    if any(kind.num_fields for kind in level):
        raise InputError(f"{file}: {TOO_DEEP}")


def _check_size(table: Any, file: str) -> None:
    """Refuses a file that unpacks past the limits, before any of it becomes Python objects."""
    about = table.metadata
    groups = [about.row_group(n) for n in range(about.num_row_groups)]
    if sum(group.num_rows for group in groups) > MAX_ROWS:
        raise InputError(f"{file}: more than the limit of {MAX_ROWS:,} rows; split the file")
    too_large = InputError(
        f"{file}: it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes; split the file"
    )
    sizes = [group.total_byte_size for group in groups]
    if sum(sizes) > MAX_UNPACKED_BYTES:
        raise too_large
    # Those sizes count a repeated value once, so each row may be as large as its whole group.
    rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max([1, *sizes])))
    size = 0
    for batch in table.iter_batches(batch_size=rows):
        plain = (
            c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns
        )
        if (size := size + sum(column.nbytes for column in plain)) > MAX_UNPACKED_BYTES:
            raise too_large


def _with_own_digits(batch: Any) -> Any:
    """Widen 32-bit floats through their digits, or 0.1 would become 0.10000000149011612."""

    def retyped(field: Any, wanted: Any) -> Any:
        if pa.types.is_struct(field.type):
            return field.with_type(pa.struct([retyped(inner, wanted) for inner in field.type]))
        if pa.types.is_list(field.type):
            return field.with_type(pa.list_(retyped(field.type.value_field, wanted)))
        return field.with_type(wanted) if field.type == pa.float32() else field

    text, wide = (
        pa.schema([retyped(field, wanted) for field in batch.schema])
        for wanted in (pa.string(), pa.float64())
    )
    return batch if text == wide else batch.cast(text).cast(wide)
