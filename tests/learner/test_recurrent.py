"""What recurrent layers need on a GPU, as far as a CPU can show it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.models import QWEN35, save_tiny_model
from transformers import AutoConfig

from rollbook.config.compose import compose
from rollbook.config.model import LearnerConfig, ModelConfig
from rollbook.doctor.kernels import check_kernels
from rollbook.doctor.shape import read_shape
from rollbook.model import recurrent
from rollbook.model.loading import load_model
from rollbook.pipeline.plan import make_plan


def test_on_a_gpu_the_kernel_gets_as_many_key_heads_as_value_heads(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, "qwen3_5_text", **QWEN35)
    model = load_model(folder, dtype=torch.float32, device=torch.device("cpu"))
    module, heads = sys.modules[type(model).__module__], []
    kernel, ids = module.torch_chunk_gated_delta_rule, torch.arange(9)[None]

    def watched(*tensors, **options):
        heads.append([each.shape[2] for each in tensors])
        return kernel(*tensors, **options)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", watched)
    monkeypatch.setattr(recurrent, "_adapt", recurrent._adapt.__wrapped__)
    expected = model(ids, use_cache=False).logits
    recurrent.prepare(model, torch.device("cuda"))
    assert torch.equal(model(ids, use_cache=False).logits, expected)
    assert heads == [[2, 2, 4], [4, 4, 4]]


@pytest.mark.parametrize(
    ("head_size", "words", "differs"),
    [
        (128, [], True),
        (None, ["model=qwen3_5_9b"], True),
        (128, ["learner=fsdp"], False),
        (128, ["model.precision=fp32"], False),
        (64, [], False),
        (None, [], False),
    ],
)
def test_auto_has_the_loops_key_only_where_it_is_the_loop(toy, head_size, words, differs):
    if head_size:
        path = Path(shutil.copytree("model", "hybrid"), "config.json")
        sizes = {"linear_key_head_dim": head_size, "linear_value_head_dim": head_size}
        path.write_text(json.dumps({"model_type": "qwen3_5", "text_config": sizes}))
        words = [*words, "model.name=hybrid"]
    grid = "learner.megatron.delta_net_kernel=auto,torch"
    plan = make_plan(["experiment=toy", "learner=megatron", "model.precision=auto", grid, *words])
    assert [len(plan.of(stage)) for stage in ("rft", "train")] == [1 + differs] * 2
    assert "delta_net" not in str(plan.of("train")[-1].identity)


def test_a_stored_run_keeps_its_key():
    # A run of another learner has stored the released default too.
    assert LearnerConfig(kind="torch", megatron={"delta_net_kernel": "torch"}).identity() == {}


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4).save_pretrained(folder)
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).touch()
    return read_shape(ModelConfig(name=str(folder)))


@pytest.mark.parametrize(
    ("words", "packages", "states"),
    [
        (["learner=fsdp"], {"causal_conv1d": "1.7.0"}, ["fail", "ok"]),
        ([], {"flash_linear_attention": "0.5.1", "causal_conv1d": "1.5.4"}, ["ok", "fail"]),
        (["learner=megatron"], {"transformer_engine": "2.21.0"}, ["ok", "fail"]),
        (["learner=megatron", "learner.megatron.delta_net_kernel=fla"], {}, ["fail"]),
        (["learner=megatron", "model.precision=fp32"], {}, ["warn"]),
        (["learner=megatron", "algorithm.distillation.teacher=t"], {}, ["fail"] * 4),
    ],
)
def test_doctor_fails_without_the_fused_kernels(shape, tmp_path, words, packages, states):
    for name, version in packages.items():
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    python = f"cluster.gpu.python='env PYTHONPATH={tmp_path} {sys.executable} -S'"
    config = compose([*words, python]).config
    assert [found.state for found in check_kernels(config, shape, on_slurm=True)] == states
