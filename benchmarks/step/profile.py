"""Where rollbook's step goes on a CPU: python -m benchmarks.step.profile WORKLOAD"""

import argparse
import ctypes
import tempfile
from collections import Counter, defaultdict
from contextlib import chdir
from pathlib import Path
from typing import Any

from benchmarks.step.workloads import WORKLOADS
from rollbook.pipeline.running.allocator import tune_allocator

# None of these calls another, so their times add up.
_KINDS = {
    "products with weights": (
        "aten::mm",
        "aten::addmm",
        "aten::addmm_",
        "mkldnn::_linear_pointwise",
        "product.cpp",
        "linear.cpp",
    ),
    "attention": ("aten::bmm", "attention.cpp", "tree.cpp"),
    "delta rule": ("delta.cpp",),
    "softmax": ("aten::_softmax", "aten::_log_softmax", "aten::_softmax_backward_data"),
    "AdamW": ("aten::_fused_adamw_",),
}
_SOURCES = {Path(n).stem for names in _KINDS.values() for n in names if n.endswith(".cpp")}


def _describe(events: list[Any], phases: dict[str, float]) -> str:
    """The sampler and the learner each have a thread, and only the learner's runs AdamW."""
    kind_of = {name: kind for kind, names in _KINDS.items() for name in names}
    by_thread: dict[int, Counter[str]] = defaultdict(Counter)
    for event in events:
        if kind := kind_of.get(event.name()):
            by_thread[event.start_thread_id()][kind] += event.duration_ns() / 1e9
    lines = []
    for phase, seconds in phases.items():
        own = [each for each in by_thread.values() if ("AdamW" in each) == (phase == "learning")]
        parts = sum(own, Counter())
        parts["all else"] = seconds - parts.total()
        lines += [f"{phase:9} {kind:22} {spent:6.1f} s" for kind, spent in parts.most_common()]
    return "\n".join(lines)


def _label_kernels() -> None:
    """Torch's profiler does not see a call into a C++ kernel, so each gets its file's name."""
    from torch.profiler import record_function

    find = ctypes.CDLL.__getitem__

    class Labelled:
        def __init__(self, library: ctypes.CDLL, name: str) -> None:
            self._function, self._label = find(library, name), f"{Path(library._name).stem}.cpp"
            self.argtypes = None

        def __call__(self, *arguments: Any) -> Any:
            self._function.argtypes = self.argtypes
            with record_function(self._label):
                return self._function(*arguments)

    def labelled(library: ctypes.CDLL, name: str) -> Any:
        return (Labelled if Path(library._name).stem in _SOURCES else find)(library, name)

    ctypes.CDLL.__getitem__ = labelled  # type: ignore[assignment,method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    workload = WORKLOADS[parser.parse_args().workload]
    tune_allocator()
    import torch

    from benchmarks.step.models import model_of
    from benchmarks.step.rollbook_side import train

    _label_kernels()
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    profiler = torch.profiler.profile(experimental_config=every_thread)

    class ThirdStep:
        """The first compiles kernels, and the second takes fresh memory beside AdamW's state."""

        taken = 0

        def wait(self) -> None:
            if self.taken == 2:
                profiler.start()

        def report(self, seconds: float, sampling: float, learning: float, **_: Any) -> None:
            self.taken += 1
            if self.taken != 3:
                return
            profiler.stop()
            events = profiler.profiler.kineto_results.events()
            print(_describe(events, {"sampling": sampling, "learning": learning}))
            print(f"{'sync and record':32} {seconds - sampling - learning:6.1f} s")

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model = model_of(workload, Path(folder))
        turn, threads = ThirdStep(), torch.get_num_threads()
        # It takes one step more, the last, which also writes the checkpoint.
        train(turn, workload=workload, model=model, folder=Path(folder), threads=threads, steps=3)


if __name__ == "__main__":
    main()
