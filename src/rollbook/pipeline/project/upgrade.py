"""Rewrites a project in which DVC owns `results/`, so that it owns a snapshot instead."""

from pathlib import Path
from typing import Any

from dvc.utils import serialize  # type: ignore[import-untyped]

from rollbook.config.bundle import bundled
from rollbook.errors import InputError
from rollbook.files.text import MAX_BYTES, read_text
from rollbook.pipeline.job import ALL_STAGES, RESULTS
from rollbook.pipeline.project.create import PLOT_TEMPLATE
from rollbook.pipeline.project.versioning import (
    DVC_YAML,
    DVCIGNORE,
    SNAPSHOT,
    stages_owning_results,
)
from rollbook.store.atomic import write_text

_LOCK, _IGNORE = Path("dvc.lock"), Path(".dvcignore")


def _load(path: Path) -> dict[str, Any]:
    """Read as DVC does, in YAML 1.2. Under 1.1 a user's `no` would become false, and `010` 8."""
    try:
        content = serialize.parse_yaml_for_update(read_text(path, MAX_BYTES), path)
    except (serialize.ParseError, RecursionError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"{path}: cannot be read: {cause}") from error
    if not isinstance(content, dict) or not isinstance(content.get("stages", {}), dict):
        raise InputError(f"{path}: it has no mapping of stages")
    return content


def _pipeline(old: dict[str, Any], replaced: list[str]) -> str:
    """Return the new `dvc.yaml`, in which the user's own stages, plots and variables stay."""
    new = _load(bundled("dvc.yaml"))
    own = {name: stage for name, stage in old["stages"].items() if name not in replaced}
    if not own and old.keys() <= {"vars", "stages"}:
        return bundled("dvc.yaml").read_text(encoding="utf-8")
    if taken := sorted(own.keys() & new["stages"].keys()):
        raise InputError(f"{DVC_YAML}: rollbook needs the stage name {taken[0]}; rename yours")
    merged = {"stages": {**new["stages"], **own}, "plots": [*new["plots"], *old.get("plots", ())]}
    return str(serialize.dumps_yaml({**old, **merged}))


def _lock(replaced: list[str]) -> str:
    """Return the new `dvc.lock`. What was versioned keeps its hashes, and can still be pulled."""
    lock = _load(_LOCK)
    stages = lock.setdefault("stages", {})
    moved = {str(RESULTS / stage): str(SNAPSHOT / stage) for stage in ALL_STAGES}
    outs = [
        {**out, "path": moved[out["path"]]}
        for name in replaced
        for out in stages.pop(name, {}).get("outs", ())
        if out["path"] in moved
    ]
    if outs:
        ((name, stage),) = _load(bundled("dvc.yaml"))["stages"].items()
        stages[name] = {"cmd": stage["cmd"], "outs": outs}
    return str(serialize.dumps_yaml(lock))


def upgrade_project() -> list[Path]:
    """Upgrade, and return the changed files. `dvc.yaml` is last, so a kill only needs a rerun."""
    old = _load(DVC_YAML)
    texts: dict[Path, str] = {}
    ignored = _IGNORE.read_text(encoding="utf-8") if _IGNORE.exists() else ""
    if not set(DVCIGNORE) <= set(ignored.splitlines()):
        texts[_IGNORE] = "\n".join((ignored, *DVCIGNORE, ""))
    if not PLOT_TEMPLATE.exists():
        texts[PLOT_TEMPLATE] = bundled(str(PLOT_TEMPLATE)).read_text(encoding="utf-8")
    if replaced := stages_owning_results(old):
        texts |= {_LOCK: _lock(replaced)} if _LOCK.exists() else {}
        texts[DVC_YAML] = _pipeline(old, replaced)
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)
