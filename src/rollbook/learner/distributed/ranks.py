"""A learner of many processes, which the rest of rollbook sees as one.

Rank 0 runs the stage and holds a `ManyRanks`, which broadcasts each call. Every rank, 0 too, then
makes that call on a learner of its own. Such a per-rank learner:

- is built by a function that takes no arguments and can be pickled. By then the default process
  group exists, and the rank's GPU is the current device;
- gets the whole batch and picks its own share. Only rank 0's results are used, so they are whole;
- yields the whole weights from `named_weights` on every rank, with the matrices rounded to the
  type that it is given before they are gathered;
- raises a `RollbookError` or an `OSError` only on all ranks at once, or where no collective
  follows in that call. `together` sees to that. Any other error ends all the ranks.
"""

import gc
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollbook.errors import InputError, RollbookError
from rollbook.learner.distributed.state import collect_sums, own_files
from rollbook.learner.distributed.world import World, local_rank
from rollbook.learner.protocol import Learner, Logprobs, TrainingRow, Update
from rollbook.model.weights import RankWork

_SHARED = "_rollbook_raised_on_all_ranks"


@contextmanager
def together() -> Iterator[None]:
    """Make a block that fails on any rank fail on all. It must hold no collective."""
    try:
        yield
    except Exception as error:
        _agree(error)
    _agree(None)


def _agree(own: Exception | None) -> None:
    failures = torch.tensor([int(own is not None)], device="cpu")
    dist.all_reduce(failures)
    if not failures:
        return
    errors: list[Exception | None] = [None] * dist.get_world_size()
    dist.all_gather_object(errors, own)
    for rank, error in enumerate(errors):
        if error is not None:
            raised = own or error
            if raised is not own:
                raised.add_note(f"on learner rank {rank}")
            setattr(raised, _SHARED, True)
            raise raised


def _is_shared(error: BaseException) -> bool:
    return hasattr(error, _SHARED)


class _Rank:
    """What every rank does with a call."""

    def __init__(self, world: World) -> None:
        self.learner: Any = None
        self._world = world
        self._gpu: int | None = None
        self._weights: Iterator[tuple[str, Tensor]] = iter(())

    def perform(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._gpu is not None:  # Each thread has a current device of its own.
            torch.cuda.set_device(self._gpu)
        try:
            result = getattr(self if hasattr(self, name) else self.learner, name)(*args, **kwargs)
        except (RollbookError, OSError) as error:
            if not _is_shared(error):
                _agree(error)
            raise
        _agree(None)
        return result

    def open(self, build: Callable[[], Learner], on_gpus: bool, threads: int) -> None:
        self.learner, self._weights = None, iter(())
        gc.collect()
        if dist.get_rank():  # It now holds only libraries, which no later collection need walk.
            gc.freeze()
        torch.set_num_threads(threads)  # It decides how sums are split, and so the last bits.
        with together():
            self._gpu = _own_gpu() if on_gpus else None
        self.learner = build()

    def hash_state(self, folder: Path) -> Future[dict[str, str]]:
        with together():
            own = own_files(folder)
        return self._world.in_background(partial(collect_sums, folder, own))

    def map_weights(self, work: RankWork, matrices: torch.dtype) -> list[Any]:
        weights = self.learner.named_weights(matrices)
        try:
            own = work(dist.get_rank(), dist.get_world_size(), weights)
        except (RollbookError, OSError):
            deque(weights, maxlen=0)  # The other ranks are still gathering.
            raise
        _agree(None)
        results = [None] * dist.get_world_size()
        dist.all_gather_object(results, own)
        return results

    def first_weight(self, matrices: torch.dtype) -> tuple[str, Tensor] | None:
        self._weights = self.learner.named_weights(matrices)
        return self.next_weight()

    def next_weight(self) -> tuple[str, Tensor] | None:
        return next(self._weights, None)


def _own_gpu() -> int:
    index, count = local_rank(), torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"learner.ranks: rank {dist.get_rank()} needs GPU {index} of its node, where torch "
            f"sees {count}; lower learner.ranks, or use more nodes"
        )
    torch.cuda.set_device(index)
    return index


