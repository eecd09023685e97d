"""The queue of accepted requests, from which each pass takes all that have arrived."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ddbias_llm.serving.predictor import Request

MAX_QUEUED_ROWS = 4096  # that wait or are being predicted
MAX_QUEUED_BYTES = 64_000_000
PASS_ROWS = 512  # No further request joins a pass that would then have more.
PATIENCE = 0.1  # how long a pass waits for the last one's clients, as a share of that one's time
MAX_SECONDS_OF_PATIENCE = 0.05

Results = list[dict[str, Any]]


class QueueFull(Exception):
    """The request was not accepted, and may be sent again later."""


@dataclass(frozen=True)
class _Entry:
    request: Request
    has_left: Callable[[], Awaitable[bool]]  # whether its client has closed the connection
    results: asyncio.Future[Results]


class Batcher:
    """Runs one pass at a time on a thread of its own, so that the server goes on accepting and refusing meanwhile."""

    def __init__(self, predict: Callable[[Sequence[Request]], list[Results]]) -> None:
        self._predict = predict
        self._waiting: deque[_Entry] = deque()
        self._arrival = asyncio.Event()
        self.queued_rows = 0
        self._queued_bytes = 0

    async def submit(self, request: Request, size: int, has_left: Callable[[], Awaitable[bool]]) -> Results:
        """Return the results of a request of `size` bytes, or raise `QueueFull` at once."""
        rows = len(request.rows)
        if not rows:
            return []
        if self.queued_rows + rows > MAX_QUEUED_ROWS or self._queued_bytes + size > MAX_QUEUED_BYTES:
            raise QueueFull
        entry = _Entry(request, has_left, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._arrival.set()
        self.queued_rows += rows
        self._queued_bytes += size
        try:
            return await asyncio.shield(entry.results)
        finally:
            self.queued_rows -= rows
            self._queued_bytes -= size

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Work through the queue for as long as the block lasts."""
        with ThreadPoolExecutor(max_workers=1, thread_name_prefix="predictor") as thread:
            work = asyncio.create_task(self._work(thread))
            try:
                yield
            finally:
                work.cancel()

    async def _work(self, thread: ThreadPoolExecutor) -> None:
        while True:
            await self._until_waiting(1)
            entries = await self._next_pass()
            started = time.monotonic()
            await self._answer(entries, thread)
            patience = min(PATIENCE * (time.monotonic() - started), MAX_SECONDS_OF_PATIENCE)
            # Those just answered often ask again at once. Without a pause, the first of them would get a pass alone.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._until_waiting(len(self._waiting) + len(entries)), patience)

    async def _until_waiting(self, count: int) -> None:
        while len(self._waiting) < count:
            self._arrival.clear()
            await self._arrival.wait()

    async def _next_pass(self) -> list[_Entry]:
        """Take the oldest requests, less those for which nobody waits any more."""
        entries: list[_Entry] = []
        rows = 0
        while self._waiting and (not entries or rows + len(self._waiting[0].request.rows) <= PASS_ROWS):
            entry = self._waiting.popleft()
            if await entry.has_left():
                entry.results.set_result([])
            else:
                entries.append(entry)
                rows += len(entry.request.rows)
        return entries

    async def _answer(self, entries: list[_Entry], thread: ThreadPoolExecutor) -> None:
        requests = [entry.request for entry in entries]
        try:
            results = await asyncio.get_running_loop().run_in_executor(thread, self._predict, requests)
        except Exception as error:
            for entry in entries:
                entry.results.set_exception(error)
        else:
            for entry, its_results in zip(entries, results, strict=True):
                entry.results.set_result(its_results)
