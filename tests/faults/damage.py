"""Deletes or truncates a file of each kind, and types the command that would build on it."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from faults.outcome import files
from faults.scenarios import SCENARIOS
from rollbook.store.sums import SUMS


@dataclass(frozen=True)
class Site:
    """A state of a scenario's project, and the files that are damaged in it."""

    scenario: str
    name: str
    files: str
    """A pattern that their names match."""
    stop: str | None = None
    """A pattern of the moment at which a kill leaves that state. With none, it is the start."""
    until: str | None = None
    """The last stage that is run afterwards, since later ones read only what it has sealed."""
    finished: bool = False
    """Whether the state is the scenario's end."""


def _stopped(stage, at, files="", scenario="game"):
    """What a stage has written when it is killed, in its result and its resume state."""
    names = files or rf"^results/{stage}/|^\.rollbook/state/"
    until = stage if SCENARIOS[scenario].command.startswith("run") else None
    return Site(scenario, f"in {stage}", names, rf"^job {stage} .*{at}", until)


_TABLES = r"(episodes|segments|tasks|runs)(-\d+)?\.parquet|(record|manifest)\.json|SHA256SUMS"
# A finished result's files are all checked alike, so each table is damaged in one stage only.
_REPEATED = r"(rft|dump|grade)/[^/]+/(?!manifest)|archive/[^/]+/(?!episodes)\w+/"
# These stages sample nothing, so a damaged result of theirs is made anew unasked.
_REBUILT = re.compile(r"results/(archive|selection|analysis)/[^/]+/")
SITES = (
    _stopped("tasks", r"os\.rename .*set_aside", r"^results/|^\.rollbook/|^\.\./cache/"),
    _stopped("rft", r"os\.rename .*manifest", r"^results/rft/.*(json|episodes|rft_steps|\.safe)"),
    _stopped("train", r"os\.rename .*parts/\S*000004$"),
    _stopped("dump", r"os\.rename .*parts/\S*000002$", r"^results/dump/"),
    _stopped("grade", r"os\.rename .*parts/\S*000002$", r"^results/grade/.*(json|grades)"),
    _stopped("archive", r"os\.rename .*SHA256SUMS", r"^results/archive/"),
    _stopped("dump", r"os\.rename .*parts/\S*000001$", r"^\.rollbook/state/", "endpoint"),
    Site("game", "finished", rf"^results/(?!{_REPEATED})", finished=True),
    Site("longer", "the shorter run", r"^results/train/.*(manifest|started|steps)", until="train"),
    Site("distil", "the teacher", r"^results/archive/.*(episodes|manifest|record)"),
    Site("validate", "verdicts", r"^\.rollbook/validation/", finished=True),
    Site("replay", "the record", r"^results/(train/.*(segments|steps)|rft/.*checkpoints/)"),
    *(
        Site(name, "the archive", rf"^results/archive/.*({_TABLES})")
        for name in ("atif", "select", "report", "scan")
    ),
    Site("gc", "the run", r"^results/(train|dump)/[^/]+/(manifest|started)|^\.rollbook/plans"),
    Site("track", "MLflow", r"^mlflow\.db$", finished=True),
    Site("snapshot", "copies", r"^\.rollbook/dvc/train/.*(manifest|steps)|^dvc-m", finished=True),
)


@dataclass(frozen=True)
class Case:
    site: Site = field(repr=False)
    state: Path = field(repr=False)
    file: str
    how: str


def kind_of_file(name):
    """Its name without keys, numbers, or the names of runs and checkpoints."""
    name = re.sub(r"^((results|\.rollbook/dvc)/\w+)/[^/]+", r"\1/*", name)
    return re.sub(r"(?<![a-z])[0-9a-f-]*\d[0-9a-f-]*(?![a-z])|(?<=episodes/)[^/]+", "*", name)


