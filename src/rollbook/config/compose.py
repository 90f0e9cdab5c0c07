"""Hydra composes `conf/` for each arm. Nothing past this module sees a DictConfig."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollbook.config.bounds import bounded
from rollbook.config.bundle import bundled
from rollbook.config.overrides import parse, quote
from rollbook.config.schema import EXPERIMENT_WIDE, Config
from rollbook.config.source import read_conf, search_path
from rollbook.config.tasks import HARBOR_PREFIX
from rollbook.config.validation import validate
from rollbook.errors import InputError

MAX_ARMS = 10_000

_ROOT = "_rollbook_root"
_GIVEN = "_given"
_Merged = tuple[DictConfig, dict[str, str]]
"""The values, unresolved, and the file that was chosen in each group."""


@dataclass(frozen=True)
class Experiment:
    config: Config
    """The settings before any arm or grid value is applied."""
    arms: dict[str, Config]


def _folders() -> list[Path]:
    """Return the config folders. A file in the project's hides the shipped one of that name."""
    return [folder for folder in (Path.cwd() / "conf", bundled("conf")) if folder.is_dir()]


def _files(group: str) -> list[Path]:
    """Return a group's files, without the hidden twins that macOS and editors leave."""
    return [file for folder in _folders() for file in (folder / group).glob("[!.]*.yaml")]


def choices(group: str) -> list[str]:
    """Return the files of a config group. Empty for a key that is no group."""
    return sorted({file.stem for file in _files(group)})


def _for_hydra(override: Override) -> str:
    key, line = override.key_or_group, str(override.input_line)
    if override.is_delete():
        return line
    if (files := choices(key)) and isinstance(name := override.value(), str):
        if name not in files:
            raise InputError(f"override {line}: no conf/{key}/{name}.yaml; there are {files}")
        return line.lstrip("+")
    # Defaults live in the schema, not in YAML, so it is the schema that refuses unknown keys.
    return "++" + line.lstrip("+")


def _chosen_groups(overrides: Sequence[Override]) -> list[str]:
    """Return the groups that overrides choose, to merge last, or the experiment would undo them."""
    chosen = {o.key_or_group: o.value() for o in overrides if not o.is_delete()}
    groups = (group for group in chosen if group not in ("experiment", "arm"))
    return [f"{group}/{chosen[group]}" for group in groups if chosen[group] in choices(group)]


def _drop_foreign_revision(model: Any) -> None:
    """Unset a revision that was pinned for another `model.name`: a commit belongs to one model."""
    for file in _files("model"):
        pinned, _ = read_conf(file, ("model",))
        is_its_commit = pinned.get("revision") == model.get("revision")
        if is_its_commit and pinned.get("name") != model.get("name"):
            model["revision"] = None


def _drop_replaced_pool(tasks: Any, origins: Mapping[str, str]) -> None:
    """Drop the experiment's mix or Harbor registry where an override gives `tasks.path`."""
    if not isinstance(tasks, dict) or "tasks.path" not in origins or not tasks.get("path"):
        return
    if not any(key.startswith("tasks.mix") for key in origins):
        tasks.pop("mix", None)
    harbor = tasks.get("harbor")
    if isinstance(harbor, dict) and harbor.get("repo"):
        named = {"path": tasks["path"], "suites": tasks.get("suites")}
        if HARBOR_PREFIX not in str(named):
            for name in ("repo", "tasks", "exclude"):
                if not {"tasks.harbor", f"tasks.harbor.{name}"} & origins.keys():
                    harbor.pop(name, None)


def _merge(lines: Sequence[str], groups: Sequence[str]) -> _Merged:
    defaults = ["config", *groups, "_self_"]
    root = {"defaults": defaults, "hydra": {"searchpath": search_path(_folders())}}
    ConfigStore.instance().store(_ROOT, root)
    with hydra.initialize(config_path=None, version_base="1.3"):
        composed = hydra.compose(_ROOT, list(lines), return_hydra_config=True)
    own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return own, dict(composed.hydra.runtime.choices)


def _sets_a_value(override: Override) -> bool:
    key = override.key_or_group
    is_plain = re.fullmatch(r"(?!hydra\b)[\w.]+", key) and override.package is None
    return bool(is_plain) and not any((folder / key).is_dir() for folder in _folders())


