"""From rows to a prompt's tokens, and from the probabilities of the next tokens to an answer.

`RequestEncoder` tokenises the prompts of a template, and `WholeEncoder` those that the user wrote. `NumberTrie` holds
every way in which a tokenizer writes a legal answer, be it a number or a word that stands for one, and computes the
expected answer. `NameTrie` does so for classes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddbias_llm.data.answers import AnswerSpace, Classes
from ddbias_llm.data.rows import Row
from ddbias_llm.scorers.backend import CannotWrite
from ddbias_llm.scorers.prompts import PLACEHOLDER, Example, Prompts, UnusablePrompt, Whole, Wording, any_of

Tokens = tuple[int, ...]

POOLED_TOKENS = 64  # A whole prompt does not say where its text begins, so features are pooled over its last tokens.
MIN_SHARED_TOKENS = 32  # A shorter opening gets no cache of its own, since a pack holds it only once.
MAX_NAME_BRANCHES = 48  # Names of classes that need more are weighed by their first words.
MAX_STYLE_BRANCHES = 16  # Other spellings of the names of classes may add so many branches to the trie.

_STEM_CHARACTERS = 200  # Names are tokenised behind so much of a prompt's end.
_ENDING_CHARACTERS = 24  # So much of a prompt's end decides how an answer after it is tokenised.
_TRIED_ANSWERS = 12  # Endings are compared on so many of the answers.
_MIN_LOG_PROBABILITY = -200  # This keeps every probability above zero, so that its logarithm is finite.
_NORMALISED_ROWS = 16  # More rows at once leave the processor's caches, and cost as much as forming the logits.
_DIGIT_TOKEN = re.compile(r"(\D*)([0-9]+)")
_MARKUP_TOKEN = re.compile(r"[<\[].+[>\]]")


class Request(NamedTuple):
    """A prompt's tokens, split where the queries behind the same examples begin to differ."""

    prefix: Tokens
    body: Tokens  # never empty
    shortened: bool = False  # whether the query was cut to fit
    pooled: int = 0  # how many of the body's last tokens the features are pooled over, if not all
    trie: "NumberTrie | None" = None  # the answers that may follow, if they are not the encoder's

    @property
    def own_length(self) -> int:
        """How many of the last tokens are the query's own. Unlike the split, this depends on no other request."""
        return self.pooled or len(self.body)

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.body)


class TokenPrompts(Prompts):
    """Prompts as tokens, for a reply that the model writes freely.

    A chat has exactly its template's tokens. Plain text starts with one beginning-of-text token (BOS) if the tokenizer
    adds one. `bos_before_chats` gives a chat that BOS too, for a fit or an adapter that was made with it.
    """

    def __init__(self, tokenizer: Any, wording: Wording, room: int, bos_before_chats: bool = False) -> None:
        self.tokenizer = tokenizer
        self._bos = tokenizer.bos_token_id
        may_have_bos = bos_before_chats or not wording.chats_with(tokenizer)
        self._needs_bos = may_have_bos and tokenizer.encode("a")[:1] == [self._bos]
        markup = filter(_MARKUP_TOKEN.fullmatch, tokenizer.get_added_vocab())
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
        tokens = _encode(self.tokenizer, text)
        return (self._bos, *tokens) if self._needs_bos and tokens[:1] != (self._bos,) else tokens


class RequestEncoder(TokenPrompts):
    """Prompts as requests, which end where the answer's first token comes next."""

    def __init__(
        self, tokenizer: Any, wording: Wording, scale: AnswerSpace, window: int, bos_before_chats: bool = False
    ) -> None:
        sample_prompt = wording.render(tokenizer, [], ("text",) * len(wording.fields))
        self.trie = trie_for(tokenizer, scale, sample_prompt)
        super().__init__(tokenizer, wording, window - self.trie.depth, bos_before_chats)

    def requests(self, examples: Sequence[Example], queries: Sequence[Row]) -> list[Request]:
        """Make one request for each query, behind one of the `contexts`."""
        marked = self.wording.render(self.tokenizer, examples, (PLACEHOLDER,) * len(self.wording.fields))
        before_query = self._encode(marked.rsplit(PLACEHOLDER, self.wording.slots)[0].rstrip())
        requests = []
        for query in queries:
            tokens, shortened = self.fitted(examples, query)
            split = shared_length(before_query, tokens[:-1])
            requests.append(Request(tokens[:split], tokens[split:], shortened))
        return requests

    def _tokens(self, examples: Sequence[Example], query: Row) -> Tokens:
        """Tokenise the prompt as it would be with a number after it, since its last characters may merge with that."""
        prompt = self.wording.render(self.tokenizer, examples, query)
        return self._encode(prompt + self.trie.probe)[: -self.trie.probe_length]


