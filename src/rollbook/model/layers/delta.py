"""Qwen3.5's recurrent layer: a short convolution, the gated delta rule and a gated norm.

See "Gated Delta Networks" (Yang et al., arXiv:2412.06464). For each token, a head's matrix S
decays, takes the update β k (v − Sᵀk)ᵀ, and gives Sᵀq. The matrix and all sums are fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollbook.model import recurrent
from rollbook.model.layers.norm import rms
from rollbook.model.layers.protocol import Context, Parts, State
from rollbook.model.layers.runs import Runs, scan
from rollbook.model.native.delta import delta_kernel

_L2_EPS = 1e-6
# Decays below e to this power count as 0. Denormal numbers make a CPU's products crawl.
_LEAST_LOG_DECAY = -40.0


class _Sizes(NamedTuple):
    key_heads: int
    key_size: int
    heads: int
    value_size: int

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which go through the convolution."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


class GatedDeltaNet:
    def __init__(self, parts: Parts, name: str) -> None:
        self._input = parts.weights.linear(*(f"{name}.in_proj_{x}" for x in ("qkv", "z", "b", "a")))
        self.rule = DeltaRule(parts, name)
        self.output = parts.weights.linear(f"{name}.out_proj")

    def mix(self, layer: int, inputs: Tensor, _turns: Tensor, context: Context) -> Tensor:
        return context.recur(layer, self.rule, self._input(inputs))


class DeltaRule:
    """Its state is the convolution's last inputs, and each head's matrix."""

    def __init__(self, parts: Parts, name: str) -> None:
        config, vector = parts.config, parts.weights.vector
        self._sizes = _Sizes(
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            config.linear_num_value_heads,
            config.linear_value_head_dim,
        )
        self._taps = vector(f"{name}.conv1d.weight")
        self._fixed = {
            "sizes": self._sizes,
            "log_rate": vector(f"{name}.A_log"),
            "step_bias": vector(f"{name}.dt_bias"),
            "norm": vector(f"{name}.norm.weight"),
            "eps": config.rms_norm_eps,
        }
        self._dtype = parts.dtype
        self._step, self._advance = parts.fuse(_step), parts.fuse(_advance)
        self._before, self._after = parts.fuse(_before_kernel), parts.fuse(_finish)
        self._kernel = recurrent.delta_kernel(self._taps.device, parts.dtype)
        self.long_chunks = self._kernel is not None
        self._native = None
        if parts.fuse.compiles and self._taps.is_cpu:
            _, key_size, heads, value_size = self._sizes
            self._kernel = self._native = delta_kernel(heads, key_size, value_size, parts.dtype)

    def new_state(self, rows: int) -> State:
        sizes, (channels, _, width) = self._sizes, self._taps.shape
        return (
            self._taps.new_zeros(rows, width - 1, channels, dtype=self._dtype),
            self._taps.new_zeros(rows, sizes.heads, sizes.key_size, sizes.value_size),
        )

    def step(self, inputs: Tensor, state: State) -> Tensor:
        if self._native is None:
            return self._step(inputs, *state, **self._arguments())
        (history, matrix), fixed = state, self._arguments()
        finishing = {name: fixed.pop(name) for name in ("norm", "eps")}
        lengths = inputs.new_ones(len(inputs), dtype=torch.int64)
        *terms, gate, latest = self._before(inputs[:, None], lengths, history, **fixed)
        history.copy_(latest)
        read, _ = self._native.forward([*(each.contiguous() for each in terms), matrix], matrix)
        return self._after(read, gate, **finishing)[:, 0]

    def scan(self, inputs: Tensor, runs: Runs, given: State) -> tuple[Tensor, State]:
        advance = self._advance if self._kernel is None else partial(self._by_kernel, self._kernel)
        return scan(partial(advance, **self._arguments()), inputs, runs, given)

    def _by_kernel(
        self, kernel: Callable[..., Any], *rows: Tensor, norm: Tensor, eps: float, **fixed: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Do as `_advance` does, with a kernel for the delta rule: fla's, or on a CPU ours."""
        *qkv, beta, log_decay, gate, history = self._before(*rows[:-1], **fixed)
        read, matrix = kernel(
            *qkv, g=log_decay, beta=beta, initial_state=rows[-1], output_final_state=True
        )
        return self._after(read, gate, norm=norm, eps=eps), history, matrix

    def _arguments(self) -> dict[str, Any]:
        return self._fixed | {"taps": self._taps[:, 0].T.contiguous()}


