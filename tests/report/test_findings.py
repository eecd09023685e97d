"""A report's first screen says what its tables show, and says it plainly."""

import re

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasClassifier, audit, audit_criteria
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.correction.verdict import FIRST_PASS, MEAN_ERROR, OURS, Judgement
from ddbias_llm.report import verdict
from ddbias_llm.stats import gibbs
from tests.auditing.leaderboards import Board
from tests.correction.test_evaluation import fitted, judged
from tests.judged import texts
from tests.report.test_audit_page import report_of, words

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = 240
PAIRS = {"text": None, "system": ("system", "second"), "scale": (0, 1)}


@pytest.fixture(autouse=True)
def _short_chains_and_few_folds(monkeypatch):
    monkeypatch.setattr(gibbs, "STEPS", 40)
    monkeypatch.setattr(gibbs, "WARM_UP", 10)
    monkeypatch.setattr("ddbias_llm.correction.verdict.MAX_GROUPS_LEFT_OUT_SINGLY", 10)


def sheet(judge, label, labels=60):
    systems = np.resize(["old", "new", "third"], ROWS)
    table = pd.DataFrame({"text": texts(np.random.default_rng(1), ROWS), "system": systems, "judge": judge})
    return table.assign(second=np.roll(systems, 1), label=pd.Series(label[:labels]))


def page_of(result, folder):
    result.save_report(folder / "page.html")
    return folder / "page.html"


@pytest.mark.parametrize(
    ("offset", "follows", "labels", "answer"),
    [(0, 1, 60, "Yes, "), (0.7, 1, 60, "Partly: "), (0, 0, 60, "No, the"), (0, 1, 5, "No, not yet: ")],
)
def test_the_answer_on_trust_comes_first(offset, follows, labels, answer):
    truth, unrelated = np.random.default_rng(0).uniform(1.5, 4, (2, ROWS))
    judge = offset + follows * truth + (1 - follows) * unrelated + np.resize([-0.1, 0.1], ROWS)
    assert audit(sheet(judge, truth, labels), scale=(1, 5)).trust.startswith(answer)


def judgement_of(said, ours, first, constant, margin):
    errors = pd.DataFrame({"error": [ours, first, constant]}, [OURS, FIRST_PASS, "clean mean"])
    errors["gain"] = errors["error"] - ours
    return Judgement(said, MEAN_ERROR, errors.assign(lower=errors["gain"] - margin, upper=errors["gain"] + margin), 60)


def test_a_harm_is_called_a_harm_once_it_is_clear():
    harm, unclear = (judgement_of("does not help", 0.31, 0.23, 0.45, margin) for margin in (0.03, 0.09))
    assert "does harm: the mean error goes from 0.23 to 0.31, a loss of 0.08 (90% interval 0.05 to 0.11)" in (
        verdict.in_full(harm)
    )
    assert verdict.in_brief(harm, str).startswith("Correcting single scores does harm")
    assert not unclear.does_harm and "harm" not in verdict.in_full(unclear)


def test_an_evaluation_of_a_harm_keeps_its_documented_verdict(tmp_path):
    unbiased_texts, scores, labels = judged(60, 0, seed=1)
    evaluation = fitted(40, 1.5).evaluate(unbiased_texts, labels, scores=scores)
    record = evaluation.to_dict()
    assert (record["verdict"], record["does_harm"]) == ("does not help", True)
    assert "Verdict: does harm" in words(page_of(evaluation, tmp_path))


def test_a_harm_to_classes_is_called_a_harm(tmp_path):
    some, answers = texts(np.random.default_rng(0), 60), np.resize(["a", "b", "c"], 60)
    classifier = DDbiasClassifier(None, ["a", "b", "c"]).fit(some, np.roll(answers, 1), scores=answers)
    evaluation = classifier.evaluate([f"{text} too" for text in some], answers, scores=answers)
    assert evaluation.verdict == "does not help" and evaluation.to_dict()["does_harm"]
    page = words(page_of(evaluation, tmp_path))
    assert "Verdict: does harm" in page and "clearly below half for a, b and c" in page


def test_an_audit_and_an_evaluation_agree_that_scores_are_of_no_use():
    judgement = judgement_of("helps", 0.24, 0.42, 0.25, 0.1)
    brief = verdict.in_brief(judgement, str)
    assert "helps, but not enough" in brief and "helps, but not enough" in verdict.in_full(judgement)
    assert verdict.next_step(judgement).partition(" Try")[0] in brief


def test_the_rivals_are_the_systems_that_the_table_lets_be_first():
    counts = []
    for seed in range(12):
        board = Board.of(seed, np.linspace(4.5, 5.5, 8), 30)
        ranking = rank_systems(board.rows(board.draw(4)), Settings())
        facts, means = ranking.headline.facts, ranking.means
        assert [facts["system"], *facts["rivals"]] == means.index[means["best_rank"] == 1].tolist()
        assert (means["worst_rank"].iloc[0] > 1) == bool(facts["rivals"])
        counts.append(len(facts["rivals"]))
    assert len(set(counts)) > 1


def marked(path):
    """Add up the marked cells of the confusion table, and all of them."""
    table = re.search(r'<table class="confusion">.*?</table>', path.read_text(encoding="utf-8"), re.DOTALL)[0]
    cells = re.findall(r'<td class="(agrees)?">([\d.]+)', table)
    return sum(float(value) for mark, value in cells if mark) / sum(float(value) for _, value in cells)


