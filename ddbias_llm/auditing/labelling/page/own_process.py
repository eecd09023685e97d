"""Calling a function in another process, where it cannot keep requests waiting for the interpreter's lock."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from ddbias_llm.errors import first_line

Result = TypeVar("Result")


class InOwnProcess(Generic[Result]):
    """The function is pickled once. Unlike a pool's worker, its process ends by itself when this one is killed."""

    def __init__(self, function: Callable[[Any], Result]) -> None:
        context = multiprocessing.get_context("spawn")  # A forked process would keep the server's port.
        self._connection, other_end = context.Pipe()
        with other_end:
            context.Process(target=_answer_calls, args=(other_end,), daemon=True).start()
        self._connection.send(function)

    def __call__(self, argument: Any) -> Result:
        self._connection.send(argument)
        result, problem = self._connection.recv()
        if problem:
            raise RuntimeError(problem)
        return result


def _answer_calls(connection: Connection) -> None:
    """Ctrl+C and the function's warnings are left to the caller, who has called it once already."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    with suppress(EOFError, OSError):
        function = connection.recv()
        while True:
            argument = connection.recv()
            try:
                reply = function(argument), ""
            except Exception as error:
                reply = None, first_line(error)
            connection.send(reply)
