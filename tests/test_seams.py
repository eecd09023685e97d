"""A new scorer, featurizer or analysis is one class or function, and results carry their own diagnostics."""

import pickle
import warnings
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification

from ddbias_llm import DDbiasPipeline, InputError, audit
from ddbias_llm import fitted as methods
from ddbias_llm.auditing import analyses
from ddbias_llm.auditing.scored import Result
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.priors import Prior
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.light import FEATURIZERS
from ddbias_llm.findings import Finding, added_up, summary
from ddbias_llm.prediction import Passes
from ddbias_llm.scorers.base import Scores
from ddbias_llm.scorers.prompts import PromptSettings
from tests import judged, tiny
from tests.allowed_warnings import allowing
from tests.auditing.sheets import OPTIONS, table

pytestmark = allowing("far text")

ROWS = judged.table(60)


def test_a_plain_function_is_a_scorer():
    def by_length(rows):
        lengths = np.array([[len(text)] for text in rows.joined], dtype=float)
        return Scores(1 + lengths / 20, {"hidden": np.array([[text.count("b")] for text in rows.joined], float)})

    rng = np.random.default_rng(0)
    a, b = rng.integers(1, 20, size=(2, 80))
    texts, labels = ["a" * i + "b" * j for i, j in zip(a, b, strict=True)], 1 + (a + b) / 20 + b / 10
    settings = PromptSettings(scale=(1, 5))
    passes = Passes(settings.resolve(), by_length)
    clean = Examples.of(texts[:40], labels[:40], settings.fields, settings.label_reader)
    passes = passes.learn(clean, passes.first_pass(clean.rows), methods.make_second_pass("auto"))

    table, _ = passes.predict(passes.rows(texts[40:])[0], level=0.9)
    assert np.abs(table["first_pass"] - labels[40:]).mean() > 0.8
    assert np.abs(table["prediction"] - labels[40:]).mean() < 0.1  # Only the function's own states show the bias.
    assert (table["lower"] < table["upper"]).all()


