"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import zip_longest

from rollbook.errors import InputError
from rollbook.files.rows.row import InvalidRowError, Row, by_column, column_name, describe_headers
from rollbook.progress import log

MAX_TITLE_LINES = 50
MAX_CELL_CHARACTERS = 1 << 26
_DELIMITERS = ",;\t|"
_LONGEST_NAME = 64

_Record = tuple[str, list[str]]
"""A record's position, and its cells."""


def sheet_rows(
    lines: Iterator[tuple[int, str]], file: str, headers: Collection[Collection[str]]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    first, titles = "", 0
    nearest: tuple[int, int, int, list[str]] = (0, 0, 0, [])
    for number, line in lines:
        first = first or line.strip()[:80]
        if number > MAX_TITLE_LINES + 1:
            break
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            names = [*map(_name, cells)]
            if needed := next(({*header} for header in headers if {*header} <= {*names}), None):
                if titles:
                    log.warning("%s: line %d is the header; no line above is read", file, number)
                records = _records((line for _, line in lines), file, number, delimiter)
                return _rows(records, file, names, needed, delimiter)
            for header in headers:
                lacking = [name for name in header if name not in names]
                nearest = max(
                    nearest, (len(header) - len(lacking), -len(lacking), -number, lacking)
                )
        titles += bool(re.search(r"\w", line)) and not line.startswith("sep=")
    wanted = describe_headers(headers)
    if nearest[0]:
        raise InputError(
            f"{file}, line {-nearest[2]}: the header lacks {' and '.join(nearest[3])}; "
            f"it needs the columns {wanted}"
        )
    raise InputError(
        f"{file}, line 1: not Parquet or JSON, and no header has the columns {wanted}; "
        f"rename yours to match. The file starts with {first!r}"
    )


def _name(cell: str) -> str:
    # In joined files, a byte-order mark keeps the quotes after it from being read as such.
    return column_name(cell.strip('\ufeff"'))


def _records(
    lines: Iterator[str], file: str, header_line: int, delimiter: str
) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        position = f"line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = (
                f"a cell is longer than the limit of {MAX_CELL_CHARACTERS:,} characters"
                if "field limit" in str(error)
                else f"a quoted cell does not end properly ({error}); "
                "put quotes round the whole cell, and double those inside it"
            )
            raise InputError(f"{file}, {position}: {cause}") from error
        if any(cell.strip() for cell in cells):
            yield position, cells


def _rows(
    records: Iterator[_Record], file: str, names: list[str], needed: set[str], delimiter: str
) -> Iterator[Row]:
    found = list(records)
    fewest = min((len(cells) for _, cells in found), default=0)
    for position, cells in found:
        # Each of several joined files brings its header, perhaps in another order.
        if needed <= {_name(cell) for cell in cells if len(cell) <= _LONGEST_NAME}:
            names = [*map(_name, cells)]
            continue
        try:
            _check_width(names, cells, needed, fewest, delimiter)
            pairs = zip_longest(names, cells, fillvalue="")
            fields = by_column((name, cell or None) for name, cell in pairs if name)
            yield Row(file, position, fields, delimiter=delimiter)
        except InvalidRowError as error:
            yield Row(file, position, fault=str(error))


def _check_width(
    names: list[str], cells: list[str], needed: set[str], fewest: int, delimiter: str
) -> None:
    # An unnamed column on the left is an index. One on the right is a cell that spilled over.
    width = max(index for index, name in enumerate(names, 1) if name)
    spilled = any(cell.strip() for cell in cells[width:])
    # A spill may also have pushed a value into a last column that was left empty.
    if len(cells) > max(len(names), fewest) and names[width - 1] not in needed:
        spilled = spilled or bool(cells[width - 1].strip())
    if spilled:
        raise InvalidRowError(
            f"there are more cells than the header's {width}, "
            f"so a cell that holds {delimiter!r} may lack its quotes"
        )
