"""One episode of a user's own environment, with scripted replies."""

import asyncio
import json
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.episodes import Broken, Watched, harness, observations, play, published_chat
from support.own_code import GUESS, game_task, write_module

from rollbook.config.grading import GradingConfig
from rollbook.config.model import SamplingConfig
from rollbook.config.tasks import TasksConfig
from rollbook.environments.custom.caller import Caller
from rollbook.environments.grader import TaskGrader
from rollbook.errors import InputError
from rollbook.record.episode import Episode, Slot
from rollbook.rollout.rewards import grade_episode
from rollbook.sandbox.slots import LoopSemaphore
from rollbook.tasks.pool import load_pool
from rollbook.tasks.readiness import one_of_each_need

SLOT = Slot(run_id="r", seed=0, split="train", step=1, draw=0, task_id="g", sample_index=0)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def graded(transcript, task, **grading):
    grader = TaskGrader(GradingConfig(**grading), Broken())
    return asyncio.run(grade_episode(Episode(slot=SLOT, transcript=transcript), task, grader))


def game(step, *, reset='return "Go."', more="", head="def"):
    """A task whose class has these bodies. Its `close` leaves a note in the module."""
    source = f"""
import asyncio, random, sys, time
import numpy as np
from rollbook.sandbox.protocol import SandboxSpec
closed = []
class Game:
    def __init__(self, task, seed):
        self.task, self.seed, self.turn = task, seed, 0
    {head} reset(self{", sandbox" * ("sandbox =" in more)}):
        {reset}
    {head} step(self, reply):
        self.turn += 1
        {step}
    {head} close(self):
        closed.append(self.turn)
    {more}
"""
    return game_task(source, "Game")


def test_rewards_add_up_over_the_steps_and_each_is_on_record():
    task = game_task(secret=4)
    transcript = play(["1", "7", "4"], task)
    assert (transcript.exit_status, transcript.n_steps) == ("Submitted", 3)
    assert observations(transcript) == ["Higher.", "Lower.", "Yes."]
    assert [m["reward"] for m in transcript.messages if "reward" in m] == [-0.125, -0.125, 1]
    episode = graded(transcript, task)
    assert (episode.raw_reward, episode.resolved, episode.grade.parts) == (0.75, False, None)


@pytest.mark.parametrize(
    ("limits", "replies", "reward"),
    [({"max_turns": 10}, ["a"] * 10, 1), ({"max_turn_tokens": 3}, ["a", "a", "too long"], 0.2)],
)
def test_a_limit_keeps_the_rewards_so_far(limits, replies, reward):
    task = game('return Step("On.", 0.1)')
    episode = graded(play(replies, task, **limits), task)
    assert episode.transcript.exit_status == "LimitsExceeded"
    assert (episode.raw_reward, episode.resolved) == (reward, reward == 1)


@pytest.mark.parametrize(("reward", "verdict"), [(0.25, True), (5, False)])
def test_a_step_may_give_the_verdict(reward, verdict):
    task = game(f"return Step(reward={reward}, done=True, resolved={verdict})")
    episode = graded(play(["a"], task), task)
    assert (episode.raw_reward, episode.resolved) == (reward, verdict)


def test_parts_are_summed_over_steps_and_weighted():
    rewards = '[{"win": np.float32(1), "cost": 2}, 0.5, {"cost": 1}]'
    task = game(f'return Step("On.", {rewards}[self.turn - 1])')
    episode = graded(play(["a"] * 3, task, max_turns=3), task, weights={"cost": -0.25})
    assert episode.grade.parts == {"cost": 3, "reward": 0.5, "win": 1}
    assert (episode.raw_reward, episode.resolved) == (0.75, False)


@pytest.mark.parametrize("head", ["def", "async def"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", "game:Game.step raised ZeroDivisionError at game.py, line 15: division by zero"),
        ('return "text", 1, True', "game:Game.step returned tuple, not a rollbook.Step"),
        (
            'return Step(reward=float("nan"))',
            "game:Game.step: the reward is nan, which is not finite",
        ),
        ("return Step(7)", "game:Game.step gave int where text was due"),
    ],
)
def test_a_step_that_fails_ends_the_episode_unresolved_with_its_rewards(head, fault, cause):
    task = game(f'if self.turn == 1: return Step("On.", 2)\n        {fault}', head=head)
    episode = graded(play(["a", "b"], task), task)
    assert (episode.transcript.exit_status, episode.transcript.error) == ("EnvironmentError", cause)
    assert (episode.raw_reward, episode.resolved, episode.grade.flags) == (2, False, ("raised",))
    assert sys.modules["game"].closed == [2]


