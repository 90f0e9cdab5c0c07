"""Log-probs and gradients against plain transformers, however the rows are laid out."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.decoding import Unfused
from support.learners import (
    branching_rows,
    gradient,
    learner_for,
    make_row,
    plain_model,
    plain_policy_gradient,
    relative_error,
    trained,
    with_lists,
)
from support.models import EXPERTS, QWEN35, save_tiny_model
from support.routes import followed, with_random_routes

from rollbook.learner.loss import readout
from rollbook.learner.torch import passes
from rollbook.model import fusion, recurrent
from rollbook.model.layers import delta, runs
from rollbook.model.native import linear, tree
from rollbook.model.packed import attention, weights
from rollbook.model.packed.trie import plan_packs

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# With larger weights, transformers' own Qwen3.5 in fp32 leaves the bounds below.
HYBRID = QWEN35 | {"initializer_range": 0.1}
THREE_LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3.5": ("qwen3_5_text", HYBRID | THREE_LAYERS),
    "qwen3.5 with experts": ("qwen3_5_moe_text", HYBRID | EXPERTS),
}
WIDE = "qwen3.5 with heads wide enough for the C++ kernels"
WIDE_HEADS = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def case(request, tmp_path_factory):
    model_type, options = ARCHITECTURES["qwen3.5" if request.param == WIDE else request.param]
    if request.param == WIDE:
        options = options | WIDE_HEADS | {"vocab_size": 260}
    folder = save_tiny_model(tmp_path_factory.mktemp(model_type), model_type, **options)
    model = plain_model(folder, torch.float32)
    model.set_experts_implementation("eager")  # The other has no float64.
    with torch.no_grad():  # Norms of 1 and biases of 0 would hide a mistake in either.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # Or a state would be forgotten within a few tokens.
                parameter[1:] -= 5
    model.save_pretrained(folder)
    rows = branching_rows(1)
    return folder, rows, *plain_policy_gradient(model.double(), rows, temperature=0.8)


@pytest.mark.parametrize(("share", "pack"), [(True, 1024), (True, 48), (False, 1024)])
def test_fp32_matches_transformers(case, share, pack):
    folder, rows, logprobs, expected = case
    learner = learner_for(folder, share=share, pack=pack, sampling={"temperature": 0.8})
    update, found = gradient(learner, rows)
    assert (trained(update.logprobs) - logprobs).abs().max() < 5e-5
    assert (trained(learner.score(rows)) - logprobs).abs().max() < 5e-5
    for name in expected:
        # The floor is for the bias of the keys, where rotation leaves little gradient.
        assert (found[name] - expected[name]).norm() < 2e-5 * expected[name].norm() + 1e-5, name


@pytest.mark.parametrize("case", [WIDE], indirect=True)
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 2e-5), ("bf16", 0.05)])
def test_the_cpp_kernels_match_transformers(case, precision, bound, monkeypatch):
    monkeypatch.setattr(fusion, "choose", lambda *_: Unfused(compiles=True))
    for module in (linear, tree):  # Also where their instructions would be emulated.
        monkeypatch.setattr(module, "has_products", lambda _: True)
    for owner, other in ((attention, "_probabilities"), (delta, "_advance"), (weights, "_add")):
        monkeypatch.setattr(owner, other, lambda *_, **__: pytest.fail("torch's kernels ran"))
    folder, rows, logprobs, expected = case
    for pack in (48, 1024):
        learner = learner_for(folder, precision=precision, pack=pack, sampling={"temperature": 0.8})
        update, found = gradient(learner, rows)
        assert (trained(update.logprobs) - logprobs).abs().mean() < bound
        assert relative_error(found, expected) < bound
        if precision == "fp32":
            for name, right in expected.items():
                assert (found[name] - right).norm() < 2e-5 * right.norm() + 1e-5, name


@pytest.mark.parametrize("share", [True, False])
def test_bf16_is_near_transformers(case, share, monkeypatch):
    folder, rows, logprobs, expected = case
    if any(".experts." in name for name in expected):  # Rounding may change a router's choice.
        rows = with_random_routes([replace(row, route="rl") for row in rows])
        logprobs, expected, _ = followed(folder, rows, temperature=0.8)
    monkeypatch.setattr(weights, "_CPU_ROWS", 50)  # So that tiny layers too go in pieces.
    monkeypatch.setattr(weights, "_CPU_ADD_ELEMENTS", 700)
    learner = learner_for(
        folder, share=share, precision="bf16", pack=48, sampling={"temperature": 0.8}
    )
    update, found = gradient(learner, rows)
    assert 1e-4 < (trained(update.logprobs) - logprobs).abs().mean() < 0.03
    # Under autocast, transformers computes the delta rule's products in bf16 too.
    is_coarse = not share and any(name.endswith("A_log") for name in expected)
    assert relative_error(found, expected) < (0.1 if is_coarse else 0.05)


def test_small_blocks_and_chunks_and_recomputation_change_nothing(case, monkeypatch):
    folder, rows, _, expected = case
    monkeypatch.setattr(attention, "_BLOCK_NODES", 7)
    monkeypatch.setattr(attention, "_MOST_KEPT_KEYS", 30)
    monkeypatch.setattr(fusion, "_SMALLEST_RECOMPUTED", 1)
    monkeypatch.setattr(runs, "CHUNK", 16)
    monkeypatch.setattr(passes, "_LOGIT_ELEMENTS", 3000)
    monkeypatch.setattr(readout, "_CPU_ELEMENTS", 1000)
    _, found = gradient(learner_for(folder, pack=90, sampling={"temperature": 0.8}), rows)
    assert relative_error(found, expected) < 2e-5


@pytest.mark.parametrize("case", ["qwen3.5"], indirect=True)
def test_long_chunks_through_a_kernel_with_flas_signature_change_nothing(case, monkeypatch):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    def kernel(q, *others, **options):
        lengths.add(q.shape[1])
        return torch_chunk_gated_delta_rule(q, *others, **options)

    (folder, rows, _, expected), lengths = case, set()
    monkeypatch.setattr(recurrent, "delta_kernel", lambda device, dtype: kernel)
    monkeypatch.setattr(runs, "CHUNK", 4)
    monkeypatch.setattr(runs, "_LONGER_CHUNKS", (10, 30))
    _, found = gradient(learner_for(folder, pack=48, sampling={"temperature": 0.8}), rows)
    assert len(lengths) > 1
    assert relative_error(found, expected) < 2e-5


@pytest.mark.parametrize("case", ["qwen3.5 with experts"], indirect=True)
def test_adapters_on_every_kind_of_layer_learn_as_through_transformers(case):
    folder, rows, _, _ = case
    targets = ["q_proj", "v_proj", "in_proj_z", "in_proj_a", "out_proj", "shared_expert_gate"]
    found = []
    for share in (True, False):
        learner = learner_for(folder, share=share, pack=48, eps=1.0, lora={"targets": targets})
        learner.step(rows, divisor=1, lr=0.01)  # Until an adapter moves, half has no gradient.
        found.append(gradient(learner, rows)[1])
    assert all(each.any() for each in found[0].values())
    assert relative_error(*found) < 1e-4


@settings(max_examples=15)
@given(seed=st.integers(0, 10_000), pack=st.sampled_from([1, 20, 50, 130, 4096]))
def test_gradient_ignores_pack_size_row_order_and_trailing_tokens(tiny_model, seed, pack):
    rows = branching_rows(seed)
    plain, expected = gradient(learner_for(tiny_model, share=False), rows)
    rng = random.Random(seed)
    changed = [make_row([5, 6], [0, 0]), make_row([], [])]
    for row in rows:
        tail = rng.randrange(4)
        ids, mask = row.segment.token_ids + [2] * tail, row.segment.loss_mask + [0] * tail
        changed.append(make_row(ids, mask, row.advantages[0], route=row.route, weight=row.weight))
    rng.shuffle(changed)
    update, found = gradient(learner_for(tiny_model, pack=pack), changed)
    assert relative_error(found, expected) < 2e-5
    assert update.loss == pytest.approx(plain.loss, abs=1e-3)
    assert update.entropy_sum == pytest.approx(plain.entropy_sum, rel=1e-5)


def test_rows_that_share_a_node_keep_their_own_distributions(tiny_model):
    row = make_row([9, 8, 7, 6], [0, 0, 1, 1])
    rows = [
        make_row([9, 8, 7, 6], [0, 0, 1, 1], route="sft"),
        with_lists(row, kept_tokens=[None, None, [7, 1], [6, 5, 4]]),
        with_lists(row, kept_tokens=[None, None, [7, 1, 3], [6]]),
    ]
    logprobs, expected = plain_policy_gradient(plain_model(tiny_model), rows, temperature=0.5)
    learner = learner_for(tiny_model, sampling={"temperature": 0.5, "top_k": 3})
    update, found = gradient(learner, rows)
    assert (trained(update.logprobs) - logprobs).abs().max() < 2e-5
    assert relative_error(found, expected) < 2e-5


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), max_size=12), st.integers(1, 20)
)
def test_packs_hold_every_sequence_once_and_keep_to_the_budget(sequences, budget):
    rebuilt = [[] for _ in sequences]
    for pack in plan_packs(sequences, budget):
        assert len(pack.tokens) <= max(budget, *map(len, pack.paths.values()))
        for member, path in pack.paths.items():
            assert list(pack.positions[path] - len(rebuilt[member])) == list(range(len(path)))
            rebuilt[member] += list(pack.tokens[path])
    assert rebuilt == sequences


@pytest.mark.parametrize(("prompt", "replies", "trunks"), [(64, 8, 0), (64, 16, 1), (200, 8, 1)])
def test_a_prefix_is_repeated_where_that_costs_less_than_a_pack(prompt, replies, trunks):
    sequences = [[0] * prompt + [1 + number] * 191 for number in range(replies)]
    assert sum(pack.is_trunk for pack in plan_packs(sequences, 1024)) == trunks


def test_a_long_prefix_is_computed_once_across_packs():
    system = [0] * 60
    sequences = [
        [*system, *[group] * 120, *[sample] * 50]
        for group in (1, 2, 3)
        for sample in (4, 5, 6, 7, 7, 7)
    ]
    packs = list(plan_packs(sequences, 128))
    assert max(len(pack.tokens) for pack in packs) <= 128
    assert sum(len(pack.tokens) for pack in packs) == 60 + 3 * (120 + 4 * 50)
