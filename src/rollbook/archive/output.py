"""A folder that a command makes outside the workflow, and the hashes that vouch for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.record.layout import MARKER
from rollbook.store.atomic import UNFINISHED, atomic, remove_leftovers, write_text
from rollbook.store.environment import describe_environment
from rollbook.store.hashing import file_sha256, value_sha256
from rollbook.store.lock import exclusive
from rollbook.store.manifest import MANIFEST, FileEntry, Manifest, hash_files, write_manifest


def check_new(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out}: it exists and is not an empty folder; name a new one")
    if file := next((parent for parent in out.resolve().parents if parent.is_file()), None):
        raise InputError(f"--out {out}: {file} is not a folder")


@contextmanager
def making(out: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `out` on success. A killed attempt's is cleared away."""
    target = out.resolve()
    lock = target.with_name(f"{UNFINISHED}lock-{target.name}")
    with exclusive(lock, f"a command with --out {out}", wait=False):
        try:
            remove_leftovers(target)
            with atomic(target) as scratch:
                scratch.mkdir()
                yield scratch
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `out` on success. Nothing is ever overwritten."""
    check_new(out)
    for parent in out.resolve().parents:
        if (parent / MARKER).exists():
            raise InputError(f"--out {out}: inside {parent}, whose files must stay as they are")
    with making(out) as scratch:
        yield scratch


def write_checksums(folder: Path) -> dict[str, FileEntry]:
    """Write `SHA256SUMS`. Returns the hash of every file, that one included."""
    files, sums = hash_files(folder), folder / "SHA256SUMS"
    write_text(sums, "".join(f"{entry.sha256}  {name}\n" for name, entry in files.items()))
    return files | {sums.name: FileEntry(sha256=file_sha256(sums), bytes=sums.stat().st_size)}


def seal(
    folder: Path,
    files: Mapping[str, FileEntry],
    *,
    stage: str,
    identity: dict[str, Any],
    digest: str,
    config: dict[str, Any],
    seconds: float,
) -> None:
    """Write the manifest that `rollbook verify` checks."""
    key = value_sha256(identity)
    manifest = Manifest(
        stage=stage,
        key=key,
        lineage_key=key,
        identity=identity,
        inputs={},
        code={},
        seed=None,
        status="complete",
        detail=None,
        digest=digest,
        files=dict(files),
        config=config,
        environment=describe_environment(),
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(seconds, 2),
    )
    write_manifest(folder / MANIFEST, manifest)
