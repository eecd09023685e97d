"""The processes that `accelerate launch` started, or this one alone. Only the leader speaks and writes."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from ddbias_llm.errors import InputError
from ddbias_llm.io.files import is_stream

Value = TypeVar("Value")

PATIENCE = timedelta(days=1)  # for the slowest process's share of a part; one that dies is noticed at once


class Team:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, rank == 0

    @classmethod
    @contextmanager
    def joined(cls) -> Iterator["Team"]:
        # A job of another kind may have set WORLD_SIZE for everything that it runs; LOCAL_RANK is the launcher's.
        if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            yield cls()
            return
        from torch import cuda, distributed

        if cuda.is_available():  # "cuda" then means this process's own GPU
            cuda.set_device(int(os.environ["LOCAL_RANK"]) % cuda.device_count())
        distributed.init_process_group("gloo", timeout=PATIENCE)  # only results travel, so GPUs need not take part
        team = cls(distributed.get_rank(), distributed.get_world_size())
        if not team.leader:
            warnings.simplefilter("ignore")
        try:
            yield team
        finally:
            distributed.destroy_process_group()

    def check(self, paths: Sequence[Path | None], device_map: str | None) -> None:
        if self.size > 1 and device_map:
            raise InputError("--device-map gives one process every GPU; leave it out, or launch a single process.")
        if self.size > 1 and any(path and (str(path) == "-" or is_stream(path)) for path in paths):
            raise InputError("Several processes cannot share standard input or a pipe; name a file.")

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values = [value] * self.size
        try:
            distributed.all_gather_object(values, value)
        except RuntimeError as error:
            raise ConnectionError("Another process of this run has stopped; its message says why.") from error
        return values

    def share(self, count: int) -> slice:
        """This process's part of so many rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)
