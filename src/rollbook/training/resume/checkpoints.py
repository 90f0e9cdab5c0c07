"""A checkpoint holds the learner's weights and moments after a step. All else is derived."""

import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from rollbook.config.training import CheckpointConfig
from rollbook.progress import log
from rollbook.store.atomic import atomic, remove
from rollbook.store.environment import describe_arithmetic
from rollbook.store.sums import sums_fault, write_sums

_HISTORY = "history.txt"
_ARITHMETIC = "arithmetic.json"

_Sums = Future[dict[str, str]] | None


class Checkpoints:
    """These are a run's checkpoints, each of which counts only for the history it was saved with.

    `history` hashes what led to a version, since a run that is made again may go another way.
    """

    def __init__(
        self, folder: Path, config: CheckpointConfig, history: Callable[[int], str]
    ) -> None:
        self._folder, self._config, self._history = folder, config, history
        self._last_save = time.monotonic()
        self._held = 0  # The version that was last loaded or saved.
        self._finishing: Future[None] | None = None

    def path(self, version: int) -> Path:
        return self._folder / f"{version:06d}"

    def versions(self, at_most: float) -> list[int]:
        found = (int(path.name) for path in self._folder.glob("[0-9]*") if path.name.isdigit())
        return sorted(version for version in found if version <= at_most)

    def newest(self, at_most: float) -> int:
        """Return the newest sound checkpoint up to that version. 0 means the initial weights."""
        for version in reversed(self.versions(at_most)):
            if sums_fault(self.path(version)):
                log.warning(
                    "%s is damaged; going back to an earlier state and replaying the record",
                    self.path(version),
                )
            elif self._is_ours(version):
                self._held = version
                return version
            remove(self.path(version))
        return 0

    def borrow(self, folder: Path, at_most: int) -> None:
        """Link the newest fitting checkpoint of a run whose first steps are this one's."""
        other = Checkpoints(folder, self._config, self._history)
        version = max(filter(other._is_ours, other.versions(at_most)), default=0)
        if version > max(self.versions(at_most), default=0):
            # Its owner may be removing it just now. Replaying the record gives the same state.
            with suppress(OSError), atomic(self.path(version)) as scratch:
                shutil.copytree(other.path(version), scratch, copy_function=os.link)

    def is_due(self, version: int) -> bool:
        on_count = self._config.interval is not None and version % self._config.interval == 0
        return on_count or time.monotonic() - self._last_save >= 60 * self._config.minutes

    def save(self, version: int, write: Callable[[Path], _Sums], *, needed: int) -> None:
        """Write a checkpoint. It is hashed while training goes on, and counts only after that."""
        self.wait()
        if version == self._held:
            return
        try:
            with ExitStack() as stack:
                scratch = stack.enter_context(atomic(self.path(version)))
                scratch.mkdir()
                (scratch / _HISTORY).write_text(self._history(version))
                (scratch / _ARITHMETIC).write_text(json.dumps(describe_arithmetic()))
                sums = write(scratch)
                finish = (version, scratch, sums, stack.pop_all(), needed)
                thread = ThreadPoolExecutor(1, "checkpoint")
                self._finishing = thread.submit(self._finish, *finish)
                thread.shutdown(wait=False)
        except OSError as error:
            _warn_unsaved(error)
        self._last_save = time.monotonic()

    def wait(self) -> None:
        """Wait until the last checkpoint counts, or has failed. A job does so before it ends."""
        finishing, self._finishing = self._finishing, None
        if finishing:
            finishing.result()

    def _finish(
        self, version: int, scratch: Path, sums: _Sums, unfinished: ExitStack, needed: int
    ) -> None:
        """A resume cannot start later than `needed`, so a state that old stays, and all since."""
        try:
            with unfinished:
                write_sums(scratch, sums.result() if sums else None)
                remove(self.path(version))  # An earlier attempt's, which may have drifted.
        except OSError as error:
            _warn_unsaved(error)
            return
        self._held = version
        usable = max(self.versions(needed), default=0)
        for old in self.versions(version)[: -self._config.keep]:
            if old < usable:
                remove(self.path(old))

    def warn_if_moved(self, version: int) -> None:
        """Warn of other hardware or libraries, which no drift shows if no step is replayed.

        Call it once the learner is open, since only then are its kernels known.
        """
        then, now = (
            json.loads((self.path(version) / _ARITHMETIC).read_bytes()),
            describe_arithmetic(),
        )
        was = dict.fromkeys(now, "an earlier release's") | then
        if changes := [f"{k}: {was[k]} -> {now[k]}" for k in now if was[k] != now[k]]:
            log.warning(
                "%s was saved under other conditions (%s); the run goes on, but may not equal an "
                "unbroken one",
                *(self.path(version), ", ".join(changes)),
            )

    def _is_ours(self, version: int) -> bool:
        try:
            return (self.path(version) / _HISTORY).read_text() == self._history(version)
        except (OSError, ValueError):
            return False


def _warn_unsaved(error: OSError) -> None:
    log.warning(
        "no checkpoint was saved: %s; the run goes on, and after a stop it would go back to an "
        "earlier state and replay the record",
        error,
    )
