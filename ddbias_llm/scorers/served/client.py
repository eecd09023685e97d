"""JSON over HTTP, with the patience that a busy or restarting server needs."""

import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx

from ddbias_llm.errors import InputError, first_line
from ddbias_llm.scorers.served.model import ServedModel, key_for

Item = TypeVar("Item")
Result = TypeVar("Result")

PASSING_FAULTS = {408, 409, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529}
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0  # seconds
LONGEST_RETRY_AFTER = 3600
RETRIES_OF_A_STRANGER = 3  # where nothing has ever answered, the address is more likely wrong than the server busy
RETRIES_OF_A_LOOK_UP = 2
SECRET_RUN = 8  # so many characters of a key in a row are hidden

_NO_CREDIT = re.compile("insufficient_quota")
_STARTING = re.compile("loading model", re.I)
_CROWDED = re.compile("Context size has been exceeded")  # llama.cpp's, when requests together fill its cache
_TOO_LONG = re.compile(
    r"too (large|long|many tokens)|context.?(length|size|window|limit)|maximum .{0,20}(length|tokens)|input length"
    r"|(less|fewer) than \d+ (tokens|characters)|tokens \+ `max_new_tokens`|exceed.{0,40}(\btokens?\b|max_model_len)",
    re.I,
)
_FILTERED = re.compile(
    r"content.?(filter|policy|management|exists risk)|moderation|flagged|guardrail|invalid_prompt|inappropriate|safety"
    r"|prohibited.content|usage polic",
    re.I,
)


class Refused(InputError):
    """The server understood a request and will not do it, so that asking again is pointless. It `said` why."""

    def __init__(self, message: str, status: int = 0, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said


class TooLong(Refused):
    """It might take a shorter text."""


class Filtered(Refused):
    """It objects to this text, and may take others."""


class Client:
    def __init__(self, served: ServedModel, role: str) -> None:
        self._served, self._role, (self._key, self._advice) = served, role, key_for(served, role)
        query = httpx.URL(served.url).params
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self._key and "api-version" in query:  # Azure takes a key here, and only a token as a bearer
            headers["api-key"] = self._key
        self._http = httpx.Client(
            headers=headers,
            params=query,
            timeout=served.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=served.concurrency),
        )
        weakref.finalize(self, self._http.close)
        self._answered = False
        self._quiet_until = 0.0  # a server that asks one thread to wait means all of them
        self._worker = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reads the key from its own environment."""
        return type(self), (self._served, self._role)

    def call(self, url: str, body: dict[str, Any] | None = None, **query: str) -> Any:
        """POST `body`. Without one, GET something that we can do without, and is soon given up as `Refused`."""
        method = "GET" if body is None else "POST"
        for attempt in range(self._served.retries + 1):
            backoff = attempt and min(FIRST_PAUSE * 2 ** min(attempt - 1, 20), LONGEST_PAUSE) * random.uniform(0.5, 1)
            self._pause(backoff)
            last = attempt >= min(RETRIES_OF_A_LOOK_UP, self._served.retries)  # for a look-up
            try:
                response = self._http.request(method, url, json=body, params=query or None)
            except httpx.RequestError as error:
                fault = f"{type(error).__name__}: {first_line(error)}"
                unreachable = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                if isinstance(error, httpx.ConnectError) and not self._answered and attempt >= RETRIES_OF_A_STRANGER:
                    break
                if body is None and last and not unreachable:
                    raise Refused(f"{url} gave no answer ({fault}).") from error
                continue
            self._answered = True
            if (answer := _answer_in(response)) is not None:
                return answer
            status, said = response.status_code, self._quote(response)
            fault = f"{status} {said}"
            hopeless = body is None and (response.is_success or (last and not _STARTING.search(said)))
            if kind := _refusal(status, said) or (Refused if hopeless else None):
                advice = f" {self._advice}" * (status in (401, 403) and kind is Refused)
                raise kind(f"{url} refused the request ({fault}).{advice}", status, said)
            if (wait := retry_after(response.headers.get("Retry-After", ""))) > LONGEST_RETRY_AFTER:
                raise ConnectionError(f"{url} asks for a pause of {wait:,.0f} seconds ({fault}); try again later.")
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        raise ConnectionError(f"{url} gave no answer in {attempt + 1} tries; the last ended in {fault}")

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result]:
        """Concurrently, in order. Once one fails, or the caller stops, the others stop retrying."""
        stop = threading.Event()
        pool = ThreadPoolExecutor(self._served.concurrency, initializer=setattr, initargs=(self._worker, "stop", stop))
        context = copy_context()
        try:
            yield from pool.map(lambda item: context.copy().run(work, item), items)
        except Exception:
            stop.set()
            pool.shutdown(cancel_futures=True)  # the requests under way are paid for, so their answers may be logged
            raise
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _pause(self, seconds: float) -> None:
        stop, until = getattr(self._worker, "stop", None) or threading.Event(), time.monotonic() + seconds
        while not stop.wait(max(until, self._quiet_until) - time.monotonic()):
            if time.monotonic() >= self._quiet_until:
                return
        raise ConnectionAbortedError

    def _quote(self, response: httpx.Response) -> str:
        """Some servers repeat the key that they refuse, or a part of it."""
        if response.status_code == 401:
            return response.reason_phrase
        text, size = " ".join(response.text[:2000].replace("\\/", "/").split()), min(SECRET_RUN, len(self._key))
        starts = [start for start in range(len(text) - size + 1) if size and text[start : start + size] in self._key]
        hidden = {place for start in starts for place in range(start, start + size)}
        return re.sub("\0+", "[key]", "".join("\0" if n in hidden else letter for n, letter in enumerate(text)))[:400]


def _answer_in(response: httpx.Response) -> Any:
    """None for a failure. That includes an answer cut short by a proxy, and a gateway's error under the status 200."""
    with suppress(ValueError):
        answer = response.json() if response.is_success else None
        return None if _failed(answer) else answer
    return None


def _failed(answer: Any) -> bool:
    match answer:
        case {"choices": [dict(choice), *_]}:
            return bool(choice.get("error")) or choice.get("finish_reason") == "error"
        case _:
            return isinstance(answer, dict) and bool(answer.get("error"))


def _refusal(status: int, said: str) -> type[Refused] | None:
    """None for a fault that may pass."""
    if status == 500 and _CROWDED.search(said):
        return None
    if status == 413 or (status in (200, 400, 422, 500) and _TOO_LONG.search(said)):
        return TooLong
    if status in (200, 400, 403, 422, 451) and _FILTERED.search(said):
        return Filtered
    return None if status < 300 or (status in PASSING_FAULTS and not _NO_CREDIT.search(said)) else Refused


def retry_after(header: str) -> float:
    """Seconds from now, given as such or as a date.

    >>> retry_after("2"), retry_after("Wed, 21 Oct 2015 07:28:00 GMT"), retry_after("soon")
    (2.0, 0.0, 0.0)
    """
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0
