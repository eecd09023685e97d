"""JSON over HTTP, with the patience that a busy or restarting server needs."""

import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx

from ddbias_llm.errors import InputError, first_line
from ddbias_llm.models.served.model import ServedModel

Item = TypeVar("Item")
Result = TypeVar("Result")

PASSING_FAULTS = {408, 409, 425, 429, 500, 502, 503, 504, 529}
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0  # seconds
LONGEST_RETRY_AFTER = 3600
RETRIES_OF_A_STRANGER = 3  # where nothing has ever answered, the address is more likely wrong than the server busy


class Refused(InputError):
    """The server understood a request and will not do it, so that asking again is pointless."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, served: ServedModel, default_key_env: str) -> None:
        self._served, self._key_env = served, served.api_key_env or default_key_env
        self._key = os.environ.get(self._key_env, "").strip()
        if served.api_key_env and not self._key:
            raise InputError("api_key_env (--api-key-env) must name an environment variable that is set.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"The key in {self._key_env} has characters that a key cannot have; set it again.")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=served.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=served.concurrency),
        )
        weakref.finalize(self, self._http.close)
        self._answered = False
        self._quiet_until = 0.0  # a server that asks one thread to wait means all of them
        self._worker = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reads the key from its own environment."""
        return type(self), (self._served, self._key_env)

    def call(self, url: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET without one."""
        for attempt in range(self._served.retries + 1):
            backoff = attempt and min(FIRST_PAUSE * 2 ** min(attempt - 1, 20), LONGEST_PAUSE) * random.uniform(0.5, 1)
            self._pause(backoff)
            try:
                response = self._http.request("GET" if body is None else "POST", url, json=body)
            except httpx.RequestError as error:
                fault = f"{type(error).__name__}: {first_line(error)}"
                if isinstance(error, httpx.ConnectError) and not self._answered and attempt >= RETRIES_OF_A_STRANGER:
                    break
                continue
            self._answered = True
            fault = f"{response.status_code} {self._quote(response)}"
            if response.is_success:
                with suppress(ValueError):  # cut short, perhaps by a proxy
                    return response.json()
                if body is None:  # a web page
                    raise Refused(f"{url} did not answer in JSON; check the URL.", response.status_code)
            elif response.status_code not in PASSING_FAULTS:
                advice = f" Set {self._key_env} to a valid key." * (response.status_code in (401, 403))
                raise Refused(f"{url} refused the request ({fault}).{advice}", response.status_code)
            if (wait := retry_after(response.headers.get("Retry-After", ""))) > LONGEST_RETRY_AFTER:
                raise ConnectionError(f"{url} asks for a pause of {wait:,.0f} seconds ({fault}); try again later.")
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        raise ConnectionError(f"{url} gave no answer in {attempt + 1} tries; the last ended in {fault}")

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result]:
        """Concurrently, in order. Once one fails, or the caller stops, the others stop retrying."""
        stop = threading.Event()
        pool = ThreadPoolExecutor(self._served.concurrency, initializer=setattr, initargs=(self._worker, "stop", stop))
        try:
            yield from pool.map(work, items)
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
        if response.is_success or response.status_code == 401:
            return response.reason_phrase
        return " ".join((response.text.replace(self._key, "[key]") if self._key else response.text).split())[:300]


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
