"""Time rollbook's step in turn with TRL's, or on `hybrid` with that of the released commit."""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.step.compare import compare, rival_of
from benchmarks.step.models import SHAPES
from benchmarks.step.released_side import check_out
from benchmarks.step.turns import TrainerError
from benchmarks.step.workloads import WORKLOADS
from rollbook.store.atomic import write_text

_OUT = Path("benchmarks/out/step.json")


def _describe(name: str, found: dict[str, Any]) -> str:
    lines = [
        f"{name}: at {found['product_gflops']:.0f} GFLOP/s the necessary arithmetic takes "
        f"{found['necessary_seconds']:.1f} s."
    ]
    for side in ("trl", "released", "rollbook"):
        if f"{side}_seconds" in found:
            lines.append(
                f"  {side:8} {found[f'{side}_seconds']:6.1f} s (sampling "
                f"{found[f'{side}_sampling_seconds']:.1f}, learning "
                f"{found[f'{side}_learning_seconds']:.1f}), {found[f'{side}_peak_gib']:.1f} GiB, "
                f"{found[f'{side}_share_of_rate']:.0%} of the rate"
            )
    if "computed_tokens" in found:
        lines.append("  sampling computed {computed_tokens} tokens, of {distinct_tokens} distinct")
    if "released_groups" in found:
        lines.append("  the release ran one group, and only its learning is scaled; see --rounds")
    if "ratio" in found:
        lines.append("  rollbook is {ratio:.1f}× as fast")
    if "trl_settings" in found:
        lines.append("  TRL's settings ({trl_settings_from}): {trl_settings}")
    if "repeats" in found:
        lines.append(f"  a second run gave {'equal' if found['repeats'] else 'OTHER'} weights")
    return "\n".join(lines).format_map(found)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rounds", type=int, help="whole steps of each trainer; else a CPU spares the rival some")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--search", action="store_true", help="search for TRL's fastest settings, and keep them")
    add("--master-memory", action="store_true", help="also TRL's memory with fp32 master weights")
    add("--repeat", action="store_true", help="run rollbook again, and compare the weights")
    add("--alone", nargs="?", const="rollbook", choices=["rollbook", "released"], help="no rival")
    add("--shape", choices=SHAPES, help="random weights in place of the default model")
    add("--tiny", action="store_true", help="tiny models and few tokens, to see that it runs")
    add("--out", type=Path, help=f"{_OUT}, but with --alone or --tiny none")
    options = parser.parse_args()
    if options.threads < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--rounds and --threads must be 1 or more")
    if not (options.out or options.alone or options.tiny):
        options.out = _OUT
    return options


def main() -> int:
    options, results = _options(), {}
    torch.set_num_threads(options.threads)
    workloads = {
        name: replace(WORKLOADS[name], shape=WORKLOADS[name].shape or options.shape)
        for name in options.workloads
    }
    with tempfile.TemporaryDirectory() as scratch:
        if "released" in ({options.alone} if options.alone else map(rival_of, workloads.values())):
            check_out(Path(scratch, "released"))  # First, so that a shallow clone fails at once.
        for name, workload in workloads.items():
            print(f"{name}:", flush=True)
            sized = workload.shortened() if options.tiny else workload
            for found in compare(name, sized, Path(scratch), options):
                results[name] = found
                if options.out:
                    options.out.parent.mkdir(parents=True, exist_ok=True)
                    write_text(options.out, json.dumps(results, indent=2) + "\n")
    print(*(_describe(*each) for each in results.items()), sep="\n")
    if options.out:
        print(f"Wrote {options.out}")
    return int(not all(found.get("repeats", True) for found in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TrainerError as error:
        sys.exit("\n".join(["error:", *error.args]))
