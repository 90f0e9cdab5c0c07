"""The commands that are broken, each with the project that it starts from."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from faults.outcome import resume_states, tracked
from rollbook.pipeline.job import ALL_STAGES

_OLD_PIPELINE = Path(__file__).parents[1] / "workflow" / "stage_folders.dvc.yaml"


@dataclass(frozen=True)
class Scenario:
    name: str
    command: str
    kills: int = 0
    full_disks: int = 0
    after: str | None = None
    """It starts where this scenario's unbroken run ends, or else in a new project."""
    model: str = "game"
    """The taught model that a new project needs."""
    prepare: Callable | None = None
    """It takes a pass, and changes the project before the scenario starts."""
    shows: Callable = lambda project, printed: None
    """What must come out the same, beside the project's files."""
    done: str | None = None
    """How the command refuses, if it is typed again after its last write."""
    then: str | None = None
    """The command that ends the work after such a refusal."""
    warns: bool = False
    """Whether a full disk gets only a warning, since the next command ends the work."""
    imports: tuple[str, ...] = ()
    """Slow imports that the fork server should do once."""


def _printed(_, printed):
    return printed


def _states(project, _):
    return resume_states(project)


def _tracked(project, _):
    return tracked(project)


def _lose_results(start):
    shutil.rmtree(start.project / "results")


def _use_dvc(start):
    (start.project / "params.yaml").write_text("experiment: game\n")
    (start.project / "dvc.yaml").write_text("stages: {experiment: {cmd: rollbook snapshot}}\n")


def _own_results(start):
    """As in a project of the first release, where DVC had a stage for each of rollbook's."""
    shutil.copyfile(_OLD_PIPELINE, start.project / "dvc.yaml")
    stages = yaml.safe_load(_OLD_PIPELINE.read_text())["stages"]
    lock = {s: {"outs": [{"path": f"results/{s}", "md5": f"{s}.dir"}]} for s in stages}
    (start.project / "dvc.lock").write_text(yaml.safe_dump({"schema": "2.0", "stages": lock}))


def _damage_a_step(start):
    for stage in ALL_STAGES[ALL_STAGES.index("dump") :]:
        shutil.rmtree(start.project / "results" / stage)
    (run,) = start.project.glob("results/train/*")
    (run / "manifest.json").unlink()
    (run / "parts/000002/segments.parquet").unlink()


_GAME = "experiment=game --cores 1"
_EVAL = f"eval {_GAME} selection.target_groups=null --json"
_EARLY = "tracking.enabled=true cluster.early_evaluations=1"
_ENDPOINT = "sampler=openai sampler.openai.url=URL sampler.openai.model=big"
_SUMS = "experiment=blank grading.reward=game:reward"
_PREDICTIONS = "--tasks sums.jsonl --predictions answers.jsonl"
_GC = "gc experiment=game --only --remove"
_MLFLOW = ("mlflow.store.tracking.sqlalchemy_store", "rollbook.tracking.update")
_DVC = ("dvc.cli", "dvc.repo", "dvc.scm")
_TAKEN = "exists and is not an empty folder"
_EXISTS = "exists already"

_ALL = (
    Scenario("agent", "run experiment=agent --cores 1", 24, 4, model="agent"),
    Scenario("game", f"run {_GAME}", 32, 12),
    Scenario("longer", f"run {_GAME} train.steps=6", 8, 3, "game"),
    Scenario("early", f"run {_GAME} {_EARLY}", 7, 2, imports=_MLFLOW),
    Scenario("eval", f"{_EVAL} eval.samples=1", 6, 1, shows=_printed),
    Scenario(
        "endpoint",
        f"{_EVAL} {_ENDPOINT}",
        8,
        3,
        shows=_printed,
        imports=("rollbook.rollout.openai",),
    ),
    Scenario("distil", f"run {_GAME} rft.data=results/archive --until rft", 5, 1, "endpoint"),
    Scenario("validate", f"validate {_SUMS} tasks.path=sums.jsonl", 4, 2, shows=_printed),
    Scenario("grade", f"grade {_PREDICTIONS} {_SUMS}", 3, 1, shows=_printed),
    Scenario("scan", "scan results --function game:is_long", 3, 1, "game", shows=_printed),
    Scenario("combo2", "export results --format combo2 --out combo2", 5, 2, "game", done=_TAKEN),
    Scenario("atif", "export results --format atif --out atif", 5, 2, "game", done=_TAKEN),
    Scenario("sft", "export results --format sft --out sft", 5, 2, "game", done=_TAKEN),
    Scenario("import", "import atif --out imported", 14, 4, "atif", done=_TAKEN),
    Scenario("select", "select results --out chosen", 8, 4, "game", done=_TAKEN),
    Scenario("replay", "replay results --step 3 --out weights", 8, 4, "game", done=_TAKEN),
    Scenario("report", "report results --out report", 4, 2, "game"),
    Scenario(
        "gc",
        f"{_GC} --run results/train/*",
        8,
        1,
        "game",
        shows=_states,
        done="no such result",
        then=_GC,
    ),
    Scenario("rewind", "rewind results/train/*", 8, 1, "game", prepare=_damage_a_step),
    Scenario("snapshot", "snapshot", 5, 2, "game", prepare=_use_dvc),
    Scenario("pull", "status", 5, 2, "snapshot", prepare=_lose_results, warns=True),
    Scenario("track", "track experiment=game", 5, 2, "game", shows=_tracked, imports=_MLFLOW),
    Scenario("init", "init study", 10, 3, model="random", done=_EXISTS, imports=_DVC),
    Scenario("upgrade", "upgrade", 8, 2, model="random", prepare=_own_results),
    Scenario(
        "config", "config --out conf/experiment/copy.yaml", 2, 1, model="random", done=_EXISTS
    ),
)
SCENARIOS = {scenario.name: scenario for scenario in _ALL}