@pytest.mark.parametrize(
    ("head", "hang"), [("def", "while True: pass"), ("async def", "await asyncio.sleep(9999)")]
)
def test_a_step_that_hangs_is_given_up(head, hang):
    task = game(f'if self.turn == 1: return Step("On.", 0.5)\n        {hang}', head=head)
    episode = graded(play(["a", "b"], task, command_timeout=2), task)
    assert episode.transcript.error == "game:Game.step took more than harness.command_timeout (2 s)"
    assert (episode.raw_reward, episode.resolved) == (0.5, False)
    assert sys.modules["game"].closed == [2]
    for thread in [thread for thread in threading.enumerate() if thread.name == "environment"]:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize("reset", ['raise OSError("no board")', "return None"])
def test_a_reset_that_fails_excludes_the_episode(reset):
    task = game("pass", reset=reset)
    episode = graded(play(["a"], task), task)
    assert (episode.transcript.exit_status, episode.reward) == ("Aborted", None)
    assert episode.transcript.error.startswith("game:Game.reset ")
    assert sys.modules["game"].closed == [0]


def test_sys_exit_stops_the_run_and_is_named():
    with pytest.raises(InputError, match=r"game:Game called sys.exit\(3\) in game.py"):
        play(["a"], game("sys.exit(3)"))


def test_the_global_generators_are_each_episodes_own():
    draw = 'f"{random.random()} {np.random.rand()}"'
    task, shared = game(f"return Step({draw})", reset=f"return {draw}"), harness(max_turns=2)

    async def one(seed):
        (sampler := Watched(["a", "b"])).enrol(["e"])
        played = await shared.run(
            task, sampler, sampling=SamplingConfig(), affinity="e", seed=0, task_seed=seed
        )
        return [m["content"] for m in played.transcript.messages if m["role"] == "user"]

    async def side_by_side():
        return await asyncio.gather(*map(one, range(8)))

    for seed, told in enumerate(asyncio.run(side_by_side())):
        ours, numpys = random.Random(seed), np.random.RandomState(seed)
        assert told == [f"{ours.random()} {numpys.rand()}" for _ in range(3)]


def test_an_episode_cannot_change_the_task():
    task = game('return Step(self.task.metadata.pop("instance_id"), done=True)')
    assert [observations(play(["a"], task)) for _ in range(2)] == [["g"], ["g"]]


def test_thinking_is_not_passed_on():
    task, chat = game("return Step(reply, done=True)"), published_chat("qwen3")[0]
    transcript = play(["<think>\n5?\n</think>\n\n7"], task, chat=chat, tool_format="hermes")
    assert observations(transcript) == ["7"]


PEEK = '''tools = ["peek"]
    def peek(self, box):
        """Look into a box."""
        return Step("A coin.", -0.5) if box == "left" else "Nothing."
'''


def peek(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'peek', 'arguments': arguments})}\n</tool_call>"


def test_the_rewards_of_a_replys_calls_add_up():
    more = PEEK.replace('"Nothing."', 'Step("Nothing.", {"care": 0.25})')
    task = game("return Step(reward=2, done=True)", more=more)
    left, right = peek(box="left"), peek(box="right")
    transcript = play([left * 2, left + right * 2, "So."], task, tool_format="hermes")
    rewards = [message["reward"] for message in transcript.messages if "reward" in message]
    assert rewards == [-1, {"care": 0.5, "reward": -0.5}, 2]
    assert graded(transcript, task).raw_reward == 1


def test_a_call_goes_to_its_tool_and_any_other_reply_to_step():
    task = game('return Step(reward=2 * (reply == "left"), done=True)', more=PEEK)
    replies = [peek(box="right"), peek(lid="up"), peek(box="left"), "left"]
    transcript = play(replies, task, tool_format="hermes", max_format_errors=2)
    assert "Look into a box." in transcript.messages[0]["content"]
    assert observations(transcript) == [
        "Nothing.",
        "The call must be peek(box: string).",
        "A coin.",
    ]
    assert graded(transcript, task).raw_reward == 1.5
    with pytest.raises(InputError, match=r"need harness\.tool_format=hermes"):
        play(replies, task)


