"""The checkpointer decides which weights a run keeps: exports, and checkpoints to resume from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rollbook.config.training import TrainConfig
from rollbook.learner.protocol import Learner
from rollbook.progress import log
from rollbook.record.writer import RecordWriter
from rollbook.store.atomic import atomic
from rollbook.store.sums import write_sums
from rollbook.training.resume.checkpoints import Checkpoints


@dataclass(frozen=True)
class Checkpointer:
    config: TrainConfig
    record: RecordWriter
    checkpoints: Checkpoints
    exports: Mapping[int, Path]
    """These steps' weights are part of the result, and go to these folders."""
    oldest_needed: Callable[[int], int]
    """It gives the version that a run must go back to in order to sample a step."""

    def resume_point(self, recorded: int) -> tuple[int, Path | None]:
        """Find the newest version from which all that is lacking can be made, and its folder."""
        last = self.config.steps
        needed = self.oldest_needed(recorded + 1) if recorded < last else last
        unexported = [step for step, folder in self.exports.items() if not folder.exists()]
        start = self.checkpoints.newest(at_most=min([needed, *unexported]))
        if recorded:
            log.info(
                "the record ends at step %d; going on from the weights of step %d", recorded, start
            )
        return start, self.checkpoints.path(start) if start else None

    def save_if_due(self, learner: Learner, version: int) -> None:
        if (folder := self.exports.get(version)) and not folder.exists():
            with atomic(folder) as scratch:
                scratch.mkdir()
                self.record.amend_step(version, {"weights_sha256": learner.export(scratch)})
                write_sums(scratch)
        starts_a_longer_run = version == self.oldest_needed(self.config.steps + 1)
        is_last = self.config.checkpoint.at_end and starts_a_longer_run
        if is_last or self.checkpoints.is_due(version):
            self.save(learner, version)

    def save(self, learner: Learner, version: int) -> None:
        self.checkpoints.save(version, learner.save_state, needed=self.oldest_needed(version + 1))
