import json
from pathlib import Path

import pytest

from rollbook.cli.main import main
from rollbook.config.compose import choices, compose
from rollbook.config.overrides import from_mapping, with_params
from rollbook.config.schema import Config
from rollbook.errors import InputError
from rollbook.harness.formats.auto import with_format
from rollbook.pipeline.state import differences

GROUPS = sorted(
    path.name for path in (Path(__file__).parents[2] / "conf").iterdir() if path.is_dir()
)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    path = Path("conf", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("group", GROUPS)
def test_every_shipped_config_loads(group):
    assert choices(group)
    for name in choices(group):
        assert compose([f"{group}={name}"]).arms


@pytest.mark.parametrize(
    ("params", "words", "experiment", "turns"),
    [
        (None, "tasks=swe tasks.path=pool.jsonl", "agent", 50),
        ("", "tasks=harbor tasks.path=tasks harness=combo", "agent", 50),
        ("overrides: tasks=combined_0630", "", "agent", 50),
        ("tasks: {path: sums.csv}", "harness.max_turns=2", "blank", 2),
        ("", "tasks=gsm8k", "blank", 8),
        ("", "tasks=repair tasks.path=null model.name=other", "demo", 3),
        ("", "experiment=demo tasks=swe", "demo", 3),
        ("overrides: experiment=demo tasks=swe", "", "demo", 3),
    ],
)
def test_other_tasks_leave_the_demo_unless_it_is_named(params, words, experiment, turns):
    if params is not None:
        Path("params.yaml").write_text(f"experiment: demo\n{params}")
    config = compose(with_params(words.split())).config
    assert (config.experiment, config.harness.max_turns) == (experiment, turns)
    assert config.eval.samples == (1 if experiment == "demo" else 4)


def test_later_wins_from_experiment_to_arm_to_override():
    write("experiment/mine.yaml", "# @package _global_\ntrain: {steps: 3, lr: 0.1, eps: 0.1}")
    write("arm/fast.yaml", "# @package _global_\ntrain: {lr: 0.2, eps: 0.2}")
    train = compose(["experiment=mine", "arms=[fast]", "train.eps=0.3"]).arms["fast"].train
    assert (train.steps, train.lr, train.eps) == (3, 0.2, 0.3)


def test_an_arm_may_choose_another_group():
    write("harness/long.yaml", "max_format_errors: 7")
    write("arm/long.yaml", "# @package _global_\ndefaults:\n  - override /harness: long")
    assert compose(["arms=[long]"]).arms["long"].harness.max_format_errors == 7


def test_a_project_file_hides_the_shipped_one():
    write("experiment/smoke.yaml", "# @package _global_\ntrain: {steps: 77}")
    assert compose(["experiment=smoke"]).config.train.steps == 77


def test_arms_and_grids_multiply():
    write("arm/a.yaml", "# @package _global_\ntrain: {steps: 3}")
    write("arm/b.yaml", "# @package _global_\ntrain: {steps: 4}")
    arms = compose(["arms=[a,b]", "train.lr=0.1,0.2", "sandbox=auto,unconfined"]).arms
    assert len(arms) == 8
    chosen = arms["b,train.lr=0.2,sandbox=unconfined"]
    assert (chosen.train.steps, chosen.train.lr, chosen.sandbox.kind) == (4, 0.2, "unconfined")


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ("/home/a/x,/home/b/y", "x y"),
        ("/r/a/ck/9,/r/b/ck/9,/r/a/ck/5", "a/ck/9 b/ck/9 a/ck/5"),
        ("/r/a/x,x", "a/x x"),
    ],
)
def test_an_arm_is_named_by_as_much_of_a_path_as_tells_it_apart(paths, labels):
    arms = compose([f"tasks.path={paths}"]).arms
    assert [name.removeprefix("tasks.path=") for name in arms] == labels.split()
    assert [arm.tasks.path for arm in arms.values()] == paths.split(",")


def test_an_override_takes_a_key_out_of_the_experiments_grid():
    write("experiment/g.yaml", "# @package _global_\ngrid: {train.lr: [0.1, 0.2]}")
    assert list(compose(["experiment=g"]).arms) == ["train.lr=0.1", "train.lr=0.2"]
    assert compose(["experiment=g", "train.lr=0.3"]).arms["main"].train.lr == 0.3


