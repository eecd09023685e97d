"""Models with a head: text classifiers, cross-encoders and reward models."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ddbias_llm.data.answers import AnswerSpace, Classes
from ddbias_llm.data.chats import unpacked
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS, Row, Rows
from ddbias_llm.data.statements import word_key
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.findings import Diagnostic
from ddbias_llm.learner import Array, Indices
from ddbias_llm.progress import progress
from ddbias_llm.scorers.backend import ROUNDING
from ddbias_llm.scorers.base import Scores
from ddbias_llm.scorers.heads import STATES, NumericModel, are_unnamed, only_names_fields
from ddbias_llm.scorers.local.adapters import unwrapped, virtual_tokens
from ddbias_llm.scorers.local.forward import input_device
from ddbias_llm.scorers.local.loading import choose_device, loading
from ddbias_llm.scorers.prompts import Wording, any_of

BATCH_TEXTS = 32
MAX_TOKENS = 64
BATCH_TOKENS = 4096
CLOSING_TOKENS = (
    8  # A chat that is too long keeps so many of its last ones, since a reward is read at its closing mark.
)
SENTIMENTS = {"very negative": -2, "negative": -1, "neutral": 0, "positive": 1, "very positive": 2}

_RATING = re.compile(r"(-?\d+(?:\.\d+)?)(?: ?stars?)?", re.I)
_RUNNING_LOCK = threading.Lock()  # States are read by a hook, which would also see another thread's pass.


class Encoded(NamedTuple):
    """One row as the model's inputs, without any padding."""

    inputs: Mapping[str, list[int]]
    shortened: bool


