"""Checks stored files against their manifests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollbook.errors import InputError
from rollbook.store.folders import folders_holding
from rollbook.store.hashing import file_sha256
from rollbook.store.manifest import MANIFEST, DamagedError, Manifest, list_files, read_manifest

STARTED = "started.json"
"""A stage's first file, which holds its `Origin`. With no manifest beside it, it is unfinished."""

UNSEALED = "missing, or the stage is unfinished"
_SIGNS_OF_A_RESULT = {MANIFEST, STARTED, "SHA256SUMS", "metrics.json"}


@dataclass
class Verdict:
    results: int = 0
    files: int = 0
    faults: list[str] = field(default_factory=list)


def faults(
    folder: Path, manifest: Manifest, *, read: bool = True, within: Path | None = None
) -> Iterator[str]:
    """Yield a line for each file that is missing, damaged or foreign.

    Without `read`, or outside the folder `within`, a file is judged by its size alone.
    """
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.is_file():
            yield f"{path}: missing"
        elif path.stat().st_size != entry.bytes:
            yield f"{path}: damaged; {path.stat().st_size} bytes, not {entry.bytes}"
        elif read and path.is_relative_to(within or folder) and file_sha256(path) != entry.sha256:
            yield f"{path}: damaged; its SHA-256 is not the manifest's"
    for name in list_files(folder):
        # Only these would be read as part of the result; a user's notes do no harm.
        if name not in manifest.files and name.endswith((".parquet", ".safetensors")):
            yield f"{folder / name}: not in the manifest"


def verify(path: Path, *, finished_only: bool = False) -> Verdict:
    """Check every result at or under `path`."""
    path = path.parent if path.name == MANIFEST else path
    verdict = Verdict()

    def unread(error: OSError) -> None:
        verdict.faults.append(f"{error.filename}: {error.strerror}; nothing in it was checked")

    for folder in folders_holding(path, _SIGNS_OF_A_RESULT, unread):
        if not (folder / MANIFEST).exists():
            if not finished_only:
                verdict.faults.append(f"{folder / MANIFEST}: {UNSEALED}")
            continue
        verdict.results += 1
        try:
            manifest = read_manifest(folder / MANIFEST)
        except DamagedError as error:
            verdict.faults.append(str(error))
        else:
            verdict.files += len(manifest.files)
            verdict.faults += faults(folder, manifest)
    if not (verdict.results or verdict.faults or finished_only):
        raise InputError(f"{path}: nothing to verify (no {MANIFEST} in or under it)")
    return verdict