class WholeEncoder(TokenPrompts):
    """Whole prompts as requests. They may end in any way, so each names the trie that suits its ending."""

    def __init__(self, tokenizer: Any, wording: Wording, scale: AnswerSpace, window: int) -> None:
        self.trie = trie_for(tokenizer, scale, "Answer:")
        super().__init__(tokenizer, wording, window - self.trie.depth - 1)  # Another ending may split off a sign.
        self._adds_bos = tokenizer.encode("a")[:1] == [self._bos]
        self._tries: dict[tuple[Any, ...], NumberTrie | None] = {}  # by how answers are tokenised after an ending
        self._last_ending: tuple[str, NumberTrie | None] | None = None

    def requests(self, examples: Sequence[Example], queries: Sequence[Row]) -> list[Request]:
        """Make one request for each query. An opening that several of them share becomes their prefix."""
        requests = [self._request(examples, query) for query in queries]
        heads = [request.body[: -request.pooled] for request in requests]
        return [
            request._replace(prefix=request.body[:split], body=request.body[split:])
            for request, split in zip(requests, shared_openings(heads), strict=True)
        ]

    def _request(self, examples: Sequence[Example], query: Row) -> Request:
        tokens, trie = self._tokens_and_trie(examples, query)
        if shortened := len(tokens) > self.room:
            tokens, trie = self._tokens_and_trie(examples, self.shorten(examples, query))
        return Request((), tokens, shortened, min(POOLED_TOKENS, len(tokens)), trie)

    def _tokens(self, examples: Sequence[Example], query: Row) -> Tokens:
        return self._tokens_and_trie(examples, query)[0]

    def _tokens_and_trie(self, examples: Sequence[Example], query: Row) -> tuple[Tokens, "NumberTrie"]:
        form = self.wording.form(examples, query)
        prompt = form.render(self.tokenizer, examples, query)
        if not (trie := self._trie_after(prompt[-_ENDING_CHARACTERS:])):
            prompt = prompt.rstrip(" ")  # This tokenizer joins the space to the answer.
            trie = self._trie_after(prompt[-_ENDING_CHARACTERS:])
        if not trie:
            fault = "ends where this tokenizer cannot write the answers; end it with a word or a colon."
            raise UnusablePrompt(fault, query)
        tokens = _encode(self.tokenizer, prompt + trie.probe)[: -trie.probe_length]
        needs_bos = self._adds_bos and not form.is_chat and tokens[:1] != (self._bos,)
        return ((self._bos, *tokens) if needs_bos else tokens), trie

    def _trie_after(self, ending: str) -> "NumberTrie | None":
        """Return the trie for a prompt's ending, or None if an answer would change the tokens before it."""
        if (last := self._last_ending) and last[0] == ending:
            return last[1]
        scale, space = self.trie.scale, "" if ending[-1:].isspace() else " "
        base = _tokens_before_number(self.tokenizer, ending, space)
        tried = [*scale.numbers[: _TRIED_ANSWERS - 1], scale.numbers[-1]]
        texts = ["0", *(text for number in tried for text in scale.spellings(number))]
        written = (_encode(self.tokenizer, ending + lead + text) for lead in ("", " ") for text in texts)
        added = [tokens[len(base) :] if tokens[: len(base)] == base else None for tokens in written]
        if ending.endswith(" ") and (None in added[: len(texts)] or base != _encode(self.tokenizer, ending)):
            return None
        kind = (space, *added)
        if kind not in self._tries:
            try:
                self._tries[kind] = trie_for(self.tokenizer, scale, ending)
            except CannotWrite:
                self._tries[kind] = None
        self._last_ending = ending, self._tries[kind]
        return self._tries[kind]