@pytest.mark.parametrize("kind", ["steps", "fine", "passes", "votes"])
def test_the_marked_cells_add_up_to_the_stated_agreement(tmp_path, kind):
    first, second = np.random.default_rng(0).random((2, ROWS))
    near = (first + 0.4 * second - 0.2).clip(0, 1)
    judge, label, options = {
        "steps": ((10 * near).round(), (10 * first).round(), {"scale": (0, 10)}),
        "fine": (near, first, {"scale": (0, 1)}),
        "passes": (near, first.round(), {"scale": (0, 1)}),
        "votes": (near.round(), (3 * first).round() / 3, PAIRS),
    }[kind]
    result = audit(sheet(judge, label, labels=50), **options)
    stated = int(re.search(r"agrees with (\d+)%", result.trust)[1])
    assert 100 * marked(page_of(result, tmp_path)) == pytest.approx(stated, abs=0.8)
    if kind == "votes":  # One on the side of two raters in three is right.
        assert stated == pytest.approx(100 * np.mean((judge == label.round())[:50]), abs=2)
        assert re.search(r"Judge \w+ wins , label 0\.\d\d \(between", words(tmp_path / "page.html"))


def test_a_judge_that_only_orders_the_systems_is_worth_labels():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 12, 3000)
    second = (first + rng.integers(1, 12, 3000)) % 12
    judge, label, random = 1.0 * (rng.random((3, 3000)) < [*[1 / (1 + np.exp((first - second) / 6))] * 2, [0.5] * 3000])
    table = pd.DataFrame({"system": first, "second": second}).assign(label=pd.Series(label[:120]))
    worth = re.search(
        r"With its scores, 120 labels are worth about (\d+) for the ranking",
        audit(table.assign(judge=judge), **PAIRS).trust,
    )
    assert int(worth[1]) > 180
    assert "adds little or nothing" in audit(table.assign(judge=random), **PAIRS).trust


def weak_in(rows, labels=90):
    truth = np.random.default_rng(0).normal(4, 0.3, ROWS) - 1.5 * rows
    return sheet(truth + np.random.default_rng(1).normal(0, 0.2, ROWS), truth.clip(1, 5), labels)


def test_a_weak_cell_is_named_first_and_marked(page, tmp_path):
    part = np.resize(np.repeat(["law", "code", "chat", "maths"], 3), ROWS)
    table = weak_in((part == "code") & (np.arange(ROWS) % 3 == 1)).assign(part=part)
    result = audit(table.assign(judge=table["judge"].clip(1, 5)), scale=(1, 5), by="part")
    assert result.weaknesses[["slice", "system"]].to_numpy().tolist() == [["code", "new"]]
    report_of(result, page, tmp_path)
    figure = f"{result.slices['mean']['code', 'new']:.2f}"
    assert f"new is weak in code, with a mean of {figure}" in page.inner_text("header")
    assert [cell.split()[0] for cell in page.locator("td.weak").all_text_contents()] == [figure]


def test_criteria_warn_on_the_first_screen(page, tmp_path):
    table = weak_in(np.arange(ROWS) % 3 > 0, labels=9)
    other = weak_in(np.arange(ROWS) % 3 == 2)
    table = table.assign(judge=table["judge"].clip(1, 5), tone=other["label"], judge_tone=other["judge"].clip(1, 5))
    result = audit_criteria(table, {"wit": ("judge", "label"), "tone": ("judge_tone", "tone")}, scale=(1, 5))
    report_of(result, page, tmp_path)
    shown = page.inner_text("body").partition("The systems by criterion")[0]
    assert "By few or picked labels, old seems ahead" in shown and "For wit: There are only 9 labels" in shown
    assert re.search(r"trusted\?\s+Partly\.", shown) and "new is weak on wit" in shown


def test_words_code_and_a_wide_scorecard_survive_a_phone_and_paper(page, tmp_path):
    code, passed = "def f():\n    return 1\n" + "x = 1\n" * 60 + "the_end()", np.resize(["pass", "fail"], ROWS)
    table = sheet(passed, passed).assign(**{"another judge with a long name": passed})
    table.loc[0, ["text", "label"]] = code, "fail"
    report_of(audit(table, choices=["fail", "pass"], score=["judge", "another judge with a long name"]), page, tmp_path)
    page.set_viewport_size({"width": 340, "height": 800})
    page.click(".scorecard > summary")
    assert page.locator(".scorecard .scrolls").first.evaluate("box => box.scrollWidth <= box.clientWidth")
    page.emulate_media(media="print")
    worst = page.locator(".disagreements article").first
    assert "Judge pass, label fail" in worst.inner_text() and code in worst.inner_text()
    assert "monospace" in worst.locator(".whole").evaluate("text => getComputedStyle(text).fontFamily")


def test_a_class_that_the_judge_misses_is_named_and_marked(tmp_path):
    truth = np.resize(["bug", "billing", "other", "bug"], ROWS)
    result = audit(sheet(np.where(truth == "other", "bug", truth), truth, 50), classes=["bug", "billing", "other"])
    assert result.summary[1].startswith("Partly: ") and "It misses most rows of other." in result.summary[1]
    path = page_of(result, tmp_path)
    assert path.read_text(encoding="utf-8").count('<td class="weak">') == 1
    assert marked(path) == pytest.approx(result.judges["accuracy"].iloc[0], abs=0.005)