@pytest.mark.parametrize("spec", ["SandboxSpec()", "staticmethod(lambda task: SandboxSpec())"])
def test_it_may_ask_for_a_sandbox(spec):
    task = game(
        "return Step((await self.box.exec(reply, timeout=20)).output)",
        reset='self.box = sandbox; await sandbox.put({"n": b"41"}); return "Go."',
        more=f"sandbox = {spec}",
        head="async def",
    )
    assert one_of_each_need([task]) == [task]
    assert observations(play(["echo $(($(cat n) + 1))"], task, max_turns=1)) == ["42\n"]
    assert play(["true"], task, sandboxes=Broken()).exit_status == "Aborted"


def test_waiting_for_other_episodes_commands_is_no_hang():
    slot = LoopSemaphore(1)

    async def command():
        async with slot():
            return "ran"

    async def main():
        async with slot():
            call = asyncio.create_task(Caller(0, timeout=0.05).call("step", command))
            await asyncio.sleep(0.3)
        return await call

    assert asyncio.run(main()) == "ran"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("task, seed", "task", r"needs __init__\(self, task, seed\)"),
        ("def step", "def act", "has no method step"),
        ("def reset(self)", "def reset(self, sandbox)", r"needs reset\(self\)"),
        ("class Guess:", "class Guess:\n    tools = ['reset']", "reset needs a docstring"),
        ("class Guess:", "class Guess:\n    sandbox = True", "must be a SandboxSpec"),
        ("class Guess:", "def Guess():", "is not a class"),
    ],
)
def test_a_class_that_cannot_play_is_refused_before_any_episode(old, new, message):
    with pytest.raises(InputError, match=f"tasks.environment: game:Guess.*{message}"):
        one_of_each_need([game_task(GUESS.replace(old, new), secret=1)])


def pool(name, text):
    Path(name).write_text(text)
    return load_pool(TasksConfig(path=name, environment="game:Guess", heldout_size=2))


def test_equal_prompts_with_different_columns_are_different_tasks():
    rows = [{"prompt": "Guess.", "secret": n} for n in (1, 2, 3, 4, 5, 5)]
    found = pool("games.jsonl", "\n".join(map(json.dumps, rows)))
    assert sorted(task.metadata["secret"] for task in found.tasks) == [1, 2, 3, 4, 5]
    assert [aside.reason.split()[0] for aside in found.set_aside] == ["duplicate"]


@pytest.mark.parametrize(
    "text", ["instance_id\na\nb\nc\nd\n", "Games\n\nInstance ID;Secret\na;1\nb;1\nc;1\nd;1\n"]
)
def test_a_row_needs_only_an_id(text):
    assert sorted(task.task_id for task in pool("games.csv", text).tasks) == [*"abcd"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (",,points", "instance_id is missing"),
        ("All games,,6", "prompt is missing"),
        ("Total,3,6", "'Total' looks like"),
    ],
)
def test_a_sheets_units_and_totals_are_no_tasks(line, cause):
    with pytest.raises(InputError, match=f"games.csv, line 5: {cause}"):
        pool("games.csv", f"instance_id,prompt,secret\na,Go,1\nb,Go,2\nc,Go,3\n{line}\n")


@pytest.mark.parametrize("cell", ['[""4"", ""6""]', "['4', '6']", "[4, 6]"])
def test_a_sheet_holds_a_demonstration_as_json_or_as_pandas_saves_it(cell):
    rows = "".join(f'{name},{name},"{cell}"\n' for name in "abcd")
    tasks = pool("games.csv", f"instance_id,secret,demonstration\n{rows}").tasks
    assert {task.spec.demonstration for task in tasks} == {("4", "6")}


def test_a_reward_of_ones_own_takes_the_place_of_the_steps():
    task = game_task(secret=4)
    write_module(
        """
        def few(task, submission):
            steps = [message["reward"] for message in submission.messages if "reward" in message]
            return {"won": steps[-1] == 1, "turns": len(steps)}

        def brittle(task, submission):
            return int(submission.response)
        """,
        "judge",
    )
    episode = graded(play(["1", "4"], task), task, reward="judge:few", weights={"turns": -0.125})
    assert (episode.raw_reward, episode.grade.parts) == (0.75, {"turns": 2, "won": 1})
    # No reference shows whether the reward is at fault, and the policy must not escape by it.
    episode = graded(play(["1"], task, max_turns=1), task, reward="judge:brittle")
    assert (episode.raw_reward, episode.grade.flags) == (0, ("crashed", "raised"))
