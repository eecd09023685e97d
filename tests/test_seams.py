"""A new featurizer or analysis is one class or function and one line, and results carry their own diagnostics."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, audit
from ddbias_llm import fitted as methods
from ddbias_llm.auditing import analyses
from ddbias_llm.auditing.scored import Result
from ddbias_llm.correction.priors import Prior
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.columns import FEATURIZERS
from ddbias_llm.pipeline import steps_of, use_method
from tests import judged, tiny
from tests.allowed_warnings import allowing
from tests.auditing.sheets import OPTIONS, table

pytestmark = allowing("far text")

ROWS = judged.table(60)


class Soup(Featurizer):
    priors: ClassVar = {"soup": Prior(0.5, 1.5)}

    def __call__(self, rows, first):
        return {"soup": np.array([[[text.startswith("soup"), text.endswith("soup")] for text in rows.joined]], float)}

    @property
    def column_names(self):
        return {"soup": ["opens", "closes"]}


@pytest.fixture
def add_soup(monkeypatch):
    return lambda: monkeypatch.setattr(methods, "FEATURIZERS", [*FEATURIZERS, Soup])


def test_a_new_featurizer_becomes_a_term_that_is_saved(add_soup, tmp_path):
    add_soup()
    opens = np.arange(60) % 2
    texts = np.where(opens, "soup and " + ROWS["text"] + " too", "and " + ROWS["text"] + " soup too")
    pipe = judged.pipeline()
    use_method(pipe, methods.Method())
    pipe.fit(texts, (ROWS["second"] + opens).clip(1, 5), scores=ROWS["second"].clip(1, 5)).save(tmp_path)

    effects = DDbiasPipeline.load(tmp_path).explain(texts[:2], scores=[3, 3])["soup"]
    assert effects[1] - effects[0] > 0.5
    steps = steps_of(pipe)
    np.testing.assert_array_equal(steps.named_features(steps.fit.clean.first)["soup", "opens"], opens)


def test_a_fit_that_was_saved_before_a_new_featurizer_goes_without_it(add_soup, tmp_path):
    pipe = judged.pipeline().fit(ROWS["text"], ROWS["label"], scores=ROWS["second"].clip(1, 5))
    pipe.save(tmp_path)
    add_soup()
    loaded = DDbiasPipeline.load(tmp_path)
    assert not any(isinstance(featurizer, Soup) for featurizer in steps_of(loaded).featurizers)
    assert loaded.predict(["soup"], scores=[3]) == pytest.approx(pipe.predict(["soup"], scores=[3]))


def test_a_new_analysis_becomes_an_attribute_and_a_field_of_the_json(monkeypatch):
    def count_labels(rows, settings):
        counts = pd.DataFrame(
            {"labels": rows.count_by_system(rows.labelled)}, pd.Index(rows.system_names, name="system")
        )
        return Result(attributes={"counts": counts})

    monkeypatch.setattr(analyses, "ANALYSES", [*analyses.ANALYSES, count_labels])
    result = audit(table(90), **OPTIONS)
    assert result.counts["labels"].to_dict() == result.means["labelled"].to_dict()
    assert {record["system"] for record in result.to_dict()["counts"]} == set(result.means.index)
    assert "counts" in dir(result) and not hasattr(result, "other_counts")


def test_a_result_names_the_rows_that_were_shortened_for_it_alone(make_pipe):
    steps, long = steps_of(make_pipe()), ("very " * 5000,)
    first, second = (steps.read(Rows.of_texts(texts)) for texts in ([long, (tiny.TEXTS[0],)], [(tiny.TEXTS[1],)]))
    assert (first.shortened, second.shortened) == ({long}, set())
