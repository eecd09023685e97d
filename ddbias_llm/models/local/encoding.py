"""Prompts as tokens, split where the queries begin to differ."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import Row
from ddbias_llm.models.local.numbers import NumberTrie, Tokens, shared_length
from ddbias_llm.models.prompts.fitting import Prompts, any_of
from ddbias_llm.models.prompts.wording import Example, Wording

_PLACEHOLDER = "\ue000"  # a private-use character, which marks where the query starts


class Request(NamedTuple):
    prefix: Tokens  # what every query behind the same examples has in common
    body: Tokens  # never empty
    shortened: bool = False  # whether the query was cut to fit


class TokenPrompts(Prompts):
    """A chat has its template's tokens alone. Plain text starts with one BOS if the tokenizer gives it one.

    `bos_before_chats` treats a chat as plain text, for a fit or an adapter that was made so.
    """

    def __init__(self, tokenizer: Any, wording: Wording, room: int, bos_before_chats: bool = False) -> None:
        self.tokenizer, self._bos = tokenizer, tokenizer.bos_token_id
        is_plain = bos_before_chats or not wording.chats_with(tokenizer)
        self._needs_bos = is_plain and tokenizer.encode("a")[:1] == [self._bos]
        markup = (token for token in tokenizer.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", token))
        super().__init__(wording, room, any_of([*tokenizer.all_special_tokens, *markup]))

    def fitted(self, examples: Sequence[Example], query: Row) -> tuple[Tokens, bool]:
        """Return the prompt behind one of the `contexts`, and whether the query had to be shortened for it."""
        tokens = self._tokens(examples, self.as_text(query))
        if len(tokens) <= self.room:
            return tokens, False
        return self._tokens(examples, self.shorten(examples, query)), True

    def length(self, examples: Sequence[Example], query: Row) -> int:
        return len(self._tokens(examples, query))

    def _tokens(self, examples: Sequence[Example], query: Row) -> Tokens:
        return self._encode(self.wording.render_open(self.tokenizer, examples, query))

    def _encode(self, text: str) -> Tokens:
        tokens = tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return (self._bos, *tokens) if self._needs_bos and tokens[:1] != (self._bos,) else tokens


class Encoder(TokenPrompts):
    """Turns rows into requests, which end where the answer is the next token."""

    def __init__(
        self, tokenizer: Any, wording: Wording, scale: AnswerSpace, window: int, bos_before_chats: bool = False
    ) -> None:
        self.trie = NumberTrie(tokenizer, scale, wording.render(tokenizer, [], ("text",) * len(wording.fields)))
        super().__init__(tokenizer, wording, window - max(map(len, self.trie.branches)), bos_before_chats)

    def requests(self, examples: Sequence[Example], queries: Sequence[Row]) -> list[Request]:
        """One request for each query, behind one of the `contexts`."""
        marked = self.wording.render(self.tokenizer, examples, (_PLACEHOLDER,) * len(self.wording.fields))
        opening = self._encode(marked.rsplit(_PLACEHOLDER, self.wording.slots)[0].rstrip())
        requests = []
        for query in queries:
            tokens, shortened = self.fitted(examples, query)
            split = shared_length(opening, tokens[:-1])
            requests.append(Request(tokens[:split], tokens[split:], shortened))
        return requests

    def _tokens(self, examples: Sequence[Example], query: Row) -> Tokens:
        prompt = self.wording.render(self.tokenizer, examples, query)
        return self._encode(prompt + self.trie.probe)[: -self.trie.probe_length]