def encoder_for(
    tokenizer: Any, wording: Wording, scale: AnswerSpace, window: int, bos_before_chats: bool = False
) -> RequestEncoder | WholeEncoder:
    """Make the encoder that suits a wording."""
    if isinstance(wording, Whole):
        return WholeEncoder(tokenizer, wording, scale, window)
    return RequestEncoder(tokenizer, wording, scale, window, bos_before_chats)


def by_trie(requests: Sequence[Request], usual: "NumberTrie") -> dict["NumberTrie", list[int]]:
    """Gather the positions of the requests that have the same trie, since only those can share a forward pass."""
    positions = defaultdict(list)
    for position, request in enumerate(requests):
        positions[request.trie or usual].append(position)
    return positions


def shared_openings(prompts: Sequence[Tokens]) -> list[int]:
    """Return how many of each prompt's first tokens to compute once for a group of them.

    A group shares all that its prompts have in common, unless dividing it saves more tokens.

    >>> header, examples = (1,) * 40, (2,) * 100
    >>> shared_openings([(*header, *examples, 7), (*header, 8), (*header, *examples, 9)])
    [140, 0, 140]
    """
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    with_next = [shared_length(prompts[first], prompts[second]) for first, second in pairwise(order)]

    def best(start: int, end: int) -> tuple[int, list[int]]:
        """Return the tokens that are saved among these sorted prompts, and the length of each one's opening."""
        if end - start <= 1:
            return 0, [0] * (end - start)
        common = min(with_next[start : end - 1])
        cuts = [place for place in range(start + 1, end) if with_next[place - 1] < common + MIN_SHARED_TOKENS]
        parts = [best(*part) for part in pairwise([start, *cuts, end])]
        together, apart = common * (end - start - 1), sum(saved for saved, _ in parts)
        if common >= MIN_SHARED_TOKENS and together >= apart:
            return together, [common] * (end - start)
        return apart, [length for _, lengths in parts for length in lengths]

    lengths = dict(zip(order, best(0, len(order))[1], strict=True))
    return [lengths[index] for index in range(len(prompts))]


class Spelling(NamedTuple):
    """One way to write an answer."""

    tokens: Tokens
    number: int  # an index into `AnswerSpace.numbers`
    text: str


class _Option(NamedTuple):
    """A token that takes an edge of the trie."""

    edge: Tokens
    token: int
    excess: int  # by how much the token's digits exceed those of the edge's own token


@dataclass(frozen=True)
class AnswerDistribution:
    """What a model would answer to each query, given that it writes a legal answer."""

    values: Tensor  # [queries] the expected value
    mass: Tensor  # [queries] the probability that it writes a legal answer
    shares: Tensor  # [queries, numbers] the distribution over `AnswerSpace.numbers`


