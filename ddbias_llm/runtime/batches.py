"""A saved fit as a function from a batch of rows to that batch with its results, for Ray Data, Spark and datasets."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from ddbias_llm.classifier import estimator_of
from ddbias_llm.correction.intervals import check_level
from ddbias_llm.data.columns import InputColumns
from ddbias_llm.data.tables.table import ChatColumn, PromptColumn, Table, check_free
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.estimator import Estimator
from ddbias_llm.findings import Diagnostic, about_rows, added_up, warn_of
from ddbias_llm.prediction import CHUNK_ROWS, FLAGS, Prediction, as_details
from ddbias_llm.runtime import saving
from ddbias_llm.runtime.predictor import ModelUnavailable, apart_from_bad_rows
from ddbias_llm.scorers.backend import UNRECORDED
from ddbias_llm.scorers.heads import NumericModel
from ddbias_llm.scorers.prompts import Whole
from ddbias_llm.scorers.served.model import ServedModel

LOADING = ("model", "tokenizer", "embedder", "device", "device_map", "dtype", "batch_size", "score_pattern")
ONLY_ON_CPUS = ("mixed", "int8")  # precisions
BAD_ROWS = "The results are empty in {rows}, which cannot be predicted. The first fails with: {quote}"

# Spark unpickles a predictor anew for each partition, so the process keeps the last pipeline that it loaded.
_last_loaded: dict[str, Estimator] = {}
_loading = threading.Lock()


def _in_one_precision(loading: dict[str, Any], of_fit: str) -> dict[str, Any]:
    """Add a precision to a local model's arguments, since unlike machines would each choose their own.

    It is the fit's. One that only CPUs have keeps the model on those, unless a GPU is asked for.

    >>> _in_one_precision({}, "mixed"), _in_one_precision({"device": "cuda"}, "mixed")
    ({'device': 'cpu', 'dtype': 'mixed'}, {'dtype': 'bfloat16', 'device': 'cuda'})
    """
    wants_gpu = "device_map" in loading or str(loading.get("device", "cpu")) != "cpu"
    loading = {"dtype": "bfloat16" if wants_gpu and of_fit in ONLY_ON_CPUS else of_fit} | loading
    return {"device": "cpu"} | loading if loading["dtype"] in ONLY_ON_CPUS and not wants_gpu else loading


class BatchPredictor:
    """Append a saved fit's results to batches of rows, in this process or in the workers of Ray, Spark or datasets.

    It pickles without its model, which each process loads on first use, in the precision of the fit unless `dtype`
    names another. A fit that was made in "mixed" or "int8" stays on the CPU unless `device` says otherwise. A row that
    cannot be predicted gets empty results and a warning, and spoils no other.

    Parameters
    ----------
    fit
        A folder that `save` wrote, for numbers or for classes. It is read at once.
    text_column
        The column that fills `{text}`. Other fields and covariates come from the columns of their names.
    score_columns
        The columns of scores, if their names are not those in the fit.
    context_column
        The column of contexts, for a fit that has them.
    level
        The coverage of the intervals, or of the candidates.
    explain
        Whether to add a column for each term of the correction.
    flag_far
        Whether to add the column `far`, for texts that are unlike every clean example.
    **loading
        The arguments of `load`, such as `model`, `device` or `dtype`.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> from ddbias_llm import BatchPredictor, DDbiasPipeline
    >>> clean = pd.DataFrame({"text": [f"Review {n}" for n in range(20)], "judge": [2, 3, 4, 5] * 5})
    >>> pipe = DDbiasPipeline(None, scale=(1, 5)).fit(clean["text"], clean["judge"] - 1, scores=clean[["judge"]])
    >>> with tempfile.TemporaryDirectory() as fit:
    ...     pipe.save(fit)
    ...     predictor = BatchPredictor(fit)
    >>> predictor(pd.DataFrame({"text": ["Review 21"], "judge": [4]}))[["text", "judge", "prediction"]].round()
            text  judge  prediction
    0  Review 21      4         3.0
    """

    def __init__(
        self,
        fit: str | os.PathLike[str],
        *,
        text_column: str = "text",
        score_columns: str | Sequence[str] | None = None,
        context_column: str = "context",
        level: float = 0.9,
        explain: bool = False,
        flag_far: bool = False,
        **loading: Any,
    ) -> None:
        check_level(level)
        if unknown := [name for name in loading if name not in LOADING]:
            raise TypeError(f"BatchPredictor got an unexpected keyword argument {unknown[0]!r}")
        self._name = Path(fit).expanduser()
        self._fitted = saving.load(self._name)
        self._text_column, self._context_column = text_column, context_column
        self._score_columns = [score_columns] if isinstance(score_columns, str) else score_columns
        self.level, self.explain, self.flag_far = level, explain, flag_far
        self.loading = {name: value for name, value in loading.items() if value is not None}
        arguments = self._fitted.arguments_with(**self.loading)
        sources = [arguments[name] for name in ("model", "embedder") if arguments[name] is not None]
        self.has_model = bool(sources)  # or an embedder
        self.has_local_model = not all(isinstance(source, ServedModel) for source in sources)
        if isinstance(arguments["model"], str | os.PathLike):
            self.loading = _in_one_precision(self.loading, self._fitted.precision or UNRECORDED)
        self._key = uuid4().hex
        self._pipe: Estimator | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipe": None}

    def __call__(self, batch: pd.DataFrame | Mapping[str, Any]) -> Any:
        """Return a DataFrame with the results as further columns, or a mapping of columns with those added."""
        if isinstance(batch, pd.DataFrame):
            return pd.concat([batch, self._results_of(batch).set_axis(batch.index)], axis=1)
        if not isinstance(batch, Mapping) or not all(map(pd.api.types.is_list_like, batch.values())):
            raise InputError(
                "A batch is a DataFrame or a mapping of columns. Give Ray batch_format='pandas', and datasets "
                "batched=True; in Spark's mapInPandas, use lambda batches: map(predictor, batches)."
            )
        results = self._results_of(pd.DataFrame({name: pd.Series(list(batch[name]), dtype=object) for name in batch}))
        return {**batch, **{name: column.tolist() for name, column in results.items()}}

    @property
    def pipe(self) -> Estimator:
        """The fit with its model, which is loaded on first use."""
        if self._pipe is None:
            with _loading:
                if self._key not in _last_loaded:
                    _last_loaded.clear()
                    _last_loaded[self._key] = estimator_of(self._fitted, name=self._name, **self.loading)
                self._pipe = _last_loaded[self._key]
        return self._pipe

    def predict_table(self, table: Table, columns: InputColumns, marks: Mapping[str, set[str]]) -> Prediction:
        """Return the columns that a table gains, and their diagnostics. `marks` are its notations of numbers."""
        pipe, names = self.pipe, self.pipe.result_columns(self.explain)
        run = partial(pipe.run_in_numbers, level=self.level, explain=self.explain)

        def arguments(positions: Sequence[int]) -> dict[str, Any]:
            given = columns.arguments(replace(table, cells=table.cells.iloc[list(positions)]), marks)
            return given if columns.texts else given | {"texts": None}

        # What is wrong with the columns themselves is no row's fault, and is raised.
        check_free(table.path, table.cells, self._shown(pd.DataFrame(np.empty((0, len(names))), columns=names)).columns)
        pipe.passes().rows(**arguments([]))
        numbers = np.full((len(table.cells), len(names)), np.nan)
        diagnostics: list[Diagnostic] = []
        try:
            for start in range(0, len(numbers), CHUNK_ROWS):
                chunk = range(start, min(start + CHUNK_ROWS, len(numbers)))
                for positions, outcome in apart_from_bad_rows(pipe, chunk, arguments, run):
                    if isinstance(outcome, Exception):
                        rows = table.cells.index[list(positions)]
                        diagnostics += about_rows("bad row", BAD_ROWS, rows, quotes=(first_line(outcome),))
                    else:
                        numbers[positions] = outcome.table.to_numpy(dtype=float)
                        diagnostics += outcome.diagnostics
        except ModelUnavailable as failure:
            raise failure.__cause__ or failure from None
        return Prediction(self._shown(pd.DataFrame(numbers, table.cells.index, names)), added_up(diagnostics))

    def _shown(self, numbers: pd.DataFrame) -> pd.DataFrame:
        hidden = [flag for flag in FLAGS if not (flag == "far" and self.flag_far)]
        return self.pipe.passes().present(as_details(numbers)).drop(columns=hidden)

    def _results_of(self, frame: pd.DataFrame) -> pd.DataFrame:
        table = Table(Path("The batch"), frame if frame.index.is_unique else frame.reset_index(drop=True))
        columns = self._columns()
        results, diagnostics = self.predict_table(
            table, columns, {name: table.notations(name) for name in columns.numeric}
        )
        warn_of(diagnostics, len(frame))
        return results

    def _columns(self) -> InputColumns:
        passes = self.pipe.passes()
        schema, wording = passes.schema, passes.prompt.wording
        texts = {field: self._text_column if field == "text" else field for field in wording.fields}
        if not passes.reads_texts:
            texts = {}
        elif isinstance(wording, Whole) and not schema.judges:
            texts = {"text": (ChatColumn if isinstance(passes.model, NumericModel) else PromptColumn)(texts["text"])}
        return InputColumns(
            texts,
            schema.judges if self._score_columns is None else self._score_columns,
            self._context_column if schema.context else None,
            list(schema.covariates),
            schema.covariates,
            self._fitted.prompt_settings.words,
        )
