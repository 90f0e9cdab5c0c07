"""What `harness.tool_format=auto` comes to. It is settled first, since the keys hold it."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from rollbook.config.harness import ToolFormatName
from rollbook.config.model import ModelConfig
from rollbook.config.schema import Config
from rollbook.config.tasks import TasksConfig
from rollbook.environments.kinds import ENVIRONMENTS, catalogue_of
from rollbook.errors import InputError
from rollbook.files.rows.read import read_rows
from rollbook.files.rows.row import InvalidRowError
from rollbook.harness.formats.auto import with_format, written_format
from rollbook.model.identity import chat_template
from rollbook.pipeline.model_facts import shipped
from rollbook.store.hashing import cached_for_file
from rollbook.tasks.formats import headers
from rollbook.tasks.location import locate


def with_tool_format(config: Config) -> Config:
    """A run that is known to offer no tools stays `fenced`, and so keeps the key that it had."""
    if config.harness.tool_format != "auto":
        return config
    written = _written_by(config.model)
    if written and not config.harness.agent and _offers_no_tools(config.tasks):
        written = None
    return config.model_copy(update={"harness": with_format(config.harness, written)})


def _written_by(model: ModelConfig) -> ToolFormatName | None:
    if known := shipped(model):
        return known.tool_format
    return written_format(chat_template(model))


def _offers_no_tools(config: TasksConfig) -> bool:
    """Only files of this machine are looked into: planning fetches no rows and runs no plug-in."""
    parts = [source.tasks(config) for source in config.mix.values()] or [config]
    if any(part.path is None or part.environment for part in parts):
        return False
    for key, value in config.sources.items():
        if catalogue_of(value) or not isinstance(file := locate(value, key), Path):
            return False
        if cached_for_file("needs-tools", file, partial(_first_with_tools, config)):
            return False
    return True


def _first_with_tools(config: TasksConfig, file: Path) -> str:
    """Return the first kind of task in a file that takes more than one reply, if there is one."""
    readers = {
        kind: environment.reader(config, file, trusted=True)
        for kind, environment in ENVIRONMENTS.items()
        if not environment.attempt.single_turn
    }
    with suppress(InputError):  # The pool's stage reports what is wrong with a file.
        for row in read_rows(file, headers(config)):
            for kind, reader in readers.items():
                with suppress(InvalidRowError):  # Such a row is of this kind all the same.
                    if reader(row) is None:
                        continue
                return kind
    return ""