class NumberTrie:
    """The tokens that lead from a prompt that ends like `stem` to each answer of `scale`.

    A continuation counts as the longest legal answer that it starts with. So "1" on a scale of 1 to 10 has the
    probability of the token "1" less that of "1", "0". Nothing is computed after an answer that no other extends.

    Attributes
    ----------
    edges
        Every path from the prompt into the trie. An *option* is a token that takes an edge. On a coarse scale an edge
        has several.
    branches
        The paths after which the next token's probabilities are needed, parents first.
    anchor
        The index of the branch at which the model is about to write its first digit.
    probe, probe_length
        A number as it would follow the prompt, and how many tokens it adds.
    """

    def __init__(self, tokenizer: Any, scale: AnswerSpace, stem: str) -> None:
        self.scale = scale
        space = "" if stem[-1:].isspace() else " "
        base = _tokens_before_number(tokenizer, stem, space)
        self.spellings = spellings = self._kept(_spell(tokenizer, scale, stem, base), stem)
        self.probe = space + "0"
        probe_tokens = _encode(tokenizer, stem + self.probe)[len(base) :]
        self.probe_length = len(probe_tokens)

        paths = {spelling.tokens[:end] for spelling in spellings for end in range(1, len(spelling.tokens) + 1)}
        self.edges = sorted(paths)
        self.branches: list[Tokens] = sorted({edge[:-1] for edge in self.edges})
        self.depth = max(map(len, self.branches))
        branch_index = {branch: index for index, branch in enumerate(self.branches)}
        self.anchor = branch_index.get(self._before_choice(probe_tokens, stem), 0)

        edge_index = {edge: index for index, edge in enumerate(self.edges)}
        options = [_Option(edge, edge[-1], 0) for edge in self.edges]
        if scale.coarse:
            options += _unround_options(tokenizer, self.edges)
        self.option_edge = torch.tensor([edge_index[option.edge] for option in options])
        self.option_branch = torch.tensor([branch_index[option.edge[:-1]] for option in options])
        self.option_token = torch.tensor([option.token for option in options])
        self._option_excess = torch.tensor([option.excess for option in options], dtype=torch.float64)

        self._on_path, self._place_value = _path_matrices(tokenizer, spellings, edge_index)
        self._stopping = _stopping_matrix(spellings)
        self._number = torch.tensor([spelling.number for spelling in spellings])
        self._value = torch.tensor(scale.numbers, dtype=torch.float64)[self._number]

    @cached_property
    def in_full(self) -> "NumberTrie":
        """The trie in which no answer is cut short, on which a model is trained."""
        return self

    def select(self, logits: Tensor) -> Tensor:
        """Turn logits [queries, branches, vocabulary] into the log-probabilities [queries, options] for `read`."""
        logits = logits.float()
        branch, token = self.option_branch.to(logits.device), self.option_token.to(logits.device)
        normalisers = normalisers_of(logits.flatten(0, 1)).view(logits.shape[:2])
        return logits[:, branch, token] - normalisers[:, branch]

    def read(self, log_probabilities: Tensor) -> AnswerDistribution:
        """Compute each query's distribution of answers from the log-probabilities of the options."""
        option = as_probabilities(log_probabilities)
        edge = self.sum_by_edge(option)
        excess = self.sum_by_edge(option * self._option_excess) / edge
        reached = (edge.log() @ self._on_path).exp()
        stopped = (reached @ self._stopping).clamp(min=1e-300)
        mass = stopped.sum(1)
        share = stopped / mass[:, None]
        value = (self._value + excess @ self._place_value).clamp(self.scale.low, self.scale.high)
        shares = share.new_zeros(len(share), len(self.scale.numbers)).index_add(1, self._number, share)
        return AnswerDistribution((share * value).sum(1), mass.clamp(max=1), shares)

    def sum_by_edge(self, by_option: Tensor) -> Tensor:
        """Add up the options of each edge, from [queries, options] to [queries, edges]."""
        return by_option.new_zeros(len(by_option), len(self.edges)).index_add(1, self.option_edge, by_option)

    def _kept(self, spellings: list[Spelling], stem: str) -> list[Spelling]:
        """Return the spellings that are weighed."""
        return spellings

    def _before_choice(self, probe_tokens: Tokens, stem: str) -> Tokens:
        """Return the tokens that the model writes before it begins to choose an answer."""
        return probe_tokens[:-1]


