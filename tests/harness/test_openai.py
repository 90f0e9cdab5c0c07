"""Episodes behind an endpoint: what is sent, what is recorded, and whose a failure is."""

import asyncio
import json
import socket
import tempfile
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.endpoint import Response, calls, fails, in_turn, says, serve
from support.episodes import MATH, REPO
from support.harbor import TOML, WithoutImages, make_task
from support.own_code import game_task

from rollbook.config.schema import Config
from rollbook.environments.grader import TaskGrader
from rollbook.errors import InputError, RollbookError
from rollbook.harness import clock
from rollbook.harness.openai import OpenaiHarness
from rollbook.sampler.openai import client
from rollbook.sampler.openai.sampler import OpenaiSampler
from rollbook.sandbox.factory import open_sandboxes

KEY = "k3y-of-this-test"
SUBMIT, ANSWER = calls(("submit", "")), says("#### 2")
TOO_LONG = fails(400, "This model's maximum context length is 64 tokens.")
ECHO = """
class Echo:
    tools = ("echo",)
    def __init__(self, task, seed): pass
    def reset(self): return "Go."
    def echo(self, text):
        "Echoes."
        return Step(text, reward=0.25)
    def step(self, reply): return Step(reward=float(reply), done=True)
"""


@pytest.fixture(autouse=True)
def now(tmp_path, monkeypatch):
    """The time of the client and of an episode's clock. It passes only in the client's waits."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    time = SimpleNamespace(seconds=0.0)

    async def sleep(seconds):
        time.seconds += seconds

    fake = SimpleNamespace(monotonic=lambda: time.seconds, time=lambda: 1e9 + time.seconds)
    monkeypatch.setattr(client, "time", fake)
    monkeypatch.setattr(client, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(clock, "monotonic", fake.monotonic)
    return time


def play_at(url, task, *, openai=None, sampling=None, sandboxes=None, **harness):
    config = Config(
        experiment="x",
        model={"name": "m"},
        sampler={"kind": "openai", "openai": {"url": url, "model": "m", **(openai or {})}},
        harness={"tool_format": "hermes", **harness},
        eval={"only": True, "sampling": sampling or {}},
    )

    async def run():
        boxes = sandboxes or open_sandboxes(config.sandbox)
        sampler = OpenaiSampler(config, Path(tempfile.mkdtemp(dir=".")))
        grader = TaskGrader(config.grading, boxes)
        try:
            playing = OpenaiHarness(config.harness, sampler, boxes)
            return await playing.run(task, seed=0, task_seed=0, grader=grader)
        finally:
            await sampler.close()
            await grader.close()

    return asyncio.run(run())


def play(responses, task=MATH, **settings):
    """Returns the transcript, and the requests."""
    with serve(in_turn(*responses)) as server:
        return play_at(server.url, task, **settings).transcript, server.requests


def echo():
    return game_task(ECHO, "Echo")


def test_a_request_holds_the_settings_and_a_reply_its_thinking_and_counts():
    with serve(in_turn(says("#### 2", usage=(7, 5), reasoning="Hm."))) as server:
        extra = {"extra_body": {"reasoning_effort": "low", "top_p": None, "seed": None}}
        transcript, _ = play_at(server.url, MATH, openai=extra, sampling={"top_k": 5})
    question = {"role": "user", "content": "1+1?"}
    assert server.requests == [
        {"model": "m", "messages": [question], "max_tokens": 256, "temperature": 1, "top_k": 5}
        | {"reasoning_effort": "low"}
    ]
    assert server.keys == [f"Bearer {KEY}"]
    reply = {"role": "assistant", "content": "#### 2", "reasoning_content": "Hm."}
    assert (transcript.messages, transcript.exit_status) == ([question, reply], "Submitted")
    assert (transcript.segments, transcript.usage, transcript.tools) == ([], (7, 5), None)


def test_a_repository_is_changed_through_native_calls_and_its_shell_lacks_the_key():
    both = calls(("bash", {"command": "env"}), ("bash", {"command": "echo z = 3 >> a.py"}))
    transcript, requests = play([both, SUBMIT], REPO)
    assert (transcript.exit_status, transcript.usage) == ("Submitted", (10, 6))
    assert "+z = 3" in transcript.model_patch
    assert [t["function"]["name"] for t in transcript.tools] == ["bash", "edit", "submit"]
    assert [r["tools"] for r in requests] == [transcript.tools] * 2
    assert requests[1]["messages"] == transcript.messages[:-1]
    assert [m.get("tool_call_id") for m in transcript.messages] == [None, None, "id0", "id1", None]
    assert "PATH=" in transcript.messages[2]["content"]
    assert KEY not in json.dumps(transcript.messages)
    assert requests[0]["seed"] != requests[1]["seed"]


def test_a_harbor_task_starts_each_step_afresh_and_is_graded_in_its_sandbox(tmp_path):
    steps = '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n'
    files = {"task.toml": f"{TOML}\n{steps}", "instruction.md": None}
    task = make_task(tmp_path / "t", files | {f"steps/{n}/instruction.md": n for n in "ab"})
    with serve(in_turn(SUBMIT, calls(("bash", {"command": "echo 1 >n"})), SUBMIT)) as server:
        transcript, grade = play_at(server.url, task, sandboxes=WithoutImages())
    assert grade.reward == 0.5
    assert server.requests[1]["messages"] == [{"role": "user", "content": "b"}]
    assert [m.get("segment") for m in transcript.messages] == [None, None, 1, 1, 1, 1]


def test_an_environments_rewards_are_recorded_and_never_sent():
    twice = calls(("echo", {"text": "a"}), ("echo", {"text": "b"}), reasoning="Hm.")
    transcript, requests = play([twice, says("<think>2?</think>1")], echo())
    assert [m.get("reward") for m in transcript.messages] == [None, 0.5, None, None, 1]
    assert requests[1]["messages"][1].keys() == {"role", "content", "tool_calls", "reasoning"}
    assert play([says("no number")], echo())[0].exit_status == "EnvironmentError"


@pytest.mark.parametrize(
    ("bad", "kept"),
    [
        (calls(("echo", '{"text": ')), '{"text": '),
        (calls(("echo", "[1]")), "[1]"),
        (calls(("echo", '{"text": "\\ud800"}')), "ud800"),
        (calls(("echo", {"text": "a"}), ("shout", {"text": "a"})), "shout"),
        (calls(("echo", {"words": "a"})), "words"),
        (fails(400, code="tool_use_failed", failed_generation="<echo"), "<echo"),
    ],
)
def test_a_bad_call_is_the_policys_format_error_and_the_conversation_can_go_on(bad, kept):
    transcript, _ = play([bad], echo())
    reply = transcript.messages[1]
    assert (transcript.exit_status, transcript.error) == ("FormatError", reply["format_error"])
    assert kept in reply["content"]
    assert "tool_calls" not in reply
    assert play([bad, says("1")], echo(), max_format_errors=2)[0].exit_status == "Submitted"


@pytest.mark.parametrize(
    ("responses", "limits", "ending", "cut"),
    [
        ([says("1", "length")], {}, "LimitsExceeded", True),
        ([says("1", usage=(10, 257))], {}, "LimitsExceeded", True),
        ([says("1", usage=(90, 11))], {"max_context_tokens": 100}, "LimitsExceeded", True),
        ([says("1", usage=(90, 10))], {"max_context_tokens": 100}, "Submitted", False),
        ([calls(("echo", {"text": "a"}))], {"max_turns": 2}, "LimitsExceeded", False),
        ([calls(("echo", {"text": "a"}))], {"max_response_tokens": 6}, "LimitsExceeded", False),
        ([calls(("echo", {"text": "a"})), TOO_LONG], {}, "LimitsExceeded", False),
        ([TOO_LONG], {}, "Aborted", False),
        ([says("1", "content_filter")], {}, "Aborted", False),
    ],
)
def test_a_limit_is_scored_only_if_the_policy_ran_into_it(responses, limits, ending, cut):
    transcript, _ = play(responses, echo(), **limits)
    assert (transcript.exit_status, transcript.truncated) == (ending, cut)


def test_a_token_limit_that_the_server_cannot_reserve_or_does_not_know_costs_no_episode():
    transcript, requests = play([TOO_LONG, ANSWER])
    assert transcript.exit_status == "Submitted"
    assert [request.get("max_tokens") for request in requests] == [256, None]
    transcript, requests = play([fails(400, "Use 'max_completion_tokens' instead."), ANSWER])
    assert transcript.exit_status == "Submitted"
    assert (requests[1]["max_completion_tokens"], "max_tokens" in requests[1]) == (256, False)


def test_compaction_goes_by_the_endpoints_counts():
    script = [calls(("echo", {"text": "a"}), usage=(47, 3)), says("So far."), says("1")]
    transcript, requests = play(script, echo(), compaction={"summarize_at_tokens": 50})
    assert [request.get("tool_choice") for request in requests] == [None, "none", None]
    opening, summary = requests[2]["messages"]
    assert (opening["content"], summary["content"].endswith("So far.")) == ("Go.", True)
    assert (transcript.exit_status, transcript.n_steps) == ("Submitted", 3)


def test_counts_that_the_endpoint_does_not_give_are_unknown():
    assert play([says("\ud800", usage=None)])[0].usage == (None, None)
    with pytest.raises(InputError, match="reports no `usage`"):
        play([says("1", usage=None)], max_response_tokens=9)


@pytest.mark.parametrize(
    "failure",
    [
        *(fails(500), fails(503), fails(408), None),
        *(Response("<html>"), fails(200), Response({"choices": []}), says("2", "abort")),
    ],
)
def test_a_failure_is_tried_again_and_at_last_aborts_the_episode(failure):
    assert play([failure, failure, ANSWER])[0].response == "#### 2"
    transcript, requests = play([failure], openai={"max_retries": 2})
    assert (transcript.exit_status, transcript.n_steps, len(requests)) == ("Aborted", 0, 3)


@pytest.mark.parametrize("header", ["120", formatdate(1e9 + 120, usegmt=True)])
def test_retry_after_is_waited_for_outside_the_episodes_time(header, now):
    busy = fails(429, headers={"Retry-After": header})
    script = [busy, calls(("echo", {"text": "a"})), says("1")]
    assert play(script, echo(), episode_timeout=60)[0].exit_status == "Submitted"
    assert now.seconds == 120


def test_an_outage_stops_the_job_so_that_no_episode_is_lost_to_it(now):
    with pytest.raises(RollbookError, match="it asks to wait 86400 s"):
        play([fails(429, headers={"Retry-After": "86400"})])
    assert now.seconds == 0
    with pytest.raises(RollbookError, match=r"429.*tried 8 times"):
        play([fails(429, headers={"Retry-After": "soon"})])
    assert 63.5 <= now.seconds <= 63.5 * 1.25
    with serve(in_turn(ANSWER)) as server:
        server.shutdown()
        server.socket.shutdown(2)  # It keeps its port, and takes no connection.
        with pytest.raises(RollbookError, match="the same command goes on"):
            play_at(server.url, MATH, openai={"max_retries": 1})


def test_a_dead_endpoint_does_not_cost_every_try_its_whole_time(now, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as hung:
        url = f"http://127.0.0.1:{hung.getsockname()[1]}/v1"
        with pytest.raises(RollbookError, match="nor to a request for one token"):
            play_at(url, MATH, openai={"request_timeout": 0.1})
        assert now.seconds == 0  # No wait for a second try.
        hung.listen(0)  # Its queue is now over-full, so it drops packets as a firewall does.
        monkeypatch.setattr(client, "CONNECT_SECONDS", 0.05)
        with pytest.raises(RollbookError, match=r"took no connection.*the same command goes on"):
            play_at(url, MATH, openai={"max_retries": 1})


def test_a_slow_reply_of_a_live_endpoint_is_tried_again(monkeypatch):
    post = client.Client._post

    async def first_is_late(self, request, max_tokens, seconds):
        if not limits:
            limits.append(max_tokens)
            raise client._TooSlowError("late")
        return await post(self, request, max_tokens, seconds)

    limits = []
    monkeypatch.setattr(client.Client, "_post", first_is_late)
    transcript, requests = play([fails(400), ANSWER])
    assert (transcript.response, [r["max_tokens"] for r in requests]) == ("#### 2", [1, *limits])


def test_a_refusal_is_not_tried_again_and_never_quotes_the_key(caplog):
    transcript, requests = play([fails(500, KEY), fails(400, f"Bearer {KEY}\x1b")])
    assert (transcript.exit_status, len(requests)) == ("Aborted", 2)
    assert "Bearer REDACTED" in transcript.error
    with pytest.raises(InputError, match=r"401.*REDACTED.*check the key in OPENAI_API_KEY"):
        play([fails(401, KEY)])
    assert KEY not in caplog.text


def test_no_redirect_is_followed_and_no_proxy_reads_the_key(monkeypatch):
    with serve(in_turn(ANSWER)) as other:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(InputError, match="no redirect is followed"):
            play([fails(307, headers={"Location": f"{other.url}/chat/completions"})])
    assert other.requests == []
