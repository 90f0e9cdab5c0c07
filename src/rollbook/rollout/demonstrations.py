"""The demonstrations that are fit to train on."""

from dataclasses import dataclass, field, replace
from itertools import groupby

from rollbook.config.harness import HarnessConfig
from rollbook.config.schema import Config
from rollbook.environments.kinds import environment_of
from rollbook.harness.agent import Harness
from rollbook.progress import log
from rollbook.record.episode import Episode, Transcript
from rollbook.rollout.rollouts import Draw, group_seed


def _longest_turn(transcript: Transcript) -> int:
    runs = (run for segment in transcript.segments for _, run in groupby(segment.loss_mask))
    return max(map(sum, runs), default=0)


def _fits(transcript: Transcript, limits: HarnessConfig) -> bool:
    most = limits.max_response_tokens
    return (
        transcript.exit_status != "LimitsExceeded"
        and _longest_turn(transcript) <= limits.max_turn_tokens
        and (most is None or transcript.response_tokens <= most)
    )


@dataclass
class Demonstrations:
    """Plays demonstrations, and refuses those that the policy's limits would cut short."""

    harness: Harness
    config: Config
    _too_long: set[str] = field(default_factory=set, init=False)
    _reported: int = field(default=0, init=False)

    async def play(self, draw: Draw) -> Episode | None:
        """None when the task has no demonstration, or it does not fit the limits."""
        task = draw.task
        if not task.has_demonstration or task.task_id in self._too_long:
            return None
        if self.config.grading_of(task.mix_source).reward:
            task = environment_of(task).as_written(task)
        transcript = await self.harness.demonstrate(task, group_seed(draw.slot))
        if transcript.error:
            log.warning("the demonstration of %s was aborted: %s", task.task_id, transcript.error)
        elif not _fits(transcript, self.harness.limits(task)):
            self._too_long.add(task.task_id)
        elif transcript.exit_status == "Submitted":
            return Episode(slot=replace(draw.slot, source="demonstration"), transcript=transcript)
        return None

    def report(self) -> None:
        """Tell how many tasks' demonstrations were too long, if there are more than last time."""
        if len(self._too_long) > self._reported:
            self._reported = len(self._too_long)
            log.warning(
                "demonstrations not used, since the policy could never finish them within "
                "harness.max_turn_tokens=%d and the harness's other limits: %d so far",
                self.config.harness.max_turn_tokens,
                self._reported,
            )