def _step(
    inputs: Tensor, history: Tensor, matrix: Tensor, *, norm: Tensor, eps: float, **fixed: Any
) -> Tensor:
    """Take one token for each row, and change the state in place."""
    window, q, k, v, gate, beta, log_decay = _prepare(inputs[:, None], history, **fixed)
    decay = log_decay.exp()[..., None]
    by_query, by_key = (torch.cat([q, k], dim=2) @ matrix * decay).chunk(2, dim=2)
    update = (v - by_key) * beta[..., None]
    matrix.mul_(decay).addcmul_(k.mT, update)
    history.copy_(window[:, 1:])
    read = by_query + (q * k).sum(-1, keepdim=True) * update
    return _finish(read.transpose(1, 2), gate, norm=norm, eps=eps)[:, 0]


def _advance(
    inputs: Tensor,
    lengths: Tensor,
    history: Tensor,
    matrix: Tensor,
    *,
    norm: Tensor,
    eps: float,
    **fixed: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a chunk for each row, [rows, tokens, features], by the paper's chunkwise form."""
    window, q, k, v, gate, beta, log_decay = _prepare(inputs, history, **fixed)
    beta, log_decay, history = _unpadded(lengths, window, beta, log_decay)
    steps = torch.arange(inputs.shape[1], device=inputs.device)
    # Each span is summed by itself: the difference of two long sums would lose its digits.
    up_to = steps[:, None] >= steps
    spans = log_decay[..., None, :] * up_to
    between = _decay(spans @ (steps[:, None] > steps).float()) * up_to
    so_far = _decay(spans.sum(-1, keepdim=True))
    both = torch.cat([q, k], dim=2)
    scores, overlaps = (both @ k.mT).chunk(2, dim=2)
    by_query, by_key = (both @ matrix).chunk(2, dim=2)
    # Each update depends on those before it. Their decays factor out of that system's inverse.
    identity = (steps[:, None] == steps).float()
    inverse = torch.linalg.solve_triangular(
        overlaps * beta[..., None], identity, upper=False, unitriangular=True
    )
    updates = (inverse * between * beta[..., None, :]) @ (v - so_far * by_key)
    read = so_far * by_query + (scores * between) @ updates
    matrix = matrix * so_far[..., -1:, :] + (k * between[..., -1, :, None]).mT @ updates
    return _finish(read.transpose(1, 2), gate, norm=norm, eps=eps), history, matrix


def _before_kernel(
    inputs: Tensor, lengths: Tensor, history: Tensor, **fixed: Any
) -> tuple[Tensor, ...]:
    window, q, k, v, gate, beta, log_decay = _prepare(inputs, history, **fixed)
    beta, log_decay, history = _unpadded(lengths, window, beta, log_decay)
    unscaled = q * q.shape[-1] ** 0.5  # The kernel scales them.
    terms = (each.transpose(1, 2).to(inputs.dtype) for each in (unscaled, k, v, beta))
    return *terms, log_decay.mT, gate.clone(), history


def _unpadded(
    lengths: Tensor, window: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return β and a decay under which padding changes nothing, and the last real inputs."""
    places, count = torch.arange(window.shape[1], device=window.device), beta.shape[-1]
    is_real = places[:count] < lengths[:, None, None]
    newest = lengths[:, None, None] + places[:-count, None] == places
    return beta * is_real, log_decay * is_real, newest.to(window.dtype) @ window


def _prepare(
    inputs: Tensor,
    history: Tensor,
    *,
    sizes: _Sizes,
    taps: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
) -> tuple[Tensor, ...]:
    """Return the convolution's window, and the rule's terms as [rows, heads, tokens, ...]."""
    key_heads, key_size, heads, value_size = sizes
    widths = [sizes.channels, heads * value_size, heads, heads]
    qkv, gate, beta, step = torch.split(inputs, widths, dim=-1)
    window, count = torch.cat([history, qkv], dim=1), inputs.shape[1]
    total = window[:, :count] * taps[0]
    for shift in range(1, len(taps)):
        total = total + window[:, shift : shift + count] * taps[shift]
    qk, v = torch.split(functional.silu(total), [2 * key_heads * key_size, widths[1]], dim=-1)
    qk, v = torch.unflatten(qk, -1, (-1, key_size)), torch.unflatten(v, -1, (heads, -1))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + _L2_EPS)
    q, k = qk.transpose(1, 2).repeat_interleave(heads // key_heads, dim=1).chunk(2, dim=1)
    log_decay = -log_rate.exp() * functional.softplus(step + step_bias)
    beta = beta.float().sigmoid()
    return window, q * key_size**-0.5, k, v.transpose(1, 2), gate, beta.mT, log_decay.mT


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(min=_LEAST_LOG_DECAY).exp() * (logarithm > _LEAST_LOG_DECAY)


def _finish(read: Tensor, gate: Tensor, *, norm: Tensor, eps: float) -> Tensor:
    normed = rms(read, norm, eps).flatten(2)
    return (normed * functional.silu(gate.float())).to(gate.dtype)
