"""Tells whether a conversation gives away one of the student's held-out tasks."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from rollbook.environments.kinds import environment_of
from rollbook.record.task import Task
from rollbook.tasks.formats import content_sha256
from rollbook.training.data.reading import Example


def _words(text: str) -> str:
    """Return text that is a part of another only word for word, whatever the spacing and case."""
    words = re.findall(r"\w+|\S", unicodedata.normalize("NFKC", text).casefold())
    return f" {' '.join(words)} "


def _question(task: Task) -> str:
    """Return what is asked, without a prompt's instructions where the task tells them apart."""
    content = environment_of(task).content(task)
    return _words(content if isinstance(content, str) else task.statement)


def _names(task_id: str) -> set[str]:
    """A mix or a suite puts its name before the id that a row has."""
    return {task_id, task_id.split(":", 1)[-1]}


def _marks(task: Task) -> set[str]:
    return {content_sha256(task), *environment_of(task).likenesses(task)}


class _Phrases:
    """Finds any of many phrases in a text, in a time that hardly grows with their number."""

    def __init__(self, phrases: Iterable[str]) -> None:
        # None starts with another, so a text can only start with the last one that sorts before it.
        self._sorted: list[str] = []
        for phrase in sorted(phrases):
            if not (self._sorted and phrase.startswith(self._sorted[-1])):
                self._sorted.append(phrase)
        self._longest = max(map(len, self._sorted), default=0)

    def are_in(self, text: str) -> bool:
        for space in re.finditer(" ", text):
            rest = text[space.start() : space.start() + self._longest]
            after = bisect_right(self._sorted, rest)
            if after and rest.startswith(self._sorted[after - 1]):
                return True
        return False


class HeldOut:
    """A task is known by its id, by its content, or by its question in a message."""

    def __init__(self, pool: Sequence[Task]) -> None:
        held = [task for task in pool if task.split == "heldout"]
        training = [task for task in pool if task.split != "heldout"]
        self._ids = {name for task in held for name in _names(task.task_id)}
        self._marks = {mark for task in held for mark in _marks(task)}
        # Words that a training task has too, such as a game's rules, give nothing away.
        shared = {*map(_question, training), _words("")}
        self._questions = _Phrases({*map(_question, held)} - shared)

    def is_in(self, example: Example) -> bool:
        if any(_marks(task) & self._marks for task in example.tasks):
            return True
        # Two files may number their rows alike, but to lose a row costs less than to leak one.
        if example.task_id and _names(example.task_id) & self._ids:
            return True
        asked = [_words(m["content"]) for m in example.messages if m["role"] in ("system", "user")]
        return any(map(self._questions.are_in, asked))