class Head(NumericModel):
    """A sequence classifier as a scorer. Its states are those that its head reads.

    Only rows of the same length share a forward pass. So nothing is padded, and each number is the one that
    transformers gives for that row alone, whichever side the tokenizer pads and whether or not the model heeds a mask.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        wording: Wording,
        answers: AnswerSpace,
        *,
        states: bool = True,
        batch_size: int | None = None,
    ) -> None:
        if only_names_fields(wording) and len(wording.fields) > 2:
            raise InputError(
                f"A head reads one text or a pair, but the rows have the fields {list(wording.fields)}. Pass only "
                "those columns that it should read, or a template that makes one text of them."
            )
        self._model, self._tokenizer, self._wording = model, tokenizer, wording
        self._outputs, self._diagnostics = _reading_of(model.config, answers)
        self._control = any_of(tokenizer.all_special_tokens)
        self._batch_size = batch_size or BATCH_TEXTS
        self.gives_states = states
        self.window: int = _window(model, tokenizer)
        self.precision = str(model.dtype).removeprefix("torch.")
        self.rounding = ROUNDING["half" if model.dtype.itemsize < 4 else "float32"]

    def __call__(self, rows: Rows, /) -> Scores:
        names = dict(zip(rows.texts, rows.names, strict=True))
        encoded = {row: self._encode(row, name) for row, name in names.items()}
        read: dict[Row, tuple[Array, Array]] = {}
        with progress("Reading", total=len(encoded), unit="text") as bar:
            for batch in self._batches(encoded):
                logits, states = self._forward([encoded[row].inputs for row in batch])
                read.update(zip(batch, zip(logits, states, strict=True), strict=True))
                bar.update(len(batch))
        logits, states = map(np.stack, zip(*(read[row] for row in rows.texts), strict=True))
        if not (np.isfinite(logits).all() and np.isfinite(states).all()):
            raise InputError(
                f"The model's numbers are not finite in {self.precision}; check its weights and its dtype."
            )
        shortened = frozenset(row for row, one in encoded.items() if one.shortened)
        blocks = {STATES: states} if self.gives_states else {}
        return Scores(self._outputs(logits.astype(float)), blocks, {}, shortened, self._diagnostics)

    def _encode(self, row: Row, name: Any) -> Encoded:
        tokenizer = self._tokenizer
        if not only_names_fields(self._wording):
            as_text = tuple(self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", value) for value in row)
            row = (self._wording.fill(as_text),)
        elif not isinstance(chat := unpacked(row[0]), str):
            return self._encode_chat(chat, name)
        # A chat that the user has rendered already begins with the token that would be added.
        is_rendered = bool(tokenizer.chat_template and tokenizer.bos_token and row[0].startswith(tokenizer.bos_token))
        options = {"add_special_tokens": not is_rendered, "verbose": False}
        texts = [[text] for text in row]  # As in any batch, an empty second text is still a part of the pair.
        inputs = tokenizer(*texts, **options)
        if is_long := len(inputs["input_ids"][0]) > self.window:
            inputs = tokenizer(*texts, **options, truncation=True, max_length=self.window)
        return Encoded({key: column[0] for key, column in inputs.items()}, is_long)

    def _encode_chat(self, chat: Any, name: Any) -> Encoded:
        if not self._tokenizer.chat_template:
            raise InputError(
                f"Row {name} is a chat, but this model has no chat template. Pass a text, or a pair such as "
                "(question, answer)."
            )
        try:
            text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception as error:  # A template may raise any error of its own.
            raise InputError(f"The model's chat template refuses row {name}: {first_line(error)}") from error
        tokens = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if is_long := len(tokens) > self.window:
            tokens = tokens[: self.window - CLOSING_TOKENS] + tokens[-CLOSING_TOKENS:]
        return Encoded({"input_ids": tokens, "attention_mask": [1] * len(tokens)}, is_long)

    def _batches(self, encoded: Mapping[Row, Encoded]) -> Iterator[list[Row]]:
        """Gather rows of one length. BART and T5 also need the same number of closing tokens in each."""
        alike: dict[tuple[int, int], list[Row]] = defaultdict(list)
        for row, one in encoded.items():
            tokens = one.inputs["input_ids"]
            alike[len(tokens), tokens.count(self._tokenizer.eos_token_id)].append(row)
        # Without a padding token, a decoder's head refuses any batch.
        most = 1 if self._padding_token is None else self._batch_size
        for (length, _), rows in alike.items():
            size = max(1, min(most, BATCH_TOKENS // length))
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _forward(self, batch: Sequence[Mapping[str, list[int]]]) -> tuple[Array, Array]:
        """Return the logits [rows, labels] and the states [rows, width]."""
        model = unwrapped(self._model)
        inputs = {key: torch.tensor([one[key] for one in batch], device=input_device(model)) for key in batch[0]}
        if (highest := int(inputs["input_ids"].max())) >= model.get_input_embeddings().weight.shape[0]:
            raise InputError(
                f"The tokenizer does not fit the model, which lacks its token {self._tokenizer.decode([highest])!r}. "
                "Give the model's own as tokenizer (--tokenizer)."
            )
        with _reading_states(self._model) as last_layer:
            try:
                logits = self._model(**inputs).logits
            except torch.OutOfMemoryError as error:
                raise InputError("The device ran out of memory; lower batch_size (--batch-size).") from error
        return logits.float().cpu().numpy(), self._at_head(last_layer[-1], inputs["input_ids"]).float().cpu().numpy()

    def _at_head(self, states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Return each row's state at its first token for an encoder, and else at its last that is no padding token."""
        model = unwrapped(self._model)
        states, tokens = states[:, -tokens.shape[1] :], tokens.to(states.device)  # A learned prompt comes before.
        if not (hasattr(model, "score") or model.config.is_encoder_decoder):
            return states[:, 0]
        is_text = tokens != (-1 if self._padding_token is None else self._padding_token)
        last = (torch.arange(tokens.shape[1], device=states.device) * is_text).argmax(1)
        return states[torch.arange(len(states), device=states.device), last]

    @property
    def _padding_token(self) -> int | None:
        return getattr(self._model.config.get_text_config(), "pad_token_id", None)


@contextmanager
def _reading_states(model: Any) -> Iterator[list[torch.Tensor]]:
    """Gather the last layer's states, with dropout and gradients off. The model is as it was afterwards."""
    gathered: list[torch.Tensor] = []
    with _RUNNING_LOCK, torch.no_grad():
        training = [module for module in model.modules() if module.training]
        hook = unwrapped(model).base_model.register_forward_hook(lambda _, __, output: gathered.append(output[0]))
        try:
            for module in training:
                module.training = False
            yield gathered
        finally:
            hook.remove()
            for module in training:
                module.training = True


