"""The C++ kernels that learn on a CPU, forward and backward, against float64."""

import shutil

import pytest
import torch

from rollbook.model.layers.protocol import AttentionShape
from rollbook.model.native.build import build
from rollbook.model.native.delta import delta_kernel
from rollbook.model.native.linear import LinearKernel
from rollbook.model.native.tree import Keys, TreeKernel

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
BOUNDS = {torch.float32: 2e-6, torch.bfloat16: 4e-3}


def assert_near(found, expected, bound):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.double() - theirs).norm() <= bound * theirs.norm()


@pytest.mark.parametrize(
    ("dtype", "heads", "group", "size", "lanes"),
    [
        (torch.float32, 2, 3, 32, {}),
        (torch.bfloat16, 3, 2, 64, {}),
        (torch.bfloat16, 1, 4, 96, {"LANES": 8}),
    ],
)
def test_attention_over_a_tree(dtype, heads, group, size, lanes, monkeypatch):
    torch.manual_seed(0)
    library = build("tree", HEADS=heads, GROUP=group, SIZE=size, BF16=dtype.itemsize == 2, **lanes)
    kernel = TreeKernel(library, AttentionShape(heads, group, size, dtype))
    for trunk, branches in [(0, [1]), (3, [2, 1]), (131, [70, 1, 5, 129])]:
        sizes = torch.tensor(branches)
        tokens, count = sum(branches), trunk + sum(branches)
        ends = torch.cat([torch.full((trunk,), tokens), sizes.cumsum(0).repeat_interleave(sizes)])
        slots, firsts = torch.randperm(2 * count)[:count], torch.arange(count) - trunk
        pool = torch.full((2 * count, 2 * heads, size), torch.nan, dtype=dtype)  # Never read.
        pool[slots] = torch.randn(count, 2 * heads, size).to(dtype)
        queries, grad = (torch.randn(2, tokens, heads, group, size) * size**-0.5).to(dtype)
        queries[-1] *= 8  # Its peak moves from chunk to chunk.

        asked, states = (each.double().requires_grad_() for each in (queries, pool[slots]))
        scores = torch.einsum("thgd,khd->hgtk", asked, states[:, :heads])
        token = torch.arange(tokens)[:, None]
        weights = scores.masked_fill((token < firsts) | (token >= ends), -torch.inf).softmax(-1)
        output = torch.einsum("hgtk,khd->thgd", weights, states[:, heads:])
        of_queries, of_states = torch.autograd.grad(output, (asked, states), grad.double())

        for threads in (1, 2, 5):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            keys = Keys(slots.int(), firsts.int(), ends.int())
            found, backward = kernel(queries, pool, keys)
            grads = backward(grad)
            assert all(map(torch.equal, grads, backward(grad)))
            assert_near([found, grads[1].transpose(0, 1)], [output, of_states], 2 * BOUNDS[dtype])
            # A query with one key has a gradient of 0, so the bound is absolute.
            assert (grads[0] - of_queries).norm() < 8 * BOUNDS[dtype] * grad.float().norm()
    pool[slots[5], 0, 0] = torch.nan  # Damaged weights must show.
    assert kernel(queries, pool, keys)[0][:, 0].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "lanes"), [(torch.float32, {"LANES": 8}), (torch.bfloat16, {"LANES": 16})]
)
def test_a_linear_layers_products_of_any_size(dtype, lanes, monkeypatch):
    torch.manual_seed(0)
    kernel = LinearKernel(build("linear", BF16=dtype.itemsize == 2, DEPTH=4096, **lanes), dtype)

    def within(*shape, dtype=dtype):
        """A matrix with NaN all around it."""
        whole = torch.full((shape[0] + 2, shape[1] + 4), torch.nan, dtype=dtype)
        return whole[1:-1, 2:-2].copy_(torch.randn(shape))

    sizes = [
        (0, 2, 2),
        (1, 2, 2),
        (7, 34, 64),
        (67, 70, 258),
        (4099, 6, 34),
        (9, 4130, 4),
        (3, 2, 4098),
    ]
    for rows, inputs, outputs in sizes:
        x, weight, grad = within(rows, inputs), within(outputs, inputs), within(rows, outputs)
        start, found = torch.randn(outputs, inputs), []
        for threads in (1, 3):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            total = within(outputs, inputs, dtype=torch.float32).copy_(start)
            kernel.add_outer_products(grad, x, total)
            forward = kernel.product(x, weight, within(rows, outputs), transposed=True)
            backward = kernel.product(grad, weight, within(rows, inputs), transposed=False)
            found.append([forward, backward, total])
        assert all(map(torch.equal, *found))
        assert all(
            each._base.numel() - each._base.isnan().sum() == each.numel() for each in found[0]
        )
        x, weight, grad = x.double(), weight.double(), grad.double()
        assert_near([forward, backward], [x @ weight.T, grad @ weight], BOUNDS[dtype])
        assert_near([total], [start + grad.T @ x], BOUNDS[torch.float32])


def token_by_token(queries, keys, values, beta, log_decay, matrix):
    reads = []
    for t in range(queries.shape[1]):
        q, k, v = (each[:, t, :, None] for each in (queries, keys, values))
        matrix = matrix * log_decay[:, t, :, None, None].exp()
        matrix = matrix + k.mT @ (beta[:, t, :, None, None] * (v - k @ matrix))
        reads.append((q @ matrix)[:, :, 0] * q.shape[-1] ** -0.5)
    return torch.stack(reads, dim=1), matrix


@pytest.mark.parametrize(
    ("dtype", "keys", "values"), [(torch.float32, 32, 96), (torch.bfloat16, 128, 64)]
)
def test_the_delta_rule(dtype, keys, values):
    torch.manual_seed(0)
    kernel = delta_kernel(3, keys, values, dtype)
    for tokens in (1, 64):
        q, k = torch.nn.functional.normalize(torch.randn(2, 2, tokens, 3, keys), dim=-1).to(dtype)
        v, grad = torch.randn(2, 2, tokens, 3, values).to(dtype)
        beta = torch.rand(2, tokens, 3).to(dtype)
        log_decay = -torch.rand(2, tokens, 3) * torch.tensor([0.01, 1, 60]) - torch.tensor(
            [0, 0, 8]
        )
        matrix, later = torch.randn(2, 2, 3, keys, values) / keys**0.5
        given = [each.clone().requires_grad_() for each in (q, k, v, beta, log_decay, matrix)]
        wide = [each.detach().double().requires_grad_() for each in given]
        found = kernel(*given[:3], beta=given[3], g=given[4], initial_state=given[5])
        expected = token_by_token(*wide)
        assert_near(found, expected, BOUNDS[dtype])
        ours = torch.autograd.grad(found, given, (grad, later))
        right = torch.autograd.grad(expected, wide, (grad.double(), later.double()))
        assert_near(ours, right, 2 * BOUNDS[dtype])
        # Also of the head that forgets nearly all at each token, where it is tiny.
        assert_near(ours[4].unbind(2), right[4].unbind(2), 1e-5)
        read, _ = kernel.forward([q, k, v, beta, log_decay, matrix], matrix)  # As a decoding step.
        assert torch.equal(read, found[0])
        assert torch.equal(matrix, found[1])


def test_a_build_is_kept_for_its_own_constants_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    widths, files = [], []
    for lanes in (4, 8, 4):
        widths.append(build.__wrapped__("product", BF16=False, LANES=lanes).panel_width())
        files.append({(path, path.stat().st_ino) for path in tmp_path.rglob("*.so")})
    assert widths == [8, 16, 8]
    assert files[0] < files[1] == files[2]
