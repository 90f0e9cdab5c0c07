"""Whole `train` runs on real sandboxes that die, hang and are flooded. Replies are scripted."""

import asyncio
import itertools
import os
import random
import signal
import threading
from collections import defaultdict
from contextvars import ContextVar
from pathlib import Path

import pytest
from support.episodes import CHAT
from support.projects import rows, run_here
from support.sandboxes import children, until

from rollbook.environments.calls import Call
from rollbook.errors import RollbookError
from rollbook.harness.agent import Harness
from rollbook.harness.dialect import Dialect
from rollbook.harness.sessions.endpoint import Endpoint
from rollbook.model.chat import Chat
from rollbook.rollout import rollouts
from rollbook.sampler.protocol import Completion
from rollbook.sandbox.local.supervised import SupervisedSandbox

pytestmark = pytest.mark.slow

EXPERIMENT = """\
# @package _global_
defaults: [toy, _self_]
tasks: {path: null, heldout_size: 1, repair: {train: 6, unseen: 0}, validation: none}
harness: {max_turn_tokens: 1000, max_observation_chars: 100}
rft: {enabled: false}
train: {steps: 3, groups_per_step: 2, group_size: 4}
algorithm: {dynamic_sampling: {enabled: false}}
"""
BUILT_IN = ["harness.tool_format=hermes"]
MINI = ["harness=mini_swe_agent", "harness.agent_options.instance_template=Go"]
EPISODE = ContextVar("episode", default=None)


def bash(command):
    return Call("bash", {"command": command})


class Run:
    """Stands in the sampler's place. Every other episode makes the fix; no two patches agree."""

    gap_bound = 100.0

    def __init__(self, monkeypatch, chat):
        self.monkeypatch, self.chat = monkeypatch, chat
        self.replies, self.fixes, self.endpoints, self.version = {}, {}, set(), 0
        self.instead = iter(())
        """Commands for the episodes that make no fix."""
        play, start = Harness.run, Endpoint.start_session

        async def run(harness, task, sampler, *, affinity, seed, **rest):
            fixes = self.fixes[affinity] = len(self.fixes) % 2 == 0
            work = f"git apply <<'END'\n{task.spec.patch}END" if fixes else next(self.instead, "")
            self.replies[affinity] = iter([bash(f"echo {seed} >mark\n{work}"), self.submit])
            EPISODE.set((affinity, seed, "playing"))
            try:
                return await play(harness, task, sampler, affinity=affinity, seed=seed, **rest)
            finally:
                EPISODE.set((affinity, seed, "grading"))

        def start_session(endpoint, session):
            self.endpoints.add(endpoint)
            assert endpoint.live_sessions < 8  # None is left over from an earlier step.
            return start(endpoint, session)

        monkeypatch.setattr(Harness, "run", run)
        monkeypatch.setattr(Endpoint, "start_session", start_session)
        monkeypatch.setattr(rollouts, "open_sampler", lambda *_: self)

    def train(self, agent, *overrides):
        mini = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
        self.submit = mini if agent == MINI else Call("submit")
        return run_here("experiment=faults", *agent, *overrides, until="train").of("train")[0]

    def break_calls(self, share):
        """Before this share of calls, the sandbox's own process is killed, or frozen."""
        self.calls, self.struck, self.supervisors = 0, defaultdict(list), set()
        call, spawn = SupervisedSandbox._call, SupervisedSandbox.spawn
        dice = {}

        async def spawning(sandbox, *arguments, **named):
            sandbox.owner, sandbox.count = EPISODE.get(), itertools.count()
            await spawn(sandbox, *arguments, **named)

        async def calling(sandbox, message, seconds=0):
            if sandbox.owner and (process := sandbox._process):
                episode, seed, phase = sandbox.owner
                phase = phase if next(sandbox.count) else "starting"
                listing = Path(f"/proc/{process.pid}/task/{process.pid}/children")
                await until(listing.read_text)
                self.supervisors.add(supervisor := int(listing.read_text()))
                self.calls += 1
                if (roll := dice.setdefault(seed, random.Random(seed)).random()) < share:
                    how = signal.SIGKILL if roll < share / 2 else signal.SIGSTOP
                    self.struck[episode].append((phase, how))
                    os.kill(supervisor, how)
                    if how == signal.SIGSTOP:  # The wait is as it would be, only shorter.
                        seconds = 0.1 - sandbox._config.call_timeout
            return await call(sandbox, message, seconds)

        self.monkeypatch.setattr(SupervisedSandbox, "spawn", spawning)
        self.monkeypatch.setattr(SupervisedSandbox, "_call", calling)

    async def generate(self, request):
        call = next(self.replies.get(request.affinity, iter([self.submit])))
        ids = self.chat.encode_reply(Dialect(CHAT, "hermes").write(call))
        return Completion(
            token_ids=ids,
            logprobs=[-5.5] * len(ids),
            versions=[self.version] * len(ids),
            kept_tokens=None,
            finish_reason="stop",
        )

    async def load(self, weights, version):
        self.version = version

    def enrol(self, affinities):
        pass

    def release(self, affinity):
        pass

    async def close(self):
        pass


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.fixture
def run(toy, tiny_model, monkeypatch):
    Path("conf/experiment/faults.yaml").write_text(EXPERIMENT)
    before, run = children(), Run(monkeypatch, Chat.load(tiny_model))
    yield run
    assert children() <= before
    assert not any(endpoint.live_sessions for endpoint in run.endpoints)
    asyncio.run(until(lambda: not any(map(is_running, getattr(run, "supervisors", ())))))
    asyncio.run(until(lambda: not any("mini-swe" in t.name for t in threading.enumerate())))


