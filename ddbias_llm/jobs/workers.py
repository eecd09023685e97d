"""Copies of this process that work on the parts of a long run, so that it uses several cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from joblib import cpu_count
from threadpoolctl import threadpool_limits

Part = TypeVar("Part")
Result = TypeVar("Result")

MIN_ROWS = 16_000  # Fewer do not repay starting the workers.
MAX_WORKERS = 8  # One process reads and writes for them all, and further ones would only wait for it.

_work: Callable[[Any], Any]  # In a worker, this is what it does with each task.


def workers_for(rows: int) -> int:
    """Return how many processes should share so many rows.

    Only a fork starts without importing everything again, and only on Linux is it safe with the numerical libraries.
    """
    if rows < MIN_ROWS or sys.platform != "linux":
        return 1
    return min(cpu_count(), MAX_WORKERS)


def in_order(
    work: Callable[[Any], Result], tasks: Iterable[tuple[Part, Any]], workers: int
) -> Iterator[tuple[Part, Result]]:
    """Give each part with the result of `work` on its task, and with the warnings of that work, in the tasks' order.

    Only a few tasks are taken ahead, so memory stays flat. With one worker, this process does the work itself.
    """
    if workers == 1:
        yield from ((part, work(task)) for part, task in tasks)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,))
    waiting: deque[tuple[Part, Future]] = deque()
    try:
        for part, task in tasks:
            waiting.append((part, pool.submit(_run, task)))
            if len(waiting) > workers:
                yield _finished(*waiting.popleft())
        while waiting:
            yield _finished(*waiting.popleft())
    except BrokenProcessPool as error:
        raise ChildProcessError("A worker of this run was stopped, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _finished(part: Part, future: Future) -> tuple[Part, Any]:
    result, given = future.result()
    for warning in given:
        warnings.warn(warning, stacklevel=1)
    return part, result


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threadpool_limits(1)
    gc.freeze()  # A collection would copy the memory that is shared with the parent.


def _end_with_parent() -> None:
    """Wait until the parent is gone. One that is killed cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run(task: Any) -> tuple[Any, list[Warning | str]]:
    with warnings.catch_warnings(record=True) as given:
        result = _work(task)
    return result, [warning.message for warning in given]