class NameTrie(NumberTrie):
    """The trie of the names of classes.

    Each name is weighed as the user wrote it. Every branch costs a query as much as a token of its own, so further
    styles, such as a capital letter, count only while they add few branches. A style counts for all names or for none.
    Where the names alone need more than `MAX_NAME_BRANCHES`, each ends at the word that tells it from the others.
    """

    scale: Classes

    def __init__(self, tokenizer: Any, scale: Classes, stem: str, may_cut: bool = True) -> None:
        self._tokenizer, self._may_cut = tokenizer, may_cut
        self._stem = stem[-_STEM_CHARACTERS:]  # The rest, which lists the classes, may be long.
        self._longest = 0  # the tokens of the longest name, where the names need too many branches
        super().__init__(tokenizer, scale, self._stem)
        self.depth = max(self.depth, self._longest - 1)  # A prompt leaves room for the trie `in_full`.

    @cached_property
    def in_full(self) -> NumberTrie:
        return NameTrie(self._tokenizer, self.scale, self._stem, may_cut=False) if self._longest else self

    def _kept(self, spellings: list[Spelling], stem: str) -> list[Spelling]:
        usual = self._usual(spellings, stem)
        if _count_branches(usual) > MAX_NAME_BRANCHES:
            self._longest = max(len(one.tokens) for one in usual)
            return _telling_words(self._tokenizer, usual) if self._may_cut else usual
        kept = set(usual)
        most = _count_branches(kept) + MAX_STYLE_BRANCHES
        styles = [self.scale.styles(number) for number in self.scale.numbers]
        for lead in _leads_after(stem):
            for style in zip(*styles, strict=True):
                more = kept | {one for one in spellings if one.text == lead + style[one.number]}
                kept = more if _count_branches(more) <= most else kept
        return [one for one in spellings if one in kept]

    def _before_choice(self, probe_tokens: Tokens, stem: str) -> Tokens:
        paths = [one.tokens for one in self._usual(self.spellings, stem)]
        return paths[0][: shared_length(min(paths), max(paths))]

    def _usual(self, spellings: list[Spelling], stem: str) -> list[Spelling]:
        """Return each name as the user wrote it, or failing that in the first way that the tokenizer can write it."""
        lead, usual = _leads_after(stem)[0], {}
        for one in spellings:
            if one.number not in usual or one.text == lead + self.scale.write(one.number):
                usual[one.number] = one
        return list(usual.values())


def trie_for(tokenizer: Any, scale: AnswerSpace, stem: str) -> NumberTrie:
    """Make the trie that suits a kind of answer."""
    return NameTrie(tokenizer, scale, stem) if isinstance(scale, Classes) else NumberTrie(tokenizer, scale, stem)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both sequences begin."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _encode(tokenizer: Any, text: str) -> Tokens:
    return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def as_probabilities(log_probabilities: Tensor) -> Tensor:
    """Return probabilities on the CPU, in double precision and all above zero."""
    return log_probabilities.cpu().double().clamp(min=_MIN_LOG_PROBABILITY).exp()


def normalisers_of(logits: Tensor) -> Tensor:
    """Return what must be subtracted from each row of logits to give log-probabilities."""
    # `log_softmax` is one pass over a row, where `logsumexp` is four. The largest logit loses least to rounding.
    return torch.cat([rows.amax(-1) - rows.log_softmax(-1).amax(-1) for rows in logits.split(_NORMALISED_ROWS)])


def _leads_after(stem: str) -> tuple[str, str]:
    """Return the two things that may come between a prompt and a word, a space and nothing, the likelier first."""
    return ("", " ") if re.search(r"""[\s"'`(\[{<>=]\Z""", stem) else (" ", "")


def _telling_words(tokenizer: Any, spellings: list[Spelling]) -> list[Spelling]:
    """Cut each spelling after its fewest whole words with which no other begins."""
    sharing = Counter(one.tokens[:end] for one in spellings for end in range(1, len(one.tokens) + 1))

    def tells(opening: Tokens, name: str) -> bool:
        words = tokenizer.decode(opening, clean_up_tokenization_spaces=False).strip()
        return sharing[opening] == 1 and bool(re.match(rf"\s*{re.escape(words)}(?<=[^\W_])[\W_]", name))

    cut = []
    for one in spellings:
        openings = (one.tokens[:end] for end in range(1, len(one.tokens)))
        cut.append(one._replace(tokens=next((own for own in openings if tells(own, one.text)), one.tokens)))
    return cut


def _count_branches(spellings: Iterable[Spelling]) -> int:
    return len({one.tokens[:end] for one in spellings for end in range(len(one.tokens))})


def _tokens_before_number(tokenizer: Any, stem: str, space: str) -> Tokens:
    """Return the tokens that `stem` keeps when `space` and a number follow it."""
    with_zero = _encode(tokenizer, stem + space + "0")
    other = _encode(tokenizer, stem if space else stem + "1")
    return with_zero[: shared_length(with_zero, other)]


