"""Which kernels a GPU would get, and packed rows on recurrent layers."""

from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version
from support import fla
from support.families import save_family
from support.learners import branching_rows, flat, learner_for, trained
from transformers import AutoConfig
from triton import Config
from triton.runtime.autotuner import Autotuner

from rollbook.config.megatron import MegatronConfig
from rollbook.learner.megatron import kernels, passes
from rollbook.learner.megatron.architecture import Architecture
from rollbook.model.recurrent import pin_tuning
from rollbook.store.environment import describe_arithmetic


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for fla")
@pytest.mark.parametrize("size", ["tensor_parallel", "context_parallel"])
def test_packed_rows_take_the_step_of_lone_ones(family, monkeypatch, size):
    folder, rows = family("qwen3_5_moe"), branching_rows(3, count=5, turn=8)
    monkeypatch.setattr("rollbook.learner.factory.open_rank", fla.open_with_fla)
    config = {"kind": "megatron", "ranks": 2, "megatron": {size: 2, "delta_net_kernel": "fla"}}
    learners = learner_for(folder, config=config, eps=1e-3), learner_for(folder, eps=1e-3)
    seen, deal = [], passes.micro_batches
    monkeypatch.setattr(
        passes, "micro_batches", lambda *a, **kw: seen.append(deal(*a, **kw)) or seen[-1]
    )
    found, expected = (each.step(rows, divisor=30, lr=1e-2) for each in learners)
    assert [len(batch.lengths) for batch in seen[0]] == [len(rows)]
    assert (trained(found.logprobs) - trained(expected.logprobs)).abs().max() < 5e-5
    assert found.grad_norm == pytest.approx(expected.grad_norm, 1e-4)
    packed, alone = (flat({k: v.clone() for k, v in each.named_weights()}) for each in learners)
    assert (packed - alone).abs().max() < 1e-5


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    AutoConfig.for_model("qwen3_5_moe_text", num_hidden_layers=4).save_pretrained(folder)
    return Architecture(folder)


@pytest.mark.parametrize(
    ("change", "kernel", "why"),
    [
        ({}, "transformer_engine", None),
        ({"delta_net_kernel": "torch"}, "torch", None),
        ({"device": "cpu"}, "torch", None),
        ({"dtype": torch.float32}, "torch", "bf16"),
        ({"generation": 8}, "torch", "Hopper"),
        ({"frontend": "1.32"}, "torch", "frontend 1.33"),
        ({"has_kernel": False}, "torch", "no Transformer Engine"),
        ({"transformer_engine": "unused"}, "torch", "unused"),
    ],
)
def test_a_gpu_gets_the_fused_kernel_that_repeats_or_is_told_why_not(
    full_size, monkeypatch, change, kernel, why
):
    get, said = change.get, []
    monkeypatch.setattr(kernels, "HAVE_TE_GDN", get("has_kernel", True))
    monkeypatch.setattr(kernels, "dist", SimpleNamespace(get_rank=lambda: 0))
    monkeypatch.setattr(kernels, "log", SimpleNamespace(warning=lambda _, why: said.append(why)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (get("generation", 9), 0))
    backends, frontend = kernels.gdn_kernel_backend, Version(get("frontend", "1.35.1"))
    monkeypatch.setattr(backends, "installed_cudnn_frontend_version", lambda: frontend)
    config = MegatronConfig(**{k: v for k, v in change.items() if k in MegatronConfig.model_fields})
    device = torch.device(get("device", "cuda"))
    chosen = kernels.choose_kernels(
        config, full_size, get("dtype", torch.bfloat16), device, uses_te=True
    )
    settings = SimpleNamespace(**chosen.settings(full_size))
    assert (settings.gdn_kernel_backend, settings.deterministic_mode) == (kernel, True)
    assert describe_arithmetic()["delta_net_kernel"] == kernel
    backends.check_deterministic_gdn_backend(settings, check_installed=True)
    assert settings.bias_activation_fusion == (device.type == "cuda")
    assert [why in each for each in said] == ([True] if why else [])


@pytest.mark.parametrize(("module", "tiles"), [("fla.ops", {32}), ("other", {32, 64})])
def test_no_clock_chooses_the_tiles_of_flas_kernels(module, tiles):
    def chosen(fastest):
        ran = []

        def kernel():
            pass

        def bench(call, quantiles):
            call()
            return [float(ran[-1] != fastest)] * 3

        kernel.__module__ = module
        jitted = SimpleNamespace(fn=kernel, run=lambda **options: ran.append(options["BK"]))
        configs = [Config({"BK": size}) for size in (64, 32)]
        Autotuner(jitted, [], configs, [], None, None, do_bench=bench).run()
        return ran[-1]

    pin_tuning()
    assert {chosen(32), chosen(64)} == tiles


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "fla"])
def test_a_gpus_fused_kernels_stay_near_one_cpu_process(tmp_path, kernel):
    pytest.importorskip("fla" if kernel == "fla" else "transformer_engine")
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder, rows = save_family(tmp_path, "qwen3_5_moe", **heads), branching_rows(3)
    config = {"kind": "megatron", "megatron": {"delta_net_kernel": kernel}}
    fused = learner_for(folder, config=config, precision="bf16", device="cuda")
    found, expected = (each.step(rows, divisor=30, lr=0) for each in (fused, learner_for(folder)))
    assert (trained(found.logprobs) - trained(expected.logprobs)).abs().mean() < 0.03
    assert found.grad_norm == pytest.approx(expected.grad_norm, 0.1)
