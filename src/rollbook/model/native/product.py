"""Products with a weight that is laid out for `product.cpp`."""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional

from rollbook.model.native.build import build, has_products


def product_kernel(dtype: torch.dtype) -> ctypes.CDLL | None:
    return build("product", BF16=dtype == torch.bfloat16) if has_products(dtype) else None


class Panels:
    """A copy of a weight, [outputs, inputs], whose rows fill whole words of four bytes."""

    def __init__(self, kernel: ctypes.CDLL, weight: Tensor, result: torch.dtype) -> None:
        self._multiply, width = kernel.multiply, kernel.panel_width()
        self._multiply.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int] * 5
        self._outputs, self._result = len(weight), result
        self._takes = (weight.shape[1:], weight.dtype)
        words = weight.contiguous().view(torch.int32)
        if spare := -len(words) % width:
            words = functional.pad(words, (0, 0, 0, spare))
        by_panel = words.view(-1, width, words.shape[1]).mT
        self._panels = by_panel.clone(memory_format=torch.contiguous_format)
        self._padded = len(words)

    def __call__(self, inputs: Tensor) -> Tensor:
        shape, inputs = inputs.shape, inputs.contiguous()
        assert (shape[1:], inputs.dtype) == self._takes
        output = torch.empty(shape[0], self._padded, dtype=self._result)
        panels, depth, _ = self._panels.shape
        self._multiply(
            *(inputs.data_ptr(), self._panels.data_ptr(), output.data_ptr()),
            *(shape[0], depth, panels, self._result == torch.bfloat16, torch.get_num_threads()),
        )
        return output if self._padded == self._outputs else output[:, : self._outputs].contiguous()
