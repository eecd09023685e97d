"""JSON over HTTP, with retries that outlast a busy or restarting server.

A fault that may pass is tried again after growing pauses. Any other raises `Refused`, and a server that stays down
raises `ConnectionError`.
"""

import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from ddbias_llm.errors import InputError, first_line
from ddbias_llm.scorers.served.model import ServedModel, key_for

Item = TypeVar("Item")
Result = TypeVar("Result")

PASSING_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529}
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0  # seconds
LONGEST_RETRY_AFTER = 3600  # seconds
RETRIES_BEFORE_CONTACT = 3  # Where nothing has ever answered, the address is more likely wrong than the server busy.
LOOK_UP_RETRIES = 2
HIDDEN_KEY_RUN = 8  # A quotation hides every run of so many characters of the key.
SEARCHED_CHARACTERS, QUOTED_CHARACTERS = 2000, 400  # of a server's error

_NO_CREDIT = re.compile("insufficient_quota")
_STARTING = re.compile("loading model", re.I)
_CROWDED = re.compile("Context size has been exceeded")  # llama.cpp says this when requests together fill its cache.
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
    """The server might take a shorter text."""


class Filtered(Refused):
    """The server objects to this text, and may take others."""


class _PassingFault(Exception):
    """A request failed in a way that may pass. Its message describes the fault."""


class Client:
    """The connection to one server, which threads may share. `role` is "model" or "embedder", and decides the key."""

    def __init__(self, served: ServedModel, role: str) -> None:
        self._served, self._role = served, role
        self._key, self._key_advice = key_for(served, role)
        query = httpx.URL(served.url).params
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self._key and "api-version" in query:  # Azure takes a key in this header, and only a token as a bearer.
            headers["api-key"] = self._key
        self._http = httpx.Client(
            headers=headers,
            params=query,
            timeout=served.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=served.concurrency),
        )
        weakref.finalize(self, self._http.close)
        self._has_answered = False
        self._quiet_until = 0.0  # A server that asks one thread to wait means all of them.
        self._worker = threading.local()  # In the threads of `each`, this holds the event that stops their retries.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the key. A copy reads it from its own environment."""
        return type(self), (self._served, self._role)

    def post(self, url: str, body: dict[str, Any]) -> Any:
        """Send a request, and return the JSON of its answer."""
        return self._retried(url, lambda attempt: self._send("POST", url, json=body))

    def look_up(self, url: str, **query: str) -> Any:
        """GET something that the caller can do without. A fault soon counts as `Refused`, unless the server is down."""

        def send(attempt: int) -> Any:
            is_last = attempt > min(LOOK_UP_RETRIES, self._served.retries)
            return self._send("GET", url, gives_up=is_last, params=query or None)

        return self._retried(url, send)

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result]:
        """Work on the items concurrently, and give the results in order.

        Once one fails, or the caller stops reading, the others stop retrying.
        """
        stop = threading.Event()
        pool = ThreadPoolExecutor(self._served.concurrency, initializer=setattr, initargs=(self._worker, "stop", stop))
        try:
            yield from pool.map(work, items)
        except Exception:
            stop.set()
            pool.shutdown(cancel_futures=True)  # It waits for the requests under way, which are paid for and logged.
            raise
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _retried(self, url: str, send: Callable[[int], Any]) -> Any:
        """Call `send` with each attempt's number, from 1 on, until it has no passing fault."""
        doubling = wait_exponential(multiplier=FIRST_PAUSE, max=LONGEST_PAUSE)
        retrying = Retrying(
            retry=retry_if_exception_type(_PassingFault),
            stop=lambda state: state.attempt_number > self._served.retries or self._seems_misaddressed(state),
            wait=lambda state: doubling(state) * random.uniform(0.5, 1),
            sleep=self._pause,
            reraise=True,
        )
        self._pause(0)
        try:
            return retrying(lambda: send(retrying.statistics["attempt_number"]))
        except _PassingFault as fault:
            tries = retrying.statistics["attempt_number"]
            raise ConnectionError(f"{url} gave no answer in {tries} tries; the last ended in {fault}") from None

    def _seems_misaddressed(self, state: RetryCallState) -> bool:
        if self._has_answered or state.attempt_number <= RETRIES_BEFORE_CONTACT:
            return False
        fault = state.outcome.exception() if state.outcome else None
        return fault is not None and isinstance(fault.__cause__, httpx.ConnectError)

    def _send(self, method: str, url: str, gives_up: bool = False, **request: Any) -> Any:
        """Make one attempt. One that `gives_up` takes a passing fault for a refusal, unless the server is down."""
        try:
            response = self._http.request(method, url, **request)
        except httpx.RequestError as error:
            fault = f"{type(error).__name__}: {first_line(error)}"
            if gives_up and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise Refused(f"{url} gave no answer ({fault}).") from error
            raise _PassingFault(fault) from error
        self._has_answered = True
        if (answer := _answer_in(response)) is not None:
            return answer

        status, said = response.status_code, self._quote(response)
        fault = f"{status} {said}"
        kind = _kind_of_refusal(status, said)
        is_other_page = method == "GET" and response.is_success
        if kind is None and (is_other_page or (gives_up and not _STARTING.search(said))):
            kind = Refused
        if kind is not None:
            advice = f" {self._key_advice}" if kind is Refused and status in (401, 403) else ""
            raise kind(f"{url} refused the request ({fault}).{advice}", status, said)
        if (wait := retry_after(response.headers.get("Retry-After", ""))) > LONGEST_RETRY_AFTER:
            raise ConnectionError(f"{url} asks for a pause of {wait:,.0f} seconds ({fault}); try again later.")
        self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        raise _PassingFault(fault)

    def _pause(self, seconds: float) -> None:
        """Wait that long, and until any pause that the server asked for is over. Raise if `each` has stopped."""
        stop = getattr(self._worker, "stop", None) or threading.Event()
        until = time.monotonic() + seconds
        while not stop.wait(max(until, self._quiet_until) - time.monotonic()):
            if time.monotonic() >= self._quiet_until:
                return
        raise ConnectionAbortedError

    def _quote(self, response: httpx.Response) -> str:
        """Quote a server's error without the key, since some repeat the key that they refuse, or a part of it."""
        if response.status_code == 401:
            return response.reason_phrase
        text = " ".join(response.text[:SEARCHED_CHARACTERS].replace("\\/", "/").split())
        letters, size = list(text), min(HIDDEN_KEY_RUN, len(self._key))
        for start in range(len(text) - size + 1):
            if text[start : start + size] in self._key:
                letters[start : start + size] = "\0" * size
        return re.sub("\0+", "[key]", "".join(letters))[:QUOTED_CHARACTERS]