@pytest.mark.parametrize("agent", [BUILT_IN, MINI], ids=["built-in", "mini-swe-agent"])
def test_with_a_tenth_of_calls_failing_a_run_ends_and_those_episodes_are_excluded(run, agent):
    run.break_calls(0.1)
    job = run.train(agent)
    episodes, steps = rows(job.folder, "FROM episodes"), rows(job.folder, "FROM steps")
    strikes = [how for struck in run.struck.values() for _, how in struck]
    assert set(strikes) == {signal.SIGKILL, signal.SIGSTOP}
    assert 0.05 < len(strikes) / run.calls < 0.15
    assert (len(episodes), len(steps), len(run.endpoints)) == (24, 3, agent == MINI)
    assert any(step["grad_norm"] for step in steps)

    for episode in episodes:
        phases = [phase for phase, _ in run.struck[episode["episode_id"]]]
        if "playing" in phases:
            assert (episode["exit_status"], episode["fate"]) == ("Aborted", "excluded")
            assert "the sandbox" in episode["error"]
        elif len(phases) < 3:  # A start and a grading are each tried three times.
            assert (episode["exit_status"], episode["fate"]) == ("Submitted", "trained")
        if episode["fate"] == "excluded":
            assert (episode["reward"], episode["resolved"], episode["advantage"]) == (None,) * 3
        else:
            assert episode["reward"] == run.fixes[episode["episode_id"]]
    sums = rows(job.folder, "SELECT sum(advantage) AS total FROM episodes GROUP BY group_id")
    assert all(abs(row["total"] or 0) < 1e-5 for row in sums)
    excluded = sum(episode["fate"] == "excluded" for episode in episodes)
    assert 0 < excluded == sum(step["n_excluded"] for step in steps)


def test_a_run_in_which_most_episodes_abort_stops_and_says_why(run):
    run.break_calls(0.6)
    why = r"step 2: for 2 steps most episodes had no reward; [5-8] of 8 .*aborted.*: the sandbox"
    with pytest.raises(RollbookError, match=why) as stop:
        run.train(BUILT_IN, "train.patience=2", "sandbox.start_attempts=1")
    assert stop.value.exit_code == 1
    (folder,) = Path("results/train").glob("[!.]*")
    assert not (folder / "manifest.json").exists()
    aborted = rows(folder, "SELECT fate, reward FROM episodes WHERE exit_status = 'Aborted'")
    assert len(aborted) > 8
    assert aborted == [{"fate": "excluded", "reward": None}] * len(aborted)


def test_a_flood_is_scored_as_a_failure_and_costs_no_other_episode(run):
    # Each ends by itself at a harmless size, if its limit does not bind. It holds what it took
    # until then, so that no order of scheduling lets it pass.
    forks = "import os, time; [os.fork() or os._exit(time.sleep(30) or 0) for _ in range(32)]"
    floods = {
        "yes | head -c 100M": "[output cut]",
        "for n in {1..9}; do head -c 3M /dev/urandom >$n || exit; done": "[exit code",
        "tail -c 300M < <(head -c 300M /dev/zero; sleep 30) >/dev/null": "[exit code",
        f"exec python -Sc '{forks}'": "[exit code",
    }
    run.instead = iter(floods)
    limits = ["sandbox.memory_mb=128", "sandbox.disk_mb=8", "sandbox.max_processes=16"]
    job = run.train(BUILT_IN, "train.steps=1", *limits)
    episodes = {row["episode_id"]: row for row in rows(job.folder, "FROM episodes")}
    found = {name: (row["fate"], row["reward"]) for name, row in episodes.items()}
    assert found == {name: ("trained", fixes) for name, fixes in run.fixes.items()}
    flooders = (episodes[name] for name, fixes in run.fixes.items() if not fixes)
    for episode, sign in zip(flooders, floods.values(), strict=True):
        assert sign in str(episode["messages"])
