"""Prompts that a user wrote whole: strings, and chats.

A row carries a chat as one text, in which a mark begins each turn. So a chat is compared, hashed and saved like any
other text, and only a scorer needs to take it apart again.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.errors import InputError

Messages = list[dict[str, str]]

ROLES = ("system", "developer", "user", "assistant")
PROMPT_COLUMNS = ("messages", "prompt")

_TURN = "\ufdd0"  # Unicode keeps this noncharacter for a program's own use.
_OPENINGS = tuple(f"{_TURN}{role}: " for role in ROLES)
_A_CHAT = "a list of turns such as {'role': 'user', 'content': '...'}"


def packed(messages: Messages) -> str:
    """Return a chat as one text.

    >>> unpacked(packed([{"role": "user", "content": "Hello."}]))
    [{'role': 'user', 'content': 'Hello.'}]
    """
    return "".join(f"{_TURN}{turn['role']}: {turn['content'].replace(_TURN, '')}\n" for turn in messages)


def is_chat(text: str) -> bool:
    return text.startswith(_OPENINGS)


def unpacked(text: str) -> Messages | str:
    """Return the chat that a text carries, or else the text itself."""
    return turns(text) if is_chat(text) else text


def turns(text: str) -> Messages:
    """Return the chat that a text carries. Any other text is one turn of the user's."""
    if not is_chat(text):
        return [{"role": "user", "content": text}]
    parts = (turn.removesuffix("\n").partition(": ") for turn in text.split(_TURN)[1:])
    return [{"role": role, "content": content} for role, _, content in parts]


def after_system(text: str) -> tuple[Messages, Messages]:
    """Split a text's `turns` into those of the system, with which they open, and the others."""
    chat = turns(text)
    start = next((index for index, turn in enumerate(chat) if turn["role"] in ("user", "assistant")), 0)
    return chat[:start], chat[start:]


def readable(text: str) -> str:
    """Return a chat as a transcript, and any other text as it is."""
    return text.replace(_TURN, "") if is_chat(text) else text


def has_turns(item: Any) -> bool:
    """Tell whether a caller's item is meant as a chat."""
    is_list = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return is_list and any(isinstance(turn, Mapping) for turn in item)


def is_one_chat(values: Any) -> bool:
    """Tell whether a caller passed one chat by itself, in place of a list of rows."""
    is_list = isinstance(values, list) and bool(values)
    return is_list and all(isinstance(turn, Mapping) and "role" in turn and "content" in turn for turn in values)


def as_prompt(item: Any, name: Any) -> Any:
    """Return a string, a chat, or a table's row that has one, as a text. Messages call the row `name`.

    Other rows of several values are left as they are, since a head or a function may take them.
    """
    if isinstance(item, Mapping | pd.Series):
        columns = [column for column in PROMPT_COLUMNS if column in item]
        if len(filled := [column for column in columns if not _is_empty(item[column])]) > 1:
            raise InputError(f"Row {name} has both messages and a prompt; pass only the column that is to be read.")
        column = next(iter(filled or columns), "text")
        return cell_as_prompt(item[column], name, is_json=column == "messages") if column in item else item
    if isinstance(item, list | tuple | np.ndarray) and not has_turns(item):
        return item
    return cell_as_prompt(item, name)


def cell_as_prompt(cell: Any, name: Any, *, is_json: bool = False) -> Any:
    """Return a cell with its chat, if it holds one, as a text. With `is_json`, a string must spell a chat."""
    if _is_empty(cell):
        return ""
    if isinstance(cell, str) and is_chat(cell):
        return cell
    if is_json and isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if has_turns(cell):
        return _checked_chat(cell, name)
    if is_json or not pd.api.types.is_scalar(cell):
        wanted = f"{_A_CHAT}, or that list as JSON" if is_json else f"a string, or a chat, which is {_A_CHAT}"
        raise InputError(f"Row {name} holds {cell!r:.60}, which is no prompt; give {wanted}.")
    return cell


def as_few_shot(text: str, read_answer: Callable[[str], float | None]) -> tuple[list[tuple[str, float]], str] | None:
    """Split a chat whose earlier assistant turns are all answers into its examples and its query.

    Each of those is a chat of the system's turns and one of the user's. Any other text gives None.
    """
    system, rest = after_system(text)
    if len(rest) == 1 or [turn["role"] for turn in rest] != ["user", "assistant"] * (len(rest) // 2) + ["user"]:
        return None
    examples = []
    for request, reply in zip(rest[::2], rest[1::2], strict=False):
        if (answer := read_answer(reply["content"])) is None:
            return None
        examples.append((packed([*system, request]), answer))
    return examples, packed([*system, rest[-1]])


def _checked_chat(given: Sequence[Any], name: Any) -> str:
    """Check a caller's chat, and return it as a text, which is empty if the user and the assistant say nothing."""
    chat = [_checked_turn(turn, f"Turn {number} of the chat in row {name}") for number, turn in enumerate(given)]
    if not any(turn["role"] == "user" for turn in chat):
        raise InputError(f"The chat in row {name} asks nothing; add a turn with the role 'user'.")
    return packed(chat) if any(turn["content"].strip() for turn in chat if turn["role"] != "system") else ""


def _checked_turn(turn: Any, place: str) -> dict[str, str]:
    if not (isinstance(turn, Mapping) and "role" in turn and "content" in turn):
        raise InputError(f"{place} is {turn!r:.60}, but needs a role and a content. A chat is {_A_CHAT}.")
    role, content = turn["role"], turn["content"]
    if not (isinstance(role, str) and role in ROLES):
        raise InputError(f"{place} has the role {role!r:.30}; use one of {', '.join(ROLES)}.")
    if not all(_is_empty(turn.get(key)) for key in ("tool_calls", "function_call")):
        raise InputError(f"{place} calls a tool; write the call into its content, or render the chat as a string.")
    if has_turns(content) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    elif isinstance(content, Real) and not pd.isna(content):
        content = str(content)
    if not isinstance(content, str):
        raise InputError(f"{place} has the content {content!r:.60}; give a string, or parts of the type 'text'.")
    return {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str | list | tuple) or getattr(cell, "ndim", 0) == 1:
        return not len(cell)
    return pd.api.types.is_scalar(cell) and bool(pd.isna(cell))