def _answer_in(response: httpx.Response) -> Any:
    """Return a response's JSON, or None for a failure.

    An answer that a proxy cut short is a failure too, and so is a gateway's error under the status 200.
    """
    if not response.is_success:
        return None
    try:
        answer = response.json()
    except ValueError:
        return None
    match answer:
        case {"choices": [dict(choice), *_]}:
            failed = choice.get("error") or choice.get("finish_reason") == "error"
        case _:
            failed = isinstance(answer, dict) and answer.get("error")
    return None if failed else answer


def _kind_of_refusal(status: int, said: str) -> type[Refused] | None:
    """Tell from a failure's status and words which refusal it is. Return None for a fault that may pass."""
    if status == 500 and _CROWDED.search(said):
        return None
    if status == 413 or (status in (200, 400, 422, 500) and _TOO_LONG.search(said)):
        return TooLong
    if status in (200, 400, 403, 422, 451) and _FILTERED.search(said):
        return Filtered
    may_pass = status < 300 or (status in PASSING_STATUSES and not _NO_CREDIT.search(said))
    return None if may_pass else Refused


def retry_after(header: str) -> float:
    """Read a Retry-After header, which holds seconds or a date, as seconds from now.

    >>> retry_after("2"), retry_after("Wed, 21 Oct 2015 07:28:00 GMT"), retry_after("soon")
    (2.0, 0.0, 0.0)
    """
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0
