"""`rollbook doctor`. tests/cluster/slurm/test_doctor.py asks a real Slurm."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.models import EXPERTS, QWEN35, save_tiny_model

from rollbook.cli.main import main
from rollbook.config.compose import compose
from rollbook.config.model import LoraConfig, ModelConfig
from rollbook.doctor.capacity import disk_bytes
from rollbook.doctor.memory import counted, requests
from rollbook.doctor.services import check_vllm
from rollbook.doctor.shape import read_shape
from rollbook.doctor.teachers import check_teacher
from rollbook.learner.torch.policy import Policy
from rollbook.model.loading import load_model


@pytest.fixture
def doctor(toy, capsys):
    def run(*words):
        code = main(["doctor", "experiment=toy", "model.device=cpu", "--json", *words])
        found = json.loads(capsys.readouterr().out)
        assert code == any(finding["state"] == "fail" for finding in found)
        return [f"{f['state']} {f['check']}: {f['message']}" for f in found]

    return run


def has(lines, start, *parts):
    return any(line.startswith(start) and all(part in line for part in parts) for line in lines)


def test_a_sound_config_passes(doctor):
    lines = doctor("tasks=repair", "tasks.repair.train=4", "tasks.repair.unseen=0")
    checks = ("tasks", "sandbox", "gpus", "model", "parallel", "memory", "disk")
    assert [line.partition(":")[0] for line in lines] == [f"ok {check}" for check in checks]
    assert not Path("results").exists()


def test_every_fault_is_named_at_once(doctor, monkeypatch):
    tools = Path("bin").absolute()
    tools.mkdir()
    (tools / "bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setitem(sys.modules, "modal", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    lines = doctor(
        *("tasks.path=absent.jsonl", "sandbox=modal", "grading.reward=absent:reward"),
        *("cluster=slurm", "sampler=vllm", "cluster.gpus_per_replica=3"),
        *("learner=megatron", "learner.ranks=3", "learner.megatron.pipeline_parallel=3"),
        *("harness.max_context_tokens=5000", "--gpu-gb=0.00001"),
    )
    assert has(lines, "fail plug-in", "grading.reward")
    assert has(lines, "fail tasks", "absent.jsonl")
    assert has(lines, "fail sandbox", "pip install '.[modal]'")
    assert has(lines, "fail slurm", "sbatch is not on the PATH")
    assert has(lines, "fail vllm", "sampler.vllm.python")
    assert has(lines, "fail parallel", "pipeline_parallel=3", "num_hidden_layers")
    assert has(lines, "fail parallel", "num_attention_heads", "gpus_per_replica")
    assert has(lines, "warn model", "5000", "4096")
    assert has(lines, "fail memory", "learner.ranks")
    assert has(lines, "fail memory", "vLLM")
    assert has(lines, "fail disk")


def test_a_teacher_and_the_data_of_rft_are_checked(doctor, monkeypatch):
    monkeypatch.setattr("rollbook.doctor.examine.check_memory", lambda *_, **__: ())
    chat = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    files = {"good": {}, "unsolved": {"resolved": False}, "bad": {"messages": []}}
    for name, row in files.items():
        Path(f"{name}.jsonl").write_text(json.dumps({"messages": chat} | row))
    lines = doctor("rft.data=good.jsonl,unsolved.jsonl,bad.jsonl,absent.jsonl")
    assert has(lines, "ok rft.data", "1 conversations")
    assert has(lines, "fail rft.data", "unsolved.jsonl has no solved conversation")
    assert has(lines, "fail rft.data", "bad.jsonl, line 1", "messages is missing or empty")
    assert has(lines, "fail rft.data", "absent.jsonl: no such file")
    lines = doctor("algorithm.distillation.teacher=model,./absent")
    assert has(lines, "ok teacher", "model can score")
    assert has(lines, "fail teacher", "algorithm.distillation.teacher", "absent")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"algorithm.distillation.url=http://127.0.0.1:{closed.getsockname()[1]}"
        config = compose(["experiment=toy", "algorithm.distillation.teacher=t", url]).config
        states = [f.state for on in (False, True) for f in check_teacher(config, on_slurm=on)]
    assert states == ["fail", "warn"]


def test_a_missing_model_and_missing_gpus(doctor):
    lines = doctor("model.name=./absent", "cluster.gpus_per_node=2")
    assert has(lines, "fail model", "absent")
    assert has(lines, "fail gpus", "this machine has 0")
    assert has(lines, "ok tasks", "120")


def test_modal_without_credentials(doctor, monkeypatch):
    from support.modal_server import serve_modal

    for name in [name for name in os.environ if name.startswith("MODAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MODAL_CONFIG_PATH", str(Path("absent.toml").absolute()))
    monkeypatch.setattr("modal.client._Client._client_from_env", None)
    with serve_modal() as service:
        monkeypatch.setenv("MODAL_SERVER_URL", service.url)
        lines = doctor("tasks.path=absent.jsonl", "sandbox=modal", "sandbox.start_attempts=1")
    assert has(lines, "fail sandbox", "modal token new")


@pytest.mark.parametrize(("version", "state"), [("0.35.1", "ok"), ("0.11.0", "warn")])
def test_vllm_is_looked_for_after_the_clusters_setup(version, state):
    Path(f"lib/vllm-{version}.dist-info").mkdir(parents=True)
    Path(f"lib/vllm-{version}.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    settings = [
        f"sampler.vllm.python={sys.executable}",
        "cluster.gpu.setup=['export PYTHONPATH=lib']",
    ]
    (finding,) = check_vllm(compose(settings).config, on_slurm=True)
    assert (finding.state, version in finding.message) == (state, True)


def test_a_server_that_is_down():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        (finding,) = check_vllm(compose([f"sampler.vllm.urls=['{url}']"]).config, on_slurm=False)
    assert (finding.state, url in finding.message) == ("fail", True)


def test_counts_are_those_of_the_loaded_model(tmp_path):
    folder = save_tiny_model(tmp_path / "moe", "qwen3_5_moe_text", **QWEN35, **EXPERTS)
    shape = read_shape(ModelConfig(name=str(folder)))
    model = load_model(folder, dtype=torch.float32, device=torch.device("cpu"))
    assert shape.parameters == model.num_parameters()
    assert shape.in_experts == 2 * 4 * 3 * 32 * 16
    lora = LoraConfig(rank=4, targets=("q_proj", "o_proj"))
    Policy(model, folder, lora, seed=0)
    assert shape.trained(lora) == model.num_parameters(only_trainable=True)


def test_the_estimates_follow_the_layout(toy):
    shape = read_shape(ModelConfig(name="model"))
    count = shape.parameters
    config = compose(["experiment=toy", "learner=fsdp", "learner.ranks=4", "seeds=[0,1]"]).config
    assert counted(*requests(config, shape, on_gpu=True), shape).peak == 16 * count / 4
    assert disk_bytes(config, shape) == 2 * (2 * 4 * count + 3 * 12 * count)
    split = ["learner=megatron", "learner.ranks=4", "learner.megatron.tensor_parallel=2"]
    config = compose(["experiment=toy", *split]).config
    assert (
        counted(*requests(config, shape, on_gpu=True), shape).peak == 8 * count / 2 + 12 * count / 4
    )
