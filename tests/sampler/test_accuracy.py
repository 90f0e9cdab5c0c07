"""The embedded sampler's log-probs against a plain transformers forward pass."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.decoding import Unfused
from support.models import REAL_MODEL, save_tiny_model
from support.sampling import (
    gaps,
    grouped_prompts,
    play,
    reference_model,
    request,
    run,
    sampler_for,
    wave,
)
from torch import no_grad, randn_like
from transformers import AutoTokenizer

from rollbook.config.model import ModelConfig
from rollbook.model import fusion
from rollbook.model.identity import model_folder
from rollbook.model.loading import can_share_prefixes
from rollbook.sampler.embedded import plain
from rollbook.sampler.embedded.limits import Limits

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
ARCHITECTURES = {
    "llama": (True, "llama", {}),
    "llama tied, biased": (
        True,
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3 rope": (True, "llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 4}),
    "qwen2": (True, "qwen2", {"num_key_value_heads": 1}),
    "qwen3 yarn": (True, "qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "sliding window": (
        False,
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "gelu": (False, "llama", {"hidden_act": "gelu"}),
    "gpt2": (False, "gpt2", {}),
    "experts": (False, "qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 8, "head_dim": 8}),
    "recurrent": (True, "qwen3_5_text", RECURRENT),
    "recurrent, plain": (True, "qwen3_5_text", RECURRENT),
}
SOME_STOPS = range(0, 259, 6)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logprobs_match_transformers_over_turns(name, tmp_path):
    shares, model_type, settings = ARCHITECTURES[name]
    model = reference_model(save_tiny_model(tmp_path / "first", model_type, **settings))
    with no_grad():  # Biases start at 0 and norms at 1, where a misplaced one would not show.
        for vector in (p for p in model.parameters() if p.dim() == 1):
            vector += 0.2 * randn_like(vector)
    model.save_pretrained(tmp_path / "model")
    assert can_share_prefixes(model.config) == shares

    prompts = grouped_prompts(2, 3)
    sampler = sampler_for(tmp_path / "model", share=name != "recurrent, plain")
    episodes = play(sampler, prompts, lambda i: 1 + i % 3, stop=SOME_STOPS)
    assert gaps(model, run(episodes)).max() < 1e-4


def test_a_head_that_is_stored_apart_is_used_though_the_config_ties_it(tmp_path):
    model = reference_model(save_tiny_model(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert gaps(model, run(play(sampler_for(tmp_path), [[5, 6]], lambda i: 1))).max() < 1e-4


@pytest.fixture(scope="module")
def sampler(tiny_model):
    return sampler_for(tiny_model)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return reference_model(tiny_model)


def test_rows_that_part_end_and_outgrow_their_room_stay_right(sampler, reference):
    prompts = grouped_prompts(4, 4, common=140, own=150)
    settings = {"temperature": 0.25, "max_tokens": 70, "stop": range(0, 259, 25)}
    pairs = run(play(sampler, prompts, lambda i: 2, **settings))
    assert max(len(answer.token_ids) for _, answer in pairs) > 40
    assert gaps(reference, pairs).max() < 2e-4


def test_a_plain_wave_in_several_batches_stays_right(tiny_model, reference, monkeypatch):
    monkeypatch.setattr(plain, "ON_CPU", Limits(rows=2, tokens=1000))
    sampler = sampler_for(tiny_model, share=False)
    pairs = run(play(sampler, grouped_prompts(3, 3), temperature=0.3, stop=SOME_STOPS))
    assert gaps(reference, pairs).max() < 1e-4


CONTEXT = st.lists(st.integers(3, 4), min_size=1, max_size=6)


@given(st.lists(st.lists(CONTEXT, min_size=3, max_size=3), min_size=1, max_size=3))
def test_contexts_may_overlap_or_be_rewritten_in_any_way(sampler, reference, waves):
    async def scenario():
        sampler.enrol("abc")
        pairs = []
        for contexts in waves:
            asked = [request(c, n, max_tokens=len(c)) for c, n in zip(contexts, "abc", strict=True)]
            pairs += zip(asked, await asyncio.gather(*map(sampler.generate, asked)), strict=True)
        for name in "abc":
            sampler.release(name)
        return pairs

    assert gaps(reference, run(scenario())).max() < 1e-4


@pytest.mark.parametrize("packed", [True, False])
def test_bf16_stays_within_its_bound(tiny_model, reference, monkeypatch, packed):
    if packed:
        monkeypatch.setattr("rollbook.model.inference._SMALLEST_PACKED", 0)
    sampler = sampler_for(tiny_model, precision="bf16")
    found = gaps(reference, run(play(sampler, grouped_prompts(2, 3), stop=SOME_STOPS)))
    assert 1e-4 < found.mean() < sampler.gap_bound / 4


def test_fp32_is_right_with_weights_packed_for_onednn(tiny_model, reference, monkeypatch):
    monkeypatch.setattr("rollbook.model.inference._SMALLEST_PACKED", 0)
    pairs = run(play(sampler_for(tiny_model), grouped_prompts(2, 3), stop=SOME_STOPS))
    assert gaps(reference, pairs).max() < 1e-4


def test_bf16_survives_large_key_biases(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    model = reference_model(save_tiny_model(tmp_path / "first", "qwen2", rope_parameters=rope))
    with no_grad():  # In the slowest rotations, where they shift all of a query's scores alike.
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[3::4] = 100
            layer.self_attn.q_proj.bias[3::4] = 10
    model.save_pretrained(tmp_path / "model")
    sampler = sampler_for(tmp_path / "model", precision="bf16")
    found = gaps(model, run(play(sampler, grouped_prompts(2, 3), stop=SOME_STOPS)))
    assert found.mean() < sampler.gap_bound / 4


def test_the_real_model_in_bf16(monkeypatch):
    monkeypatch.setattr(fusion, "choose", lambda *_: Unfused(compiles=True))
    revision = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    folder = model_folder(ModelConfig(name=REAL_MODEL, revision=revision))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    sampler = sampler_for(folder, precision="bf16")

    [greedy] = run(wave(sampler, request(prompt, temperature=0, max_tokens=12, stop=[2])))
    assert "Paris" in tokenizer.decode(greedy.token_ids)
    pairs = run(play(sampler, [prompt] * 3, lambda i: 2, max_tokens=16, stop=[2]))
    assert gaps(reference_model(folder), pairs).mean() < sampler.gap_bound / 3
