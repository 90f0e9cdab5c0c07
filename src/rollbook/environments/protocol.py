"""What every kind of task provides. An environment speaks in messages, and never sees a token.

An `Environment` reads the tasks of its kind and grades what is handed in for them. For each episode
it opens an `Attempt`, which gives the first messages and the tools, answers each reply, and hands
in a `Submission`. The harness owns the tokens, the limits and the endings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Protocol

from pydantic import JsonValue

from rollbook.config.grading import GradingConfig
from rollbook.config.harness import HarnessConfig
from rollbook.config.tasks import TasksConfig
from rollbook.environments.calls import Call, Reply
from rollbook.environments.shell.toolbox import Toolbox
from rollbook.errors import InputError
from rollbook.files.rows.row import InvalidRowError, Row
from rollbook.grading.protocol import Grader, Submission
from rollbook.record.episode import ExitStatus, Grade, Message, Tool
from rollbook.record.task import Task
from rollbook.sandbox.protocol import Sandbox, SandboxProvider, SandboxSpec

Reader = Callable[[Row], Task | None]
"""Reads a row as a task, or gives None if the row is of another kind. Raises InvalidRowError."""
Headers = Sequence[tuple[str, ...]]


class AbortError(Exception):
    """The machinery has failed an episode, which therefore gets no reward."""


class StepError(Exception):
    """An environment failed on a reply. The policy may be the cause, so the episode is scored."""


class Budget(Protocol):
    """The time that an episode has left."""

    def allow(self, timeout: float) -> float:
        """Cut a time limit, so that it ends with the episode."""

    def paused(self) -> AbstractContextManager[None]:
        """Stop the episode's clock for a wait that is no fault of the policy."""


@dataclass(frozen=True)
class Answer:
    """What an attempt makes of one reply."""

    observation: str | None = None
    """What the policy is told, if anything."""
    from_tool: bool = False
    ending: ExitStatus | None = None
    notes: Message = field(default_factory=dict)
    """What to record in the reply's message, such as its reward. The policy never sees it."""
    opening: list[Message] | None = None
    """The first messages of the task's next step, from which the conversation starts afresh."""


@dataclass
class Attempt(ABC):
    """One episode's side of an environment. Its methods raise AbortError or SandboxError."""

    task: Task
    config: HarnessConfig
    sandboxes: SandboxProvider
    toolbox: Toolbox
    """The tools that the config offers to a task with a shell."""
    seed: int
    """The seed of whatever the environment draws. A group's episodes share it."""
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack, init=False)
    """The harness closes this, however the episode ends."""

    single_turn: ClassVar[bool] = False
    """Whether the first reply is always the last."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The tools on offer. They are known once `opening` has returned."""
        return ()

    @property
    def step_timeout(self) -> float | None:
        """The seconds that the present step may take, within the episode's own limit."""
        return None

    async def opening(self) -> list[Message]:
        """Return the first messages, of which the last is the user's."""
        return self.opening_with(self.task.statement)

    def opening_with(self, text: str) -> list[Message]:
        system = [{"role": "system", "content": self.task.system}] if self.task.system else []
        return [*system, {"role": "user", "content": text}]

    async def start(self) -> None:  # noqa: B027
        """Do what is slow and certain to be needed, before the episode's clock runs."""

    async def sandbox(self) -> Sandbox | None:
        """Return the sandbox in which the policy works, starting it if need be."""
        return None

    async def adapt(self, turns: Sequence[str | Call]) -> Sequence[str | Call]:
        """Fit the task's demonstration to this attempt, which will then play it."""
        return turns

    @abstractmethod
    async def answer(self, reply: Reply, budget: Budget, *, is_last: bool) -> Answer:
        """Act on a reply. Raises NoToolCallError if it is not in the form that was asked for.

        A reply with several calls comes once for each, and each fits one of `tools`.
        `is_last` says that neither a call nor a reply will follow.
        """

    async def hand_in(self) -> Submission:
        """Return the policy's work, apart from its messages. It is called only if that counts."""
        return Submission()

    def earned(self) -> Submission:
        """Return what still counts of an episode that ends without handing in."""
        return Submission()


class Trials(NamedTuple):
    """The two submissions that validate a task: the first must resolve it, and the second not."""

    reference: Submission | None
    """It is None if the task has none, and the empty one alone must be tried."""
    empty: Submission
    unsolvable: Callable[[Grade], str | None] | None = None
    """With no reference, it says from the empty one's grade why nothing can resolve the task."""
    bare: Submission | None = None
    """The reference without the built-in grader's marks, which a user's reward may want instead."""


