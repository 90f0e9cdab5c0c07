"""Breaks each command that writes, and requires the unbroken outcome or one clear message.

It runs where it alone sees a small file system, which it can fill.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from faults import damage, kills
from faults.harness import open_harness
from faults.moments import DISK_BYTES, kind_of, stage_of
from faults.scenarios import SCENARIOS
from rollbook.sandbox.local.bubblewrap import find_bwrap

_FAULTS = ("kill", "disk", "damage")


def _on_a_small_disk(root):
    (root / "disk").mkdir()
    mounts = ["--dev-bind", "/", "/", "--size", str(DISK_BYTES), "--tmpfs", str(root / "disk")]
    return subprocess.call([find_bwrap(), *mounts, *sys.orig_argv, "--root", str(root)])


def _break(harness, scenario, fault, seed):
    """Yield a line for each fault that was survived, with the ways in which it is counted."""
    if fault == "damage":
        advised, failures = set(), []
        for site in (site for site in damage.SITES if site.scenario == scenario.name):
            for case in damage.cases(harness, site):
                what = f"{site.name}, {case.file} {case.how}"
                try:
                    ending = damage.survive(harness, case, advised)
                except AssertionError as error:
                    failures.append(f"{what}, as left in {harness.keep()}: {error}")
                else:
                    yield f"{what}: {ending}", {"ending": ending}
        assert not failures, "\n".join(["", *failures])
        return
    for moment, victims in kills.campaign(harness, scenario, seed, full_disk=fault == "disk"):
        counted = {"in": stage_of(moment), "during": kind_of(moment), "of": victims}
        yield f"{victims} at {moment}", counted if fault == "kill" else {}


def _run(root, faults, scenarios, seed):
    survived, tallies, failed = Counter(), {}, []
    with open_harness(root, root / "models") as harness:
        for scenario, fault in ((s, f) for s in scenarios for f in faults):
            try:
                for line, counted in _break(harness, scenario, fault, seed):
                    print(f"{fault} {scenario.name}: {line}", flush=True)
                    survived[fault] += 1
                    for name, value in counted.items():
                        tallies.setdefault(f"{fault} {name}", Counter())[value] += 1
            except AssertionError as error:
                failed.append(f"{fault} {scenario.name}")
                print(f"FAILED {failed[-1]}, ending in {harness.keep()}: {error}", flush=True)
    for name, counts in (tallies | {"survived": survived}).items():
        print(f"{name}: {', '.join(f'{n} {value}' for value, n in counts.most_common())}")
    return failed


def main():
    parser = argparse.ArgumentParser(prog="make faults ARGS=", description=__doc__)
    choices = f"faults ({', '.join(_FAULTS)}) and scenarios ({', '.join(SCENARIOS)})"
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these {choices}")
    parser.add_argument("--seed", type=int, default=0, help="it chooses the moments")
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    args, started = parser.parse_args(), time.monotonic()
    if unknown := [name for name in args.names if name not in (*_FAULTS, *SCENARIOS)]:
        parser.error(f"{unknown[0]} is not one of the {choices}")
    if args.root is None:
        root = Path(tempfile.mkdtemp(prefix="faults-"))
        print(f"working in {root}, which stays if anything fails", flush=True)
        if not (code := _on_a_small_disk(root)):
            shutil.rmtree(root)
        return code
    faults = [name for name in _FAULTS if name in args.names] or _FAULTS
    scenarios = [s for name, s in SCENARIOS.items() if name in args.names] or SCENARIOS.values()
    failed = _run(args.root, faults, scenarios, args.seed)
    print(f"failed: {', '.join(failed) or 'none'}; {time.monotonic() - started:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
