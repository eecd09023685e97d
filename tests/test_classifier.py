"""`DDbiasClassifier` through its public calls."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.model_selection import cross_val_score
from transformers import AutoModelForSequenceClassification

from ddbias_llm import DDbiasClassifier, DDbiasPipeline, InputError, Prompt, select_unbiased
from ddbias_llm.learner import Output
from ddbias_llm.scorers.prompts import RECORD, PromptSettings
from tests import tiny
from tests.allowed_warnings import allowing
from tests.classified import CLASSES, answers, count_words, tickets

pytestmark = allowing("far text", "low mass")

ROWS = tickets(460, hints=0.8)
CLEAN, NEW = ROWS[:60], ROWS[60:]


def fit(rows=CLEAN, scores="judge", classes=CLASSES, embedder=None, **columns):
    scores = rows[scores] if isinstance(scores, str | list) else scores
    return DDbiasClassifier(None, classes, embedder=embedder).fit(rows["text"], rows["label"], scores=scores, **columns)


def probabilities(classifier, rows=NEW, scores="judge"):
    return classifier.predict_proba(rows["text"], scores=rows[scores])


def accuracy(classifier, rows=NEW, scores="judge"):
    return classifier.score(rows["text"], rows["label"], scores=rows[scores])


@pytest.fixture(scope="module")
def fitted():
    return fit(embedder=count_words)


def test_the_texts_mend_a_judge(fitted):
    assert (NEW["judge"] == NEW["label"]).mean() < 0.75 < 0.88 < accuracy(fitted)
    found = probabilities(fitted)
    np.testing.assert_allclose(found.sum(1), 1)
    assert list(fitted.classes_) == sorted(CLASSES)
    assert list(fitted.predict(NEW["text"], scores=NEW["judge"])) == list(fitted.classes_[found.argmax(1)])


def test_a_systematic_confusion_is_learned():
    rows = tickets(400, accuracy=0.95)
    rows["judge"] = rows["judge"].replace({"bug": "billing", "billing": "bug"})
    assert accuracy(fit(rows[:60]), rows[60:]) > 0.9


def test_a_few_labels_find_the_best_judge():
    rows, rng = tickets(400, accuracy=0.4), np.random.default_rng(1)
    rows = rows.assign(poor=answers(rows["label"], 0.35, rng), good=answers(rows["label"], 0.9, rng))
    judges = ["judge", "poor", "good"]
    assert accuracy(fit(rows[:40], judges), rows[40:], judges) > 0.85


@allowing("unseen class")
@pytest.mark.parametrize(("size", "most_lost"), [(15, 0.02), (60, 0.01)])
def test_a_judge_with_only_noise_is_left_alone(size, most_lost):
    rows = tickets(1000, accuracy=0.8)
    new, parts = rows[600:], [rows[start : start + size] for start in range(0, 600, 60)]
    assert np.mean([accuracy(fit(part), new) for part in parts]) > (new["judge"] == new["label"]).mean() - most_lost


def test_the_order_of_the_classes_changes_nothing(fitted):
    np.testing.assert_array_equal(
        probabilities(fit(classes=CLASSES[::-1], embedder=count_words)), probabilities(fitted)
    )


def test_renaming_the_classes_changes_nothing(fitted):
    numbers = {"billing": 7, "bug": -1, "other": 3}
    clean, new = (rows.assign(**{own: rows[own].map(numbers) for own in ("label", "judge")}) for rows in (CLEAN, NEW))
    numbered = fit(clean, classes=[7, -1, 3], embedder=count_words)
    np.testing.assert_allclose(probabilities(numbered, new)[:, [2, 0, 1]], probabilities(fitted), atol=1e-8)
    assert numbered.predict(new["text"], scores=new["judge"]).dtype == numbered.classes_.dtype == int


def test_a_class_without_a_label_keeps_its_first_pass():
    soft = pd.DataFrame(np.random.default_rng(0).dirichlet([1, 1, 1], len(ROWS)), columns=CLASSES)
    clean = CLEAN[CLEAN["label"] != "other"]
    with pytest.warns(UserWarning, match="No label is 'other'"):
        from_probabilities, from_answers = fit(clean, soft.loc[clean.index]), fit(clean)
    np.testing.assert_allclose(
        from_probabilities.predict_proba(NEW["text"], scores=soft[60:])[:, 2], soft["other"][60:]
    )
    said = NEW[NEW["judge"] == "other"]
    assert set(from_answers.predict(said["text"], scores=said["judge"])) == {"other"}


@allowing("unseen class")
def test_labels_refute_a_first_pass_that_always_names_a_class_which_none_has():
    clean, new = (rows[rows["label"] != "other"].assign(judge="other") for rows in (CLEAN, NEW))
    assert accuracy(fit(clean, embedder=count_words), new) > 0.85


def test_probabilities_are_found_by_name_or_in_the_listed_order():
    soft = pd.DataFrame(np.random.default_rng(0).dirichlet([1, 1, 1], len(ROWS)), columns=CLASSES)
    expected = fit(scores=soft[:60]).predict_proba(NEW["text"], scores=soft[60:])
    for other in (soft.iloc[:, ::-1], soft.to_numpy(), soft.rename(columns=str.upper), soft.add_prefix("probability_")):
        np.testing.assert_allclose(fit(scores=other[:60]).predict_proba(NEW["text"], scores=other[60:]), expected)
    with pytest.raises(InputError, match="not for 'other'"):
        fit(scores=soft[["bug", "billing"]][:60])
    with pytest.raises(InputError, match="Divide percentages by 100"):
        fit(scores=100 * soft[:60])


def test_a_label_that_is_no_class_stops_the_fit():
    with pytest.raises(InputError, match="'biling' in row 7 is no class; the nearest is 'billing'"):
        fit(CLEAN.assign(label=CLEAN["label"].mask(CLEAN.index == 7, "biling")))
    with pytest.raises(InputError, match="limit is 1,000"):
        fit(classes=[str(number) for number in range(1001)])


def test_case_and_spacing_do_not_matter(fitted):
    shouted = CLEAN.assign(label=" " + CLEAN["label"].str.upper(), judge="Topic: " + CLEAN["judge"].str.title() + ".")
    np.testing.assert_allclose(probabilities(fit(shouted, embedder=count_words)), probabilities(fitted))


def test_an_answer_that_is_no_class_is_unread_and_counted(fitted):
    with pytest.warns(UserWarning) as said:
        details = fitted.predict_details(pd.Series(["crash", "card", ""], list("abc")), scores=["bug", "spam", "bug"])
    assert "1 of 3 rows is unread" in " ".join(str(one.message) for one in said)
    assert details["prediction"].notna().tolist() == [True, False, False] and details["candidates"]["b"] == []
    assert details.loc["a", ["first_pass", "prediction"]].tolist() == ["bug", "bug"]


@allowing("stand-in")
def test_further_judges_stand_in():
    rows = CLEAN.assign(second=CLEAN["label"])
    details = fit(rows, ["judge", "second"]).predict_details(["a"], scores={"judge": [None], "second": ["other"]})
    assert details["first_pass"].tolist() == ["other"]


def test_without_classes_they_are_those_of_the_labels(fitted):
    with pytest.warns(UserWarning, match="the 3 that the labels have"):
        np.testing.assert_allclose(probabilities(fit(classes=None, embedder=count_words)), probabilities(fitted))


@allowing("unseen class")
def test_sets_and_shares_cover_also_with_a_rare_class():
    rows = tickets(3000, shares=[0.57, 0.4, 0.03], hints=0.3)
    new, truth, covered, inside = rows[2400:], rows["label"].value_counts(normalize=True), [], []
    for start in range(0, 2400, 60):
        classifier = fit(rows[start : start + 60], embedder=count_words)
        candidates = classifier.predict_details(new["text"], scores=new["judge"])["candidates"]
        covered += map(list.__contains__, candidates, new["label"])
        shares = classifier.estimate_shares(new["text"], scores=new["judge"])
        assert shares["share"].sum() == pytest.approx(1)
        inside += truth.sort_index().between(shares["lower"], shares["upper"]).tolist()
    assert 0.87 < np.mean(covered) < 0.95 and np.mean(inside) > 0.85


@allowing("unseen class")
def test_too_few_labels_give_every_class_as_a_candidate():
    with pytest.warns(UserWarning, match="at least 9 clean examples and there are 1"):
        with pytest.warns(UserWarning, match="all one text"):
            classifier = fit(CLEAN[:1])
        assert sorted(classifier.predict_details(["a"], scores=["bug"])["candidates"][0]) == sorted(CLASSES)


def test_an_explanation_adds_up(fitted):
    terms = fitted.explain(NEW["text"], of="Bug", scores=NEW["judge"])
    np.testing.assert_allclose(terms.sum(axis=1), probabilities(fitted)[:, 1] - (NEW["judge"] == "bug"), atol=1e-9)
    assert terms.index.equals(NEW.index) and terms.drop(columns="calibration").abs().mean().idxmax() == "embedding"


def test_held_out_probabilities_have_not_seen_their_group():
    rows = tickets(60, accuracy=0.34)
    twice = pd.concat([rows, rows.assign(text=rows["text"] + " too")], ignore_index=True)

    def held_out_accuracy(**columns):
        return (fit(twice, **columns).held_out_.idxmax(axis=1) == twice["label"]).mean()

    assert held_out_accuracy(groups=np.tile(np.arange(60), 2)) < 0.55 < 0.8 < held_out_accuracy()


def test_many_examples_are_fitted_as_well_as_few():
    rows = tickets(700, hints=0.8)
    classifier = fit(rows[:400], embedder=count_words)
    assert accuracy(classifier, rows[400:]) > 0.9
    assert abs(classifier.evaluate().errors["accuracy"]["DDbias"] - accuracy(classifier, rows[400:])) < 0.05


def test_weights_undo_a_skewed_draw():
    rows = tickets(2000, accuracy=0.4)
    chances = rows["label"].map({"bug": 6.0, "billing": 1.0, "other": 1.0})
    clean = rows.sample(150, weights=chances, random_state=0, replace=True).drop_duplicates()
    plain, weighted = fit(clean), fit(clean, sample_weight=1 / chances[clean.index])
    assert probabilities(plain, rows)[:, 1].mean() > 0.6
    assert probabilities(weighted, rows)[:, 1].mean() == pytest.approx(1 / 3, abs=0.1)


def test_unlabelled_rows_become_an_opinion():
    pool = tickets(400, seed=1, hints=0.8)
    classifier = fit(CLEAN[:15], embedder=count_words, unlabelled=(pool["text"], pool["judge"]))
    terms = classifier.explain(NEW["text"], scores=NEW["judge"])
    assert terms["similar texts"].mean() > 0.01
    with pytest.raises(InputError, match=r"must be \(texts, scores\)"):
        fit(unlabelled=pool["text"])


def test_partial_fit_after_loading_equals_one_fit(fitted, tmp_path):
    fit(CLEAN[:30], embedder=count_words).save(tmp_path)
    later = DDbiasClassifier.load(tmp_path, embedder=count_words)
    later.partial_fit(CLEAN["text"][30:], CLEAN["label"][30:], scores=CLEAN["judge"][30:])
    np.testing.assert_allclose(probabilities(later), probabilities(fitted), atol=1e-9)


def test_a_saved_fit_predicts_the_same_and_knows_its_kind(tmp_path):
    rows = ROWS.assign(second=ROWS["judge"][::-1].to_numpy(), topic=np.arange(len(ROWS)) % 2 == 0)
    columns = {"scores": rows[["judge", "second"]], "covariates": rows[["topic"]]}
    clean, new = ({name: own[part] for name, own in columns.items()} for part in (slice(60), slice(60, None)))
    classifier = fit(**clean, unlabelled=(NEW["text"], new["scores"]))
    classifier.save(tmp_path)
    for again in (DDbiasClassifier.load(tmp_path), pickle.loads(pickle.dumps(classifier))):
        pd.testing.assert_frame_equal(*(one.predict_details(NEW["text"], **new) for one in (again, classifier)))
    assert CLEAN["text"][0] not in (tmp_path / "pipeline.json").read_text()
    with pytest.raises(InputError, match=r"DDbiasClassifier\.load"):
        DDbiasPipeline.load(tmp_path)


def test_evaluation_has_the_baselines_the_worst_group_and_a_page(fitted, tmp_path):
    by = np.where(count_words(NEW["text"]).any(1), "<b>hinted", "plain")
    evaluation = fitted.evaluate(NEW["text"], NEW["label"], scores=NEW["judge"], by=by)
    errors, predicted = evaluation.errors, fitted.predict(NEW["text"], scores=NEW["judge"])
    assert evaluation.verdict == "helps" and errors["accuracy"]["DDbias"] == pytest.approx(accuracy(fitted))
    assert errors["accuracy"]["first pass"] == pytest.approx((NEW["judge"] == NEW["label"]).mean())
    assert errors["worst_group"]["DDbias"] == pytest.approx((predicted == NEW["label"])[by == "plain"].mean())
    indicators = pd.get_dummies(NEW["label"]).to_numpy()
    assert errors["brier"]["DDbias"] == pytest.approx(((probabilities(fitted) - indicators) ** 2).sum(1).mean())
    assert evaluation.confusion.to_numpy().tolist() == pd.crosstab(predicted, NEW["label"]).to_numpy().tolist()
    assert evaluation.calibration["rows"].sum() == len(NEW)
    assert "lowest in the group plain" in str(evaluation) and json.dumps(evaluation.to_dict())
    evaluation.save_report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;hinted" in page and "<b>hinted" not in page and "Calibration" in page


def test_scores_without_texts_have_a_test_set_too():
    classifier = DDbiasClassifier(None, CLASSES).fit(None, CLEAN["label"], scores=CLEAN["judge"])
    assert classifier.evaluate(None, NEW["label"], scores=NEW["judge"]).judgement.labels == len(NEW)


def test_it_is_a_classifier_of_scikit_learn():
    def guess(texts):
        return np.full((len(texts), 3), 1 / 3), count_words(texts)

    classifier = DDbiasClassifier(guess, CLASSES)
    assert is_classifier(classifier)
    for scoring, least in {"accuracy": 0.7, "neg_log_loss": -0.6}.items():
        assert cross_val_score(classifier, CLEAN["text"], CLEAN["label"], cv=3, scoring=scoring).mean() > least


# With a model.


def with_model(**options):
    return DDbiasClassifier(tiny.model(), CLASSES, tokenizer=tiny.tokenizer(), instruction="Topic?", **options)


def test_an_embedder_adds_to_a_models_states():
    classifier = with_model(embedder=count_words).fit(CLEAN["text"], CLEAN["label"], unlabelled=NEW["text"][:30])
    assert {"hidden", "embedding", "similar texts"} <= set(classifier.explain(NEW["text"][:2]))
    assert classifier.score(NEW["text"][:100], NEW["label"][:100]) > 0.7
    assert len(set(classifier.suggest(NEW["text"][:30], 5))) == 5


def test_before_a_fit_it_gives_the_first_pass_and_a_prompt_brings_its_examples():
    with pytest.warns(UserWarning, match="No clean examples"):
        details = with_model().predict_details(NEW["text"][:3])
    assert details["first_pass"].equals(details["prediction"]) and len(details["candidates"].iloc[0]) == 3
    examples, texts = list(zip(CLEAN["text"][:20], CLEAN["label"][:20], strict=True)), NEW["text"][:3]
    expected = with_model().fit(CLEAN["text"][:20], CLEAN["label"][:20]).predict_proba(texts)
    np.testing.assert_allclose(with_model().predict_proba([Prompt(examples, text) for text in texts]), expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
def test_the_residual_prompt_corrects_classes_and_is_saved(tmp_path, monkeypatch):
    def mean_of_the_shown(self, inputs, labels, queries):
        return Output(np.broadcast_to(labels.mean(1, keepdims=True), queries.shape))

    real = with_model(second_pass="prompt", neighbours=2).fit(CLEAN["text"][:12], CLEAN["label"][:12])
    real.save(tmp_path)
    again = DDbiasClassifier.load(tmp_path, model=tiny.model(), tokenizer=tiny.tokenizer())
    np.testing.assert_allclose(again.predict_proba(NEW["text"][:3]), real.predict_proba(NEW["text"][:3]), atol=1e-5)

    monkeypatch.setattr("ddbias_llm.scorers.language_model.ResidualLearner.__call__", mean_of_the_shown)
    monkeypatch.setattr("ddbias_llm.classifying.ClassBuilder._wants_states", False)
    able = with_model(second_pass="prompt", embedder=count_words).fit(CLEAN["text"], CLEAN["label"])
    assert able.weights_["prompt"] > 0.9 and able.score(NEW["text"][:100], NEW["label"][:100]) > 0.7


def test_a_head_brings_its_own_classes(tmp_path):
    config = tiny.model().config
    config.id2label = dict(enumerate(CLASSES))
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "head")
    tiny.tokenizer().save_pretrained(tmp_path / "head")
    classifier = DDbiasClassifier(tmp_path / "head").fit(CLEAN["text"], CLEAN["label"])
    classifier.save(tmp_path / "fit")
    again = DDbiasClassifier.load(tmp_path / "fit")
    assert list(again.classes_) == sorted(CLASSES)
    np.testing.assert_allclose(again.predict_proba(NEW["text"][:5]), classifier.predict_proba(NEW["text"][:5]), 1e-4)


def test_a_model_that_was_tuned_on_classes_serves_the_classifier_and_the_selector(tmp_path):
    folder = tiny.save(tmp_path)
    (folder / RECORD).write_text(PromptSettings(instruction="Topic?", classes=CLASSES).as_record())
    assert list(DDbiasClassifier(folder).fit(CLEAN["text"], CLEAN["label"]).classes_) == sorted(CLASSES)
    assert len(select_unbiased(CLEAN["text"], CLEAN["judge"], 10, model=folder).indices) == 10
    with pytest.raises(InputError, match="DDbiasClassifier"):
        DDbiasPipeline(folder).fit(CLEAN["text"], np.arange(60) % 3)