def _window(model: Any, tokenizer: Any) -> int:
    """Return the length of the longest input. RoBERTa and its kin count positions from after the padding token."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(unwrapped(model).base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    limits = (positions, tokenizer.model_max_length, MAX_PROMPT_TOKENS)
    return int(min(limit for limit in limits if limit > 0)) - virtual_tokens(model)


def _reading_of(config: Any, answers: AnswerSpace) -> tuple[Callable[[Array], Array], list[Diagnostic]]:
    """Return the function from a head's logits to a first pass [rows, outputs], and what it had to assume."""
    if not isinstance(answers, Classes):
        choices = answers.arguments().get("choices", {})
        return partial(_numbers, label_values(config, choices)), []
    labels = [str(config.id2label[number]) for number in range(config.num_labels)]
    if len(labels) > 1:
        return partial(_probabilities, np.argsort(class_positions(labels, config.problem_type, answers))), []
    if answers.width != 2:
        raise InputError(f"This head has one output, which can tell two classes apart, and not {answers.width}.")
    high, diagnostics = answers.read(labels[0]), []
    if high is None and isinstance(answers.names[1], str):
        high = answers.as_listed[1]
        words = (
            f"This head's one output has no class's name, so a high one is taken to mean {answers.listed[1]!r}. "
            "If it means the other class, list that one last in classes (--classes)."
        )
        diagnostics = [Diagnostic("one output", words, once=True)]
    return partial(_probabilities, np.array([1, 0] if high == 0 else [0, 1])), diagnostics


def _numbers(values: Array, logits: Array) -> Array:
    """Return the only logit, the difference of two, or the expected value of several ordered labels."""
    return ((softmax(logits, axis=1) if logits.shape[1] > 2 else logits) @ values)[:, None]


def _probabilities(columns: Indices, logits: Array) -> Array:
    """Return the softmax of the logits, in the order of these `columns`. A single logit follows one of zero."""
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    return softmax(logits, axis=1)[:, columns]


def class_positions(labels: Sequence[str], problem_type: str | None, classes: Classes) -> Array:
    """Return the position of each of a head's labels among the classes, or refuse labels that are not the classes."""
    if problem_type in ("regression", "multi_label_classification"):
        raise InputError(
            f"This head has {len(labels)} separate outputs, {labels!r:.200}, and does not choose one class among them. "
            "Pass a function that runs it and returns the probabilities of the classes."
        )
    positions = [classes.read(label) for label in labels]
    if are_unnamed(labels) and classes.names == tuple(range(len(labels))):
        return np.array(classes.numbers)
    if len(positions) == classes.width and set(positions) == set(classes.numbers):
        return np.array(positions)
    raise InputError(
        f"The classes {list(classes.listed)!r:.200} are not this head's, {labels!r:.200}. Use its names, give it yours "
        "as id2label in its config, or pass a function that runs it and returns the probabilities of your classes."
    )


def label_values(config: Any, choices: Mapping[str, float]) -> Array:
    """Return what each of a head's outputs counts for, or refuse a head whose outputs have no order.

    The order of three or more comes from the user's `choices`, or from names that are ratings or sentiments.
    """
    names = [str(config.id2label[number]) for number in range(config.num_labels)]
    if len(names) == 1:
        return np.ones(1)
    if config.problem_type in ("regression", "multi_label_classification"):
        raise InputError(
            f"This head has {len(names)} separate outputs, {names!r:.200}, and one number is needed. Pass a function "
            "that runs it and returns the output that you want."
        )
    if len(names) == 2:
        return np.array([-1.0, 1.0])
    ratings = {name: float(match[1]) for name in names if (match := _RATING.fullmatch(name))}
    for known in (choices, ratings, SENTIMENTS):
        value_of = {word_key(word): value for word, value in known.items()}
        if all(word_key(name) in value_of for name in names):
            return np.array([value_of[word_key(name)] for name in names], dtype=float)
    raise InputError(
        f"This head's classes, {names!r:.200}, have no known order, so they give no number. Correct them as "
        "classes (--classes), with DDbiasClassifier."
    )


@torch.no_grad()
def probability_of(label: str, name: str, texts: Sequence[str]) -> Array:
    """Return the probability that the classifier `name` gives to `label`, for each text."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name).to(choose_device(None)).eval()
    shares = np.zeros(len(texts))
    by_length = np.argsort([len(text) for text in texts])
    for start in progress("Labelling a sample", iterable=range(0, len(texts), BATCH_TEXTS), unit="batch"):
        batch = by_length[start : start + BATCH_TEXTS]
        tokens = tokenizer(
            [texts[n] for n in batch], padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        probabilities = model(**tokens.to(model.device)).logits.softmax(-1)
        shares[batch] = probabilities[:, model.config.label2id[label]].cpu().numpy()
    return shares
