"""Reading a number, or a word that stands for one, from a model's probabilities: an expected value over a trie.

A continuation counts as the longest legal number that it starts with. So "1" on a scale of 1 to 10 has the
probability of the token "1" less that of "1", "0"; and nothing need be computed after a number that no other extends.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import Row
from ddbias_llm.scorers.backend import CannotWrite
from ddbias_llm.scorers.prompts import Example, Prompts, Wording, any_of

Tokens = tuple[int, ...]

_NORMALISED_ROWS = 16  # at once; more leave the processor's caches, and cost as much as forming the logits
_DIGIT_TOKEN = re.compile(r"(\D*)([0-9]+)")


class Spelling(NamedTuple):
    tokens: Tokens
    number: int  # index into AnswerSpace.numbers
    text: str


@dataclass(frozen=True)
class Reading:
    values: Tensor  # [queries] expected value, given that a legal number is written
    mass: Tensor  # [queries] probability of writing a legal number
    shares: Tensor  # [queries, numbers] the distribution over AnswerSpace.numbers


class NumberTrie:
    """The tokens that can follow a prompt ending like `stem` on the way to a number of `scale`.

    `branches` are the paths after which the next token's probabilities are needed, parents first. `anchor` indexes the
    one at which the model is about to write its first digit.
    """

    def __init__(self, tokenizer: Any, scale: AnswerSpace, stem: str) -> None:
        self.scale = scale
        lead = "" if stem[-1:].isspace() else " "
        base = _before_number(tokenizer, stem + lead, stem)
        self.spellings = spellings = _spell(tokenizer, scale, stem, base)
        # Appending `probe` to a prompt and dropping its tokens again gives the prompt as a whole-string tokenizer
        # would see it, however its last characters merge.
        self.probe = lead + "0"
        self.probe_length = len(_encode(tokenizer, stem + self.probe)) - len(base)

        paths = {spelling.tokens[:end] for spelling in spellings for end in range(1, len(spelling.tokens) + 1)}
        self.edges = edges = sorted(paths)
        self.branches: list[Tokens] = sorted({edge[:-1] for edge in edges})
        opening = _encode(tokenizer, stem + self.probe)[len(base) : -1]
        self.anchor = self.branches.index(opening) if opening in self.branches else 0

        edge_index = {edge: index for index, edge in enumerate(edges)}
        options = _options(tokenizer, scale, edges)
        self.option_edge = torch.tensor([edge_index[edge] for edge, _, _ in options])
        self.option_branch = torch.tensor([self.branches.index(edge[:-1]) for edge, _, _ in options])
        self.option_token = torch.tensor([token for _, token, _ in options])
        self._option_excess = torch.tensor([excess for _, _, excess in options], dtype=torch.float64)
        self._on_path, self._place_value = _paths(tokenizer, spellings, edge_index)  # each [edges, spellings]
        self._stopping = _stopping(spellings)  # [spellings, spellings]
        self._number = torch.tensor([spelling.number for spelling in spellings])
        self._value = torch.tensor(scale.numbers, dtype=torch.float64)[self._number]

    def select(self, logits: Tensor) -> Tensor:
        """Keep the log-probabilities that `read` needs: [queries, branches, vocabulary] -> [queries, options]."""
        logits = logits.float()
        branch, token = self.option_branch.to(logits.device), self.option_token.to(logits.device)
        return logits[:, branch, token] - normalisers(logits.flatten(0, 1)).view(logits.shape[:2])[:, branch]

    def read(self, log_probabilities: Tensor) -> Reading:
        option = log_probabilities.cpu().double().clamp(min=-200).exp()
        empty = option.new_zeros(len(option), len(self._on_path))
        edge = empty.index_add(1, self.option_edge, option)
        excess = empty.index_add(1, self.option_edge, option * self._option_excess) / edge
        reached = (edge.log() @ self._on_path).exp()
        stopped = (reached @ self._stopping).clamp(min=1e-300)
        mass = stopped.sum(1)
        share = stopped / mass[:, None]
        value = (self._value + excess @ self._place_value).clamp(self.scale.low, self.scale.high)
        shares = share.new_zeros(len(share), len(self.scale.numbers)).index_add(1, self._number, share)
        return Reading((share * value).sum(1), mass.clamp(max=1), shares)


def normalisers(logits: Tensor) -> Tensor:
    """What turns each row of logits into log-probabilities, when it is subtracted."""
    return torch.cat([rows.logsumexp(-1) for rows in logits.split(_NORMALISED_ROWS)])


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _encode(tokenizer: Any, text: str) -> Tokens:
    return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _before_number(tokenizer: Any, opened: str, stem: str) -> Tokens:
    """The tokens of `stem` when a number follows. `opened` is `stem` with the space that leads the number, if any."""
    zero = _encode(tokenizer, opened + "0")
    other = _encode(tokenizer, opened + "1" if opened == stem else stem)
    return zero[: shared_length(zero, other)]


def _spell(tokenizer: Any, scale: AnswerSpace, stem: str, base: Tokens) -> list[Spelling]:
    """Every number's spellings, with and without a leading space, that leave the prompt's own tokens as they are."""
    spellings: dict[Tokens, Spelling] = {}
    for index, number in enumerate(scale.numbers):
        found = len(spellings)
        for text in (lead + digits for digits in scale.spellings(number) for lead in (" ", "")):
            whole = _encode(tokenizer, stem + text)
            tokens = whole[len(base) :]
            if whole[: len(base)] == base and tokens and tokenizer.unk_token_id not in tokens:
                for split in (tokens, *(_other_splits(tokenizer, stem, base, text) if scale.coarse else ())):
                    spellings.setdefault(split, Spelling(split, index, text))
        if len(spellings) == found:
            raise CannotWrite(
                f"This tokenizer cannot write {scale.write(number)} after a prompt that ends in {stem[-20:]!r}; "
                "end the template with a word or a colon, or choose other answers."
            )
    return list(spellings.values())


def _other_splits(tokenizer: Any, stem: str, base: Tokens, text: str) -> Iterator[Tokens]:
    """A round number stands for others that may be split elsewhere: GPT-2 has 4|0000, but 45|000 and 451|23."""
    if not text.strip(" -").isdigit():
        return
    for cut in range(1, len(text)):
        head, tail = _encode(tokenizer, stem + text[:cut]), tokenizer.convert_tokens_to_ids(text[cut:])
        if text[cut - 1].isdigit() and head[: len(base)] == base and tail not in (None, tokenizer.unk_token_id):
            yield (*head[len(base) :], tail)


def _options(tokenizer: Any, scale: AnswerSpace, edges: list[Tokens]) -> list[tuple[Tokens, int, int]]:
    """The tokens that take each edge, as (edge, token, by how much its digits exceed the edge's own).

    On a coarse scale the trie holds round numbers only. Any other digit token takes the edge of the next lower one of
    its length, and its excess is added back, so that 12345 is read as 10000 + 2345.
    """
    options = [(edge, edge[-1], 0) for edge in edges]
    if not scale.coarse:
        return options
    digits, of_shape = {}, defaultdict(list)
    for piece, token in tokenizer.get_vocab().items():
        if match := _DIGIT_TOKEN.fullmatch(piece):
            digits[token] = (match[1], len(match[2])), int(match[2])
            of_shape[digits[token][0]].append(token)
    siblings: dict[tuple[Tokens, tuple[str, int]], dict[int, Tokens]] = defaultdict(dict)
    for edge in edges:
        if edge[-1] in digits:
            shape, value = digits[edge[-1]]
            siblings[edge[:-1], shape][value] = edge
    for (_, shape), by_value in siblings.items():
        for token in sorted(of_shape[shape]):
            value = digits[token][1]
            if value not in by_value and value > min(by_value):
                lower = max(own for own in by_value if own < value)
                options.append((by_value[lower], token, value - lower))
    return options


def _paths(tokenizer: Any, spellings: list[Spelling], edge_index: dict[Tokens, int]) -> tuple[Tensor, Tensor]:
    """Which edges each spelling takes, and what one unit of an edge's digits is worth in that spelling."""
    on_path = torch.zeros(len(edge_index), len(spellings), dtype=torch.float64)
    place_value = torch.zeros_like(on_path)
    for column, (tokens, _, text) in enumerate(spellings):
        power = sum(map(str.isdigit, text.partition(".")[0]))
        for end, token in enumerate(tokens, start=1):
            power -= sum(map(str.isdigit, tokenizer.decode([token], clean_up_tokenization_spaces=False)))
            on_path[edge_index[tokens[:end]], column] = 1
            place_value[edge_index[tokens[:end]], column] = (-1 if "-" in text else 1) * 10.0**power
    return on_path, place_value


def _stopping(spellings: list[Spelling]) -> Tensor:
    """Maps the probability of reaching each spelling to that of stopping there, short of any longer one."""
    column = {spelling.tokens: index for index, spelling in enumerate(spellings)}
    matrix = torch.eye(len(spellings), dtype=torch.float64)
    for tokens, index in column.items():
        shorter = (column[tokens[:end]] for end in range(len(tokens) - 1, 0, -1) if tokens[:end] in column)
        if (parent := next(shorter, None)) is not None:
            matrix[index, parent] = -1
    return matrix


# Prompts as tokens, split where the queries begin to differ.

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
