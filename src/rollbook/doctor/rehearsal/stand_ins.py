"""What a rehearsal replaces: the checkpoint, the other ranks, and the GPU. It is never undone."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import swap_tensors
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM

from rollbook.doctor.rehearsal.meter import Meter
from rollbook.doctor.rehearsal.outcome import Request
from rollbook.doctor.rehearsal.recurrence import shortened
from rollbook.model.fusion import may_compile
from rollbook.model.loading import load_config, load_outline

# These run on a GPU alone. Without them each learner takes its path through plain torch.
_GPU_LIBRARIES = ("transformer_engine", "apex", "fla", "causal_conv1d")


class HostCopy:
    """Counts what a learner parks."""

    total = 0

    def __init__(self, size: int) -> None:
        HostCopy.total += size

    def copy_(self, _: UntypedStorage) -> None:
        pass


def _replace(name: str, value: Any) -> None:
    patch(name, value).start()


def install(request: Request, meter: Meter, rank: int) -> None:
    sys.modules.update(dict.fromkeys(_GPU_LIBRARIES))  # type: ignore[arg-type]
    may_compile.set(False)  # A compiled kernel would read memory that fake tensors do not have.
    resize = UntypedStorage.resize_

    def resize_and_note(storage: UntypedStorage, size: int) -> UntypedStorage:
        resize(storage, size)
        meter.note(storage)
        return storage

    patch.object(UntypedStorage, "resize_", resize_and_note).start()
    patch.object(FakeTensor, "tolist", lambda self: _nested_zeros(self.shape)).start()
    _replace("torch.utils.swap_tensors", _swap_and_keep_marks)
    # It would refuse fake tensors that their own mode refers to.
    _replace("torch.utils.weakref", SimpleNamespace(getweakrefs=lambda _: ()))
    # It is by this that the learners choose how many logits to hold at once.
    patch.object(FakeTensor, "is_cpu", not request.on_gpu).start()
    _replace("rollbook.learner.offload.UntypedStorage", HostCopy)

    kind = request.learner.kind
    if kind == "megatron":
        _megatron(request, meter)
    else:
        _transformers(request, meter)
    if kind != "torch":
        ranks, new_group = request.learner.ranks, dist.new_group
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        _replace("torch.distributed.broadcast_object_list", lambda *_, **__: None)
        _replace("torch.distributed.new_group", lambda ranks=None, **_: new_group(ranks))


def _swap_and_keep_marks(old: Tensor, new: Tensor) -> None:
    """`Module.to` swaps fake parameters, which would lose Megatron's marks, as of an expert."""
    swap_tensors(old, new)  # type: ignore[no-untyped-call]
    if type(old) is type(new):
        old.__dict__ = new.__dict__ | old.__dict__


def _nested_zeros(shape: tuple[int, ...]) -> Any:
    return [_nested_zeros(shape[1:])] * shape[0] if shape else 0.0


def _transformers(request: Request, meter: Meter) -> None:
    module: Any = sys.modules[type(load_outline(request.folder)).__module__]
    if kernel := getattr(module, "torch_chunk_gated_delta_rule", None):
        module.torch_chunk_gated_delta_rule = shortened(kernel, meter)
    stored = torch.bfloat16 if request.stored_in_bf16 else torch.float32

    class Stored:
        def __init__(self, _: Path, outline: Any) -> None:
            self._shapes = {name: each.shape for name, each in outline.named_parameters()}
            self.in_bf16 = self._shapes.keys() if request.stored_in_bf16 else ()

        def tensors(self) -> Iterator[tuple[str, Tensor]]:
            return ((name, torch.empty(size, dtype=stored)) for name, size in self._shapes.items())

    def load_model(folder: Path, *, dtype: torch.dtype, **_: Any) -> Any:
        return AutoModelForCausalLM.from_config(load_config(folder), dtype=dtype).eval()

    _replace("rollbook.learner.fsdp.build.StoredModel", Stored)
    _replace("rollbook.learner.factory.load_model", load_model)


def _megatron(request: Request, meter: Meter) -> None:
    from rollbook.learner.megatron import batches, on_cpu

    on_cpu.adapt_torch()
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.ssm.gated_delta_net import gdn

    on_cpu.adapt_megatron()
    gdn.torch_chunk_gated_delta_rule = shortened(gdn.torch_chunk_gated_delta_rule, meter)

    class Stored:
        def __init__(self, *_: Any) -> None:
            pass

        def read(self, _: Any, shape: torch.Size) -> Tensor:
            return torch.empty(shape)

    _replace("rollbook.learner.megatron.learner.StoredWeights", Stored)
    # Megatron makes a tensor from a list of norms, which reads them unseen by any mode.
    tensor = torch.tensor
    _replace(
        "torch.tensor", lambda data, **how: tensor(tree_map_only(FakeTensor, float, data), **how)
    )
    # A CPU builds this mask, which a GPU's kernel never does.
    _replace("rollbook.learner.megatron.layers.causal_lower_right", lambda *_: None)
    # Stages tell each other their shapes. Here every micro-batch has the first one's.
    shape = [0, 1, load_config(request.folder).get_text_config().hidden_size]

    def micro_batches(*args: Any, tensor: int, **kwargs: Any) -> Any:
        found = batches.micro_batches(*args, tensor=tensor, **kwargs)
        shape[0] = len(found[0].tokens) // tensor
        return found

    _replace("rollbook.learner.megatron.passes.micro_batches", micro_batches)
    patch.object(P2PCommunicator, "_communicate_shapes", lambda *_: (shape, shape)).start()
