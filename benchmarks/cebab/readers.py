"""The residual prompt on `planted`, read by other models than the one that made the first pass."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from benchmarks.cebab.protocol import DEAR_QUERIES, SIZES, Benchmark, Record, examples_of, inputs_of, rows_of
from ddbias_llm.core import Learner, Output
from ddbias_llm.core.learner import Array, Inputs
from ddbias_llm.models.cached import remembering, weights_of
from ddbias_llm.models.language_model import ResidualLearner
from ddbias_llm.models.local.loading import load_model
from ddbias_llm.predictor import fit_core

DTYPE = "int8"  # in float32 the largest reader would take half an hour on a core


def readers(benchmark: Benchmark, models: Sequence[str]) -> Iterator[Record]:
    """One draw, since a large reader takes many minutes."""
    clean, queries = benchmark.draw(SIZES[-1], 0), benchmark.test[:DEAR_QUERIES]
    first = benchmark.model.alone(rows_of(queries)).values[0]
    yield benchmark.score(queries, first, reader="none: the first pass", shown="all shown")
    for model in models:
        name, reader = Path(model).name, _reader(model, benchmark.folder)
        for shown, neighbours in {"all shown": "all", "8 nearest": 8}.items():
            core = fit_core(
                benchmark.model,
                reader,
                examples_of(clean),
                benchmark.model.label_range,
                second_pass="prompt",
                neighbours=neighbours,
            )
            yield benchmark.score(queries, core.predict(inputs_of(queries)).values[0], reader=name, shown=shown)


def _reader(model: str, folder: Path) -> Learner:
    """Loaded only if its answers are not on disk."""
    learner = cache(lambda: ResidualLearner(load_model(model, dtype=DTYPE), ["text"]))

    def read(inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        return learner()(inputs, labels, queries)

    return remembering(read, folder, [weights_of(model), DTYPE])
