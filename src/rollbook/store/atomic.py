"""Writes that a kill leaves either whole or absent."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED = ".unfinished-"
"""The prefix of whatever is still being written. Readers pass over such names."""

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a path. A folder is renamed first, so that a kill leaves no half of it in place."""
    if path.is_dir() and not path.is_symlink():
        if not path.name.startswith(UNFINISHED):
            doomed = path.with_name(f"{UNFINISHED}old-{path.name}")
            remove(doomed)
            path = path.rename(doomed)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Name the target in the error of a full disk, which names no file or only a scratch one."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE:
            raise OSError(error.errno, os.strerror(error.errno), str(target)) from error
        raise


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path to make a file or a folder at; it becomes `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{UNFINISHED}{os.getpid()}-{target.name}")
    remove(scratch)
    try:
        with writing(target):
            yield scratch
            for path in (*(scratch.rglob("*") if scratch.is_dir() else ()), scratch):
                flush(path)
            scratch.replace(target)
            flush(target.parent)
    finally:
        remove(scratch)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove_leftovers(target: Path) -> None:
    """Drop what killed writers of `target` left beside it. Only for the holder of its lock."""
    scratch = re.compile(rf"{re.escape(UNFINISHED)}\d+-{re.escape(target.name)}")
    for path in sorted(target.parent.glob(f"{UNFINISHED}*")):
        if scratch.fullmatch(path.name):
            remove(path)


def remove_unfinished(folder: Path) -> None:
    """Drop what killed writers left. Only for the holder of the folder's lock."""
    for path in sorted(folder.rglob(f"{UNFINISHED}*")):
        remove(path)
