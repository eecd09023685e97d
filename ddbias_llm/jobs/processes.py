"""The processes that `accelerate launch` started, or this one alone. Only the leader speaks and writes."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from ddbias_llm.errors import InputError, require
from ddbias_llm.io.files import is_stream

Value = TypeVar("Value")

PATIENCE = timedelta(days=1)  # for the slowest process's share of a part; one that dies is noticed at once


class Processes:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, rank == 0

    @classmethod
    @contextmanager
    def joined(cls) -> Iterator["Processes"]:
        # A job of another kind may have set WORLD_SIZE for everything that it runs; LOCAL_RANK is the launcher's.
        if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            yield cls()
            return
        require("accelerate", "A run on several processes")
        from accelerate import PartialState
        from accelerate.utils import is_cuda_available

        # It gives each process its own GPU as "cuda". Only results travel, so the GPUs need not take part in that.
        state = PartialState(cpu=not is_cuda_available(), backend="gloo", timeout=PATIENCE)
        if not state.is_main_process:
            warnings.simplefilter("ignore")
        try:
            yield cls(state.process_index, state.num_processes)
        finally:
            state.destroy_process_group()

    def check(self, paths: Sequence[Path | None], device_map: str | None) -> None:
        if self.size > 1 and device_map:
            raise InputError("--device-map gives one process every GPU; leave it out, or launch a single process.")
        if self.size > 1 and any(path and (str(path) == "-" or is_stream(path)) for path in paths):
            raise InputError("Several processes cannot share standard input or a pipe; name a file.")

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object

        try:
            return gather_object([value])
        except RuntimeError as error:
            raise ConnectionError("Another process of this run has stopped; its message says why.") from error

    def share(self, count: int) -> slice:
        """This process's part of so many rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)