class _Leader:
    """Rank 0's end of the world. A process has one at most, since it has one process group."""

    current: "_Leader | None" = None

    def __init__(self, world: World) -> None:
        self.world, self.rank = world, _Rank(world)
        self.holder: ManyRanks | None = None
        self._lock = threading.Lock()

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        # The caller may be a sampler in inference mode, which the other ranks are not in.
        with self._lock, torch.inference_mode(False):
            if self.world.is_closed:
                raise RollbookError("the learner's ranks have ended; the same command goes on")
            try:
                self.world.broadcast((name, args, kwargs))
                return self.rank.perform(name, args, kwargs)
            except BaseException as error:
                if not _is_shared(error):
                    self.world.abandon(error)
                raise


class ManyRanks:
    """The `Learner` on rank 0. Any thread may call it. Opening another one ends this one."""

    def __init__(self, build: Callable[[], Learner], *, ranks: int, on_gpus: bool) -> None:
        """Open a learner on the ranks of `leading`, or else on ranks started on this machine."""
        leader = _Leader.current
        if leader is not None and leader.world.is_launched:
            if leader.world.size != ranks:
                raise InputError(
                    f"learner.ranks: is {ranks}, but the launcher started {leader.world.size}"
                )
        elif leader is None or leader.world.is_closed or leader.world.size != ranks:
            dismiss()
            leader = _Leader.current = _Leader(World.start_here(ranks, __name__))
        self._leader, leader.holder = leader, self
        self._reading = object()
        leader.call("open", build, on_gpus, torch.get_num_threads())

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of each rank's learner, and return what rank 0's gave."""
        if self._leader.holder is not self:
            raise RuntimeError("this learner's ranks now serve a newer one")
        return self._leader.call(name, *args, **kwargs)

    def score(self, rows: Sequence[TrainingRow]) -> list[Logprobs]:
        found: list[Logprobs] = self.call("score", list(rows))
        return found

    def step(self, rows: Sequence[TrainingRow], *, divisor: float, lr: float) -> Update:
        update: Update = self.call("step", list(rows), divisor=divisor, lr=lr)
        return update

    def named_weights(self, matrices: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        # A call for each tensor, so that a reader who stops early leaves no rank in a collective.
        reading = self._reading = object()
        item = self.call("first_weight", matrices)
        while item is not None:
            yield item
            if reading is not self._reading:
                raise RuntimeError("the weights are being read a second time")
            item = self.call("next_weight")

    def map_weights(self, work: RankWork, matrices: torch.dtype) -> list[Any]:
        return list(self.call("map_weights", work, matrices))

    def export(self, folder: Path) -> str:
        return str(self.call("export", folder.absolute()))

    def export_adapter(self, folder: Path) -> None:
        self.call("export_adapter", folder.absolute())

    def weights_sha256(self) -> str:
        return str(self.call("weights_sha256"))

    def save_state(self, folder: Path) -> Future[dict[str, str]]:
        self.call("save_state", folder.absolute())
        sums: Future[dict[str, str]] = self.call("hash_state", folder.absolute())
        return sums

    def load_state(self, folder: Path) -> None:
        self.call("load_state", folder.absolute())

    def offload(self) -> None:
        self.call("offload")

    def reload(self) -> None:
        self.call("reload")


def dismiss() -> None:
    """End the other ranks, if there are any."""
    if leader := _Leader.current:
        _Leader.current = leader.holder = None
        leader.rank = _Rank(leader.world)
        leader.world.close()


@contextmanager
def leading() -> Iterator[None]:
    """Act as rank 0 under torchrun. The other ranks `follow` until the block ends."""
    _Leader.current = _Leader(World.join_launched())
    try:
        yield
    finally:
        dismiss()


def follow(join: Callable[[], World] = World.join_launched) -> int:
    """Serve rank 0's calls on any other rank, and return the exit code."""
    # A scheduler signals every process, and rank 0 needs the others in order to save.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    rank = _Rank(world := join())
    while (message := world.broadcast(None)) is not None:
        try:
            rank.perform(*message)
        except Exception as error:
            if not _is_shared(error):  # Rank 0 reports the others.
                raise
    del rank
    world.close()
    return 0


if __name__ == "__main__":
    # By its real name, under which the per-rank learners import it too.
    from rollbook.learner.distributed import ranks

    sys.exit(ranks.follow(lambda: World.join_here(Path(sys.argv[1]))))
