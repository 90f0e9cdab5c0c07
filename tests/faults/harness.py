"""Types commands in a project, as a user would, with faults armed at some of their moments."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
from support.endpoint import says, serve
from support.models import save_tiny_model

from faults.moments import is_alive
from faults.outcome import differences, outcome, sound_work
from faults.project import write_project
from faults.scenarios import SCENARIOS, Scenario
from rollbook.pipeline.job import ALL_STAGES
from rollbook.store.verify import verify

_TESTS = Path(__file__).parents[1]
_SECONDS = 1800


@dataclass(frozen=True)
class Attempt:
    code: int
    printed: str
    said: str
    struck: list[str]
    """The armed moments that it reached."""

    def message(self):
        """The error that it ended with."""
        lines = self.said.splitlines()
        assert self.code in (1, 2), f"it ended with {self.code}:\n{self.said}"
        assert lines[-1].startswith("error: "), f"it did not end with one error:\n{self.said}"
        return lines[-1]


class Pass:
    """One way through a scenario, in the harness's one project folder."""

    def __init__(self, scenario, project, notes, environment, armed):
        self.scenario, self.project, self._notes, self._armed = scenario, project, notes, armed
        self._environment = environment | {"FAULTS_NOTES": str(notes)}
        self._environment["FAULTS_IMPORTS"] = " ".join(scenario.imports)
        self._attempts, self._printed, self._paths = count(), None, {}
        self.sound = sound_work(project)
        (notes / "armed.json").write_text(json.dumps(armed))

    def type(self, *more, command=None):
        """Type the scenario's command, or another."""
        words = [*map(self._expanded, (command or self.scenario.command).split())]
        number = str(next(self._attempts))
        out, err = self._notes / f"printed-{number}", self._notes / f"said-{number}"
        with out.open("wb") as printed, err.open("wb") as said:
            code = subprocess.run(
                [sys.executable, "-P", "-m", "rollbook", *words, *more],
                cwd=self.project,
                env=self._environment | {"FAULTS_ATTEMPT": number},
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=said,
                timeout=_SECONDS,
            ).returncode
        assert not re.search("^Traceback", err.read_text(), re.M), err.read_text()
        self._printed = out.read_text()
        self.sound = sound_work(self.project) | self.sound
        struck = [moment for moment, by in self.fired().items() if by == number]
        return Attempt(code, self._printed, err.read_text(), struck)

    def _expanded(self, word):
        """A pattern stays the path that it first stood for, as in a line that is typed again."""
        if "*" in word and word not in self._paths:
            (path,) = self.project.glob(word)
            self._paths[word] = str(path.relative_to(self.project))
        return self._paths.get(word, word).replace("URL", self._environment["FAULTS_URL"])

    def succeed(self, *more, command=None):
        attempt = self.type(*more, command=command)
        assert attempt.code == 0, attempt.said

    def fired(self):
        """The armed moments that were reached, each with the attempt that reached it."""
        claims = {m: self._notes / f"fired-{n}" for n, m in enumerate(self._armed)}
        return {moment: claim.read_text() for moment, claim in claims.items() if claim.exists()}

    def moments(self):
        return (self._notes / "trace").read_text().splitlines()

    def outcome(self):
        return outcome(self.project) | {"": self.scenario.shows(self.project, self._printed)}

    def forget(self, path):
        """This is damaged or deleted, so it may be made again with its part or its weights."""
        unit = re.sub(r"(/(parts|checkpoints)/[^/]+)/.*", r"\1", path)
        self.sound = {n: mark for n, mark in self.sound.items() if not n.startswith(unit)}

    def require(self, expected, until=None):
        """Fail unless the project is as expected, and still has the work that it ever finished."""
        found = self.outcome()
        if until:
            later = tuple(f"results/{s}/" for s in ALL_STAGES[ALL_STAGES.index(until) + 1 :])
            expected = {n: v for n, v in expected.items() if not n.startswith(later)}
            found = {n: v for n, v in found.items() if not n.startswith(later)} | {"": expected[""]}
        assert not (unlike := differences(expected, found)), "\n".join(unlike[:8])
        if (results := self.project / "results").exists():
            assert not (faults := verify(results, finished_only=True).faults), faults
        self.require_sound(name for name in self.sound if name in expected)

    def require_sound(self, names):
        now = sound_work(self.project)
        lost = [name for name in names if now.get(name) != self.sound[name]]
        assert not lost, f"finished work was lost or done again: {lost}"


