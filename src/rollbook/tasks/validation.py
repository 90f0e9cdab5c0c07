"""Whether a task can tell a solution from none."""

from contextlib import suppress
from typing import NamedTuple

from rollbook.environments.grader import TaskGrader
from rollbook.environments.kinds import environment_of
from rollbook.errors import RollbookError
from rollbook.files.rows.row import InvalidRowError
from rollbook.grading.network import network_failure
from rollbook.grading.protocol import BROKEN_TASK, Grader, Submission
from rollbook.record.episode import Grade
from rollbook.record.task import SetAside, Task


class NoVerdictError(RollbookError):
    """The machinery failed, which says nothing about the task."""


class Finding(NamedTuple):
    verdict: Task | SetAside
    timed_out: bool = False
    """Whether a time limit set the task aside, which may be the fault of a busy machine."""


def lacks_reference(task: Task) -> bool:
    """Return whether a task has tests to be validated by, and no solution to try them on."""
    try:
        trials = environment_of(task).trials(task)
    except InvalidRowError:
        return True
    return trials is not None and trials.reference is None


async def validate(task: Task, grader: Grader) -> Task | SetAside:
    """The task, marked as validated if it has a reference solution; or why it is of no use."""
    return (await examine(task, grader)).verdict


async def examine(task: Task, grader: Grader, *, network: bool = False) -> Finding:
    """`network` says whether a task that asks for one gets it."""
    kind = environment_of(task)
    own_reward = isinstance(grader, TaskGrader) and grader.settings(task).reward
    try:
        trials = kind.trials(kind.as_written(task) if own_reward else task)
    except InvalidRowError as error:
        return Finding(set_aside(task, str(error)))
    if trials is None:
        return Finding(task.model_copy(update={"validated": False}))
    if trials.reference:
        grade = await _grade(task, trials.reference, grader)
        if own_reward and trials.bare and not grade.resolved:
            with suppress(NoVerdictError):  # A reward that looks for the marks may raise.
                if (bare := await _grade(task, trials.bare, grader)).resolved:
                    grade = bare
        if not grade.resolved and (reason := _network_reason(task, grade, allowed=network)):
            return _unsound(task, reason, grade)
        if grade.resolved is None:
            return _unsound(task, str(grade.error), grade)
        if not grade.resolved:
            reason = f"its reference solution does not resolve it{_detail(grade)}"
            return _unsound(task, reason, grade)
    grade = await _grade(task, trials.empty, grader)
    if grade.resolved:
        return _unsound(task, "an empty submission resolves it", grade)
    if not trials.reference and (reason := _network_reason(task, grade, allowed=network)):
        return _unsound(task, reason, grade)
    if {"patch_failed", BROKEN_TASK}.intersection(grade.flags):
        cause = f": {grade.error}" if grade.error else ""
        return _unsound(task, f"its tests could not be run without a fix{cause}", grade)
    if trials.unsolvable and (reason := trials.unsolvable(grade)):
        return _unsound(task, f"it has no reference, and {reason}", grade)
    return Finding(task.model_copy(update={"validated": trials.reference is not None}))


def _network_reason(task: Task, grade: Grade, *, allowed: bool) -> str | None:
    """Point to the closed sandbox, if a task that asks for a network has tried to use one."""
    if allowed or not (message := network_failure(f"{grade.error}\n{grade.output}")):
        return None
    if (need := environment_of(task).sandbox_need(task)) and need.spec().network:
        return f"it fails and reaches no network, which sandbox.network=true allows: {message}"
    return None


async def _grade(task: Task, submission: Submission, grader: Grader) -> Grade:
    grade = await grader.grade(task, submission)
    if grade.resolved is None and BROKEN_TASK not in grade.flags:
        raise NoVerdictError(f'cannot validate task "{task.task_id}": {grade.error}')
    return grade


def _unsound(task: Task, reason: str, grade: Grade) -> Finding:
    return Finding(set_aside(task, reason), timed_out="timeout" in grade.flags)


def _detail(grade: Grade) -> str:
    facts = list(grade.flags)
    if grade.score is not None:
        facts.append(f"reward {grade.score:g}")
    if grade.f2p_passed is not None:
        facts.append(f"{grade.f2p_passed} of {grade.f2p_total} fail-to-pass tests pass")
    if grade.p2p_passed is not None:
        facts.append(f"{grade.p2p_passed} of {grade.p2p_total} pass-to-pass tests pass")
    return f" ({', '.join(facts)})" if facts else ""


def set_aside(task: Task, reason: str) -> SetAside:
    return SetAside(task_id=task.task_id, place=task.source, reason=reason)
