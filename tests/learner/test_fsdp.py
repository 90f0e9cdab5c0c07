"""FSDP2 on gloo, against the single-process learner and plain transformers."""

import hashlib
import json
import math
import os
import shutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.families import save_family
from support.learners import (
    branching_rows,
    flat,
    learner_for,
    make_row,
    plain_model,
    plain_policy_gradient,
    trained,
    with_lists,
    with_teacher,
)
from support.models import EXPERTS, QWEN35, save_tiny_model
from support.projects import run_here
from support.routes import assert_replays
from support.stops import calls, digest, stopped_at
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollbook.cli.main import main
from rollbook.config.model import LearnerConfig
from rollbook.errors import InputError, RollbookError
from rollbook.learner.distributed import policy, ranks, state
from rollbook.learner.factory import open_rl_learner
from rollbook.learner.fsdp import network, shards
from rollbook.learner.fsdp.plan import plan_packs, plan_rounds
from rollbook.learner.fsdp.shards import ShardedPolicy
from rollbook.learner.protocol import DivergedError
from rollbook.model.hashing import checkpoint_sha256, open_tensors, weights_sha256
from rollbook.model.streaming import StoredModel
from rollbook.pipeline.job import checkpoint_folder
from rollbook.pipeline.plan import make_plan
from rollbook.record.writer import read_part, read_steps
from rollbook.sampler.vllm import writing
from rollbook.sampler.vllm.model import Model
from rollbook.training import loop
from rollbook.training.state import Phase, TrainState

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fsdp")]

ROWS = branching_rows(3, count=7, turn=10)
LORA = {"rank": 3}  # Which two ranks cannot halve.


def sharded(folder, *, ranks=2, recompute=True, pack=48, **settings):
    config = {"kind": "fsdp", "ranks": ranks, "activation_checkpointing": recompute}
    return learner_for(folder, pack=pack, config=config, **settings)


@pytest.fixture(scope="module", autouse=True)
def _ranks_end():
    # A gloo thread that wakes would take the core from the one whose lock it then spins on.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield
    ranks.dismiss()
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def weights(learner):
    return flat({name: weight.clone() for name, weight in learner.named_weights()})


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_same_steps(many, one, rows):
    """Two steps, so that the second runs on updated weights and at ratios other than 1."""
    start = weights(one)
    assert torch.equal(weights(many), start)
    old = one.score(rows)
    assert (trained(many.score(rows)) - trained(old)).abs().max() < 2e-5
    rows = [with_lists(row, learner_logprobs=each) for row, each in zip(rows, old, strict=True)]
    rows = list(map(with_teacher, rows))
    for _ in range(2):
        found, expected = (each.step(rows, divisor=30, lr=1e-3) for each in (many, one))
        for name in ("loss", "grad_norm", "entropy_sum", "clipped_tokens", "reference_kl_sum"):
            close = pytest.approx(getattr(expected, name) or 0, 1e-4, 1e-5)
            assert (getattr(found, name) or 0) == close, name
        assert (trained(found.logprobs) - trained(expected.logprobs)).abs().max() < 5e-5
    assert (weights(one) - start).abs().max() > 1e-3
    assert (weights(many) - weights(one)).abs().max() < 1e-5


@given(st.lists(st.integers(1, 60), max_size=40), st.integers(1, 5), st.integers(1, 120))
def test_rounds_hold_each_row_once_within_the_budget_and_in_balance(lengths, count, budget):
    rounds = list(plan_rounds(dict(enumerate(lengths)), count, budget))
    assert sorted(row for shares in rounds for share in shares for row in share) == [
        *range(len(lengths))
    ]
    for shares in rounds:
        sizes = [[lengths[row] for row in share] for share in shares]
        assert len(sizes) == count
        for own in filter(None, sizes):
            assert own[0] == max(own)
            assert len(own) == 1 or len(own) * own[0] <= budget
        assert max(map(sum, sizes)) - min(map(sum, sizes)) <= sizes[0][0]


@given(st.lists(st.integers(1, 60), max_size=40), st.integers(1, 5), st.integers(1, 120))
def test_packs_hold_each_row_once_and_leave_room_for_no_later_one(lengths, count, budget):
    left = dict(enumerate(lengths))
    for shares in plan_packs(dict(left), count, budget):
        loads = [sum(left.pop(row) for row in share) for share in shares]
        assert len(loads) == count
        assert all(len(own) < 2 or load <= budget for own, load in zip(shares, loads, strict=True))
        assert all(min(loads) > max(0, budget - length) for length in left.values())
    assert not left