class Head:
    """A tiny classifier with three outputs."""

    def __init__(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = BertConfig(vocab_size=128, num_labels=3, initializer_range=0.5, **sizes)
        self.model = BertForSequenceClassification(config).eval()

    def __call__(self, rows):
        tokens = torch.tensor([list(text.encode()) for text in rows.joined])
        with torch.no_grad():
            output = self.model(tokens, output_hidden_states=True)
        return Scores(output.logits.double().numpy(), {"hidden": output.hidden_states[-1][:, 0].numpy()})


def test_a_head_with_several_outputs_is_a_scorer_and_each_output_is_corrected():
    head, rng = Head(), np.random.default_rng(0)
    rows = Rows.of_texts([("".join(letters),) for letters in rng.choice(list("abcdefgh"), size=(80, 5))])
    scores = head(rows)
    assert scores.values.shape == (80, 3)
    labels = scores.values + np.array([1, -2, 0.5]) + scores.states["hidden"][:, :3]
    first, clean, new = scores.as_output(), np.arange(50), np.arange(50, 80)

    fit = Fit(Solver().fit(CleanSet.of(None, first.take(clean), labels[clean].T)))
    errors = np.abs(fit.predict(None, first.take(new)).T - labels[new]).mean(axis=0)
    best_shift = np.abs(scores.states["hidden"][new, :3] - scores.states["hidden"][new, :3].mean(0)).mean(0)
    assert (errors < best_shift / 2).all()


@pytest.fixture(scope="module")
def judge():
    return judged.pipeline().fit(ROWS["text"], ROWS["label"], scores=ROWS["second"].clip(1, 5))


TEXTS = pd.Series(["Fine.", "", "Good.", "Bad.", "Cold."] * 4, index=range(100, 120))
SCORES = np.array([3, 3, "my secret", -1, "no idea"] * 4, dtype=object)


def test_run_warns_of_nothing_and_its_diagnostics_are_the_warnings_of_predict(judge):
    with warnings.catch_warnings(action="error"):
        table, diagnostics = judge.run(TEXTS, scores=SCORES)
    assert {one.kind for one in diagnostics} >= {"blank", "unread", "unreadable score", "off scale"}
    with pytest.warns(UserWarning) as caught:
        np.testing.assert_array_equal(judge.predict(TEXTS, scores=SCORES), table["prediction"])
    assert [str(warning.message) for warning in caught] == [one.words for one in summary(diagnostics, len(table))]


def test_the_diagnostics_of_parts_add_up_to_those_of_the_whole(judge):
    so_far = []
    for part in np.split(np.arange(20), 4):
        found = judge.run(TEXTS.iloc[part], scores=SCORES[part]).diagnostics
        so_far = added_up([*so_far, *pickle.loads(pickle.dumps(found))])
    whole = summary(judge.run(TEXTS, scores=SCORES).diagnostics, 20)
    assert summary(so_far, 20) == whole
    assert any("12 of 20 rows are unread" in one.words and "and 4 more" in one.words for one in whole)


def test_each_row_gets_the_diagnostics_that_it_would_get_alone(judge):
    together = judge.run(TEXTS, scores=SCORES, each_row=True).diagnostics
    for name, text, score in zip(TEXTS.index[:5], TEXTS, SCORES, strict=False):
        own = [one.of_row(name, 0).message(1) for one in together if name in one.rows]
        assert own == [one.message(1) for one in judge.run([text], scores=[score]).diagnostics]
        assert ("my secret" in str(own)) == (score == "my secret")


@allowing("low mass", "suspect label")
def test_a_fit_is_plain_data_that_gets_its_model_again(make_pipe):
    pipe = make_pipe().fit(tiny.TEXTS[:15], tiny.LABELS[:15])
    stored = pickle.dumps(pipe.fitted_)
    assert b"torch" not in stored and b"transformers" not in stored
    again = DDbiasPipeline.from_fitted(pickle.loads(stored), model=pipe.model, tokenizer=pipe.tokenizer)
    np.testing.assert_allclose(again.predict(tiny.TEXTS[40:44]), pipe.predict(tiny.TEXTS[40:44]), atol=1e-6)


def test_scores_need_no_texts_unless_the_fit_has_read_some(judge):
    scores = np.linspace(1, 4, 30)
    pipe = judged.pipeline().fit(None, scores + 1, scores=scores)
    np.testing.assert_allclose(pipe.predict(None, scores=[2, 3, 2]), [3, 4, 3], atol=0.05)
    with pytest.raises(InputError, match="texts must be a list"):
        judge.predict(None, scores=[2])
    with pytest.raises(InputError, match="needs texts"):
        DDbiasPipeline(None, embedder=len).fit(None, scores, scores=scores)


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
    pipe.fit(texts, (ROWS["second"] + opens).clip(1, 5), scores=ROWS["second"].clip(1, 5)).save(tmp_path)

    effects = DDbiasPipeline.load(tmp_path).explain(texts[:2], scores=[3, 3])["soup"]
    assert effects[1] - effects[0] > 0.5
    passes = pipe.passes()
    np.testing.assert_array_equal(passes.named_features(passes.fit.clean.first)["soup", "opens"], opens)


def test_a_fit_that_was_saved_before_a_new_featurizer_goes_without_it(add_soup, tmp_path):
    pipe = judged.pipeline().fit(ROWS["text"], ROWS["label"], scores=ROWS["second"].clip(1, 5))
    pipe.save(tmp_path)
    add_soup()
    loaded = DDbiasPipeline.load(tmp_path)
    assert not any(isinstance(featurizer, Soup) for featurizer in loaded.passes().featurizers)
    assert loaded.predict(["soup"], scores=[3]) == pytest.approx(pipe.predict(["soup"], scores=[3]))


def test_what_a_new_analysis_finds_reaches_the_user(monkeypatch):
    def count_labels(rows, settings):
        return Result(notes=[Finding.of("few labels", count=len(rows.labels[rows.labelled]), enough=777)])

    monkeypatch.setattr(analyses, "ANALYSES", [*analyses.ANALYSES, count_labels])
    with pytest.warns(UserWarning, match="777"):
        result = audit(table(90), **OPTIONS)
    assert f"only {result.means['labelled'].sum()} labels" in result.to_dict()["notes"][-1]


def test_a_result_names_the_rows_that_were_shortened_for_it_alone(make_pipe):
    passes, long = make_pipe().passes(), ("very " * 5000,)
    first, second = (passes.read(Rows.of_texts(texts)) for texts in ([long, (tiny.TEXTS[0],)], [(tiny.TEXTS[1],)]))
    assert (first.shortened, second.shortened) == ({long}, set())
