"""The snapshot that DVC versions in place of `results/`, and what keeps DVC out of that folder."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rollbook.pipeline.job import ALL_STAGES, KEY_PREFIX, RESULTS, WORK
from rollbook.progress import log
from rollbook.store.atomic import atomic, remove, remove_leftovers, write_text
from rollbook.store.lock import BusyError, exclusive
from rollbook.store.manifest import MANIFEST, DamagedError, read_manifest
from rollbook.store.verify import faults

SNAPSHOT = WORK / "dvc"
DVC_YAML = Path("dvc.yaml")

_UPGRADE = (
    "dvc.yaml lets DVC delete finished results, so DVC is kept out of results/. "
    "Run `rollbook upgrade`"
)
_GUARD = RESULTS / ".dvcignore"
_GUARD_TEXT = f"""\
# A dvc.yaml that lists results/ as outputs comes back with every commit that holds one. The last
# line is no valid pattern, so DVC stops and shows it before it changes anything in this folder.
# The project's own .dvcignore hides this file wherever dvc.yaml is safe.
{_UPGRADE} \\
"""
DVCIGNORE = (
    "# Lets DVC read in results/, of which this dvc.yaml owns nothing.",
    f"/{_GUARD}",
    "# DVC deletes a former output that looks as it last saw it. Without these, none does.",
    f"/{RESULTS}/*/*/manifest.json",
    f"/{RESULTS}/*/*/started.json",
)
_SHARED_WORK = ("locks", "state", "logs", "shelf", "plans", "failures", "set-aside")


def stages_owning_results(pipeline: Any) -> list[str]:
    """Return the stages of a parsed `dvc.yaml` that have rollbook's results as outputs."""
    stages = pipeline.get("stages") if isinstance(pipeline, dict) else None
    ours = {(RESULTS.name,), *((RESULTS.name, stage) for stage in ALL_STAGES)}
    return [
        name
        for name, stage in (stages.items() if isinstance(stages, dict) else ())
        if isinstance(stage, dict)
        and any(
            Path(str(path)).parts[:2] in ours
            for out in stage.get("outs") or ()
            for path in (out if isinstance(out, dict) else [out])
        )
    ]


def _is_dvc_project() -> bool:
    return DVC_YAML.is_file() and b"rollbook" in DVC_YAML.read_bytes()


def guard_results() -> None:
    """Keep DVC out of `results/`. Whatever puts a result there calls this first."""
    if _is_dvc_project() and not _GUARD.exists():
        write_text(_GUARD, _GUARD_TEXT)


def _link_result(source: Path, target: Path) -> None:
    """Hard-link a result's files, which are never written in place. The manifest is copied."""
    with atomic(target) as scratch:
        scratch.mkdir()
        for name in read_manifest(source / MANIFEST).files:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link((source / name).resolve(), scratch / name)  # DVC's may be a symlink.
            except OSError:  # Another disk, or one without hard links.
                shutil.copyfile(source / name, scratch / name)
        shutil.copyfile(source / MANIFEST, scratch / MANIFEST)


def _fault(folder: Path) -> str | None:
    try:
        manifest = read_manifest(folder / MANIFEST)
    except DamagedError as error:
        return str(error)
    if outside := [n for n in manifest.files if Path(n).is_absolute() or ".." in Path(n).parts]:
        return f"{folder / MANIFEST}: it lists {outside[0]}, which is outside the result"
    return next(faults(folder, manifest), None)


def _take_results() -> None:
    taken = 0
    for stage in ALL_STAGES:
        here = {folder.name[-KEY_PREFIX:] for folder in (RESULTS / stage).glob("[!.]*")}
        for manifest in sorted((SNAPSHOT / stage).glob(f"[!.]*/{MANIFEST}")):
            source, target = manifest.parent, RESULTS / stage / manifest.parent.name
            if source.name[-KEY_PREFIX:] in here:
                continue
            if fault := _fault(source):
                log.warning("%s; it is not used, and `dvc checkout --force` restores it", fault)
                continue
            lock = WORK / "locks" / read_manifest(manifest).lineage_key[:KEY_PREFIX]
            with suppress(BusyError), exclusive(lock, str(target), wait=False):
                if not target.exists():
                    guard_results()
                    remove_leftovers(target)
                    _link_result(source, target)
                    taken += 1
    if taken:
        log.info("results taken from DVC's snapshot into %s/: %d", RESULTS, taken)


def _share_with_workspace() -> None:
    """Link a queued experiment's results to the project's own, since DVC deletes its folder."""
    root = Path(os.environ.get("DVC_ROOT", ".")).resolve()
    if not Path.cwd().is_relative_to(root / ".dvc" / "tmp"):
        return
    shared = {*(RESULTS / stage for stage in ALL_STAGES), *(WORK / name for name in _SHARED_WORK)}
    for path in shared:
        (root / path).mkdir(parents=True, exist_ok=True)
    if not (root / _GUARD).exists():
        write_text(root / _GUARD, _GUARD_TEXT)
    shared |= {path.relative_to(root) for path in (root / WORK).iterdir()} - {SNAPSHOT}
    for path in shared:
        if not os.path.lexists(path):
            path.parent.mkdir(exist_ok=True)
            path.symlink_to(root / path)


def open_project(*, warn: bool = True) -> None:
    """Take the results that DVC has brought, and say if `dvc.yaml` needs its upgrade."""
    if _is_dvc_project():
        _share_with_workspace()
        with suppress(yaml.YAMLError, RecursionError):  # DVC refuses such a file by itself.
            if warn and stages_owning_results(yaml.safe_load(DVC_YAML.read_bytes())):
                log.warning("%s, and commit what it changes.", _UPGRADE)
        if RESULTS.is_dir():
            with suppress(OSError):  # Where we cannot write, DVC cannot delete.
                guard_results()
    try:
        _take_results()
    except OSError as error:
        log.warning("not all of DVC's snapshot was taken into %s/: %s", RESULTS, error)


def write_snapshot(results: Iterable[Path]) -> None:
    """Make the snapshot hold just these results. Damage stops it before anything is changed."""
    copies = {SNAPSHOT / folder.parent.name / folder.name: folder for folder in results}
    if fault := next(filter(None, map(_fault, copies.values())), None):
        raise DamagedError(f"{fault}; DVC is given no damaged result")
    for stage in ALL_STAGES:
        (SNAPSHOT / stage).mkdir(parents=True, exist_ok=True)
        for copy in sorted((SNAPSHOT / stage).iterdir()):
            is_wanted = copy in copies and (copy / MANIFEST).is_file()
            if (
                not is_wanted
                or (copy / MANIFEST).read_bytes() != (copies[copy] / MANIFEST).read_bytes()
                or _fault(copy)
            ):
                remove(copy)
    for copy, folder in copies.items():
        if not copy.exists():
            _link_result(folder, copy)
