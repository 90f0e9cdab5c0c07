"""This module finds a regular expression in many texts.

Patterns are Python's. Its own engine needs most of a minute for a gigabyte if the pattern starts
with no plain letter, so Arrow's RE2 stands in wherever the two agree.
"""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from rollbook.errors import InputError

MAX_SECONDS = 30.0
"""The CPU time that Python's engine may spend on one batch of texts."""

_READ_OTHERWISE = re.compile(r"\{,|\[:|\{0\d|,0\d")
_ASCII_ONLY = re.compile(r"\\[bdsw]", re.IGNORECASE)


def quickly_found(pattern: re.Pattern[str], many: Sequence[str]) -> list[bool | None]:
    """Search each text in linear time, and give None where only Python's engine can tell.

    The pattern has no flag but MULTILINE and those written in it.
    """
    if not _READ_OTHERWISE.search(pattern.pattern):
        # RE2 refuses what it lacks, such as a look-ahead, and Arrow half of a surrogate pair.
        with suppress(pa.ArrowInvalid, UnicodeEncodeError):
            found = pc.match_substring_regex(
                pa.array(many, pa.large_string()), f"(?m){pattern.pattern}"
            ).to_pylist()
            agrees = not _ASCII_ONLY.search(pattern.pattern)
            return [
                hit if agrees or text.isascii() else None
                for hit, text in zip(found, many, strict=True)
            ]
    return [None] * len(many)


def found_in(
    pattern: re.Pattern[str], many: Sequence[str], known: Sequence[bool | None]
) -> list[bool]:
    """Search the texts that `quickly_found` left open. Call it in the main thread.

    This can backtrack without end, and only there can a signal stop it.
    """

    def give_up(*_: object) -> None:
        raise InputError(
            f"--match {pattern.pattern!r}: stopped after {MAX_SECONDS:g} s on one batch of "
            "episodes, since it backtracks; avoid a repeat within a repeat, as in (\\w+ ?)+, and "
            "a leading .*"
        )

    usual = signal.signal(signal.SIGVTALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
        return [
            bool(pattern.search(text)) if hit is None else hit
            for hit, text in zip(known, many, strict=True)
        ]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
