"""Makes one pass over memory of a function's many, by the same means on a CPU and a GPU.

A fused function is plain torch. Its positional arguments are tensors with equally many rows, the
only size that may vary. Its keyword arguments are tensors of fixed shape, or constants. For the
backward pass it keeps its arguments alone, and is computed again.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from rollbook.model import compiling
from rollbook.progress import log
from rollbook.store.environment import note_kernels

_F = TypeVar("_F", bound=Callable[..., Any])
Keep = Callable[[tuple[Tensor, ...], tuple[Tensor, ...]], tuple[Tensor, ...]]
"""From a call's positional arguments and outputs, makes arguments that cost less to keep.

They must give the same gradient, and the same values of any output that is `remade`.
"""

# Below this many parameters, a run is over before compiling has paid for itself.
_SMALLEST_MODEL = 30_000_000
# Below this many elements, what autograd keeps costs less than computing it again.
_SMALLEST_RECOMPUTED = 1 << 15
# A GPU's kernels index with 32 bits, and a function's outputs may be larger than its arguments.
_MOST_ELEMENTS = 1 << 29
_TENSORS = (Tensor, torch.nn.Parameter)

may_compile = ContextVar("may_compile", default=True)
"""It is false in a rehearsal, and in a replay of a run that was made on eager kernels."""
_kernels: dict[Any, compiling.Kernel] = {}


@dataclass(frozen=True)
class Fuse:
    """Call it on a function to get the fused one."""

    compiles: bool

    def __call__(self, function: _F, keep: Keep | None = None) -> _F:
        return cast(_F, partial(self._call, function, keep))

    def _call(
        self, function: Callable[..., Any], keep: Keep | None, /, *rows: Tensor, **fixed: Any
    ) -> Any:
        size = max(map(Tensor.numel, rows))
        compiles = self.compiles and 0 < size < _MOST_ELEMENTS
        if not compiles and (size < _SMALLEST_RECOMPUTED or not torch.is_grad_enabled()):
            return function(*rows, **fixed)
        named = {name: fixed.pop(name) for name in list(fixed) if type(fixed[name]) in _TENSORS}
        call = _Call(function, len(rows), tuple(named), tuple(fixed.items()), compiles)
        tensors = (*rows, *named.values())
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            outputs = _Recomputed.apply(call, keep, *tensors)  # type: ignore[no-untyped-call]
        else:
            outputs = call.forward(tensors)
        return outputs[0] if len(outputs) == 1 else outputs


eager, compiled = Fuse(compiles=False), Fuse(compiles=True)


def choose(model: torch.nn.Module, device: torch.device) -> Fuse:
    """Return how this model runs on this machine. The stage's manifest records the answer."""
    fuse = eager
    size = sum(parameter.numel() for parameter in model.parameters())
    if size >= _SMALLEST_MODEL and may_compile.get():
        cause = compiling.obstacle(device)
        fuse = eager if cause else compiled
        _say(cause)
    note_kernels("compiled" if fuse.compiles else "eager")
    return fuse


@cache
def _say(obstacle: str | None) -> None:
    """Once, though a job's sampler and learner both choose."""
    if obstacle:
        log.warning("the model runs on eager kernels, which are slower, as %s", obstacle)
    else:
        log.info("the model runs on compiled kernels")


def zeros(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return zeros of this shape that take no memory."""
    return like.new_zeros((), dtype=dtype).expand_as(like)


def remade(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that gives the tensor later. A fused function's output is made again."""
    node: Any = tensor.grad_fn
    if not isinstance(getattr(node, "call", None), _Call):
        kept = tensor.detach()
        return lambda: kept
    number = tensor.output_nr
    return lambda: node.call.forward(node.saved_tensors)[number]


class _Call(NamedTuple):
    """A fused function as a function of tensors alone, of which the first `with_rows` have rows."""

    function: Callable[..., Any]
    with_rows: int
    names: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    compiles: bool

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._run(None, tensors) if self.compiles else self._outputs(*tensors)

    def backward(
        self, wanted: tuple[bool, ...], tensors: tuple[Tensor, ...], grads: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        run = self._run if self.compiles else self._gradients
        return run(wanted, (*tensors, *grads))

    def _outputs(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.names, tensors[self.with_rows :], strict=True))
        found = self.function(*tensors[: self.with_rows], **named, **dict(self.constants))
        return (found,) if isinstance(found, Tensor) else tuple(found)

    def _gradients(self, wanted: Any, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        pairs = zip(tensors, wanted, strict=False)
        inputs = [each.detach().requires_grad_(flag) for each, flag in pairs]
        with torch.enable_grad():
            outputs = self._outputs(*inputs)
        leaves = [each for each in inputs if each.requires_grad]
        return torch.autograd.grad(outputs, leaves, tensors[len(wanted) :])

    def _run(self, wanted: Any, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Run the compiled forward pass, or with `wanted` the backward pass."""
        fixed = range(self.with_rows, self.with_rows + len(self.names))
        given, arguments, rows = list(tensors), [], tensors[0].shape[0]
        for place, tensor in enumerate(tensors):
            shape, has_rows, is_uniform = tuple(tensor.shape), place not in fixed, False
            if has_rows and shape[0] != rows:
                raise ValueError(f"{self.function.__name__} got {rows} rows and {shape[0]}")
            if not tensor.is_contiguous() and not (is_uniform := not any(tensor.stride())):
                given[place] = tensor.contiguous()
            arguments.append((shape[has_rows:], tensor.dtype, has_rows, is_uniform))
        key = (self, wanted, tensors[0].device, torch.get_num_threads(), *arguments)
        if (kernel := _kernels.get(key)) is None:

            def traced(*flat: Tensor) -> tuple[Tensor, ...]:
                found = self._outputs(*flat) if wanted is None else self._gradients(wanted, flat)
                return tuple(each.contiguous() for each in found)

            kernel = _kernels[key] = compiling.compile_for(
                traced, [compiling.Argument(*each) for each in arguments], tensors[0].device
            )
        return tuple(kernel(given))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, keep: Keep | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.forward(tensors)
        ctx.call = call
        rows = (
            tensors[: call.with_rows] if keep is None else keep(tensors[: call.with_rows], outputs)
        )
        ctx.save_for_backward(*rows, *tensors[call.with_rows :])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        found = iter(ctx.call.backward(wanted, ctx.saved_tensors, grads))
        return None, None, *(next(found) if flag else None for flag in wanted)
