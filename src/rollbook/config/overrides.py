"""Overrides as users give them: on the command line, to Snakemake, or in `params.yaml`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rollbook.config import yaml_tables
from rollbook.config.schema import Config
from rollbook.config.starting import in_place_of_the_demo
from rollbook.config.validation import takes_text
from rollbook.errors import InputError
from rollbook.files.nesting import TOO_DEEP, containers, leaves
from rollbook.files.text import read_text

PARAMS = Path("params.yaml")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse(text: str) -> Override:
    """Parse an override in Hydra's grammar, except that a plain value may hold any character."""
    key, equals, value = text.partition("=")
    candidates = [text]
    if equals and not re.match(r"""[\[{'"]""", value):
        candidates.append(f"{key}={quote(value)}")
    for candidate in candidates:
        try:
            override = OverridesParser.create().parse_overrides([candidate])[0]
            containers(read := override.value())
        except HydraException:
            continue
        except RecursionError as error:
            raise InputError(f"override {key}: {TOO_DEEP}") from error
        # A version 3.10 is not 3.1.
        changed = type(read) in (int, float) and str(read) != value
        if changed and takes_text(override.key_or_group.split(".")):
            return parse(f"{key}={quote(value.strip())}")
        return override
    raise InputError(f"override {text!r}: not of the form key=value, or a bracket or quote is open")


def _split(text: str, origin: str) -> list[str]:
    """Split overrides at spaces, but not within brackets: `seeds=[0, 1]` is one."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{origin}: overrides: {error}") from error
    overrides: list[str] = []
    for word in words:
        last = overrides[-1] if overrides else ""
        if sum(map(last.count, "[{")) > sum(map(last.count, "]}")):
            overrides[-1] += f" {word}"
        else:
            overrides.append(word)
    return overrides


def from_mapping(settings: Mapping[str, object], origin: str) -> list[str]:
    """Read `experiment` and `overrides`, as Snakemake's `--config` and `params.yaml` give them."""
    if unknown := sorted(map(str, settings.keys() - {"experiment", "overrides"})):
        raise InputError(f"{origin}: unknown key {unknown[0]}; put settings inside `overrides`")
    overrides = settings.get("overrides") or []
    if isinstance(overrides, str):
        overrides = _split(overrides, origin)
    if not isinstance(overrides, list) or not all(isinstance(item, str) for item in overrides):
        raise InputError(f"{origin}: overrides must be a string or a list of key=value strings")
    experiment = settings.get("experiment")
    return [f"experiment={experiment}", *overrides] if experiment else overrides


def _written(value: object) -> str:
    """Write a value in Hydra's grammar. Text stays text, so that `a,b` is no grid."""
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        is_name = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z][\w.-]*", value, re.IGNORECASE)
        return value if is_name else quote(value)
    return "null" if value is None else str(value)


def _from_params() -> list[str]:
    if not PARAMS.exists():
        return []
    settings = yaml_tables.parse_yaml(read_text(PARAMS, yaml_tables.MAX_BYTES), str(PARAMS))
    names = [key for key in settings if key in Config.model_fields and key != "experiment"]
    # These are nested, as `dvc exp run --set-param` writes them.
    own = leaves({key: settings.pop(key) for key in names})
    written = [f"{key}={_written(value)}" for key, value in own]
    return [*from_mapping(settings, str(PARAMS)), *written]


def _names_an_experiment(overrides: Sequence[str]) -> bool:
    return any(text.startswith("experiment=") for text in overrides)


def with_params(overrides: Sequence[str]) -> list[str]:
    """Put the project's `params.yaml` first, unless the caller names an experiment.

    The demo, which that file names in a new project, gives way if it does not fit the overrides.
    """
    if _names_an_experiment(overrides):
        return list(overrides)
    stored = _from_params()
    rest = [*(stored[1:] if stored[:1] == ["experiment=demo"] else stored), *overrides]
    if not _names_an_experiment(rest):
        given = {o.key_or_group: o.value() for o in map(parse, rest) if not o.is_delete()}
        if name := in_place_of_the_demo(given):
            return [f"experiment={name}", *rest]
    return [*stored, *overrides]
