"""A user's own project: git, DVC, the configs and the workflow's entry points."""

import os
import shutil
import sys
from pathlib import Path

from rollbook.config.bundle import bundled
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline.project.versioning import DVCIGNORE
from rollbook.programs import ProgramError, run_program
from rollbook.store.atomic import UNFINISHED, remove, writing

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


def _start_dvc(folder: Path, work: Path) -> None:
    dvc = (sys.executable, "-m", "dvc")
    if not (folder / ".dvc").exists():
        # In a repository of its own, since DVC leaves git's locks behind when it is cut short.
        remove(repository := work / "repository")
        _call(work, "git", "init", repository.name)
        _call(repository, *dvc, "init")
        (repository / ".dvc").rename(folder / ".dvc")
    _call(folder, *dvc, "config", "core.analytics", "false")


def create_project(folder: Path) -> None:
    """Make a project, or the rest of one that a kill or a full disk cut short."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    work = folder / f"{UNFINISHED}init"
    taken = [name for name in (*_COPIED, *_LINKS) if os.path.lexists(folder / name)]
    if taken and not work.exists():
        raise InputError(f"{folder / taken[0]}: exists already, and init overwrites nothing")
    if shutil.which("git") is None:
        raise InputError("git is not installed, and a project needs it")
    work.mkdir(parents=True, exist_ok=True)
    _call(folder, "git", "init")
    for name, lines in _APPENDED.items():
        text, path = "\n".join(("", *lines, "")).encode(), folder / name
        if not path.exists() or text not in path.read_bytes():
            with writing(path), path.open("ab") as file:
                file.write(text)
    _start_dvc(folder, work)
    for name in (name for name in _COPIED if name not in taken):
        remove(copy := work / Path(name).name)
        with writing(folder / name):
            (shutil.copytree if bundled(name).is_dir() else shutil.copyfile)(bundled(name), copy)
        (folder / name).parent.mkdir(exist_ok=True)
        copy.rename(folder / name)
    for link in (link for link in _LINKS if link not in taken):
        (folder / link).symlink_to(_LINKS[link])
    remove(work)
