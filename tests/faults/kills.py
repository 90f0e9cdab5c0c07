"""Kills a command at seeded moments, or fills the disk there, and types the same command again."""

import random
import re
from collections import defaultdict
from itertools import islice, zip_longest

from faults.moments import DISK, VICTIMS, kind_of, stage_of

_PASSES = 6


def _in_turns(rng, moments, *keys):
    """Shuffle the moments so that the stages, and each stage's kinds, take turns: some are rare."""
    if not keys:
        return rng.sample(moments, len(moments))
    groups = defaultdict(list)
    for moment in moments:
        groups[keys[0](moment)].append(moment)
    queues = [_in_turns(rng, groups[key], *keys[1:]) for key in _in_turns(rng, sorted(groups))]
    return [moment for turn in zip_longest(*queues) for moment in turn if moment]


def _victims(rng, moment):
    """Those that outlive the driver carry on, so most kills take the writer itself."""
    if not moment.startswith("job"):
        return "all"
    return rng.choices(list(VICTIMS), weights=(4, 3, 1, 1, 1))[0]


def survive(harness, scenario, armed):
    """Type the command until it ends, and require the unbroken outcome. Returns the pass."""
    unbroken = harness.unbroken(scenario)
    broken = harness.begin(scenario, unbroken.start, armed)
    is_retyped = False
    while (attempt := broken.type()).code or (scenario.warns and attempt.struck):
        if not attempt.struck:  # Only a fault within this very command excuses it.
            assert scenario.done, attempt.said
            assert scenario.done in attempt.message(), attempt.said
            assert broken.fired(), attempt.said
            if scenario.then and broken.type(command=scenario.then).code:
                continue
            break
        if DISK in armed.values():
            message = attempt.message() if attempt.code else attempt.said
            assert re.search("No space left|disk is full", message), attempt.said
            if not is_retyped:  # Not everyone makes room first.
                is_retyped, again = True, broken.type()
                assert again.code == 0 or again.message()
            harness.make_room()
    harness.wait()
    broken.require(unbroken.outcome)
    return broken


def campaign(harness, scenario, seed, *, full_disk):
    """Yield each moment that was hit, with its victims. One that a resume skips is replaced."""
    rng, wanted = random.Random(f"{seed} {scenario.name} {full_disk}"), scenario.kills
    if full_disk:
        wanted = scenario.full_disks
    moments = sorted(set(harness.unbroken(scenario).moments))
    drawn = iter(_in_turns(rng, moments, stage_of, kind_of))
    for _ in range(_PASSES):
        chosen = islice(drawn, wanted + wanted // 8)  # A few more cost less than another pass.
        armed = {moment: DISK if full_disk else _victims(rng, moment) for moment in chosen}
        landed = survive(harness, scenario, armed).fired()
        yield from ((moment, armed[moment]) for moment in landed)
        if (wanted := wanted - len(landed)) <= 0:
            return
    raise AssertionError(f"{wanted} faults did not land")
