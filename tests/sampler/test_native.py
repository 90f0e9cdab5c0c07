"""The C++ kernels for decoding on a CPU, against float64."""

import shutil

import pytest
import torch
from support.decoding import Unfused, engine_for, episodes, save_case
from support.sampling import gaps, reference_model
from support.stops import warnings

from rollbook.model import fusion
from rollbook.model.layers.protocol import AttentionShape
from rollbook.model.native import attention
from rollbook.model.native.build import build
from rollbook.model.native.product import Panels

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
# With 16 lanes, the code of AVX-512 runs on any processor.
BUILDS = [(torch.float32, {}), (torch.bfloat16, {"LANES": 16})]


def random(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def on_one_and_three_threads(work):
    before, found = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(work())
    torch.set_num_threads(before)
    assert torch.equal(*found)
    return found[0]


@pytest.mark.parametrize(("dtype", "lanes"), BUILDS)
def test_products_of_any_size(dtype, lanes):
    kernel = build("product", BF16=dtype == torch.bfloat16, **lanes)
    for outputs, depth in [(1, 2), (32, 64), (259, 70)]:
        weight = random(outputs, depth, dtype=dtype)
        wide, narrow = (Panels(kernel, weight, result) for result in (torch.float32, dtype))
        for rows in [*range(18), 97, 300]:
            inputs = random(rows, 2 * depth, dtype=dtype)[:, :depth]
            found = on_one_and_three_threads(lambda wide=wide, inputs=inputs: wide(inputs))
            expected = inputs.double() @ weight.double().T
            torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=0)
            assert torch.equal(narrow(inputs), found.to(dtype))


@pytest.mark.parametrize(("dtype", "lanes"), BUILDS)
@pytest.mark.parametrize(("heads", "group", "size"), [(2, 2, 32), (3, 3, 128)])
def test_attention_over_scattered_slots(dtype, lanes, heads, group, size, monkeypatch):
    monkeypatch.setattr(attention, "build", lambda name, **given: build(name, **given, **lanes))
    attend = attention.attention_kernel(AttentionShape(heads, group, size, dtype))
    positions = torch.tensor([0, 1, 7, 8, 15, 16, 63, 64, 65, 199])
    table = torch.randperm(2000, generator=torch.Generator().manual_seed(0)).view(10, 200).int()
    pool, states = (random(rows, 2 * heads, size, dtype=dtype) for rows in (2000, 10))
    pool[table[torch.arange(200) >= positions[:, None]]] = torch.nan  # Never to be read.
    queries = random(10, heads, group, size, dtype=dtype) * size**-0.5
    queries[-1] *= 64  # Scores far apart, whose peak moves from block to block.
    found = on_one_and_three_threads(lambda: attend(queries, states, pool, table, positions))
    for row, position in enumerate(positions):
        assert torch.equal(pool[table[row, position]], states[row])
        keys, values = pool[table[row, : position + 1]].double().transpose(0, 1).chunk(2)
        expected = (queries[row].double() @ keys.mT).softmax(-1) @ values
        rounding = 2**-8 if dtype == torch.bfloat16 else 0
        tolerance = 2e-4 if row == 9 else 1e-5
        torch.testing.assert_close(found[row].double(), expected, atol=tolerance, rtol=rounding)
    pool[table[-1, 100], 0, 0] = torch.nan  # Damaged weights must show in the logits.
    assert attend(queries, states, pool, table, positions)[-1, 0].isnan().all()


@pytest.mark.parametrize("compiler", ["g++", "false"])
def test_the_sampler_is_right_with_them_and_says_when_it_is_without(
    compiler, tmp_path, monkeypatch
):
    monkeypatch.setattr(fusion, "choose", lambda *_: Unfused(compiles=True))
    heads = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32)
    folder = save_case(tmp_path, "qwen3_5", **heads)
    if compiler == "false":
        monkeypatch.setenv("CXX", compiler)
        build.cache_clear()
    with warnings() as said:
        engine = engine_for(folder)
    build.cache_clear()
    assert any("attention.cpp gives way" in line for line in said) == (compiler == "false")
    assert gaps(reference_model(folder, torch.float64), episodes(engine)).max() < 1e-4
