"""A user's own project: git, DVC, the configs and the workflow's entry points."""

import os
import shutil
import sys
from pathlib import Path

from rollbook.config.bundle import bundled
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline.project.versioning import DVCIGNORE
from rollbook.programs import ProgramError, run_program

PLOT_TEMPLATE = Path("workflow/dvc-lines.json")
_COPIED = ("Snakefile", "dvc.yaml", "params.yaml", "conf", "workflow/profiles", str(PLOT_TEMPLATE))
# Snakemake looks for `--profile slurm`, and for its default profile, in the working folder.
_LINKS = {"slurm": "workflow/profiles/slurm", "profiles": "workflow/profiles"}
_APPENDED = {
    ".gitignore": (
        *("/results/", "/.rollbook/", "/.snakemake/", "/mlflow*", "/mlruns/"),
        *("/dvc_plots/", "/.venv/", "__pycache__/"),
    ),
    ".gitattributes": (
        "# A pool's bytes are in the keys of its results, so git must not convert its line ends.",
        *(f"*.{suffix} -text" for suffix in ("csv", "tsv", "json", "jsonl")),
    ),
    ".dvcignore": DVCIGNORE,
}


def _call(folder: Path, *command: str) -> None:
    environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
    try:
        run_program(command, seconds=120, cwd=folder, env=environment)
    except ProgramError as error:
        raise RollbookError(f"{folder}: `{' '.join(command[-3:])}` failed: {error}") from error


def create_project(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    if taken := [name for name in (*_COPIED, *_LINKS) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]}: exists already, and init overwrites nothing")
    if shutil.which("git") is None:
        raise InputError("git is not installed, and a project needs it")
    folder.mkdir(parents=True, exist_ok=True)
    _call(folder, "git", "init")
    dvc = (sys.executable, "-m", "dvc")
    if not (folder / ".dvc").exists():
        _call(folder, *dvc, "init")
    _call(folder, *dvc, "config", "core.analytics", "false")
    for name in _COPIED:
        copy = shutil.copytree if bundled(name).is_dir() else shutil.copyfile
        copy(bundled(name), folder / name)
    for link, target in _LINKS.items():
        (folder / link).symlink_to(target)
    for name, lines in _APPENDED.items():
        with (folder / name).open("a", encoding="utf-8") as file:
            file.write("\n".join(("", *lines, "")))
