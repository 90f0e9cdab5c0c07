"""The learner's weights. Each reads fp32 master weights and adds to their fp32 `grad`.

Autograd sees only a product's input. A weight's gradient goes straight into its sum.
"""

from typing import Any

import torch
from torch import Tensor

from rollbook.model.fusion import Fuse, remade
from rollbook.model.layers.experts import expert_rows, grouped_product, has_grouped_kernel
from rollbook.model.native.linear import linear_kernel

# Adding bf16 to fp32 on a CPU makes an fp32 copy first. In pieces of this size it stays in cache.
_CPU_ADD_ELEMENTS = 1 << 18
# The output layer's gradient, made whole, would land on fresh pages and take twice as long.
_CPU_ROWS = 2048


def merged_weight(linear: Any) -> Tensor:
    """Return a linear layer's weight, with peft's adapter added if it has one."""
    weight: Tensor = linear.weight.detach()
    for name in getattr(linear, "lora_A", ()):
        weight = weight + linear.get_delta_weight(name).detach()
    return weight


class MasterWeights:
    """The weights of a transformers model, as layers ask for them."""

    def __init__(self, model: Any, dtype: torch.dtype, fuse: Fuse) -> None:
        self._model, self._dtype, self._fuse = model, dtype, fuse
        self.products: list[Projection | ExpertProjection] = []

    def linear(self, *modules: str, bias_dtype: torch.dtype | None = None) -> "Projection":
        linears = [self._model.get_submodule(name) for name in modules]
        self.products.append(found := Projection(linears, self._dtype, self._fuse, bias_dtype))
        return found

    def vector(self, name: str) -> Tensor:
        weight: Tensor = self._model.get_parameter(name)
        return weight

    def grouped(self, name: str) -> "ExpertProjection":
        self.products.append(found := ExpertProjection(self.vector(name), self._dtype, self._fuse))
        return found


