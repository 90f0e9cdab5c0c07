"""The columns of SWE rows that are more than plain text."""

import re
from collections.abc import Mapping
from dataclasses import replace

from rollbook.files.rows.cells import unpacked
from rollbook.files.rows.row import InvalidRowError, Row, as_text, by_column, verbatim


def is_wrapped(row: Row) -> bool:
    return isinstance(row.get("metadata.remote_env_info"), Mapping)


def unwrapped(row: Row) -> Row:
    """Lift a task's columns to the top of its row. slime keeps them two levels down."""
    flat = dict(row.fields)
    if is_wrapped(row):
        for name in ("metadata", "metadata.remote_env_info"):
            flat |= by_column(row.get(name).items())
    flat["install_config"] = unpacked(flat.get("install_config"))
    return replace(row, fields=flat)


def patch_text(row: Row, name: str) -> str | None:
    text = verbatim(row, name)
    # Git never ends its own lines so; an editor did that to every line.
    if text and re.search(r"^@@ [^@\n]* @@\r$|^diff --git .*\r$", text, re.MULTILINE):
        return text.replace("\r\n", "\n")
    return text


def listed_tests(row: Row, name: str) -> tuple[str, ...]:
    value = unpacked(row.get(name))
    if not isinstance(value, list | tuple):
        if as_text(value, name.upper()) is None:
            return ()
    elif all(isinstance(test, str) and test.strip() for test in value):
        as_text("".join(value), name.upper())  # Refuses what is not text, in one pass.
        return tuple(dict.fromkeys(value))
    raise InvalidRowError(f"{name.upper()} must be a list of test ids, or such a list as JSON")


def script(row: Row, name: str) -> str | None:
    """Read a column of one command, or of a list of them that all run."""
    value = unpacked(row.get(name))
    lines = value if isinstance(value, list | tuple) else [value]
    return "\n".join(filter(None, (as_text(line, name) for line in lines))) or None


def variables(row: Row) -> dict[str, str]:
    value = unpacked(row.get("env")) or {}
    if not isinstance(value, Mapping):
        raise InvalidRowError('env must be an object, such as {"PYTHONPATH": "src"}')
    for name in value:
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name)):
            raise InvalidRowError(f"env has {name!r}, which is not the name of a variable")
    # Parquet gives every row the variables of all rows, with nulls.
    return {k: as_text(v, f"env.{k}") or "" for k, v in sorted(value.items()) if v is not None}
