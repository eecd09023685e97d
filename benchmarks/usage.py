"""What a benchmark's processes use."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event, Thread

import psutil

SAMPLE_SECONDS = 0.25  # looking for children takes milliseconds, which the measured work would lose


@dataclass
class Usage:
    seconds: float = 0.0
    gigabytes: float = 0.0  # the peak of resident memory, summed over a process and its children

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


@contextmanager
def measured(pid: int | None = None) -> Iterator[Usage]:
    """Of this process, by default. The figures are there once the block has ended."""
    usage, ended, process = Usage(), Event(), psutil.Process(pid)

    def watch() -> None:
        while True:
            with suppress(psutil.Error):  # a process may end while it is being measured
                resident = sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))
                usage.gigabytes = max(usage.gigabytes, resident / 1e9)
            if ended.wait(SAMPLE_SECONDS):
                return

    watcher, start = Thread(target=watch), time.perf_counter()
    watcher.start()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        ended.set()
        watcher.join()
