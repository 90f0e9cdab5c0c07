"""The rehearsal against real runs, and the budgets that doctor makes of it."""

import sys

import pytest
import torch
from support.models import QWEN35, save_tiny_model
from support.peaks import rehearsed_and_measured
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from rollbook.config.compose import compose
from rollbook.config.model import ModelConfig
from rollbook.doctor import memory
from rollbook.doctor.rehearsal.meter import Meter
from rollbook.doctor.rehearsal.outcome import Request, rehearse
from rollbook.doctor.shape import read_shape
from rollbook.model import fusion

GIB = 2**30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_peak_is_within_a_fifth_of_a_real_runs(tmp_path):
    """Weights and moments fill the first run, and a long row's activations the second."""
    wide = save_tiny_model(tmp_path / "wide", hidden_size=256, vocab_size=30_000)
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 16}
    long = save_tiny_model(tmp_path / "long", "qwen3_5_text", **QWEN35 | heads)
    common = {"bf16": False, "stored_in_bf16": False, "on_gpu": False}
    found = rehearsed_and_measured(
        Request(folder=wide, learner={}, tokens=1024, **common),
        Request(folder=long, learner={"kind": "fsdp"}, lora={}, tokens=2048, **common),
    )
    print(found)
    for rehearsed, measured in found:
        assert measured["peak"] > 100 * 2**20
        assert rehearsed["peak"] == pytest.approx(measured["peak"], rel=0.2)
    rehearsed, measured = found[1]
    assert rehearsed["parked"] == measured["parked"]


@pytest.mark.slow
def test_a_model_that_would_run_on_compiled_kernels_is_rehearsed(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
    AutoConfig.for_model("llama", **sizes, num_hidden_layers=1).save_pretrained(tmp_path)
    embedded = 2 * 32_000 * 512
    assert embedded > fusion._SMALLEST_MODEL
    common = {"bf16": False, "stored_in_bf16": False, "on_gpu": False}
    found = rehearse(Request(folder=tmp_path, learner={}, tokens=64, **common))
    assert 16 * embedded < found.peak < 32 * embedded  # Weights, gradients and two moments.


def test_the_meter_counts_bytes_that_are_not_there_and_the_flops_that_torch_does():
    with Meter() as meter:
        weight = torch.empty(2**20, 2**18, requires_grad=True)
        (torch.empty(8, 2**20) @ weight).sum().backward()
    assert meter.held == 2 * 2**40  # The weight and its gradient.
    assert 2 * 2**40 < meter.peak < 2 * 2**40 + 2**26
    del weight
    assert meter.held == 0
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        weight = torch.empty(2**20, 2**18, requires_grad=True)
        (torch.empty(8, 2**20) @ weight).sum().backward()
    assert meter.work.flops == counter.get_total_flops()


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """The shape of Qwen3.5-35B-A3B, which is transformers' default."""
    folder = tmp_path_factory.mktemp("35b")
    AutoConfig.for_model("qwen3_5_moe_text").save_pretrained(folder)
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).touch()
    return read_shape(ModelConfig(name=str(folder)))


def test_a_colocated_node_holds_the_parked_ranks_and_vllms_weights_at_once(big):
    config = compose(["experiment=combo2"]).config
    (request,) = memory.requests(config, big, on_gpu=True)
    rank = memory.counted(request, big)
    assert 8 * (rank.peak - rank.parked) == pytest.approx(168e9, rel=0.01)  # The gradients.
    budget = memory.node_budget(config, big, [rank], 200e9)
    assert budget.parts["parked ranks"] == pytest.approx(136e9, rel=0.01)
    assert budget.parts["vLLM's backup"] == pytest.approx(69e9, rel=0.01)
    assert budget.parts["routes"] == 9 * 128 * big.text.max_position_embeddings * 40 * 8
    assert budget.finding().state == "fail"
    split = compose(["experiment=combo2", "cluster.placement=split"]).config
    assert memory.node_budget(split, big, [rank], 200e9).finding().state == "ok"


@pytest.mark.parametrize(
    ("need", "is_whole", "state"),
    [(67, True, "ok"), (69, True, "warn"), (81, True, "fail"), (9, False, "warn")],
)
def test_only_a_whole_count_with_room_to_spare_is_ok(need, is_whole, state):
    budget = memory.Budget("a GPU", {"a": (need - 1) * GIB, "b": GIB}, 80 * GIB, "", "")
    assert budget.finding(is_whole=is_whole).state == state


def test_each_stage_and_each_end_of_a_pipeline_is_rehearsed(big):
    def asked(*words):
        found = memory.requests(compose(list(words)).config, big, on_gpu=True)
        return [(each.lora is not None, each.has_reference, each.rank) for each in found]

    lora = ("train.lora.rank=8", "algorithm.kl.coef=0.1")
    assert asked(*lora) == [(True, True, 0), (False, False, 0)]
    stages = ("learner=megatron", "learner.ranks=4", "learner.megatron.pipeline_parallel=2")
    assert asked(*stages) == [(False, False, 0), (False, False, 3)]


def test_a_rehearsal_that_fails_is_reported_and_what_is_certain_is_counted(big):
    config = compose(["experiment=combo2", "cluster.gpu.setup=['echo no such module; exit 1']"])
    found = [*memory.check_memory(config.config, big, on_slurm=True, gpu_gb=30, can_run=True)]
    assert (found[0].state, found[0].message[-14:]) == ("warn", "no such module")
    assert (found[1].state, "at least" in found[1].message) == ("fail", True)
