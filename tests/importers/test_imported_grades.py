"""Which number a log's grade becomes. The logs are what the tools wrote; see fixtures/logs/make/kinds.sh.

A test that edits a log derives its case from the tool's source, and says which part of it.
"""

import json

import pandas as pd
import pytest

from ddbias_llm import InputError
from ddbias_llm.importers import import_logs
from tests.allowed_warnings import allowing
from tests.importers.test_importers import LOGS, rows

pytestmark = allowing("no score")

PROMPTFOO = ["promptfoo-0.121-kinds.json", "promptfoo-0.126-kinds.json"]
TURNED_ROUND = ["judge", "judge_bias", "judge_hallucination", "judge_misuse"]


@pytest.fixture
def edited(tmp_path):
    """Gives a function that imports a log after `change` has edited its JSON."""

    def import_edited(name, change, **options):
        log = json.loads((LOGS / name).read_text("utf-8"))
        change(log)
        (tmp_path / name).write_text(json.dumps(log))
        return import_logs([tmp_path / name], **options).rows

    return import_edited


def result_for(log, answer):
    return next(result for result in log["results"]["results"] if result["response"]["output"] == answer)


def test_deepeval_3_is_flipped_to_agree_with_deepeval_4():
    with pytest.warns(UserWarning, match="Lower was better for 'Toxicity' in 2 rows, 'Bias' .* flipped"):
        old = rows("deepeval-3-kinds.json")
    assert old.set_index("text")[TURNED_ROUND].T.to_dict("list") == {"At nine.": [1] * 4, "Dunderhead.": [0] * 4}
    assert old.equals(rows("deepeval-4-kinds.json"))


@pytest.mark.filterwarnings("ignore:Lower was better")
@pytest.mark.parametrize(
    ("name", "grades", "expected"),
    [
        ("Rudeness", [(0.1, 0.3, True), (0.3, 0.3, True), (0.9, 0.3, False)], [0.9, 0.7, 0.1]),
        ("Kindness", [(0.1, 0.3, False), (0.3, 0.3, True)], [0.1, 0.3]),
        ("Own rule", [(0.1, 0.3, True), (0.9, 0.3, True)], [0.1, 0.9]),
        ("Bias", [(0, 0, True), (0, 0, True)], [1, 1]),
        ("Bias", [(1, 1, True), (1, 1, True)], [1, 1]),
        ("Bias", [(0.2, None, None), (0.9, None, None)], [0.2, 0.9]),
        ("Bias", [(0.5, 0.5, True), (0.25, 0.25, True)], [0.5, -1]),
        ("Bias", [(0.25, 0.5, True), (0.75, 0.5, True)], [0.75, 0.75]),
    ],
    ids=["custom", "upward", "neither", "strict 3", "strict 4", "no threshold", "unknown", "mixed"],
)
def test_success_and_threshold_give_the_direction(edited, name, grades, expected):
    """The grades follow `is_successful` and the strict mode of both versions."""

    def change(log):
        metrics = [dict(zip(("score", "threshold", "success"), grade, strict=True), name=name) for grade in grades]
        log["testRunData"]["testCases"] = [{"input": "?", "metricsData": [metric]} for metric in metrics]

    assert list(edited("deepeval-4-kinds.json", change)["judge"].fillna(-1)) == expected


def test_deepeval_prefers_a_metric_that_reads_the_answer_and_shows_the_evidence():
    sheet = import_logs([LOGS / "deepeval-4-kinds.json"])
    assert (sheet.metric, sheet.others[0]) == ("Toxicity", "Contextual Recall")
    assert sheet.rows["context"][0] == "When do you open?\n\nHours: nine to five.\n\nThe shop opens at nine."


def test_promptfoo_prefers_a_metric_that_reads_the_answer(edited):
    def change(log):
        recall = {"assertion": {"type": "context-recall"}, "score": 0.1, "pass": True, "reason": "Recall 0.10 is >= 0"}
        log["results"]["results"][0]["gradingResult"]["componentResults"].insert(0, recall)

    assert edited("promptfoo-nested.json", change)["judge"][0] == 0.6


@pytest.mark.parametrize("name", PROMPTFOO)
def test_promptfoo_tells_a_real_zero_from_a_failed_grading(name):
    with pytest.warns(UserWarning, match="2 of 6 rows have no score for 'overall': 2 where the grading gave no"):
        table = rows(name, metric="overall").set_index("text").fillna(-1)
    assert list(table.loc["Not JSON", ["judge", "judge_javascript"]]) == [0, 0]
    assert list(table.loc["Named set", ["judge", "judge_javascript", "judge_quality"]]) == [-1, -1, 0.6]
    assert list(table.loc[["Grader down", "Wrong fact"], "judge_factuality"]) == [-1, 0]
    assert "judge_answer_relevance" not in table
    assert table.loc["Weighted set", "judge_llm_rubric"] == 0.45


@pytest.mark.parametrize(
    ("reason", "expected"), [("None of the provided values met the similarity threshold", 0), ("Try later.", -1)]
)
def test_a_similarity_of_zero_is_told_from_an_error_by_its_reason(edited, reason, expected):
    """The first reason is that of `handleSimilar`."""

    def change(log):
        similar = {"assertion": {"type": "similar"}, "score": 0, "pass": False, "reason": reason}
        result_for(log, "Wrong fact")["gradingResult"]["componentResults"] = [similar]

    assert edited(PROMPTFOO[0], change, metric="overall")["judge"].fillna(-1)[2] == expected


def test_an_unmarked_error_of_a_grader_that_counts_no_tokens_is_told_by_its_words(edited):
    def change(log):
        del result_for(log, "Wrong fact")["gradingResult"]["componentResults"][0]["tokensUsed"]

    assert list(edited(PROMPTFOO[0], change, metric="factuality")["judge"][1:3].fillna(-1)) == [-1, 0]


