"""Requests to an endpoint, with its failures sorted by whose they are and what can be done."""

import asyncio
import json
import os
import random
import re
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rollbook.config.openai import OpenaiConfig
from rollbook.config.redact import HIDDEN
from rollbook.environments.protocol import AbortError
from rollbook.errors import InputError, RollbookError
from rollbook.progress import log
from rollbook.sampler.openai.reply import UNPARSED_CALL, ChatReply, Choice, ReplyMessage

FIRST_WAIT = 0.5
_LONGEST_BACKOFF = 60.0
CONNECT_SECONDS = 10.0
_PROBE_SECONDS = 60.0
_PROBE = {"messages": [{"role": "user", "content": "Hi"}]}
_SHOWN = 600
"""So many characters of a failure are kept."""
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (model|prompt) length|prompt is too long"
    r"|max_model_len|max_tokens is too large|input token count.*exceeds|max_new_tokens. must be <=",
    re.IGNORECASE,
)
_SETTINGS = {
    401: "check the key in {key_variable}",
    402: "check the account's credit",
    404: "check sampler.openai.url and sampler.openai.model",
    405: "check sampler.openai.url",
}


class ContextOverflowError(AbortError):
    """The messages do not fit the model's context."""


class _TransientError(Exception):
    def __init__(self, message: str, *, is_outage: bool = False, wait: float | None = None) -> None:
        super().__init__(message)
        self.is_outage, self.wait = is_outage, wait


class _TooSlowError(_TransientError):
    """The endpoint took the request, and gave no answer in time."""


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds of `Retry-After`, which holds a number or a date (RFC 9110)."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return None


def _proxy(url: str) -> str | None:
    """Only HTTPS goes through the environment's proxy, which would otherwise read the key."""
    parts = urlsplit(url)
    if parts.scheme != "https" or urllib.request.proxy_bypass(parts.hostname or ""):
        return None
    return urllib.request.getproxies().get("https")