@pytest.mark.parametrize(
    ("model_type", "options", "settings"),
    [
        ("llama", {}, {"max_grad_norm": 0.5, "weight_decay": 0.1}),
        ("llama", {}, {"algorithm": {"loss": {"kind": "gspo"}}}),
        ("llama", {}, {"algorithm": {"distillation": {"teacher": "unread", "coef": 0.3}}}),
        ("llama", {}, {"lora": LORA, "algorithm": {"kl": {"coef": 0.1}, "entropy_coef": 0.01}}),
        ("qwen2", {"tie_word_embeddings": True}, {"sampling": {"temperature": 0.7}}),
        ("phi", {}, {}),  # Its output layer has a bias.
        ("mistral", {"sliding_window": 4}, {}),
        ("qwen3_5_text", QWEN35, {}),
        ("qwen3_5_text", QWEN35, {"lora": {"rank": 1}}),  # Rank 1 holds no row of lora_A.
        ("qwen3_5_moe_text", QWEN35 | EXPERTS, {"pack": 1000}),
    ],
)
def test_two_ranks_take_the_steps_of_one_process(tmp_path, model_type, options, settings):
    folder = save_tiny_model(tmp_path, model_type, initializer_range=0.05, **options)
    # With a tiny eps, Adam would blow the rounding of a vanishing gradient up to a full step.
    settings = settings | {"eps": 1e-4}
    assert_same_steps(sharded(folder, **settings), learner_for(folder, **settings), ROWS)


def test_a_row_scores_alike_alone_and_among_others_on_recurrent_layers(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3_5_text", **QWEN35)
    learner, model = sharded(folder, pack=1000), plain_model(folder, torch.float32)
    alone = torch.cat([trained(learner.score([row])) for row in ROWS])
    with calls(network.Network, "forward") as passes:
        assert (trained(learner.score(ROWS)) - alone).abs().max() < 5e-5
    ((_, ids, *_),) = passes
    assert len(ids) == 1
    assert ids.numel() > max(len(row.segment.token_ids) for row in ROWS)
    assert (plain_policy_gradient(model, ROWS)[0] - alone).abs().max() < 5e-5
    # The model does tell: packed in one line, with positions that restart, a row is scored wrong.
    a, b = (row.segment.token_ids for row in ROWS[:2])
    positions = torch.tensor([[*range(len(a)), *range(len(b))]])
    packed = model(torch.tensor([a + b]), position_ids=positions, use_cache=False).logits
    assert (packed[:, len(a) :] - model(torch.tensor([b])).logits).abs().max() > 0.01


def test_padding_does_not_stretch_positions_that_follow_the_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 1.0}
    folder = save_tiny_model(tmp_path, rope_parameters=rope)
    rows = [make_row(range(3, 3 + n), [0] + [1] * (n - 1)) for n in (30, 30, 8, 8)]
    expected = trained(learner_for(folder).score(rows))
    assert (trained(sharded(folder, pack=1000).score(rows)) - expected).abs().max() < 5e-5


def test_the_token_mean_is_global_and_an_idle_rank_adds_nothing(tiny_model):
    rows = [make_row([5, 6], [0, 1], -4.0), make_row([7, 8, 9, 10], [0, 1, 1, 1], 0.0)]
    learner = sharded(tiny_model)
    update = learner.step(rows, divisor=4, lr=0)
    assert update.loss == 1.0
    expected = learner_for(tiny_model).step(rows, divisor=4, lr=0).grad_norm
    assert update.grad_norm == pytest.approx(expected, 1e-5)
    assert learner.score([]) == []
    assert learner.step([], divisor=1, lr=0).grad_norm == 0


@pytest.mark.parametrize(("model_type", "key_bias"), [("llama", None), ("qwen2", 100)])
def test_bf16_stays_near_float64(tmp_path, model_type, key_bias):
    model = plain_model(save_tiny_model(tmp_path, model_type), torch.float32)
    for layer in model.model.layers if key_bias else ():
        layer.self_attn.k_proj.bias.detach().view(2, -1)[:, 3] = key_bias
    model.save_pretrained(tmp_path)
    logprobs, grads = plain_policy_gradient(plain_model(tmp_path), ROWS)
    update = sharded(tmp_path, precision="bf16").step(ROWS, divisor=1, lr=0)
    assert 1e-4 < (trained(update.logprobs) - logprobs).abs().mean() < 0.03
    assert update.grad_norm == pytest.approx(flat(grads).norm().item(), 0.05)


