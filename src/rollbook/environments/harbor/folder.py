"""One task's folder."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal

from rollbook.config import yaml_tables
from rollbook.config.tasks import HarborConfig
from rollbook.environments.harbor import compose
from rollbook.environments.harbor.settings import Settings, StepSettings, read_settings
from rollbook.environments.harbor.variables import vetted
from rollbook.errors import InputError
from rollbook.files import toml_tables
from rollbook.files.ignored import unignored
from rollbook.files.rows.row import InvalidRowError, as_text
from rollbook.files.text import read_text
from rollbook.programs import ProgramError
from rollbook.record.task import HarborSpec, HarborStep, HealthCheck, Task
from rollbook.store.hashing import cache_folder, cached_file_sha256, file_sha256, value_sha256

Part = Literal["environment", "tests", "solution", "steps"]

MAX_INSTRUCTION_BYTES = 16 << 20
MAX_PART_BYTES = 1 << 30
_CACHED_FROM_BYTES = 1 << 20
_LONG_VERIFIER_SECONDS = 3600.0
_NOT_CONTENT = {"__pycache__", ".pytest_cache", ".DS_Store"}
_SCRIPT = re.compile(r"(steps/[^/]+/)?(tests/test|solution/solve|workdir/setup)\.sh")
_LFS_POINTER = b"version https://git-lfs."
_GIT_CONFIG = re.compile(r"(.*/)?\.git/(modules/.*/)?config")
_CREDENTIAL = re.compile(rb"https?://[^/\s]+@|extraheader|password", re.IGNORECASE)
# Benchmarks open their instructions with a marker against leaks, which is not meant for the model.
_CANARY = re.compile(r"\A(?:(?=.*canary)[ \t]*(?:<!--.*-->|#.*)[ \t]*\n)+", re.IGNORECASE)


def read_task(folder: Path, name: str, config: HarborConfig) -> Task:
    """Read a task's folder, or raise InvalidRowError."""
    try:
        return _read_task(folder, name, config)
    except ProgramError as error:
        raise InvalidRowError(f"git cannot list its files: {error}") from error
    except OSError as error:
        raise InvalidRowError(f"{error.filename} cannot be read: {error.strerror}") from error


def folder_sha256(folder: Path) -> str | None:
    """Hash all that shapes a task. None if it cannot be read, which reading the pool reports."""
    try:
        parts = ["task.toml", "instruction.md", "environment", "tests", "solution"]
        if (folder / "steps").exists() and _settings(folder).steps:
            parts.append("steps")
        public = _Public(folder)
        return value_sha256([_sha256(_files(folder, part, public)) for part in parts])
    except (OSError, InvalidRowError):
        return None


def read_part(folder: Path, part: Part, sha256: str | None) -> dict[str, bytes] | None:
    """Return the files by their paths within the part, if they have that hash."""
    try:
        files = {
            name: path.read_bytes() for name, path in _files(folder, part, _Public(folder)).items()
        }
    except (OSError, InvalidRowError):
        return None
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return files if value_sha256(hashes) == sha256 else None


