"""What `auto` first chose holds for every run that may be compared with that one."""

import json
import shutil
from contextlib import chdir

import pytest
import torch
from support.containers import podman, podman_storage  # noqa: F401
from support.plugins import new_process, plan, run
from support.projects import rows, write_toy
from support.stops import calls, digest, stopped_at, warnings

from rollbook.cli.main import main
from rollbook.errors import InputError, RollbookError
from rollbook.learner import factory
from rollbook.pipeline.running.execute import execute
from rollbook.sandbox.local.bubblewrap import BubblewrapSandboxes
from rollbook.sandbox.processes import ProcessChannel
from rollbook.store.hashing import value_sha256
from rollbook.training import loop

pytestmark = pytest.mark.slow

SMALL = ("rft.enabled=false", "tasks.validation=none", "eval.base=false", "eval.limit=1")
AUTO = (*SMALL, "model.precision=auto", "train.steps=2", "harness.max_turn_tokens=3")


@pytest.fixture
def machine(toy, monkeypatch):
    """Call it to move to a machine with bf16, or to one without."""

    def move(*, bf16):
        monkeypatch.setattr("rollbook.model.precision.has_bf16", lambda device: bf16)

    monkeypatch.setattr("rollbook.model.inference.can_prepack", lambda device, dtype: False)
    with new_process(monkeypatch):
        yield move


def learners(*overrides, until="train"):
    """The precision of each learner that the command opens."""
    with calls(factory, "SharedPass") as opened:
        run(*overrides, until=until)
    return {arguments[1] for arguments in opened}


def as_an_earlier_release_stored(job, **hardware):
    """With no choices, and with the hardware given."""
    started, content = job.folder / "started.json", json.loads(job.manifest_path.read_text())
    origin = json.loads(started.read_text())
    for stored in (origin, content):
        stored.pop("choices", None)
    started.write_text(json.dumps(origin))
    del content["manifest_sha256"], content["files"]["started.json"]
    content["environment"]["hardware"] |= hardware
    content["manifest_sha256"] = value_sha256(content)
    job.manifest_path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def test_a_run_that_resumes_on_another_machine_equals_an_unbroken_one(machine):
    machine(bf16=False)
    expected = digest(*run(*AUTO, until="train").of("train"))
    for folder in ("results/train", ".rollbook"):
        shutil.rmtree(folder)
    with stopped_at(loop, "learn", 1):
        run(*AUTO, until="train")
    machine(bf16=True)
    with warnings() as said:
        assert digest(*run(*AUTO, until="train").of("train")) == expected
    assert any("model.precision=auto stays fp32" in line for line in said)


@pytest.mark.parametrize("more", ["seeds=[0,1]", "seeds=[1]", "train.lr=0.001", "train.steps=3"])
def test_a_clone_on_another_machine_adds_runs_in_the_first_precision(machine, more):
    machine(bf16=False)
    run(*AUTO, until="train")
    shutil.rmtree(".rollbook")
    machine(bf16=True)
    assert learners(*AUTO, more) == {torch.float32}
    assert learners(*AUTO, "model.precision=bf16") == {torch.bfloat16}


def test_the_node_chooses_and_not_the_machine_that_planned(machine):
    machine(bf16=False)
    planned = plan(*AUTO)
    machine(bf16=True)
    with calls(factory, "SharedPass") as opened:
        for job in planned.until("train"):
            execute(planned, job)
    machine(bf16=False)
    assert {arguments[1] for arguments in opened} == {torch.bfloat16}
    assert learners(*AUTO, "seeds=[1]") == {torch.bfloat16}
    (archive,) = run(*AUTO, until="archive").of("archive")
    stored = rows(archive.folder, "SELECT provenance FROM runs")
    assert [json.loads(row["provenance"])["choices"] for row in stored] == [
        {"model.precision": "bf16"}
    ] * 2
    with calls(factory, "SharedPass") as opened:
        assert main(["replay", str(archive.folder), "--step", "1", "--out", "again"]) == 0
    assert {arguments[1] for arguments in opened} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("hardware", "dtype"),
    [
        ({"cpu_capability": "AVX2"}, torch.float32),
        ({"gpus": ["Tesla V100-SXM2-32GB"]}, torch.float32),
        ({"gpus": ["NVIDIA H100 80GB HBM3"]}, torch.bfloat16),
    ],
)
def test_a_run_that_recorded_only_its_hardware_is_followed(machine, hardware, dtype):
    as_an_earlier_release_stored(*run(*AUTO, until="train").of("train"), **hardware)
    machine(bf16=dtype != torch.bfloat16)
    assert learners(*AUTO, "seeds=[0,1]") == {dtype}


def test_results_that_chose_apart_are_not_compared(machine, tiny_model, tmp_path_factory, capsys):
    machine(bf16=False)
    (ours,) = run(*AUTO, until="archive").of("archive")
    machine(bf16=True)
    with chdir(write_toy(other := tmp_path_factory.mktemp("other"), tiny_model)):
        (theirs,) = run(*AUTO, "seeds=[1]", until="archive").of("archive")
    assert main(["compare", str(ours.folder), str(other / theirs.folder)]) == 2
    assert "model.precision came to" in capsys.readouterr().err
    pulled = [
        path for stage in ("train", "dump", "grade") for path in other.glob(f"results/{stage}/*")
    ]
    for path in pulled:
        shutil.copytree(path, path.relative_to(other))
    with pytest.raises(RollbookError, match=r"model\.precision came to .* cannot be compared"):
        run(*AUTO, "seeds=[0,1]")
    for path in pulled:
        shutil.rmtree(path.relative_to(other))
    assert learners(*AUTO, "seeds=[0,1]", until="analysis") == {torch.float32}


REPAIR = (
    *SMALL,
    "tasks.validation=on_first_use",  # So that training opens a sandbox, whatever the model says.
    "tasks={path:null,heldout_size:1,repair:{train:2,unseen:0}}",
    "train={steps:1,groups_per_step:1,group_size:2}",
    "harness={max_turns:1,max_turn_tokens:2}",
)


def without_bubblewrap(monkeypatch):
    async def refuse(self):
        raise InputError("sandbox: bubblewrap cannot start.")

    monkeypatch.setattr(BubblewrapSandboxes, "reach", refuse)


def test_runs_that_began_in_bubblewrap_do_not_go_on_in_a_container(machine, podman, monkeypatch):  # noqa: F811
    settings = (*REPAIR, f"sandbox.image={podman.image}")
    run(*settings, until="tasks")
    without_bubblewrap(monkeypatch)
    with pytest.raises(InputError, match="were begun in bubblewrap"):
        run(*settings, until="train")


def test_runs_that_began_in_an_image_keep_it(machine, podman, monkeypatch):  # noqa: F811
    tag, first = "localhost/moving:1", podman.make_image("first", "ENV MARK=1", python=True)
    settings = (*REPAIR, f"sandbox.image={tag}")
    podman("tag", first, tag)
    with monkeypatch.context() as patch:
        without_bubblewrap(patch)
        run(*settings, until="tasks")
    podman("tag", podman.slim, tag)
    with calls(ProcessChannel, "start") as started:
        run(*settings, until="train")
    commands = [command for _, command in started]
    images = {command[command.index("--entrypoint=bash") + 1] for command in commands}
    assert images == {podman("image", "inspect", "--format={{.Id}}", first).strip()}
    podman("rmi", first)
    shutil.rmtree(".rollbook")  # Remembered verdicts would need no sandbox.
    with pytest.raises(InputError, match=f'the image "{tag}" was .* is another one here'):
        run(*settings, "seeds=[1]", until="train")
