"""A user's own columns about groups, from a spreadsheet, JSON or Parquet."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from rollbook.errors import InputError
from rollbook.files.numerals import plain_characters, tidy_number
from rollbook.files.rows.read import read_rows
from rollbook.files.rows.row import InvalidRowError, as_text

KEYS = ("run_id", "group_id")

_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_UNKNOWN = ("nan", "n/a", "#n/a", "na", "null")  # In SQL a NaN would be above every number.


def _number(text: str) -> float:
    """Without a point, a comma may be a decimal mark, so `1,200` stays text."""
    return float(tidy_number(text) if "." in text else plain_characters(text))


def _typed(texts: list[str | None]) -> pa.Array:
    known = [None if text is None or text.lower() in _UNKNOWN else text for text in texts]
    with suppress(KeyError):
        return pa.array([text and _FLAGS[text.lower()] for text in known], pa.bool_())
    with suppress(ValueError):
        return pa.array([text and _number(text) for text in known], pa.float64())
    return pa.array(known, pa.string())


def read_labels(path: Path) -> pa.Table:
    """Read the labels. A column is of flags or numbers if all its values are; ids are text."""
    rows = []
    for row in read_rows(path, [("group_id",)]):
        try:
            if row.fault:
                raise InvalidRowError(row.fault)
            rows.append({name: as_text(value, name) for name, value in row.fields.items()})
        except InvalidRowError as error:
            raise InputError(f"{row.place}: {error}") from error
    names = dict.fromkeys(name for row in rows for name in row)
    if "group_id" not in names:
        raise InputError(f"{path}: no row with a group_id")
    columns = {name: [row.get(name) for row in rows] for name in names}
    return pa.table(
        {
            name: pa.array(texts, pa.string()) if name in KEYS else _typed(texts)
            for name, texts in columns.items()
        }
    )
