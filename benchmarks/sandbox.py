"""What the default sandbox costs in an episode of the demo's tasks, and in its grading.

    python benchmarks/sandbox.py

The episodes' sandboxes are all open at once. CPU time includes all that this process starts.
"""

import asyncio
import sys

import psutil

from rollbook.config.grading import GradingConfig
from rollbook.config.harness import HarnessConfig
from rollbook.config.sandbox import SandboxConfig
from rollbook.config.tasks import TasksConfig
from rollbook.environments.grader import TaskGrader
from rollbook.environments.kinds import environment_of
from rollbook.environments.protocol import Attempt
from rollbook.environments.shell.toolbox import Toolbox
from rollbook.grading.protocol import Submission
from rollbook.sandbox.factory import open_sandboxes
from rollbook.tasks.pool import load_pool

COUNT = 64


def cpu_ms() -> float:
    return 1000 * sum(psutil.Process().cpu_times()[:4])


async def play(attempt: Attempt) -> Submission:
    await attempt.start()
    sandbox = await attempt.sandbox()
    assert sandbox
    for command in ("cat *.py", "echo >>$(ls *.py | head -1)"):
        await sandbox.exec(command, timeout=60)
    return await attempt.hand_in()


async def main() -> None:
    tasks = load_pool(TasksConfig(heldout="all", limit=COUNT)).tasks
    sandboxes, harness = open_sandboxes(SandboxConfig(kind="bubblewrap")), HarnessConfig()
    tools = Toolbox(harness.tools)
    attempts = [environment_of(t).attempt(t, harness, sandboxes, tools, 0) for t in tasks]

    started = cpu_ms()
    patches = await asyncio.gather(*map(play, attempts))
    memory = sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True))
    await asyncio.gather(*(attempt.cleanup.aclose() for attempt in attempts))
    played = cpu_ms()
    grades = await asyncio.gather(
        *map(TaskGrader(GradingConfig(), sandboxes).grade, tasks, patches)
    )
    graded = cpu_ms()

    if not all(grade.tests_passed or grade.tests_failed for grade in grades):
        sys.exit("some tests did not run, so the figures would be too low")
    print(f"an episode of two commands and a patch: {(played - started) / COUNT:.0f} ms of CPU")
    print(f"grading it: {(graded - played) / COUNT:.0f} ms of CPU")
    print(f"an open sandbox: {memory / COUNT / 2**20:.1f} MiB (PSS)")


if __name__ == "__main__":
    asyncio.run(main())
