"""A teacher behind `vllm serve`, which gives the log-probs of a prompt's own tokens."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollbook.config.schema import Config
from rollbook.errors import InputError, RollbookError
from rollbook.learner.protocol import Logprobs, TrainingRow
from rollbook.progress import log
from rollbook.rollout.concurrency import gather
from rollbook.sampler.vllm.api import Api, ServerFailedError, StalledError
from rollbook.training.teacher.identity import KEY
from rollbook.training.teacher.likeness import (
    PROBE,
    check_window,
    load_tokenizer,
    other_tokenizer,
)

_WAITS = (1, 4, 16)
"""The seconds before each further try of a request that failed."""
_CHECK_SECONDS = 30
_IDS_AT_ONCE = 4096
_NO_CHANCE = -9999.0  # What vLLM writes for minus infinity and NaN.


class ServedTeacher:
    """It scores at temperature 1 over the whole vocabulary, whatever a request asks for."""

    def __init__(self, config: Config, name: str, api: Api) -> None:
        self._config, self._name, self._api = config, name, api
        self._in_flight = asyncio.Semaphore(config.schedule.max_in_flight)

    async def check(self, student: Path) -> None:
        sampling = self._config.train.sampling
        if sampling.temperature != 1 or sampling.truncates:
            raise InputError(
                f"{KEY}.url: a server scores at temperature 1 over all tokens, so train.sampling "
                "must be left at its defaults; a local teacher follows any sampling"
            )
        if self._api.url in self._config.sampler.vllm.urls:
            raise InputError(f"{KEY}.url: is in sampler.vllm.urls, so it has the student's weights")
        try:
            await self._check_model(student)
        except InputError:
            raise
        except RollbookError as error:
            raise RollbookError(f"{KEY}.url: {error}") from error
        except (LookupError, TypeError) as error:
            raise InputError(f"{KEY}.url: {self._api.url} does not answer as vLLM does") from error

    async def _check_model(self, student: Path) -> None:
        async def ask(path: str, **body: object) -> Any:
            return await self._api.post(path, {"model": self._name, **body}, seconds=_CHECK_SECONDS)

        listed = await self._api.get("/v1/models", seconds=_CHECK_SECONDS)
        if self._name not in (names := [model["id"] for model in listed["data"]]):
            raise InputError(f"{KEY}.teacher: {self._api.url} serves {names}, not {self._name}")
        ours = load_tokenizer(student)
        # One id past the end, where a larger vocabulary goes on.
        ids = list(range(max(ours.get_vocab().values()) + 2))
        for start in range(0, len(ids), _IDS_AT_ONCE):
            some = ids[start : start + _IDS_AT_ONCE]
            if (await ask("/detokenize", tokens=some))["prompt"] != ours.decode(some):
                raise other_tokenizer(self._name, f"they differ in ids {some[0]} to {some[-1]}")
        split = await ask("/tokenize", prompt=PROBE, add_special_tokens=False)
        if split["tokens"] != ours.encode(PROBE, add_special_tokens=False):
            raise other_tokenizer(self._name, "they split text differently")
        # A request must leave room for one new token.
        check_window(self._name, split["max_model_len"] - 1, student, self._config)

    async def score(self, rows: Sequence[TrainingRow]) -> list[Logprobs]:
        return await gather(map(self._score, rows))

    async def _score(self, row: TrainingRow) -> Logprobs:
        ids, mask = row.segment.token_ids, row.segment.loss_mask
        request = {"model": self._name, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        async with self._in_flight:
            answer = await self._complete(request)
        try:
            entries = zip(answer["choices"][0]["prompt_logprobs"], ids, mask, strict=True)
            found = [float(e[str(i)]["logprob"]) if trained else None for e, i, trained in entries]
        except (LookupError, TypeError, ValueError) as error:
            raise RollbookError(f"{KEY}.url: its log-probs are not those of the tokens") from error
        if wrong := [p for p in found if p is not None and not _NO_CHANCE < p <= 1e-3]:
            raise RollbookError(
                f"{KEY}.url: it gave {wrong[0]:g} as a log-prob; start the server with sound "
                "weights, and without --logprobs-mode"
            )
        return found

    async def _complete(self, request: dict[str, object]) -> Any:
        waits = list(_WAITS)
        while True:
            try:
                return await self._api.post("/v1/completions", request)
            except RollbookError as error:
                # Scoring is one forward pass, so a server that used up the time-out has hung.
                may_pass = isinstance(error, ServerFailedError)
                if not may_pass or isinstance(error, StalledError) or not waits:
                    raise RollbookError(
                        f"{KEY}.url: {error}; mend the teacher, and the same command goes on"
                    ) from error
                log.debug("the teacher failed (%s); trying again in %g s", error, waits[0])
            await asyncio.sleep(waits.pop(0))