class SandboxNeed(NamedTuple):
    """What a task needs of a sandbox."""

    sort: Hashable
    """If one task of a sort can run on a machine, the others can."""
    key: Hashable
    """Tasks with equal keys need the same things fetched."""
    spec: Callable[[], SandboxSpec]


class Catalogue(Protocol):
    """A source of tasks that is no file of rows. Its tasks bring their own graders."""

    name: str

    def holds(self, value: str) -> bool:
        """Whether a value of `tasks.path` names such a source."""

    def rows(self, value: str, key: str, config: TasksConfig) -> Iterable[Row]:
        """List its tasks, as rows for the environment's reader. `key` is the config key."""

    def identity(self, value: str, key: str, config: TasksConfig) -> JsonValue:
        """Return what stands for its content in a stage key."""


class Environment(ABC):
    """One kind of task. It holds no state, and each method is given only tasks of its kind."""

    attempt: ClassVar[type[Attempt]]
    reads: ClassVar[Literal["response", "patch", "messages", "sandbox"]]
    """The part of a submission that its grader reads. A sandbox is graded before it closes."""
    catalogue: ClassVar[Catalogue | None] = None
    grades_quickly: ClassVar[bool] = False
    """Whether grading takes less time than reading a remembered verdict from a file."""
    answered_in_text: ClassVar[bool] = False
    """Whether a plain reply can solve a task, so that junk replies are worth trying."""

    # Reading tasks.

    def headers(self, config: TasksConfig) -> Headers:
        """Return, for each form of its rows, the columns by which that form is known."""
        return ()

    @abstractmethod
    def reader(self, config: TasksConfig, file: Path | None, *, trusted: bool) -> Reader:
        """Return the reader of one source. Only a trusted source may name this machine's files."""

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise InvalidRowError if the task says too little to be played."""

    @abstractmethod
    def content(self, task: Task) -> object:
        """Return what is asked, as JSON. Ids and the split come from it, so it is fixed."""

    @abstractmethod
    def expectation(self, task: Task) -> Hashable:
        """Return what is right. Tasks of equal content must agree on it."""

    def likenesses(self, task: Task) -> list[str]:
        """Return marks that it shares with other tasks that would give it away."""
        return []

    def local_identity(self, file: Path, rows: Callable[[], Iterable[Row]]) -> str | None:
        """Hash the files of this machine that the rows of a task file name, if there are any."""
        return None

    def attach(self, config: TasksConfig) -> None:  # noqa: B027
        """Let jobs find the files that a stored task knows only by their hashes."""

    # Playing them.

    def limits(self, task: Task, config: HarnessConfig) -> HarnessConfig:
        """Return the harness's limits, tightened by any that the task sets."""
        return config

    def sandbox_need(self, task: Task) -> SandboxNeed | None:
        """Raises an InputError if the task needs something that is not installed."""
        return None

    def demonstration(self, task: Task) -> Sequence[str | Call]:
        """Return the turns that solve a task which `has_demonstration`: texts, or tool calls."""
        return ()

    def as_written(self, task: Task) -> Task:
        """Return the task without what was added to its solution for the built-in grader."""
        return task

    # Grading them.

    @abstractmethod
    def grader(self, config: GradingConfig, sandboxes: SandboxProvider) -> Grader: ...

    def trials(self, task: Task) -> Trials | None:
        """Return what to try, if anything. Raises InvalidRowError if nothing can resolve it."""
        return None

    def known_answer(self, task: Task) -> tuple[Hashable, str] | None:
        """Return what a right reply means, and the reply, if the task's row gives them away."""
        return None

    def well_formed(self, task: Task) -> list[Submission]:
        """Return submissions of which a sound reward can read at least one without raising."""
        return []

    @abstractmethod
    def prediction(self, task: Task, row: Row, config: TasksConfig) -> Submission:
        """Read a submission from a row of a predictions file. Raises InvalidRowError."""

    def grade_log(self, task: Task, log: str, config: GradingConfig) -> tuple[Grade, object]:
        """Grade what a run of the task's tests printed, and give the status of each test."""
        raise InputError(f'task "{task.task_id}" has no tests; use `rollbook grade`')


def require_column(row: Row, name: str) -> None:
    """A misspelt column of a predictions file must not pass for a model that handed in nothing."""
    if name not in row.fields:
        raise InvalidRowError(f"{name} is missing; give null if the model handed in nothing")
