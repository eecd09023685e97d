"""Prompts as tokens: one BOS, no control tokens from users' text, and nothing past the model's window."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ddbias_llm.errors import InputError
from ddbias_llm.lm.numbers import NumberTrie, Tokens, shared_length
from ddbias_llm.lm.scale import Scale
from ddbias_llm.lm.wording import Example, Row, Wording

# Examples leave the rest of the window to the query, so that no query's context depends on the other queries.
EXAMPLE_SHARE = 0.75

_PLACEHOLDER = "\ue000"  # a private-use character, which marks where the query starts


class Request(NamedTuple):
    prefix: Tokens  # what every query behind the same examples has in common
    body: Tokens  # never empty


class Encoder:
    """Turns rows into requests. `shortened` collects the rows that had to be cut."""

    def __init__(self, tokenizer: Any, wording: Wording, scale: Scale, window: int) -> None:
        self.tokenizer, self.wording = tokenizer, wording
        self.trie = NumberTrie(tokenizer, scale, wording.render(tokenizer, [], ("text",) * len(wording.fields)))
        self.room = window - max(map(len, self.trie.branches))
        self.shortened: set[Row] = set()
        self._bos = tokenizer.bos_token_id
        self._needs_bos = tokenizer.encode("a")[:1] == [self._bos]
        markup = (token for token in tokenizer.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", token))
        self._control = _any_of({*tokenizer.all_special_tokens, *markup})
        self._forged_line = re.compile(rf"\s*[\r\n]\s*(?={_any_of(set(wording.line_openings())).pattern})")

    def requests(self, examples: Sequence[Example], queries: Sequence[Row]) -> list[Request]:
        """One request for each query, behind one of the `contexts`."""
        marked = self.wording.render(self.tokenizer, examples, (_PLACEHOLDER,) * len(self.wording.fields))
        opening = self._encode(marked.rsplit(_PLACEHOLDER, self.wording.slots)[0].rstrip())
        requests = []
        for query in queries:
            row = self._as_text(query)
            tokens = self._tokens(examples, row)
            if len(tokens) > self.room:
                self.shortened.add(query)
                tokens = self._tokens(examples, self._shorten(examples, row, self.room))
            split = shared_length(opening, tokens[:-1])
            requests.append(Request(tokens[:split], tokens[split:]))
        return requests

    def contexts(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Deal the examples into as few contexts as hold them all."""
        if not examples:
            return [[]]
        blank = ("",) * len(self.wording.fields)
        empty = len(self._tokens([], blank))
        room = empty + int((self.room - empty) * EXAMPLE_SHARE)
        shown = [(self._as_text(row), number) for row, number in examples]
        if len(self._tokens(shown, blank)) <= room:
            return [shown]
        for index, (row, number) in enumerate(shown):
            if len(self._tokens([(row, number)], blank)) > room:
                self.shortened.add(examples[index][0])
                shown[index] = self._shorten([(blank, number)], row, room), number
        for count in range(2, len(shown)):
            dealt = [shown[start::count] for start in range(count)]
            if all(len(self._tokens(context, blank)) <= room for context in dealt):
                return dealt
        return [[example] for example in shown]

    def _as_text(self, row: Row) -> Row:
        """Break the spelling of control tokens with a space, and join lines that imitate the prompt's own."""
        defused = (self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value.strip()) for value in row)
        return tuple(self._forged_line.sub(" ", value.replace("\r\n", "\n")) for value in defused)

    def _shorten(self, examples: Sequence[Example], row: Row, room: int) -> Row:
        """Cut the ends off the longest fields, by as little as makes the prompt fit."""
        fits, too_long = 0, max(map(len, row))
        while too_long - fits > 1:
            length = (fits + too_long) // 2
            if len(self._tokens(examples, tuple(value[:length] for value in row))) <= room:
                fits = length
            else:
                too_long = length
        if not fits:
            raise InputError(
                f"The template or instruction leaves no room for the text in the model's {self.room} tokens; "
                "shorten it, or choose a model with a longer context."
            )
        return tuple(value[:fits] for value in row)

    def _tokens(self, examples: Sequence[Example], query: Row) -> Tokens:
        prompt = self.wording.render(self.tokenizer, examples, query)
        return self._encode(prompt + self.trie.probe)[: -self.trie.probe_length]

    def _encode(self, text: str) -> Tokens:
        tokens = tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return (self._bos, *tokens) if self._needs_bos and tokens[:1] != (self._bos,) else tokens


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