@dataclass(frozen=True)
class Unbroken:
    start: Path
    end: Path
    outcome: dict
    moments: list[str]


class Harness:
    def __init__(self, root, models, environment, server):
        self._root, self._models, self._environment = root, models, environment
        self._server, self._numbers, self._unbroken = server, count(), {}
        self.project = Path(environment["FAULTS_PROJECT"])
        self.cache = Path(environment["XDG_CACHE_HOME"])

    def begin(self, scenario, start, armed=None):
        """Begin a pass on a copy of the folder `start`."""
        self.wait()
        self.make_room()
        shutil.rmtree(self.project, ignore_errors=True)
        shutil.copytree(start, self.project, symlinks=True)
        (notes := self._root / f"pass-{next(self._numbers)}-{scenario.name}").mkdir()
        return Pass(scenario, self.project, notes, self._environment, armed or {})

    def wait(self):
        """Wait for the processes that have outlived their command."""
        deadline = time.monotonic() + _SECONDS
        while any(is_alive(child.pid) for child in self._server.children()):
            assert time.monotonic() < deadline, "a process has outlived its command for too long"
            time.sleep(0.05)

    def make_room(self):
        self.project.with_name("ballast").unlink(missing_ok=True)

    def keep(self):
        """Return a copy of the project as it is now."""
        self.wait()
        return shutil.copytree(self.project, self._new_folder(), symlinks=True)

    def unbroken(self, scenario):
        if scenario.name not in self._unbroken:
            start = self._start(scenario)
            done = self.begin(scenario, start)
            done.succeed()
            self._unbroken[scenario.name] = Unbroken(
                start, self.keep(), done.outcome(), done.moments()
            )
        return self._unbroken[scenario.name]

    def _new_folder(self):
        return self._root / f"project-{next(self._numbers)}"

    def _start(self, scenario):
        folder = self._new_folder()
        if scenario.after:
            shutil.copytree(self.unbroken(SCENARIOS[scenario.after]).end, folder, symlinks=True)
        else:
            write_project(folder)
            for name in {"random", scenario.model}:
                (folder / name).symlink_to(self._model(name))
        if scenario.prepare:
            scenario.prepare(self.begin(scenario, folder))
            return self.keep()
        return folder

    def _model(self, name):
        if not (folder := self._models / name).exists():
            if name == "random":
                return save_tiny_model(folder)
            command = f"run experiment=teach_{name} --until rft --cores 1"
            end = self.unbroken(Scenario(f"teach_{name}", command, model="random")).end
            shutil.copytree(*end.glob("results/rft/*/checkpoints/rft"), folder)
        return folder


@contextmanager
def open_harness(root, models):
    """`root / "disk"` gets all that the commands write. `models` may hold some already."""
    paths = [_TESTS / "faults" / "inject", _TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    (disk := root / "disk").mkdir(exist_ok=True)
    (disk / "tmp").mkdir()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",  # A fork cannot take a pool of threads along.
        "TOKENIZERS_PARALLELISM": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",  # The server imports MLflow before rollbook says so.
        "DVC_NO_ANALYTICS": "1",
    }
    with (
        tempfile.TemporaryDirectory() as short,  # A socket's path may have about 100 bytes.
        serve(lambda request: says("12"[request["seed"] % 2])) as endpoint,
    ):
        address = f"{short}/server"
        command = [sys.executable, "-P", "-m", "faults.server", address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, **pipes) as server:
            assert server.stdout.readline() == b"ready\n"
            environment |= {"FAULTS_SERVER": address, "FAULTS_URL": endpoint.url}
            environment |= {"FAULTS_PROJECT": str(disk / "project"), "TMPDIR": str(disk / "tmp")}
            environment["XDG_CACHE_HOME"] = str(disk / "cache")
            yield Harness(root, models, environment, psutil.Process(server.pid))
