"""What a project holds once a command has ended, in a form that equal runs share."""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from rollbook.store.atomic import UNFINISHED
from rollbook.store.hashing import file_sha256
from rollbook.store.manifest import MANIFEST, DamagedError, read_manifest

_WORKING = re.compile(
    r"(^|/)(\.git|\.snakemake|__pycache__|\.dvc/tmp|\.rollbook/(?!dvc)[^/]+)(/|$)|^mlflow\.db|^mlruns"
)
# These hold clocks, or the hash of a file that does. Their result's digest stands for them.
_CLOCKED = re.compile(
    r"^(results|\.rollbook/dvc)/.*(\.parquet|\.zst|parts/\d+/sha256\.json|SHA256SUMS)$"
    r"|^(results|\.rollbook/dvc)/(archive|selection|analysis)/.*(README\.md|\.html)$"
    r"|selection_metadata\.json$|^chosen/SHA256SUMS$"
)
_SOUND = ("parts/[0-9]*/episodes.parquet", "checkpoints/[!.]*/*.safetensors", MANIFEST)


def files(project):
    """The names of its files and links, in order."""
    paths = (Path(top, n) for top, folders, names in os.walk(project) for n in (*folders, *names))
    return sorted(str(p.relative_to(project)) for p in paths if p.is_symlink() or p.is_file())


def _content(project, name):
    if (path := project / name).is_symlink():
        return f"a link to {path.readlink()}"
    if path.name == MANIFEST:
        with suppress(DamagedError):
            manifest = read_manifest(path)
            return f"{manifest.status} ({manifest.detail}), with the digest {manifest.digest}"
    return "present" if _CLOCKED.search(name) else file_sha256(path)


def _is_scrap(name):
    """A kill may leave one small hidden file outside the results, but no folder."""
    *folders, last = name.split("/")
    is_hidden = last.startswith(UNFINISHED) and UNFINISHED not in "".join(folders)
    return is_hidden and not (len(folders) > 2 and folders[0] == "results")


def outcome(project):
    """Every file but the working ones: the results, the outputs and what the user wrote."""
    names = (n for n in files(project) if not (_WORKING.search(n) or _is_scrap(n)))
    return {name: _content(project, name) for name in names}


def resume_states(project):
    return sorted(path.name for path in project.glob(".rollbook/state/*"))


def tracked(project):
    """What MLflow shows of each run."""
    tables = {"metrics": "key, step, value", "params": "key, value", "tags": "key"}
    with closing(sqlite3.connect(project / "mlflow.db")) as database:
        rows = [
            database.execute(
                f"SELECT name, status, {columns} FROM runs JOIN {table} USING (run_uuid)"
            ).fetchall()
            for table, columns in tables.items()
        ]
    reports = set(map(file_sha256, project.glob("mlruns/**/report.html")))
    return [*map(sorted, rows), reports]


def sound_work(project):
    """The finished work, each file with a mark that changes if it is made again.

    Equal digests cannot show this, since work that was lost and done again comes out the same.
    """
    marks = {}
    for pattern in _SOUND:
        with suppress(FileNotFoundError):  # A job may have outlived its driver.
            for path in project.glob(f"results/*/[!.]*/{pattern}"):
                with suppress(DamagedError):
                    mark = read_manifest(path) if path.name == MANIFEST else path.stat().st_mtime_ns
                    marks[str(path.relative_to(project))] = mark
    return marks


def differences(expected, found):
    names = sorted(n for n in {*expected, *found} if expected.get(n) != found.get(n))
    return [f"{n}: {found.get(n, 'absent')!s:.200}, not {expected.get(n)!s:.200}" for n in names]