def _read_task(folder: Path, name: str, config: HarborConfig) -> Task:
    if not (folder / "task.toml").is_file():
        raise InvalidRowError("it has no task.toml" if folder.is_dir() else "it is no folder")
    settings = _settings(folder)
    place = settings.environment
    public = _Public(folder)
    environment, tests, solution = (
        _files(folder, part, public) for part in ("environment", "tests", "solution")
    )
    in_steps = _files(folder, "steps", public) if settings.steps else {}
    env = vetted(place.env, config.pass_env, "environment.env")
    composed = _composition(folder, environment, env, config)
    builds = "Dockerfile" in environment
    paths = [*tests.values(), *solution.values(), *in_steps.values()]
    held = {path.relative_to(folder).as_posix() for path in paths}
    homes = [f"steps/{step.name}/" for step in settings.steps] or [""]
    needed = {
        **{f"{home}instruction.md": (folder / home / "instruction.md").is_file() for home in homes},
        **{
            f"{home}tests/test.sh": {f"{home}tests/test.sh", "tests/test.sh"} & held
            for home in homes
        },
        "environment/Dockerfile or environment.docker_image": builds or place.docker_image,
    }
    if missing := [what for what, present in needed.items() if not present]:
        raise InvalidRowError(f"it has no {', and no '.join(missing)}")
    if place.docker_image and (builds or compose.FILE in environment) and not composed.sidecars:
        environment = {}  # It describes the image, and is not copied into it.
    _check_content(folder, [*environment.values(), *paths])
    steps = tuple(_step(folder, held, step, settings, config) for step in settings.steps)
    statement = steps[0].instruction if steps else _instruction(folder, "instruction.md")
    agent_timeout, verifier_timeout = _timeouts(settings, settings, config)
    if steps:
        own = [step.agent_timeout for step in steps]
        agent_timeout = sum(filter(None, own)) if all(own) else None
        verifier_timeout = sum(step.verifier_timeout for step in steps)
    spec = HarborSpec(
        name=name,
        environment=_sha256(environment) if environment else None,
        tests=_sha256(tests),
        solution=_sha256(solution) if "solve.sh" in solution else None,
        image=place.docker_image or None,
        workdir=place.workdir or composed.workdir,
        user=min(settings.users, default=None),
        env={**composed.env, **env},
        verifier_env=vetted(settings.verifier.env, config.pass_env, "verifier.env"),
        solution_env=vetted(settings.solution.env, config.pass_env, "solution.env"),
        cpus=place.cpus,
        memory_mb=place.memory_mb or place.memory,
        disk_mb=place.storage_mb or place.storage,
        network=place.network == "public",
        agent_timeout=agent_timeout,
        verifier_timeout=verifier_timeout,
        build_timeout=None if config.ignore_timeouts else place.build_timeout_sec,
        skills_dir=place.skills_dir or None,
        steps=steps,
        steps_sha256=_sha256(in_steps) if steps else None,
        step_reward=settings.multi_step_reward_strategy,
        sidecars=composed.sidecars,
    )
    # TOML has dates and infinities, and JSON has neither.
    metadata = json.loads(json.dumps(settings.metadata, default=str), parse_constant=str)
    return Task(
        task_id=name,
        source="harbor",
        statement=statement,
        spec=spec,
        metadata={"harbor": metadata} if metadata else {},
    )


def _composition(
    folder: Path, files: Mapping[str, Path], env: Mapping[str, str], config: HarborConfig
) -> compose.Composition:
    if compose.FILE not in files:
        if "docker-compose.yml" in files:
            raise InvalidRowError(f"environment/docker-compose.yml must be called {compose.FILE}")
        return compose.Composition()
    text = _text(folder, f"environment/{compose.FILE}", yaml_tables.MAX_BYTES)
    if ".env" in files and "$" in text:
        raise InvalidRowError("environment/.env is not read; put its variables in environment.env")
    return compose.read_compose(text, files, {**env, "CONTEXT_DIR": "."}, config.pass_env)


def _step(
    folder: Path, held: set[str], step: StepSettings, settings: Settings, config: HarborConfig
) -> HarborStep:
    home, check = f"steps/{step.name}/", step.healthcheck
    solved_in = home if any(name.startswith(f"{home}solution/") for name in held) else ""
    agent_timeout, verifier_timeout = _timeouts(step, settings, config)
    return HarborStep(
        name=step.name,
        instruction=_instruction(folder, f"{home}instruction.md"),
        has_solution=f"{solved_in}solution/solve.sh" in held,
        min_reward=step.min_reward,
        healthcheck=check
        and HealthCheck(
            command=("bash", "-c", check.command),
            interval=check.interval_sec,
            timeout=check.timeout_sec,
            start_period=check.start_period_sec,
            start_interval=check.start_interval_sec,
            retries=check.retries,
        ),
        verifier_env=vetted(step.verifier.env, config.pass_env, "steps.verifier.env"),
        agent_timeout=agent_timeout,
        verifier_timeout=verifier_timeout,
    )


def _timeouts(
    own: Settings | StepSettings, task: Settings, config: HarborConfig
) -> tuple[float | None, float]:
    """Return the agent's and the verifier's. As in Harbor, a step inherits only the first."""
    if config.ignore_timeouts:
        return None, _LONG_VERIFIER_SECONDS
    return own.agent.timeout_sec or task.agent.timeout_sec, own.verifier.timeout_sec