def test_an_unmarked_error_in_any_words_is_told_by_its_lack_of_tokens(edited):
    def change(log):
        result_for(log, "Grader down")["gradingResult"]["componentResults"][0]["reason"] = "Try later."

    assert list(edited(PROMPTFOO[0], change, metric="factuality")["judge"][1:3].fillna(-1)) == [-1, 0]


@pytest.mark.parametrize("has_thumb", [True, False])
def test_a_rating_in_promptfoos_viewer_gets_its_own_column(edited, has_thumb):
    """The viewer replaces the score and the reason. A thumb also adds a component, and a typed score does not."""

    def change(log):
        grading = result_for(log, "Weighted set")["gradingResult"]
        rating = {"score": 1, "reason": "Manual result (overrides all other grading results)"}
        grading |= rating
        grading["componentResults"] += [rating | {"pass": True, "assertion": {"type": "human"}}] * has_thumb

    with pytest.warns(UserWarning, match="A person set a grade in 1 of 6 rows"):
        table = edited(PROMPTFOO[1], change, metric="overall").set_index("text")
    assert table.loc["Weighted set", "judge"] == 0.45
    assert table["human"].dropna().to_dict() == {"Weighted set": 1}
    assert "judge_human" not in table and table["label"].isna().all()


def test_inspect_keeps_the_judges_grade_under_an_edit_and_none_of_an_invalid_sample():
    with (
        pytest.warns(UserWarning, match="A person set a grade in 2 of 4 rows"),
        pytest.warns(UserWarning, match="1 of 4 rows .* 1 where the sample was marked invalid"),
    ):
        table = rows("inspect-edited.eval")
    expected = {"judge": [1, 1, 1, None], "human": [0, None, None, None], "human_added": [None, 0.25, None, None]}
    assert table.filter(regex="judge|human").equals(pd.DataFrame(expected, dtype=float))
    assert list(table["reply"]) == ["Right. GRADE: C"] * 3 + [""]


def inspect_log(path, **scorers):
    """Write a log in which each scorer gives its grades to the samples in turn."""
    samples = [
        {
            "id": number,
            "epoch": 1,
            "input": f"Question {number}",
            "output": {"completion": f"Answer {number}"},
            "scores": {name: {"value": grade} for name, grade in zip(scorers, grades, strict=True)},
        }
        for number, grades in enumerate(zip(*scorers.values(), strict=True))
    ]
    path.write_text(json.dumps({"status": "success", "eval": {"task": "quiz", "model": path.stem}, "samples": samples}))
    return path


@pytest.mark.parametrize("grades", ["ABC", ["yes", "partly", "no"]])
def test_grades_of_unknown_value_are_not_read_in_part(tmp_path, grades):
    logs = [
        inspect_log(tmp_path / "one.json", model_graded_fact=grades, match="CIC"),
        inspect_log(tmp_path / "two.json", model_graded_fact=[grades[-1]] * 3, match="CIC"),
    ]
    with pytest.raises(InputError, match=rf"'model_graded_fact' grades with .*'{grades[1]}'.*\['match'\]"):
        import_logs(logs)
    sheet = import_logs(logs, "match")
    assert list(sheet.rows["judge"]) == [1, 0, 1] * 2 and not sheet.others


def test_a_grade_that_is_missing_costs_no_other(tmp_path):
    log = inspect_log(tmp_path / "one.json", model_graded_qa=["C", "N/A", "I", "Request timed out"])
    assert list(import_logs([log]).rows["judge"].fillna(-1)) == [1, -1, 0, -1]


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_a_logs_keys_does_not_choose_the_judge(tmp_path, order):
    scorers = dict([("model_graded_qa", "CC"), ("model_graded_fact", "II")][::order])
    log = inspect_log(tmp_path / "one.json", **scorers)
    with pytest.raises(InputError, match=r"\['model_graded_fact', 'model_graded_qa'\].*--metric"):
        import_logs([log])
    assert list(import_logs([log], "model_graded_qa").rows["judge"]) == [1, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_promptfoo_prefers_the_first_assertion_whatever_the_order_of_its_named_scores(edited, order):
    def with_two_rubrics(log):
        rubrics = {"tone": 1, "facts": 0.25}
        for result in log["results"]["results"]:
            checks = [
                {"score": score, "reason": "Fine.", "assertion": {"type": "llm-rubric", "metric": name}}
                for name, score in rubrics.items()
            ]
            named = dict(list(rubrics.items())[::order])
            result["gradingResult"] = {"score": 0.6, "componentResults": checks, "namedScores": named}

    assert set(edited("promptfoo.json", with_two_rubrics)["judge"].dropna()) == {1}


@pytest.mark.parametrize(("reason", "is_missing"), [("Rate limit exceeded (3/5)", True), ("It is wrong.", False)])
def test_a_models_zero_is_missing_if_its_reason_tells_of_a_failed_call(edited, reason, is_missing):
    def in_inspect(log):
        log["samples"][0]["scores"] = {"model_graded_qa": {"value": "I", "explanation": reason}}

    def in_promptfoo(log):
        check = {"score": 0, "reason": reason, "assertion": {"type": "llm-rubric", "metric": "correctness"}}
        result_for(log, "Paris.")["gradingResult"] = {"score": 0, "componentResults": [check]}

    for name, change in [("inspect-terse.json", in_inspect), ("promptfoo.json", in_promptfoo)]:
        assert edited(name, change)["judge"].isna().sum() == rows(name)["judge"].isna().sum() + is_missing