def _compose(
    overrides: Sequence[Override],
    source: str | None = None,
    *,
    point: Sequence[Override] = (),
    merge: Callable[[tuple[str, ...], tuple[str, ...]], _Merged] = _merge,
) -> Config:
    """Compose one config. With a `source`, the experiment is what `compose_given` has stored.

    Hydra sets values last, so those of a grid's `point` are set here, as it would set them, on a
    copy of what it has merged. That is many times faster than merging the files for each point.
    """
    late = [override for override in point if _sets_a_value(override)]
    early = [*overrides, *(override for override in point if not _sets_a_value(override))]
    lines = [_for_hydra(override) for override in early]
    lines += [f"experiment={_GIVEN}"] if source else []
    origins = {o.key_or_group: str(o.input_line) for o in (*overrides, *point)}
    try:
        with bounded():
            composed, chosen = merge(tuple(lines), tuple(_chosen_groups(early)))
            composed = copy.deepcopy(composed)
            for override in late:
                OmegaConf.update(composed, override.key_or_group, override.value(), force_add=True)
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        if isinstance(values.get("model"), dict) and "model.revision" not in origins:
            _drop_foreign_revision(values["model"])
        _drop_replaced_pool(values.get("tasks"), origins)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split("Config search path")[0].split())
        raise InputError(f"conf: {cause}") from error
    for group in ("experiment", "arm"):
        if isinstance(values.get(group), dict):  # Hydra has put the file's keys under that name.
            raise InputError(
                f"conf/{group}/{chosen[group]}.yaml: line 1 must be `# @package _global_`, "
                "there and in each file of that folder that it builds on"
            )
    files = [f"conf/{g}/{chosen[g]}.yaml" for g in ("experiment", "arm") if chosen.get(g)]
    place = source or " with ".join(files)
    groups = {group: f"conf/{group}/{name}.yaml" for group, name in chosen.items()}
    own = {group: file for group, file in groups.items() if Path(file).is_file()}
    return validate(values | {"experiment": chosen["experiment"]}, origins, place, own)


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_literal, value)]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def compose_given(experiment: dict[str, Any], source: str, overrides: Sequence[str]) -> Config:
    """Compose an experiment that is in no file. `source` names it in errors."""
    parsed = [*map(parse, overrides)]
    for override in parsed:
        if override.key_or_group in ("experiment", "arm") or override.is_sweep_override():
            raise InputError(f"override {override.input_line}: {source} is the one experiment")
    node = _literal(experiment) | {"defaults": [*experiment.get("defaults", ())]}
    node["defaults"].append("_self_")
    try:
        ConfigStore.instance().store(_GIVEN, node, group="experiment", package="_global_")
    except OmegaConfBaseException as error:
        raise InputError(f"{source}: {' '.join(str(error).split())}") from error
    return _compose(parsed, source)


def _grid_point(key: str, value: object, depth: int) -> tuple[str, Override]:
    """Return the label that a grid value gives its arm, and the override that sets it."""
    if isinstance(value, str):
        path = Path(value)
        label = "/".join(path.parts[1:][-depth:]) if path.is_absolute() else value
        return f"{key}={label}", parse(f"{key}={value if choices(key) else quote(value)}")
    text = Override._get_value_element_as_str(value)  # type: ignore[arg-type]
    return f"{key}={text}", parse(f"{key}={text}")


def _axis(key: str, values: Sequence[object]) -> list[tuple[str, Override]]:
    """Labels are published, so of absolute paths they hold only the end that tells them apart."""
    depths = [len(Path(value).parts) - 1 for value in values if isinstance(value, str)]
    for depth in range(1, max([1, *depths]) + 1):
        points = [_grid_point(key, value, depth) for value in values]
        if len({label for label, _ in points}) == len(points):
            break
    return points


def _check_size(grid: Mapping[str, Sequence[object]]) -> None:
    if math.prod(map(len, grid.values())) > MAX_ARMS:
        raise InputError(f"grid: {' × '.join(grid)} gives more than the limit of {MAX_ARMS:,} arms")


def compose(overrides: Sequence[str]) -> Experiment:
    """Compose every arm. Later wins: `conf/config.yaml`, experiment, arm, overrides, grid."""
    plain: list[Override] = []
    swept: dict[str, Sequence[object]] = {}
    for override in map(parse, overrides):
        key = override.key_or_group
        if key == "arm":
            plain.append(parse(f"arms=[{str(override.input_line).partition('=')[2]}]"))
        elif not override.is_sweep_override():
            plain.append(override)
        elif key in (*EXPERIMENT_WIDE, "seeds") or not override.is_discrete_sweep():
            raise InputError(f"override {override.input_line}: not a grid; a list is key=[a,b]")
        else:
            texts = [*itertools.islice(override.sweep_string_iterator(), MAX_ARMS + 1)]
            _check_size({key: texts})
            swept[key] = [parse(f"{key}={text}").value() for text in texts]
    merge = cache(_merge)
    base = _compose(plain, merge=merge)
    # A plain override of a key takes it out of the experiment's grid.
    pinned = {override.key_or_group for override in plain}
    grid = {key: values for key, values in base.grid.items() if key not in pinned} | swept
    _check_size(grid | ({"arms": base.arms} if base.arms else {}))
    axes = [_axis(key, values) for key, values in grid.items()]
    if base.arms:
        axes.insert(0, [(name, parse(f"arm={name}")) for name in base.arms])
    if not axes:
        return Experiment(base, {"main": base})
    arms: dict[str, Config] = {}
    for point in itertools.product(*axes):
        name = ",".join(label for label, _ in point)
        if name in arms:
            raise InputError(f"grid: two points are both called {name}")
        arms[name] = config = _compose(plain, point=[o for _, o in point], merge=merge)
        for key in EXPERIMENT_WIDE:
            if getattr(config, key) != getattr(base, key):
                raise InputError(f"arm {name}: {key} belongs to the experiment, not to one arm")
    return Experiment(base, arms)
