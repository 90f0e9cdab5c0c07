"""Folders and interpreters on this machine. A task holds their hashes, and never their paths.

Where each hash was last seen is kept in `.rollbook/`, and is brought up to date by every planning.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from rollbook.environments.repo.local.trees import Source, Tree, find_commit, read_tree
from rollbook.environments.repo.swe.fields import unwrapped
from rollbook.environments.repo.swe.own_parsers import named_parser, parser_sha256
from rollbook.errors import InputError
from rollbook.files.rows.cells import unpacked
from rollbook.files.rows.row import InvalidRowError, Row, as_text
from rollbook.plugins import is_plugin
from rollbook.store.atomic import write_text
from rollbook.store.hashing import cached_for_file, value_sha256

_PLACES = Path(".rollbook", "places")
_seen: dict[str, Source] = {}


def include_ignored(row: Row) -> tuple[str, ...]:
    """Return the paths that a row wants in its sandbox although git ignores them."""
    value = unpacked(row.get("include_ignored"))
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(sorted(filter(None, (as_text(name, "include_ignored") for name in names))))


class LocalFiles:
    """Resolves the paths that one source of tasks names, and hashes each of them once."""

    def __init__(self, task_file: Path | None, *, trusted: bool = True) -> None:
        self._file, self._trusted = task_file, trusted
        self._hashes: dict[Source, str] = {}
        self._parser_sha256 = cache(parser_sha256)

    def path(self, text: str) -> Path:
        if not self._trusted:
            raise InvalidRowError("a row from elsewhere cannot name a folder on this machine")
        folder = self._file.parent if self._file else Path()
        # Links are not followed: a virtual environment's python is one.
        return Path(os.path.abspath(folder / os.path.expanduser(text)))  # noqa: PTH100, PTH111

    def tree(self, text: str, base_commit: str | None, include: Sequence[str] = ()) -> str:
        folder = self.path(text)
        try:
            if not folder.is_dir():
                raise InvalidRowError(f"repo_path {text!r} is not a folder")
            place = Source(str(folder), *find_commit(folder, base_commit), tuple(include))
            if place not in self._hashes:
                tree = read_tree(place)
                if self._file and self._file.resolve().is_relative_to(folder.resolve()):
                    name = self._file.resolve().relative_to(folder.resolve()).as_posix()
                    if not place.commit or name in tree.files:
                        raise InvalidRowError(
                            f"repo_path {text!r} holds the task file, whose answers the model "
                            "would see"
                        )
                self._note(place, tree.sha256())
        except (OSError, UnicodeError) as error:
            raise InvalidRowError(f"repo_path {text!r} cannot be read: {error}") from error
        return self._hashes[place]

    def python(self, text: str) -> str:
        path = self.path(text if "/" in text else shutil.which(text) or text)
        if (place := Source(str(path))) not in self._hashes:
            if not (os.path.isfile(path) and os.access(path, os.X_OK)):  # noqa: PTH113
                raise InvalidRowError(f"python {text!r} is not an executable file")
            self._note(place, _environment_sha256(path))
        return self._hashes[place]

    def parser(self, name: str) -> str | None:
        """Return the hash of a log parser, if it is the user's own."""
        if is_plugin(name) and not self._trusted:
            raise InvalidRowError("a row from elsewhere cannot name code on this machine")
        return self._parser_sha256(name)

    def _note(self, place: Source, sha256: str) -> None:
        self._hashes[place], _seen[sha256] = sha256, place


def local_sha256(file: Path, rows: Callable[[], Iterable[Row]]) -> str | None:
    """Hash the folders and programs that a file's rows name. The pool reports any faults."""

    def named(_: Path) -> str:
        found, parsers = set(), set()
        with suppress(InputError):
            for row in rows():
                with suppress(InvalidRowError):
                    if folder := row.text("repo_path"):
                        commit, python = row.text("base_commit") or "", row.text("python") or ""
                        found.add((folder, commit, python, include_ignored(row)))
                    parsers.add(named_parser(unwrapped(row)) or "")
        return json.dumps([sorted(found), sorted(filter(is_plugin, parsers))])

    sources, parsers = json.loads(cached_for_file("local-names", file, named))
    local, hashes = LocalFiles(file), []
    for folder, commit, python, include in sources:
        with suppress(InvalidRowError):
            hashes.append([local.tree(folder, commit, include), python and local.python(python)])
    for name in parsers:
        with suppress(InvalidRowError):
            hashes.append([name, local.parser(name)])
    return value_sha256(hashes) if sources or parsers else None


def save_places() -> None:
    """Save where each hash was seen, for the jobs, which have only the stored pool."""
    for sha256, place in _seen.items():
        with suppress(OSError):  # A job that needs the entry says so.
            if _saved(sha256) != place:
                write_text(_PLACES / sha256, json.dumps(place))


def find_tree(sha256: str) -> Tree:
    place = _place(sha256, "repo_path")
    with suppress(OSError, UnicodeError, InvalidRowError):
        if (tree := read_tree(place)).sha256() == sha256:
            return tree
    raise InputError(
        f"{place.path}: it has changed since the tasks were read; run the command again"
    )


def find_python(sha256: str) -> str:
    path = Path(_place(sha256, "python").path)
    if not path.exists() or _environment_sha256(path) != sha256:
        raise InputError(f"{path}: its packages have changed since the tasks were read")
    return str(path)


def _saved(sha256: str) -> Source | None:
    with suppress(OSError, ValueError, TypeError):
        place = Source(*json.loads((_PLACES / Path(sha256).name).read_bytes()))
        return place._replace(include=tuple(place.include))
    return None


def _place(sha256: str, column: str) -> Source:
    if (place := _seen.get(sha256) or _saved(sha256)) is None:
        raise InputError(
            f"a task's {column} (SHA-256 {sha256[:12]}) is not known here; run the command in "
            "the project's folder, or give the task file with --tasks"
        )
    return place


def _environment_sha256(python: Path) -> str:
    """Hash the names in site-packages, which hold the version of Python and of each package."""
    prefix = python.parent.parent
    found = (path.relative_to(prefix) for path in prefix.glob("lib/python*/*-packages/*"))
    names = sorted(str(path) for path in found if path.name != "__pycache__")
    return value_sha256([python.resolve().name, names])
