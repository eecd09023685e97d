import re

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.baselines import BASELINES
from ddbias_llm.correction.class_baselines import CLASS_BASELINES
from ddbias_llm.correction.verdict import BRIER_SCORE, FIRST_PASS, MEAN_ERROR, OURS, Judgement
from ddbias_llm.report import verdict
from ddbias_llm.report.wording import Wording
from tests.allowed_warnings import allowing
from tests.browser import HOSTILE, open_all, spilling
from tests.correction.test_evaluation import embed, fitted, judged

pytestmark = allowing("one group", "narrow labels")


def show(evaluation, page, folder):
    evaluation.save_report(folder / "report.html")
    page.goto((folder / "report.html").as_uri())
    open_all(page)


def test_the_page_in_a_browser(page, tmp_path):
    texts, scores, labels = judged(60, 1.5, seed=1)
    groups = [HOSTILE, "plain", None] * 20
    evaluation = fitted(40, 1.5).evaluate([f"{text} {HOSTILE}" for text in texts], labels, scores=scores, by=groups)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    show(evaluation, page, tmp_path)
    assert spilling(page) == []
    assert "Verdict: helps" in page.inner_text("header")
    assert "Use the corrected scores" in page.inner_text("header")
    assert not re.search("HSIC|affine|isotonic|solver|ridge|residual", page.inner_text("body"), re.IGNORECASE)
    assert HOSTILE in page.inner_text("article")
    assert page.locator("script, img").count() == 0
    assert [chart.bounding_box()["height"] > 100 for chart in page.locator("svg.chart").all()] == [True] * 4
    assert page.locator("svg.chart").first.locator("circle").count() == 60
    assert requests == [(tmp_path / "report.html").as_uri()]


@pytest.mark.parametrize(("n", "charts"), [(1, 2), (4, 2), (20, 4)])
def test_any_clean_set_gets_a_page(tmp_path, n, charts):
    fitted(n, 1).evaluate().save_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count('<svg class="chart"') == charts


def test_pass_or_fail_labels_get_one_named_measure(page, tmp_path):
    texts, scores, labels = judged(12, 1.5)
    pipe = DDbiasPipeline(None, embedder=embed, scale=(0, 1))
    evaluation = pipe.fit(texts, 1.0 * (labels > 3), scores=((scores - 1) / 4).clip(0, 1)).evaluate()
    show(evaluation, page, tmp_path)
    before, after = evaluation.errors["brier"][[FIRST_PASS, OURS]]
    cells = page.locator(".baselines tr", has_text="as they are").locator("td").all_inner_texts()
    assert [cell.split()[0] for cell in cells[:2]] == [f"{before:.3f}", f"{before - after:.3f}"]
    assert "Gain in Brier score" in page.inner_text(".baselines")
    assert not re.search("mean (absolute )?error", page.inner_text("body"), re.IGNORECASE)
    assert spilling(page) == []


def test_an_open_verdict_has_a_next_step(tmp_path):
    evaluation = fitted(6, 0.4).evaluate()
    evaluation.save_report(tmp_path / "report.html")
    assert evaluation.verdict == "cannot tell"
    assert "until you have about 30" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_scores_that_only_gain_a_better_level_are_not_recommended():
    errors = pd.DataFrame({"error": 0.23, "upper": 0.1}, [OURS, *BASELINES])
    errors.loc[FIRST_PASS, "error"] = 0.6
    assert verdict.next_step(Judgement("helps", MEAN_ERROR, errors, 40)).startswith("Do not rely on single scores")


def test_every_baseline_has_a_plain_name():
    assert set(verdict.METHODS) == {OURS, *BASELINES, *CLASS_BASELINES}


@pytest.mark.parametrize(("error", "said"), [(0.2359, "is level with the correction."), (0.230, "is better here")])
def test_a_baseline_that_looks_the_same_is_level(error, said):
    errors = pd.DataFrame({"error": [0.2361, 0.5, error]}, [OURS, FIRST_PASS, "affine"])
    errors["gain"] = errors["error"] - 0.2361
    errors = errors.assign(lower=errors["gain"] - 0.1, upper=errors["gain"] + 0.1)
    assert f"a line through the scores, {said}" in verdict.in_full(Judgement("helps", MEAN_ERROR, errors, 40))


def test_errors_that_print_alike_are_not_called_a_change():
    errors = pd.DataFrame({"error": [0.2358, 0.2362, 0.3]}, [OURS, FIRST_PASS, "affine"])
    sentence = verdict.in_brief(Judgement("cannot tell", BRIER_SCORE, errors, 40), Wording(3).number)
    assert sentence.endswith("whether correcting single scores helps: the Brier score stays at 0.236.")


def test_an_audits_summary_names_a_much_better_baseline_as_an_evaluation_does():
    errors = pd.DataFrame({"error": [0.412, 0.634, 0.256]}, [OURS, FIRST_PASS, "affine"])
    errors["gain"] = errors["error"] - 0.412
    errors = errors.assign(lower=errors["gain"] - 0.1, upper=errors["gain"] + 0.1)
    judgement = Judgement("helps", MEAN_ERROR, errors, 40)
    said = "a line through the scores, is clearly better, with a mean error of 0.256 against the correction's 0.412."
    assert said in verdict.in_full(judgement) and said in verdict.in_brief(judgement, Wording(3).number)


def test_the_commands_title_names_the_judge_and_the_file(ddbias, tmp_path):
    _, scores, labels = judged(6, 0)
    table = pd.DataFrame({"text": [f"answer {n}" for n in range(6)], "gpt": np.clip(scores, 1, 5), "label": labels})
    table.to_csv(tmp_path / "march.csv", index=False)
    flags = ["--clean", tmp_path / "march.csv", "--score-column", "gpt", "--scale", 1, 5]
    assert ddbias("evaluate", *map(str, flags), "--report", str(tmp_path / "page.html"))[0] == 0
    assert "<title>Does correcting “gpt” on march.csv help?" in (tmp_path / "page.html").read_text(encoding="utf-8")