class Projection:
    """Linear layers on one input, as one matrix in the precision of the arithmetic.

    With a `bias_dtype`, the bias is added in it, and the output and its gradient come in it.
    """

    def __init__(
        self, linears: list[Any], dtype: torch.dtype, fuse: Fuse, bias_dtype: torch.dtype | None
    ) -> None:
        weights = [merged_weight(linear).to(dtype) for linear in linears]
        self.weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self._fuse, self._bias = fuse, None
        fits = fuse.compiles and self.weight.is_cpu and not any(n % 2 for n in self.weight.shape)
        self._kernel = linear_kernel(dtype) if fits else None
        if getattr(linears[0], "bias", None) is not None:
            biases = [linear.bias.detach() for linear in linears]
            self._bias = torch.cat(biases).to(bias_dtype or dtype)
        # Frozen layers are not held on to, so a reference model's master weights can be freed.
        self._trained = []
        offset = 0
        for linear, weight in zip(linears, weights, strict=True):
            rows = slice(offset, offset := offset + len(weight))
            if len(weights) > 1 and weight.data_ptr() == linear.weight.data_ptr():
                linear.weight.data = self.weight[rows]  # In fp32, joining then costs no memory.
            if any(parameter.requires_grad for parameter in linear.parameters()):
                self._trained.append((rows, linear))

    def refresh(self) -> None:
        """Follow the master weights."""
        for rows, linear in self._trained:
            self.weight[rows] = merged_weight(linear)
            if self._bias is not None:
                self._bias[rows] = linear.bias

    def __call__(self, inputs: Tensor) -> Tensor:
        return _applied(self, inputs)

    def forward(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        if self._kernel and self._bias is None:
            out = inputs.new_empty(len(inputs), len(self.weight)) if out is None else out
            return self._kernel.product(inputs.contiguous(), self.weight, out, transposed=True)
        if self._bias is None:
            return torch.mm(inputs, self.weight.T, out=out)
        if self._bias.dtype != self.weight.dtype:
            return torch.add(inputs @ self.weight.T, self._bias, out=out)
        return torch.addmm(self._bias, inputs, self.weight.T, out=out)

    def backward(self, inputs: Tensor, grad: Tensor) -> Tensor:
        rounded = grad.to(self.weight.dtype).contiguous()
        totals = []
        for rows, linear in self._trained:
            if self._bias is not None and linear.bias.requires_grad:
                linear.bias.grad += grad[:, rows].sum(0, dtype=torch.float32)
            if linear.weight.requires_grad:
                totals.append((rows, linear.weight.grad))
            else:
                _accumulate_adapter(linear, inputs, rounded[:, rows])
        if totals:
            self._accumulate(totals, inputs, rounded)
        if self._kernel:
            out = rounded.new_empty(inputs.shape)
            return self._kernel.product(rounded, self.weight, out, transposed=False)
        return rounded @ self.weight

    def _accumulate(self, totals: list[tuple[slice, Tensor]], inputs: Tensor, grad: Tensor) -> None:
        if self._kernel:
            for rows, total in totals:
                self._kernel.add_outer_products(grad[:, rows], inputs.contiguous(), total)
        elif grad.dtype == torch.float32:
            for rows, total in totals:
                total.addmm_(grad[:, rows].T, inputs)
        elif grad.is_cpu and len(totals) == 1:
            rows, total = totals[0]
            pieces = torch.split(total, _CPU_ROWS), torch.split(grad[:, rows], _CPU_ROWS, 1)
            for piece, columns in zip(*pieces, strict=True):
                _add(piece, columns.contiguous().T @ inputs, self._fuse)
        else:
            product = grad.T @ inputs
            for rows, total in totals:
                _add(total, product[rows], self._fuse)


class ExpertProjection:
    """One matrix for each expert."""

    def __init__(self, master: Tensor, dtype: torch.dtype, fuse: Fuse) -> None:
        self.weight = master.detach().to(dtype)
        self._master = master if master.requires_grad else None
        self._fuse = fuse

    def refresh(self) -> None:
        if self._master is not None:
            self.weight.copy_(self._master.detach())

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        return _applied(self, inputs, ends)

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(inputs, ends, self.weight)

    def backward(self, inputs: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
        grad = grad.contiguous()
        if self._master is not None and (total := self._master.grad) is not None and len(grad):
            if not total.is_cpu and has_grouped_kernel(self.weight):
                total.add_(torch._grouped_mm(grad.T, inputs, ends))
            else:
                for rows, own in zip(expert_rows(ends), total, strict=True):
                    if rows.stop > rows.start:
                        _add(own, grad[rows].T @ inputs[rows], self._fuse)
        return grouped_product(grad, ends, self.weight.mT)


def _applied(product: Any, inputs: Tensor, *others: Tensor) -> Tensor:
    output: Tensor
    if inputs.requires_grad:
        output = _Product.apply(product, remade(inputs), others, inputs)  # type: ignore[no-untyped-call]
    else:
        output = product.forward(inputs, *others)
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Any, again: Any, others: Any, inputs: Tensor) -> Any:
        ctx.kept = product, again, others
        return product.forward(inputs, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        product, again, others = ctx.kept
        del ctx.kept
        return None, None, None, product.backward(again(), grad, *others)


def _add(total: Tensor, product: Tensor, fuse: Fuse) -> None:
    total, product = total.view(-1), product.view(-1)
    if not total.is_cpu or total.dtype == product.dtype:
        total.add_(product)
    elif fuse.compiles:
        fuse(_add_into)(total, product)
    else:
        for first in range(0, len(total), _CPU_ADD_ELEMENTS):
            piece = slice(first, first + _CPU_ADD_ELEMENTS)
            total[piece].add_(product[piece])


def _add_into(total: Tensor, product: Tensor) -> tuple[()]:
    total.add_(product)
    return ()


def _accumulate_adapter(linear: Any, inputs: Tensor, grad: Tensor) -> None:
    for name, scale in linear.scaling.items():
        down, up = linear.lora_A[name].weight, linear.lora_B[name].weight
        down.grad.add_((grad @ up.to(grad.dtype)).T @ inputs, alpha=scale)
        up.grad.add_(grad.T @ (inputs @ down.to(grad.dtype).T), alpha=scale)