def _spell(tokenizer: Any, scale: AnswerSpace, stem: str, base: Tokens) -> list[Spelling]:
    """List each answer's spellings, with and without a leading space, that leave the prompt's tokens as they are."""
    spellings: dict[Tokens, Spelling] = {}
    for index, number in enumerate(scale.numbers):
        count_before = len(spellings)
        for text in (space + digits for digits in scale.spellings(number) for space in (" ", "")):
            whole = _encode(tokenizer, stem + text)
            tokens = whole[len(base) :]
            if whole[: len(base)] != base or not tokens or tokenizer.unk_token_id in tokens:
                continue
            other_splits = _other_splits(tokenizer, stem, base, text) if scale.coarse else ()
            for split in (tokens, *other_splits):
                spellings.setdefault(split, Spelling(split, index, text))
        if len(spellings) == count_before:
            raise CannotWrite(
                f"This tokenizer cannot write {scale.write(number)} after a prompt that ends in {stem[-20:]!r}; "
                "end the template with a word or a colon, or choose other answers."
            )
    return list(spellings.values())


def _other_splits(tokenizer: Any, stem: str, base: Tokens, text: str) -> Iterator[Tokens]:
    """Split a round number wherever the numbers that it stands for may be split.

    GPT-2, for example, writes 4|0000, but 45|000 and 451|23.
    """
    if not text.strip(" -").isdigit():
        return
    for cut in range(1, len(text)):
        head = _encode(tokenizer, stem + text[:cut])
        tail = tokenizer.convert_tokens_to_ids(text[cut:])
        if text[cut - 1].isdigit() and head[: len(base)] == base and tail not in (None, tokenizer.unk_token_id):
            yield (*head[len(base) :], tail)


def _unround_options(tokenizer: Any, edges: list[Tokens]) -> list[_Option]:
    """Find an edge for each digit token that has none, since the trie of a coarse scale holds round numbers only.

    Such a token takes the edge of the next lower one of its shape, which is its leading characters and its number of
    digits. Its excess is added back, so that 12345 is read as 10000 + 2345.
    """
    shape_and_value, tokens_of_shape = {}, defaultdict(list)
    for piece, token in tokenizer.get_vocab().items():
        if match := _DIGIT_TOKEN.fullmatch(piece):
            shape = match[1], len(match[2])
            shape_and_value[token] = shape, int(match[2])
            tokens_of_shape[shape].append(token)
    siblings: dict[tuple[Tokens, tuple[str, int]], dict[int, Tokens]] = defaultdict(dict)
    for edge in edges:
        if edge[-1] in shape_and_value:
            shape, value = shape_and_value[edge[-1]]
            siblings[edge[:-1], shape][value] = edge
    options = []
    for (_, shape), edge_of_value in siblings.items():
        for token in sorted(tokens_of_shape[shape]):
            _, value = shape_and_value[token]
            if value not in edge_of_value and value > min(edge_of_value):
                lower = max(own for own in edge_of_value if own < value)
                options.append(_Option(edge_of_value[lower], token, value - lower))
    return options


def _path_matrices(tokenizer: Any, spellings: list[Spelling], edge_index: dict[Tokens, int]) -> tuple[Tensor, Tensor]:
    """Return which edges each spelling takes, and the place value of their digits, both as [edges, spellings]."""
    on_path = torch.zeros(len(edge_index), len(spellings), dtype=torch.float64)
    place_value = torch.zeros_like(on_path)
    for column, (tokens, _, text) in enumerate(spellings):
        sign = -1 if "-" in text else 1
        power = sum(map(str.isdigit, text.partition(".")[0]))
        for end, token in enumerate(tokens, start=1):
            power -= sum(map(str.isdigit, tokenizer.decode([token], clean_up_tokenization_spaces=False)))
            on_path[edge_index[tokens[:end]], column] = 1
            place_value[edge_index[tokens[:end]], column] = sign * 10.0**power
    return on_path, place_value


def _stopping_matrix(spellings: list[Spelling]) -> Tensor:
    """Make the matrix that maps the probability of reaching each spelling to that of going on to no longer one."""
    column = {spelling.tokens: index for index, spelling in enumerate(spellings)}
    matrix = torch.eye(len(spellings), dtype=torch.float64)
    for tokens, index in column.items():
        shorter = (column[tokens[:end]] for end in range(len(tokens) - 1, 0, -1) if tokens[:end] in column)
        if (parent := next(shorter, None)) is not None:
            matrix[index, parent] = -1
    return matrix