@pytest.mark.parametrize("path", ["my data/pool (1).jsonl", "données/它.jsonl", "a=b/it's.csv"])
def test_a_path_may_hold_any_character(path):
    assert compose([f"tasks.path={path}"]).config.tasks.path == path


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("train.stpes=3", "train.stpes: unknown key; did you mean train.steps?"),
        ("trian.steps=3", "trian.steps: unknown key; did you mean train.steps?"),
        ("train.group_size=1", "train.group_size: a group of 1 has no baseline"),
        ("train.steps=many", "train.steps: input should be a valid integer"),
        ("train.lr=nan", "train.lr: input should be"),
        ("train.sampling.top_p=0.9", "needs sampling.top_k"),
        ("experiment=smok", "no conf/experiment/smok.yaml"),
        ("arms=[nope]", "no conf/arm/nope.yaml"),
        ("seeds=[0,0]", "repeated"),
        ("seeds=0,1", "a list is key=[a,b]"),
        ("seeds=[0", "bracket or quote is open"),
        ("smoke", "not of the form key=value"),
        ("tasks.path=data/none.jsonl", "data/none.jsonl"),
        ("model.name=./nowhere", "model.name"),
        ("grading.reward=nowhere:reward", "cannot load nowhere:reward"),
        ("analysis.step=7777", "not at 7777"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_two(override, said, capfd):
    assert main(["run", override]) == 2
    printed = capfd.readouterr()
    (line,) = (printed.out + printed.err).splitlines()
    assert said in line
    assert not Path("results").exists()


def test_an_empty_pool_gets_one_line_and_exit_code_two(capfd):
    Path("pool.jsonl").touch()
    assert main(["run", "experiment=math", "tasks.path=pool.jsonl"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "pool.jsonl" in line


@pytest.mark.parametrize(
    ("text", "said"),
    [("train: {stpes: 3}", r"mine\.yaml: train\.stpes"), ("train: [", r"mine\.yaml\", line 2")],
)
def test_a_fault_in_a_file_names_the_file(text, said):
    write("experiment/mine.yaml", f"# @package _global_\n{text}")
    with pytest.raises(InputError, match=said):
        compose(["experiment=mine"])


def test_params_come_first_unless_an_experiment_is_named():
    Path("params.yaml").write_text(
        "experiment: smoke\noverrides: \"seeds=[0, 1] tasks.path='a b'\""
    )
    assert with_params(["x=1"]) == ["experiment=smoke", "seeds=[0, 1]", "tasks.path=a b", "x=1"]
    assert with_params(["experiment=math"]) == ["experiment=math"]
    with pytest.raises(InputError, match="unknown key seeds"):
        from_mapping({"seeds": [1]}, "--config")


def test_a_written_config_is_a_runnable_experiment(capsys):
    assert (
        main(
            [
                "config",
                "experiment=smoke",
                "train.lr=0.5",
                "--json",
                "--out",
                "conf/experiment/kept.yaml",
            ]
        )
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    assert printed["train"]["lr"] == 0.5
    assert compose(["experiment=kept"]).config.model_dump(mode="json") == printed | {
        "experiment": "kept"
    }


def test_a_chosen_group_wins_over_the_experiment_and_loses_to_a_key():
    write("experiment/own.yaml", "# @package _global_\nsandbox: {kind: unconfined, disk_mb: 7}")
    sandbox = compose(["experiment=own", "sandbox=bubblewrap"]).config.sandbox
    assert (sandbox.kind, sandbox.disk_mb) == ("bubblewrap", 7)
    schedule = compose(["schedule.max_off_policy_steps=3", "schedule=eager"]).config.schedule
    assert (schedule.kind, schedule.max_off_policy_steps) == ("eager", 3)


def test_another_model_does_not_inherit_the_default_models_commit():
    pinned = compose([]).config.model.revision
    assert len(pinned) == 40
    assert compose(["model.name=a/b"]).config.model.revision is None
    assert compose(["model.name=a/b", f"model.revision={pinned}"]).config.model.revision == pinned


def test_no_released_default_has_changed():
    """Defaults are left out of stage keys, so a changed one would pass old results off as new."""
    released = json.loads(Path(__file__).with_name("defaults.json").read_text())
    now = Config(experiment="x", model={"name": "x"})
    # What `auto` comes to is in the key, unless it is the released value.
    now = now.model_copy(update={"harness": with_format(now.harness, None)}).model_dump(mode="json")
    changes = [change for change in differences(released, now) if change[1] is not None]
    # On a CPU this is the released kernel. On a GPU it rounds otherwise, as the device itself does.
    assert changes == [("learner.megatron.delta_net_kernel", "torch", "auto")]


@pytest.mark.parametrize("group", ["experiment", "arm"])
def test_a_file_without_its_header_is_refused_and_not_ignored(group, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf" / group).mkdir(parents=True)
    (tmp_path / "conf" / group / "bare.yaml").write_text("train: {steps: 3}\n")
    with pytest.raises(InputError, match=f"conf/{group}/bare.yaml: line 1 must be"):
        compose([f"{group}=bare"])


def test_a_grid_point_is_what_hydra_makes_of_its_values_alone():
    plain = ["experiment=smoke", "rft.lr=${train.lr}", "train.sampling.temperature=0.5"]
    axes = ["train.lr=0.1,0.2", "sandbox=unconfined,auto", "train.sampling={top_k:4},{top_k:8}"]
    arms = list(compose([*plain, *axes]).arms.values())
    for arm, point in (
        (arms[0], ["train.lr=0.1", "sandbox=unconfined", "train.sampling={top_k:4}"]),
        (arms[-1], ["train.lr=0.2", "sandbox=auto", "train.sampling={top_k:8}"]),
    ):
        assert arm == compose([*plain, *point]).config
    assert (arms[-1].rft.lr, arms[-1].train.sampling.temperature) == (0.2, 0.5)