def _state(harness, site):
    scenario = SCENARIOS[site.scenario]
    unbroken = harness.unbroken(scenario)
    if site.stop is None:
        return unbroken.end if site.finished else unbroken.start
    moment = next(moment for moment in unbroken.moments if re.search(site.stop, moment))
    assert harness.begin(scenario, unbroken.start, {moment: "all"}).type().struck
    return harness.keep()


def cases(harness, site):
    """One file of each kind, to be deleted and to be truncated."""
    state = _state(harness, site)
    # Only some entries of a cache are read, so all of one kind are damaged at once.
    cached = sorted(os.path.relpath(p, harness.project) for p in harness.cache.glob("rollbook/*"))
    names = [n for n in files(state) if (state / n).stat().st_size and "/.unfinished-" not in n]
    kinds = {}
    for name in filter(re.compile(site.files).search, [*names, *cached]):
        kinds.setdefault(kind_of_file(name), name)
    assert kinds, f"no file matches {site.files}"
    return [Case(site, state, n, how) for n in kinds.values() for how in ("deleted", "truncated")]


def _follow_advice(broken, case, message):
    """Do as the message says, and return what it says to add to the command."""
    if advice := re.search(r"run `rollbook (rewind (\S+))`", message):
        broken.succeed(command=advice[1])
        (aside,) = broken.project.glob(".rollbook/set-aside/*")
        for name in files(aside):  # What is found there is not lost.
            broken.forget(f"{advice[2]}/{name}")
    elif "add on_code_change=keep" in message:
        return ["on_code_change=keep"]
    elif advice := re.search(r"\bdelete (results/[\w/-]+)", message):
        shutil.rmtree(broken.project / advice[1])
        broken.forget(advice[1])
    else:
        shutil.copy2(case.state / case.file, broken.project / case.file)
    return []


def _damage(path, how):
    for file in [*path.iterdir()] if path.is_dir() else [path]:
        if how == "deleted":
            file.unlink()
        else:
            os.truncate(file, file.stat().st_size // 2)


def survive(harness, case, advised):
    """Require the unbroken outcome, or one message that names the file. Returns which it was.

    `advised` has the kinds of message whose advice has been seen to lead to that outcome.
    """
    site, scenario = case.site, SCENARIOS[case.site.scenario]
    expected = harness.unbroken(scenario).outcome
    broken = harness.begin(scenario, case.state)
    path, more = broken.project / case.file, ["--until", site.until] if site.until else []
    _damage(path, case.how)
    broken.forget(case.file)
    if rebuilt := _REBUILT.match(case.file):
        broken.forget(rebuilt[0])
    attempt = broken.type(*more)
    if attempt.code:
        message = attempt.message()
        unmarked = f"{Path(case.file).parent}: no record or archive here (no {path.name} in"
        is_named = case.file in message or unmarked in message
        assert is_named, f"it does not name the file:\n{attempt.said}"
        broken.require_sound(broken.sound)
        stage = Path(case.file).parts[1:2]
        advice = (scenario.name, site.name, stage, re.sub(r"\S*[/\d]\S*", "", message[-40:]))
        if advice in advised:
            return "refused"
        advised.add(advice)
        broken.succeed(*more, *(added := _follow_advice(broken, case, message)))
        if added:  # The note of how the job began is a new one, with that setting in it.
            as_unbroken = path.read_bytes().replace(b'change": "keep"', b'change": "stop"')
            assert hashlib.sha256(as_unbroken).hexdigest() == expected[case.file]
            expected = expected | {case.file: broken.outcome()[case.file]}
    elif not (site.stop or site.finished) and case.file in expected:
        shutil.copy2(case.state / case.file, path)  # It is not this command's to mend.
        broken.forget(case.file)
    if path.name == SUMS and not path.exists():  # Older runs lack it too, and it is no result.
        expected = {name: value for name, value in expected.items() if name != case.file}
    broken.require(expected, until=site.until)
    return "refused" if attempt.code else "went on"
