"""The moments that a process passes, and the SIGKILL or full disk at those that are armed.

A moment is named for what happens then, such as the renaming of one file, so it has the same name
in every run. The first process to reach an armed one strikes, and so disarms it.
"""

import json
import os
import re
import shutil
import signal
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

VICTIMS = {
    "all": ("driver", "snakemake", "itself"),
    "itself": ("itself",),
    "driver": ("driver",),
    "Snakemake": ("snakemake",),
    "driver and Snakemake": ("driver", "snakemake"),
}
DISK = "disk"
DISK_BYTES = 64 << 20
_ROLES = {
    "rollbook": "driver",
    "snakemake": "snakemake",
    "rollbook.pipeline.running.execute": "job",
    "rollbook.pipeline.follower": "tracker",
    "dvc": "dvc",
}
_EVENTS = {
    *("open", "os.rename", "shutil.rmtree", "os.link", "os.symlink", "os.mkdir", "os.remove"),
    *("sqlite3.connect", "faults.moment"),
}
_RANDOM = re.compile(
    r"(?<=unfinished-)(\d+-|\w{8}(?=/|$))|(?<=/\.)[0-9a-f]{16}$|(?<=[0-9a-f]{12}\.)\w{8}(?=/|$)"
)
_UNWATCHED = re.compile(r"^/|\.snakemake|\.rollbook/(logs|locks$)|__pycache__|\.tmp$|\.git/")


def stage_of(moment):
    """The stage of the job that passes it, or else which process does."""
    who = moment.partition(":")[0].split()
    return who[1] if who[0] == "job" else who[0]


def kind_of(moment):
    """What a kill at this moment interrupts."""
    for kind, pattern in (
        ("sampling", r"^sample"),
        ("learning", r"^learn"),
        ("teacher", r"^teacher"),
        ("user's code", r"^plug-in"),
        ("MLflow", r"^database"),
        ("checkpoint write", r"state/\w+/checkpoints"),
        ("journal write", r"state/\w+/(journal|replies)"),
        ("manifest write", r"manifest\.json"),
        ("weights write", r"results/.*/checkpoints"),
        ("table write", r"\.parquet|/parts|^half-write"),
    ):
        if re.search(pattern, moment.partition(": ")[2]):
            return kind
    return "other write"


def is_alive(pid):
    return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def _fill(ballast):
    assert shutil.disk_usage(ballast.parent).total <= DISK_BYTES, "not the harness's own disk"
    with suppress(OSError), ballast.open("ab", buffering=0) as file:
        for _ in range(DISK_BYTES >> 20):
            file.write(bytes(1 << 20))


class _Watcher:
    def __init__(self, who):
        self._who, self._notes = who, Path(os.environ["FAULTS_NOTES"])
        self._armed = json.loads((self._notes / "armed.json").read_text())
        self._trace = os.open(self._notes / "trace", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._project, self._lock = Path(os.environ["FAULTS_PROJECT"]), threading.RLock()
        self._connections, self._is_striking = count(1), False

    def reach(self, what, first=lambda: None):
        moment = f"{self._who}: {what}"
        os.write(self._trace, f"{moment}\n".encode())
        if moment in self._armed:
            with self._lock:
                if not self._is_striking:
                    self._is_striking = True
                    try:
                        self._strike(moment, first)
                    finally:
                        self._is_striking = False

    def _strike(self, moment, first):
        if self._armed[moment] == DISK:
            if self._claim(moment):
                _fill(self._project.with_name("ballast"))
            return
        pids = [os.environ.get(f"FAULTS_{role}") for role in VICTIMS[self._armed[moment]]]
        alive = [int(pid) for pid in pids if pid and is_alive(int(pid))]
        if alive and self._claim(moment):  # A kill that hits nothing does not count.
            if os.getpid() in alive:
                first()
            for pid in alive:  # This process comes last.
                os.kill(pid, signal.SIGKILL)

    def _claim(self, moment):
        try:
            with (self._notes / f"fired-{list(self._armed).index(moment)}").open("x") as claim:
                claim.write(os.environ["FAULTS_ATTEMPT"])
        except FileExistsError:
            return False
        return True

    def on_file(self, event, path, first=lambda: None):
        if isinstance(path, str | os.PathLike):
            name = _RANDOM.sub("", str(path).removeprefix(f"{self._project}/"))
            if not _UNWATCHED.search(name):
                self.reach(f"{event} {name}", first)

    def _on_open(self, path, flags):
        if flags & os.O_TRUNC:
            self.on_file("open", path)
            # Python has no event after the call, so the kill makes the call itself.
            self.on_file("emptied", path, lambda: os.open(path, flags, 0o666))
        elif flags & (os.O_WRONLY | os.O_RDWR):
            self.on_file("open", path)
        elif ".unfinished-" in str(path):  # An atomic write opens each complete file to flush it.
            self.on_file("reopen", path)

    def on_audit(self, event, arguments):
        if event not in _EVENTS:  # Most are of `id` and the like, by the hundred thousand.
            return
        if event == "open":
            self._on_open(arguments[0], arguments[2])
        elif event in ("os.rename", "shutil.rmtree"):
            self.on_file(event, arguments[0])
        elif event in ("os.link", "os.symlink"):
            self.on_file(event, arguments[1])
        elif event == "os.mkdir":
            if not os.path.lexists(arguments[0]):
                self.on_file(event, arguments[0])
        elif event == "os.remove" and (arguments[1] >= 0 or os.path.lexists(arguments[0])):
            self.on_file(event, arguments[0])
        elif event == "sqlite3.connect" and "mlflow.db" in str(arguments[0]):
            self.reach(f"database {next(self._connections)}")
        elif event == "faults.moment":  # The project's plug-ins raise it.
            self.reach(arguments[0])


def _after(owner, name, reach):
    real = getattr(owner, name)

    def wrapped(*arguments, **options):
        result = real(*arguments, **options)
        reach(*arguments)
        return result

    setattr(owner, name, wrapped)


def watch(argv):
    """In a process that is about to run `python -m argv`."""
    import pyarrow.parquet as pq

    from rollbook.learner.torch.optimizer import Optimizer
    from rollbook.sampler.embedded.sampler import EmbeddedSampler
    from rollbook.training.teacher.local import LocalTeacher

    who = role = _ROLES[argv[0]]
    os.environ |= {f"FAULTS_{name}": str(os.getpid()) for name in (role, "itself")}
    if role == "job":
        who = " ".join(["job", "-".join([Path(argv[3]).parent.name, *argv[4:]]), argv[2][:12]])
    watcher = _Watcher(who)
    sys.addaudithook(watcher.on_audit)
    steps, scores, shards = count(1), count(1), count(1)

    def sampled(_, turns):
        request = turns[0].request
        watcher.reach(f"sample {request.affinity} after {len(request.token_ids)} tokens")

    def wrote_rows(writer, *_):  # The file has no footer yet.
        is_named = isinstance(writer.where, os.PathLike)
        watcher.on_file("half-write", writer.where if is_named else f"shard {next(shards)}")

    _after(EmbeddedSampler, "_run_wave", sampled)
    _after(Optimizer, "step", lambda *_: watcher.reach(f"learn {next(steps)}"))
    _after(LocalTeacher, "score", lambda *_: watcher.reach(f"teacher {next(scores)}"))
    _after(pq.ParquetWriter, "write_table", wrote_rows)
    # Two renames in a row, or the last write of a command, have no other moment after them.
    _after(Path, "replace", lambda _, target: watcher.on_file("renamed", target))
