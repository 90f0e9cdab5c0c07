"""SHA-256 of values and files."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rollbook.store.atomic import write_text

# A file changed twice within one tick of the file system's clock keeps its times.
_MIN_AGE_SECONDS = 2


def value_sha256(value: object) -> str:
    """Hash a JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Return the user's cache folder, which is for what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollbook"


def cached_for_file(kind: str, path: Path, compute: Callable[[Path], str]) -> str:
    """Return `compute(path)`, remembered until the file is touched."""
    stat = path.stat()
    stamp = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    entry = cache_folder() / kind / f"{value_sha256(stamp)}.json"
    with suppress(OSError, ValueError):  # As JSON, an entry that was cut short is no other value.
        return str(json.loads(entry.read_bytes()))
    value = compute(path)
    if time.time() - stat.st_ctime > _MIN_AGE_SECONDS:
        with suppress(OSError):  # With a read-only cache the answer is slower, and the same.
            write_text(entry, json.dumps(value))
    return value


def cached_file_sha256(path: Path) -> str:
    """Hash a file for planning, which must not read whole checkpoints. `verify` never uses it."""
    return cached_for_file("sha256", path, file_sha256)
