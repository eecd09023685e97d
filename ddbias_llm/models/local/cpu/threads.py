"""Two forward passes side by side, each on half of PyTorch's CPU threads.

Within one pass, only the large operations use every thread, and the others wait while Python makes the next call.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Barrier, current_thread
from typing import TypeVar

import torch

WORKERS = 2
MIN_ITEMS = 3

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, for work that needs no gradients. Within a worker it is `map`."""
    threads = torch.get_num_threads()
    if threads % WORKERS or len(items) < MIN_ITEMS or current_thread().name.startswith(__name__):
        yield from map(function, items)
        return
    paired = (len(items) - 1) // WORKERS * WORKERS  # the last is often small, and would leave a worker idle
    with ThreadPoolExecutor(WORKERS, thread_name_prefix=__name__) as pool:
        ready = Barrier(WORKERS)  # so that each thread takes one of these tasks
        list(pool.map(_set_up, [threads // WORKERS] * WORKERS, [ready] * WORKERS))
        torch.set_num_threads(threads)  # a thread's count is its own, but the last one set is also the default
        running: deque[Future[Result]] = deque()
        for item in items[:paired]:
            running.append(pool.submit(function, item))
            if len(running) > WORKERS:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    yield from map(function, items[paired:])


def _set_up(threads: int, ready: Barrier) -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the default
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    ready.wait()