@pytest.mark.parametrize(("precision", "lora"), [("fp32", None), ("bf16", LORA)])
def test_a_resumed_learner_goes_on_bit_for_bit(tiny_model, tmp_path, precision, lora):
    """Whether or not it recomputes activations, was offloaded, or is called from a thread."""
    options = {"precision": precision, "lora": lora, "algorithm": {"kl": {"coef": 0.1}}}
    first = sharded(tiny_model, **options)
    first.step(ROWS, divisor=9, lr=1e-2)
    with calls(state, "file_sha256") as hashed:
        sums = first.save_state(tmp_path)
        expected = [first.step(ROWS, divisor=9, lr=1e-2) for _ in range(2)], first.weights_sha256()
        assert sums.result(60) == {
            p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in tmp_path.iterdir()
        }
    assert hashed == [(tmp_path / "learner-00001-of-00002.safetensors",)]  # Rank 0's own.
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "learner-00001-of-00002.safetensors",
        "learner-00002-of-00002.safetensors",
    ]
    with open_tensors(tmp_path / "learner-00002-of-00002.safetensors") as file:
        name = "q_proj.lora_B.default" if lora else "q_proj"
        assert len(file.get_tensor(f"mean/model.layers.0.self_attn.{name}.weight")) == 16

    second, updates = sharded(tiny_model, recompute=False, **options), []
    second.score(ROWS)
    second.load_state(tmp_path)
    with ThreadPoolExecutor(1) as thread:
        for _ in range(2):
            updates.append(thread.submit(second.step, ROWS, divisor=9, lr=1e-2).result())
            second.offload()
    assert (updates, second.weights_sha256()) == expected
    with pytest.raises(RuntimeError, match="a newer one"):
        first.score(ROWS)


@pytest.mark.parametrize("lora", [None, LORA])
def test_an_export_is_that_of_one_process(tmp_path, lora):
    source = save_tiny_model(tmp_path / "source", tie_word_embeddings=True)
    learner = sharded(source, lora=lora)
    learner.export(tmp_path / "many")
    learner_for(source, lora=lora).export(tmp_path / "one")
    assert files(tmp_path / "many") == files(tmp_path / "one")
    learner.step(ROWS, divisor=9, lr=1e-2)
    next(learner.named_weights())  # A reader who stops early.
    learner.export(tmp_path / "out")
    assert checkpoint_sha256(tmp_path / "out") == learner.weights_sha256()
    models = [plain_model(tmp_path / "out")]
    if lora:
        from peft import PeftModel

        adapter = tmp_path / "out" / "adapter"
        learner.export_adapter(tmp_path / "alone")
        assert files(tmp_path / "alone") == files(adapter)
        models.append(PeftModel.from_pretrained(plain_model(source), adapter, is_trainable=True))
    for model in models:
        expected, _ = plain_policy_gradient(model, ROWS)
        assert (trained(learner.score(ROWS)) - expected).abs().max() < 5e-5