def _settings(folder: Path) -> Settings:
    return read_settings(_text(folder, "task.toml", toml_tables.MAX_BYTES))


def _instruction(folder: Path, name: str) -> str:
    text = as_text(_text(folder, name, MAX_INSTRUCTION_BYTES), name) or ""
    if not (instruction := _CANARY.sub("", text + "\n").strip()):
        raise InvalidRowError(f"{name} is empty")
    return instruction


def _text(folder: Path, name: str, limit: int) -> str:
    (path,) = _files(folder, name).values()
    try:
        return read_text(path, limit, name)
    except InputError as error:
        raise InvalidRowError(str(error)) from error


def _check_content(folder: Path, paths: list[Path]) -> None:
    """Refuse LFS pointers and Windows scripts, with which the tests would run and never pass."""
    for path in paths:
        name = path.relative_to(folder).as_posix()
        with path.open("rb") as file:
            line = file.readline(1024)
        if line.startswith(_LFS_POINTER):
            raise InvalidRowError(f"{name} is a Git LFS pointer; install git-lfs and fetch again")
        windows = line.endswith(b"\r\n") or line.startswith((b"\xef\xbb\xbf", b"\xff\xfe"))
        if _SCRIPT.fullmatch(name) and windows:
            raise InvalidRowError(f"{name} needs Unix line ends, and no byte order mark")


def _sha256(files: Mapping[str, Path]) -> str:
    def of(path: Path) -> str:
        large = path.stat().st_size >= _CACHED_FROM_BYTES
        return cached_file_sha256(path) if large else file_sha256(path)

    return value_sha256({name: of(path) for name, path in files.items()})


class _Public:
    """Tells a task's files from the secrets that may lie among them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A fetched copy holds only what was committed, whatever repository lies above the cache.
        is_fetched = folder.resolve().is_relative_to(cache_folder().resolve())
        self._unignored = set() if is_fetched else unignored(folder)
        self._has_rules = folder / "task.toml" in self._unignored

    def admits(self, path: Path) -> bool:
        name = path.relative_to(self._folder)
        is_config = _GIT_CONFIG.fullmatch(name.as_posix()) and path.is_file()
        is_secret = is_config and _CREDENTIAL.search(path.read_bytes())
        if not is_secret and (not self._has_rules or self._is_unignored(path)):
            return True
        return any(name.is_relative_to(named) for named in self._named)

    def _is_unignored(self, path: Path) -> bool:
        if path in self._unignored:
            return True
        # A repository within the task has rules of its own, and its history is part of the task.
        inner = next((above for above in path.parents if above in self._unignored), None)
        if inner is None or not (inner / ".git").exists():
            return False
        if inner / ".git" not in self._unignored:
            self._unignored |= {inner / ".git", *_walk(inner / ".git"), *unignored(inner)}
            return self._is_unignored(path)
        return False

    @cached_property
    def _named(self) -> list[str]:
        names = _settings(self._folder).metadata.get("include_ignored", [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InvalidRowError("metadata.include_ignored must be a list of paths")
        return names


def _files(folder: Path, part: str, public: _Public | None = None) -> dict[str, Path]:
    """List a part's files. A link stands for its target, which must be the task's own."""
    found, size, root = {}, 0, folder.resolve()
    for path in _walk(folder / part):
        if public and not public.admits(path):
            continue
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            raise InvalidRowError(f"{name} is a link, and not to a file within the task's folder")
        if not path.is_file() or re.search("[\ud800-\udfff]", name):
            raise InvalidRowError(f"{name!a} is not a plain file with a name in UTF-8")
        if (size := size + path.stat().st_size) > MAX_PART_BYTES:
            raise InvalidRowError(f"{part} holds more than {MAX_PART_BYTES:,} bytes")
        found[path.relative_to(folder / part).as_posix()] = path
    return found


def _walk(path: Path) -> Iterator[Path]:
    if path.is_symlink() or (path.exists() and not path.is_dir()):
        yield path
    elif path.is_dir():
        for inner in sorted(path.iterdir()):
            if inner.name not in _NOT_CONTENT:
                yield from _walk(inner)
