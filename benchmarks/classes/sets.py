"""The cases of the benchmark: rows of a real set, each with a first pass and vectors that are kept on disk."""

import json
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.special import softmax

from benchmarks.encoders import embed
from ddbias_llm import DDbiasClassifier
from ddbias_llm.data.rows import Rows
from ddbias_llm.learner import Array, Inputs, Output
from ddbias_llm.scorers.base import Scores
from ddbias_llm.scorers.language_model import LanguageModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEST_ROWS = 600  # The first so many rows of a set are the test. Constants are chosen on later rows and on other sets.
BANKING_TEST_ROWS = 1540
DEVELOPMENT_ROWS = 300  # that the language model reads
JUDGED = ("discourse", "emotion", "ideology", "manners", "positions", "tweet-emotion")
INSTRUCTIONS = {
    "emotion": "Which emotion does this text express?",
    "news": "What is the topic of this news article?",
    "questions": "What kind of answer does this question ask for?",
    "tweet-emotion": "Which emotion does this tweet express?",
}
RATED = ("stars", "essays-4", "essays-5", "xstest")  # sets of real judges, whose rounded scores serve as classes
SIMILARITY_TEMPERATURE = 0.05  # of the first pass that compares a text's vector with that of each class's name


class ReadModel(LanguageModel):
    """A language model whose first pass over some texts has been made already."""

    gives_states = True

    def __init__(self, texts: list[str], read: Output) -> None:
        self._position, self._read = {text: row for row, text in enumerate(texts)}, read

    def read(self, rows: Rows) -> Output:
        return self._read.take(np.array([self._position[text] for text in rows.joined]))

    def __call__(self, rows: Rows, /) -> Scores:
        read = self.read(rows)
        return Scores(read.values.T, {name: block[0] for name, block in read.features.items()})

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        raise NotImplementedError("It has read no examples.")


@dataclass(frozen=True)
class Case:
    """Labelled texts, with either `scores` or a `model` as their first pass."""

    name: str
    table: pd.DataFrame  # text and label
    scores: pd.DataFrame | None = None
    model: ReadModel | None = None
    vectors: dict[str, Array] = field(default_factory=dict)  # of each text, from the encoder

    @property
    def classes(self) -> list[Any]:
        return sorted(self.table["label"].unique().tolist())

    @property
    def embedder(self) -> Callable[[list[str]], Array] | None:
        return (lambda texts: np.array([self.vectors[text] for text in texts])) if self.vectors else None

    def draw(self, size: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return random rows to label, and all the others."""
        shuffled = self.table.sample(frac=1, random_state=np.random.default_rng([size, seed]))
        return shuffled[:size], shuffled[size:]

    def scores_of(self, rows: pd.DataFrame) -> pd.DataFrame | None:
        return None if self.scores is None else self.scores.loc[rows.index]


class Cases:
    """Makes the cases from the files in `data`, and keeps what models say of them in `cache`."""

    def __init__(self, data: Path, cache: Path) -> None:
        self._data, self._cache = data, cache

    def judged(self, name: str, rows: slice = slice(TEST_ROWS), judges: int | None = 1) -> Case:
        """Make a case of the given answers of the first judges, with the encoder's vectors."""
        table = self._table(name)
        scores = table.filter(regex="^judge").iloc[:, :judges]
        return Case(name, table[rows], scores, vectors=self._vectors(name))

    def read(self, name: str, rows: slice = slice(TEST_ROWS), with_encoder: bool = False) -> Case:
        """Make a case of the language model's probabilities and states."""
        whole = self._table(name)
        table, classes = whole[rows], sorted(whole["label"].unique())
        read = Memory(self._cache, verbose=0).cache(_read)(INSTRUCTIONS[name], classes, table["text"].tolist())
        model = ReadModel(table["text"].tolist(), read)
        return Case(name, table, model=model, vectors=self._vectors(name) if with_encoder else {})

    def by_similarity(self, name: str, rows: slice) -> Case:
        """Make a case whose first pass is the encoder's own guess, from the names of the classes."""
        table, vectors = self._table(name), self._vectors(name)
        names = embed(ENCODER, sorted(table["label"].unique()), self._cache)
        similarity = np.array([vectors[text] for text in table["text"]]) @ np.transpose(list(names.values()))
        scores = pd.DataFrame(softmax(similarity / SIMILARITY_TEMPERATURE, axis=1), columns=list(names))
        return Case(name, table[rows], scores, vectors=vectors)

    def development(self) -> Iterator[tuple[str, Case]]:
        """Yield the cases on which constants are chosen, each after its kind. No row of them is in the test."""
        later = slice(TEST_ROWS, None)
        for name, rows in {
            "positions": later,
            "tweet-emotion": later,
            **dict.fromkeys(RATED, slice(TEST_ROWS)),
        }.items():
            yield "one judge", self.judged(name, rows)
            if name in ("positions", "stars", "xstest"):
                yield "all judges", self.judged(name, rows, judges=None)
        for name in ("news", "questions", "tweet-emotion"):
            yield "similarity", self.by_similarity(name, later)
            yield "model", self.read(name, slice(TEST_ROWS, TEST_ROWS + DEVELOPMENT_ROWS))
        yield "many classes", self.by_similarity("banking", slice(BANKING_TEST_ROWS, None))

    def _table(self, name: str) -> pd.DataFrame:
        if name not in RATED:
            return pd.read_parquet(self._data / "classes" / f"{name}.parquet")
        table = pd.read_parquet(self._data / "judges" / f"{name}.parquet").drop_duplicates("text")
        table = table.sample(frac=1, random_state=0)[:TEST_ROWS].reset_index(drop=True)
        return table[["text"]].join(table.filter(regex="^(label$|judge)").round().astype("Int64"))

    def _vectors(self, name: str) -> dict[str, Array]:
        return embed(ENCODER, self._table(name)["text"].tolist(), self._cache)


def _read(instruction: str, classes: list[str], texts: list[str]) -> Output:
    passes = DDbiasClassifier(loaded_model(), classes, instruction=instruction).passes()
    return passes.first_pass(Rows.of_texts([(text,) for text in texts]))


@cache
def loaded_model() -> Any:
    from transformers import pipeline

    return pipeline("text-generation", MODEL, dtype="float32")


def run_setfit(rows: str, python: Path) -> dict[str, Any]:
    """Fit SetFit with the Python of its own environment."""
    script = Path(__file__).with_name("setfit_peer.py")
    return json.loads(subprocess.check_output([python, script, ENCODER], input=rows, text=True))
