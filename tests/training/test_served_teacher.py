"""What a real vLLM cannot be made to do as a teacher: fail, and answer wrongly."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from support.learners import make_row
from support.models import tiny_tokenizer

from rollbook.config.schema import Config
from rollbook.errors import RollbookError
from rollbook.training.teacher import served
from rollbook.training.teacher.scoring import open_teacher

TOKENIZER = tiny_tokenizer()
ROW = make_row([5, 6, 7], [0, 0, 1])


def scored(*logprobs):
    entries = [{str(i): {"logprob": p}} for i, p in zip((6, 7), logprobs, strict=False)]
    return lambda: web.json_response({"choices": [{"prompt_logprobs": [None, *entries]}]})


def overloaded():
    return web.Response(status=503)


async def hung():
    await asyncio.Event().wait()


@pytest.fixture
def score(tiny_model, monkeypatch):
    monkeypatch.setattr(served, "_WAITS", (0, 0))

    async def run(answers, settings):
        async def handle(request):
            body = await request.json() if request.can_read_body else {}
            if request.path == "/v1/completions":
                return await answer() if (answer := answers.pop(0)) is hung else answer()
            split = {"tokens": TOKENIZER.encode(body.get("prompt", "")), "max_model_len": 5000}
            text = {"prompt": TOKENIZER.decode(body.get("tokens", []))}
            return web.json_response({"data": [{"id": "big"}]} | split | text)

        (app := web.Application()).router.add_route("*", "/{path:.*}", handle)
        async with TestServer(app, host="127.0.0.1") as server:
            teacher = {"distillation": {"teacher": "big", "url": str(server.make_url("/v1"))}}
            config = Config(experiment="x", model={"name": "x"}, algorithm=teacher, **settings)
            async with open_teacher(config, {}, tiny_model) as opened:
                return await opened.score([ROW])

    return lambda *answers, **settings: asyncio.run(run(list(answers), settings))


def test_a_failed_request_is_tried_again(score):
    assert score(overloaded, overloaded, scored(-1, -2.5)) == [[None, None, -2.5]]


def test_a_server_that_has_hung_is_not_waited_for_again(score):
    with pytest.raises(RollbookError, match=r"no answer in 0\.1 s; mend the teacher"):
        score(hung, scored(-1, -2), sampler={"vllm": {"request_timeout": 0.1}})


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([overloaded] * 3 + [scored(-1, -2)], "answered 503; mend the teacher"),
        ([scored(-1)], "not those of the tokens"),
        ([scored(-1, 11.5)], "gave 11.5 as a log-prob"),
        ([scored(-1, -9999.0)], "gave -9999 as a log-prob"),
    ],
)
def test_what_is_no_logprob_stops_the_run(score, answers, cause):
    with pytest.raises(RollbookError, match=cause):
        score(*answers)


@pytest.mark.parametrize("sampling", [{"temperature": 0.7}, {"top_k": 5}])
def test_sampling_that_a_server_cannot_follow_is_refused(score, sampling):
    with pytest.raises(RollbookError, match="scores at temperature 1 over all tokens"):
        score(train={"sampling": sampling})