@pytest.mark.parametrize("lora", [None, LORA])
def test_each_rank_writes_its_share_of_an_update(tiny_model, tmp_path, monkeypatch, lora):
    monkeypatch.setattr("rollbook.sampler.vllm.model._CHUNK_BYTES", 9000)
    learner, model = sharded(tiny_model, lora=lora), Model(tiny_model, torch.bfloat16)
    learner.step(ROWS, divisor=9, lr=1e-2)
    expected = {k: v.bfloat16() if v.dim() > 1 else v for k, v in learner.named_weights()}
    (tmp_path / "model-00001.safetensors").mkdir()  # The second rank's first file.
    with pytest.raises(OSError, match="model-00001"):
        writing.write_update(learner, model, writing.Destination(tmp_path))
    (tmp_path / "model-00001.safetensors").rmdir()
    with calls(writing, "save_tensors") as saved, calls(shards, "whole") as gathered:
        files = writing.write_update(learner, model, writing.Destination(tmp_path)).files
    assert [call[1].name for call in saved] == files[::2] != files
    assert lora or {each.dtype for (each,) in gathered if each.dim() > 1} == {torch.bfloat16}
    found = {k: v for name in files for k, v in load_file(tmp_path / name).items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_rank_0_holds_a_tensor_at_a_time_to_load_and_to_export(tmp_path, monkeypatch):
    options = QWEN35 | EXPERTS | {"num_experts": 12}  # On disk one by one, past a single digit.
    source = save_tiny_model(tmp_path / "source", "qwen3_5_moe_text", **options)
    expected = plain_model(source, torch.float32).state_dict()
    alive, most = weakref.WeakSet(), []

    def watched(method):
        def tensors(*args):
            for name, tensor in method(*args):
                alive.add(tensor.untyped_storage())
                most.append(len(alive))
                yield name, tensor

        return tensors

    for owner, name in ((StoredModel, "tensors"), (ShardedPolicy, "named_weights")):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    monkeypatch.setattr(policy, "FILE_BYTES", 60_000)
    sha256 = sharded(source).export(tmp_path / "out")
    assert len(most) == 2 * len(expected)  # Read once, and gathered once.
    assert max(most) <= 3
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    assert sha256 == checkpoint_sha256(tmp_path / "out") == weights_sha256(expected.items())
    assert weights_sha256(plain_model(tmp_path / "out", "auto").state_dict().items()) == sha256
    assert sharded(tmp_path / "out").weights_sha256() == sha256


@pytest.mark.parametrize(
    ("model_type", "stored"),
    [("llama", torch.float32), ("llama", torch.bfloat16), ("qwen2", torch.bfloat16)],
)
def test_frozen_weights_are_held_in_bf16_and_exported_as_stored(tmp_path, model_type, stored):
    plain_model(save_tiny_model(tmp_path, model_type), stored).save_pretrained(tmp_path)
    learner = sharded(tmp_path, precision="bf16", lora=LORA, algorithm={"kl": {"coef": 0.1}})
    own = ranks._Leader.current.rank.learner
    held = {(p.requires_grad, p.dtype) for p in own._policy.model.parameters()}
    assert held == {(True, torch.float32), (False, torch.bfloat16)}
    assert {each.dtype for each in own._reference.tensors()} == {torch.bfloat16}
    assert bool(own._policy.unrounded) == (stored == torch.float32)
    assert learner.weights_sha256() == checkpoint_sha256(tmp_path)
    scores = learner.score(ROWS)
    assert scores == sharded(tmp_path, precision="bf16").score(ROWS)  # Whose weights are fp32.


def test_a_checkpoint_that_lacks_a_weight_or_is_quantised_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3_5_moe_text", **QWEN35, **EXPERTS)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for lost in ("model.norm.weight", "model.layers.1.mlp.experts.2.up_proj.weight"):
        kept = {name: tensor for name, tensor in tensors.items() if name != lost}
        save_file(kept, folder / "model.safetensors")
        with pytest.raises(InputError, match=rf"1 weights, such as {lost[:17]}"):
            sharded(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="quantised"):
        sharded(folder)


@pytest.mark.parametrize("advantage", [math.nan, 1e30])
def test_divergence_on_one_rank_leaves_no_trace(tiny_model, advantage):
    expected = sharded(tiny_model).step(ROWS, divisor=1, lr=1e-2)
    learner = sharded(tiny_model)
    with pytest.raises(DivergedError):
        learner.step([ROWS[0], make_row([5, 6], [0, 1], advantage)], divisor=1, lr=1e-2)
    assert learner.step(ROWS, divisor=1, lr=1e-2) == expected


def test_a_fault_on_one_rank_is_raised_and_the_ranks_go_on(tiny_model, tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        sharded(tmp_path)
    with pytest.raises(InputError, match="names no linear layer"):
        sharded(tiny_model, lora={"targets": ["nothing"]})
    capped = save_tiny_model(tmp_path / "capped", "gemma2", head_dim=8)
    with pytest.raises(InputError, match="gemma2 model scales or caps its logits"):
        sharded(capped)
    learner = sharded(tiny_model)
    learner.save_state(tmp_path)
    (tmp_path / "learner-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match=r"00002-of-00002\.safetensors: cannot read"):
        learner.load_state(tmp_path)
    with pytest.raises(NotADirectoryError):
        learner.export(tmp_path / "learner-00001-of-00002.safetensors" / "out")
    assert learner.weights_sha256() == checkpoint_sha256(tiny_model)


@pytest.mark.slow
def test_the_chain_resumes_and_replays_on_two_ranks(toy, toy_rft, capsys):
    (start,) = toy_rft.glob("rft/*/checkpoints/rft")
    settings = ["learner=fsdp", "learner.ranks=2", f"model.name={start}", "train.eps=1e-4"]
    settings += ["rft={demonstrations:4,epochs:1,batch_size:2,lr:0.0001}", "eval.samples=1"]
    settings += ["train.checkpoint.interval=1"]
    plan = run_here(*settings)
    (job,) = plan.of("train")
    steps, expected = read_steps(job.folder), digest(job)
    assert [bool(row["batches"]) and row["logprob_gap"] < 1e-5 for row in steps] == [True, True]
    assert (plan.of("analysis")[0].folder / "report.html").exists()

    def replay(out, *options):
        capsys.readouterr()
        command = ["replay", str(job.folder), "--step", "2", "--out", out, "--json", *options]
        assert main(command) == 0
        return json.loads(capsys.readouterr().out)

    assert replay("two", "--exact")["weights_sha256"] == steps[1]["weights_sha256"]

    shutil.rmtree(job.folder)
    shutil.rmtree(job.state_folder)
    with stopped_at(loop, "learn", 2):
        run_here(*settings, until="train")
    with calls(ranks.ManyRanks, "step") as taken:
        run_here(*settings, until="train")
    assert (digest(job), len(taken)) == (expected, 1)

    # The recorded batches, on the learner of one process.
    alone = job.config.model_copy(update={"learner": LearnerConfig()})
    init = checkpoint_folder(plan.of("rft")[0].folder, "rft")
    phase = Phase(alone, steps, lambda step: read_part(job.folder, step)[0])
    state = TrainState([phase], lambda _: open_rl_learner(alone, init, 0), toy)
    state.start()
    for drift in (state.replay(), state.replay()):
        assert max(drift.logprob, drift.grad_norm) < 1e-4
    trained_on_two = flat(dict(plain_model("two").named_parameters()))
    assert (weights(state.learner) - trained_on_two).abs().max() < 1e-5


def test_settings_that_cannot_hold_are_refused(toy):
    with pytest.raises(InputError, match="kind torch has one; use learner=fsdp"):
        make_plan(["experiment=toy", "learner.ranks=2"])


def test_a_rank_outlives_sigterm_and_its_death_is_reported(tiny_model):
    learner = sharded(tiny_model)
    (child,) = ranks._Leader.current.world._children
    os.kill(child.pid, signal.SIGTERM)
    learner.score(ROWS)
    child.kill()
    with pytest.raises(RollbookError, match="learner rank 1 was killed by signal 9"):
        learner.step(ROWS, divisor=1, lr=1e-2)
    with pytest.raises(RollbookError, match="ranks have ended"):
        learner.weights_sha256()


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = (each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize(
    ("model_type", "options"), [("qwen3", {"head_dim": 8}), ("qwen3_5_text", QWEN35)]
)
def test_a_long_row_makes_no_square_and_no_full_logits(tmp_path, monkeypatch, model_type, options):
    length, vocabulary = 1500, 1500
    monkeypatch.setattr(network, "_CPU_LOGITS", 100 * vocabulary)
    folder = save_tiny_model(tmp_path, model_type, vocab_size=vocabulary, **options)
    row = make_row([n * n % 251 for n in range(length)], [0] + [1] * (length - 1))
    step = methodcaller("step", [row], divisor=length, lr=0)
    learner = sharded(folder, ranks=1)
    with Largest() as largest:
        update = step(learner)
    assert 100 * vocabulary <= largest.elements < length * length / 4
    assert update.grad_norm == pytest.approx(step(learner_for(folder)).grad_norm, 1e-3)


@pytest.mark.parametrize(("family", "pack"), [("qwen3_moe", 48), ("qwen3_5_moe", 1000)])
def test_tokens_go_to_the_recorded_experts_also_when_recomputed(tmp_path, family, pack):
    folder = save_family(tmp_path, family)
    assert_replays(sharded(folder, pack=pack, eps=1e3, weight_decay=0), folder, ROWS)
