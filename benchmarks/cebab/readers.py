"""The residual prompt on `planted`, read by other models than the one that made the first pass."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from benchmarks.cebab.protocol import PROMPT_QUERIES, SIZES, Benchmark, Record
from ddbias_llm.learner import Array, Inputs, Learner, Output
from ddbias_llm.paper.cached import remembering, weights_of
from ddbias_llm.scorers.language_model import ResidualLearner
from ddbias_llm.scorers.local.loading import load_model

DTYPE = "int8"  # in float32 the largest reader would take half an hour on a core


def readers(benchmark: Benchmark, models: Sequence[str]) -> Iterator[Record]:
    """One draw, since a large reader takes many minutes."""
    clean, queries = benchmark.draw(SIZES[-1], 0), benchmark.test[:PROMPT_QUERIES]
    first = benchmark.first_pass(queries).values[0]
    yield benchmark.score(queries, first, reader="none: the first pass", shown="all shown")
    for model in models:
        name, reader = Path(model).name, _reader(model, benchmark.folder)
        for shown, neighbours in {"all shown": "all", "8 nearest": 8}.items():
            values = benchmark.ddbias(clean, queries, reader, second_pass="prompt", neighbours=neighbours)
            yield benchmark.score(queries, values, reader=name, shown=shown)


def _reader(model: str, folder: Path) -> Learner:
    """Loaded only if its answers are not on disk."""
    learner = cache(lambda: ResidualLearner(load_model(model, dtype=DTYPE), ["text"]))

    def read(inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        return learner()(inputs, labels, queries)

    return remembering(read, folder, [weights_of(model), DTYPE, "centred residuals"])
