"""Validates each task once, however many runs and processes ask."""

import asyncio
import json
import secrets
from contextlib import suppress
from itertools import count
from pathlib import Path

from rollbook.config.grading import GradingConfig
from rollbook.config.schema import Config
from rollbook.environments.kinds import environment_of
from rollbook.grading.protocol import Grader
from rollbook.record.task import SetAside, Task
from rollbook.store.fingerprint import package_fingerprint, plugin_fingerprint
from rollbook.store.hashing import value_sha256
from rollbook.store.origin import append_line, read_lines
from rollbook.store.reads import changed_reads
from rollbook.store.watch import current_watch
from rollbook.tasks.validation import examine, set_aside

_CACHE = Path(".rollbook", "validation")
_CODE = ("environments", "files", "grading", "sandbox", "tasks")


class Validator:
    def __init__(self, config: Config, grader: Grader) -> None:
        self._config, self._grader = config, grader
        self._keys: dict[str, str] = {}
        self._slots = asyncio.Semaphore(config.schedule.max_in_flight)

    async def check(self, task: Task) -> Task | SetAside:
        """Raises a RollbookError when the machinery fails, and remembers nothing of that."""
        if (verdict := self.known(task)) is None:
            async with self._slots:
                verdict, timed_out = await examine(
                    task, self._grader, network=self._config.sandbox.network
                )
            if not timed_out:
                self._remember(task, verdict)
        return verdict

    def known(self, task: Task) -> Task | SetAside | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            if path := self._entry(task):
                entry = json.loads(path.read_bytes())
                if entry["reason"] is not None:
                    return set_aside(task, entry["reason"])
                return task.model_copy(update={"validated": bool(entry["validated"])})
        return None

    def _remember(self, task: Task, verdict: Task | SetAside) -> None:
        if path := self._entry(task):
            entry = {
                "task_id": task.task_id,
                "validated": isinstance(verdict, Task) and verdict.validated,
                "reason": verdict.reason if isinstance(verdict, SetAside) else None,
            }
            # Not flushed to disk: an entry that a crash damages is only made again.
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = path.with_name(f".{secrets.token_hex(8)}")
            scratch.write_text(json.dumps(entry), encoding="utf-8")
            scratch.replace(path)

    def _entry(self, task: Task) -> Path | None:
        """None for a task that is checked faster than a file is read."""
        grading = self._config.grading_of(task.mix_source)
        own_reward = grading.reward
        if environment_of(task).grades_quickly and not own_reward:
            return None
        # A task keeps its entry in another pool, unless a user's reward may read its labels.
        content = task.model_dump(mode="json", exclude={"validated"})
        if not own_reward:
            content = {"spec": content["spec"], "row": task.metadata.get("instance_id")}
        key = value_sha256([content, self._grader_key(grading)])
        return _CACHE / key[:2] / f"{key}.json"

    def _grader_key(self, grading: GradingConfig) -> str:
        if (known := grading.model_dump_json()) not in self._keys:
            code = [package_fingerprint(name) for name in _CODE]
            key = [[grading.identity(), self._config.sandbox.identity()], code]
            self._keys[known] = (
                _with_files_read(value_sha256([*key, plugin_fingerprint(grading.reward)]))
                if grading.reward
                else value_sha256(key)
            )
        return self._keys[known]


def _with_files_read(key: str) -> str:
    """A key for the verdicts that were given while the reward's files were as they are now.

    Whoever uses them depends on those files too, though its own reward may never open them.
    """
    if (watch := current_watch()) is None:
        return secrets.token_hex(16)  # Its files are unknown, so no other process may share these.
    for number in count():
        path = (_CACHE / "reads" / f"{key}-{number}.jsonl").absolute()
        reads = {entry: value for entry, value in read_lines(path)}  # noqa: C416
        if not changed_reads(reads) and all(watch.code.get(e, v) == v for e, v in reads.items()):
            break
    for entry, value in watch.code.items():
        if entry not in reads:
            append_line(path, [entry, value])
    for entry, value in reads.items():
        watch.add(entry, value)
    watch.listeners.append(lambda entry, value: append_line(path, [entry, value]))
    return path.stem