class Client:
    def __init__(self, config: OpenaiConfig) -> None:
        self._config, self._url = config, f"{config.url}/chat/completions"
        self._key = os.environ.get(config.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{config.key_variable}: the key holds a character that no key has")
        self._headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._proxy = _proxy(self._url)
        # vLLM drops a connection that has been idle for 5 s.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector)
        self._limit_field = "max_tokens"
        self._not_before = 0.0
        """A `Retry-After` holds back all requests until then, as they share one quota."""
        self._has_warned = False
        self._answers = 0

    async def close(self) -> None:
        await self._session.close()

    async def complete(
        self, request: dict[str, Any], max_tokens: int, on_wait: Callable[[float], None]
    ) -> ChatReply:
        """Raises AbortError if this request fails, and RollbookError if any other would too.

        `on_wait` is told the seconds that are lost to failures.
        """
        try:
            return await self._with_retries(request, max_tokens, on_wait)
        except ContextOverflowError:
            # Servers count `max_tokens` into the context, so a shorter reply may yet fit.
            return await self._with_retries(request, None, on_wait)

    async def _with_retries(
        self, request: dict[str, Any], max_tokens: int | None, on_wait: Callable[[float], None]
    ) -> ChatReply:
        tries, wait, since = 0, 0.0, time.monotonic()
        while True:
            await asyncio.sleep(wait)
            await asyncio.sleep(max(0.0, self._not_before - time.monotonic()))
            on_wait(time.monotonic() - since)
            since, tries, answers = time.monotonic(), tries + 1, self._answers
            try:
                return await self._post(request, max_tokens, self._config.request_timeout)
            except _TransientError as error:
                if isinstance(error, _TooSlowError):
                    await self._require_alive(error, answers)
                wait = self._wait_after(error, tries)

    async def _require_alive(self, error: _TooSlowError, answers: int) -> None:
        """Tell a slow reply from a hung server, at which every try would take its whole time."""
        if self._answers == answers:
            seconds = min(self._config.request_timeout, _PROBE_SECONDS)
            with suppress(_TransientError, AbortError):  # A refusal is a sign of life too.
                await self._post(_PROBE | {"model": self._config.model}, 1, seconds)
        if self._answers == answers:
            raise RollbookError(
                f"{error}, nor to a request for one token; mend the server or raise "
                "sampler.openai.request_timeout, and the same command goes on from here"
            )

    def _wait_after(self, error: _TransientError, tries: int) -> float:
        config = self._config
        is_too_long = (error.wait or 0) > config.request_timeout
        if tries > config.max_retries or is_too_long:
            why = f"it asks to wait {error.wait:g} s" if is_too_long else f"tried {tries} times"
            if error.is_outage:
                raise RollbookError(f"{error} ({why}); the same command goes on from here")
            raise AbortError(f"{error} ({why})")
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s; such requests are tried up to %d times more", error, config.max_retries
            )
        if error.wait:
            self._not_before = max(self._not_before, time.monotonic() + error.wait)
        backoff: float = min(FIRST_WAIT * 2 ** min(tries - 1, 32), _LONGEST_BACKOFF)
        return max(error.wait or 0, backoff * random.uniform(1, 1.25))

    async def _post(
        self, request: dict[str, Any], max_tokens: int | None, seconds: float
    ) -> ChatReply:
        field = self._limit_field
        try:
            async with self._session.post(
                self._url,
                json=request | ({field: max_tokens} if max_tokens else {}),
                headers=self._headers,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
                allow_redirects=False,
            ) as response:
                status, text = response.status, (await response.read()).decode(errors="replace")
        except aiohttp.ConnectionTimeoutError:
            message = f"{self._url} took no connection in {CONNECT_SECONDS:g} s"
            raise _TransientError(message, is_outage=True) from None
        except TimeoutError:
            raise _TooSlowError(f"{self._url} gave no answer in {seconds:g} s") from None
        except aiohttp.ClientError as error:
            message = self._public(f"{self._url}: {str(error) or type(error).__name__}")
            is_down = isinstance(error, aiohttp.ClientConnectorError)
            raise _TransientError(message, is_outage=is_down) from None
        self._answers += 1
        if status == 200 and (reply := _reply(text)):
            return reply
        message = self._public(f"{self._url} answered {status} {text}")
        if status in (200, 408, 409, 429) or status >= 500:
            raise _TransientError(
                message, is_outage=status == 429, wait=retry_after(response.headers)
            )
        if status < 400:
            raise InputError(
                f"{self._url} answered {status}, and no redirect is followed, since the key and "
                "the tasks would go along; set sampler.openai.url to the endpoint's own address"
            )
        if advice := _SETTINGS.get(status):
            raise InputError(f"{message}; {advice.format(**dict(self._config))}")
        if _OVERFLOW.search(text[:_SHOWN]):
            raise ContextOverflowError(message)
        if reply := _unparsed_call(text):
            return reply
        if max_tokens and field == "max_tokens" and "max_completion_tokens" in text:
            self._limit_field = "max_completion_tokens"  # The only one for OpenAI's newer models.
            return await self._post(request, max_tokens, seconds)
        raise AbortError(message)

    def _public(self, message: str) -> str:
        """Return a failure as one line, without the key, which a server may quote."""
        for form in {self._key, json.dumps(self._key)[1:-1]} - {""}:
            message = message.replace(form, HIDDEN)
        return "".join(filter(str.isprintable, " ".join(message.split())[:_SHOWN]))


def _reply(text: str) -> ChatReply | None:
    """Gateways report failures under status 200 too, and vLLM a request that it gave up."""
    with suppress(ValueError, RecursionError):
        reply = ChatReply.model_validate(json.loads(text))
        if reply.choices[0].finish_reason not in ("abort", "error"):
            return reply
    return None


def _unparsed_call(text: str) -> ChatReply | None:
    """Groq refuses a reply whose call it cannot parse. That call is the policy's doing."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        if (error := json.loads(text)["error"])["code"] == UNPARSED_CALL:
            message = ReplyMessage(content=error.get("failed_generation"))
            return ChatReply(choices=[Choice(message=message, finish_reason=UNPARSED_CALL)])
    return None
