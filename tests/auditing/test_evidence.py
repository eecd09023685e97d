"""A comparison that is made without a fit is the audit's."""

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from ddbias_llm.auditing.analyses.decision import Evidence
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.labels.arguments import as_table
from tests.allowed_warnings import allowing

pytestmark = [
    allowing("stand-in", "unread", "picked labels", "far text", "suspect label"),
    pytest.mark.filterwarnings("ignore:.* rows? ha(s|ve) (an empty text|no score):UserWarning"),
]

ROWS = 120


def judged():
    """Two systems answer sixty questions. Two raters, one of them lenient, have labelled half of the rows."""
    rng = np.random.default_rng(0)
    words = rng.integers(1, 40, ROWS)
    truth = rng.uniform(1.5, 4, ROWS)
    is_labelled = rng.random((2, ROWS)) < 0.3
    return pd.DataFrame(
        {
            "context": [f"Question {row // 2}" for row in range(ROWS)],
            "system": ["old", "new"] * (ROWS // 2),
            "rival": ["new", "old"] * (ROWS // 2),
            "text": ["", *(f" Answer  {row}\n" + "word " * words[row] for row in range(1, ROWS))],
            "second": [f"Another {row} " + "so " * words[-row] for row in range(ROWS)],
            "judge": np.clip(truth + words / 40 + rng.normal(0, 0.3, ROWS), 1, 5).round(),
            "further": 20 * truth + rng.normal(0, 5, ROWS),
            "strict": np.where(is_labelled[0], truth.round(), np.nan),
            "lenient": np.where(is_labelled[1], truth.round() + 1, np.nan),
        }
    )


def read(table, text="text", score="judge", system="system", label=("strict", "lenient"), **options):
    judge = Judge(None, **options)
    columns = judge.columns(text, score, system, "context", None, None, list(label))
    return judge, Sheet.of(as_table(table, []), columns, judge.label_reader)


def compared(evidence):
    return Comparison(evidence, Settings(0.9, 0), "old", "new", None)


def replies(table):
    return table.assign(judge=["No idea.", *(f"7 faults, so grade={score:.0f}" for score in table["judge"][1:])])


def words(table):
    def as_words(column):
        return table[column].map(lambda value: "yes" if value > 3 else "no", na_action="ignore")

    return table.assign(**{column: as_words(column) for column in ("judge", "strict", "lenient")})


CASES = {
    "further judges": (
        lambda table: table.assign(judge=table["judge"].mask(table.index % 9 == 0)),
        {"scale": (1, 5), "score": ["judge", "further"]},
    ),
    "replies": (replies, {"scale": (1, 5), "score_pattern": r"grade=(\d)"}),
    "choices": (words, {"choices": ["no", "yes"]}),
    "label range": (lambda table: table, {"score": "further", "scale": (0, 100), "label_range": (1, 5)}),
    "pairs": (lambda table: table, {"scale": (1, 5), "text": ["text", "second"], "system": ["system", "rival"]}),
    "no texts": (lambda table: table, {"scale": (1, 5), "text": None}),
}


def assert_same(found, expected):
    assert found.sentence == expected.sentence and found.to_label(10).tolist() == expected.to_label(10).tolist()
    for figure in ("difference", "lower", "upper", "judge_difference"):
        assert getattr(found, figure) == pytest.approx(getattr(expected, figure), abs=1e-6)


def test_it_gives_the_comparison_of_an_audit():
    result = audit(judged(), system="system", context="context", label=["strict", "lenient"], scale=(1, 5))
    assert_same(compared(Judge.evidence(*read(judged(), scale=(1, 5)))), result.compare("old", "new"))


@pytest.mark.parametrize(("change", "options"), CASES.values(), ids=CASES)
def test_it_reads_the_scores_as_a_fit_does(change, options):
    judge, sheet = read(change(judged()), **options)
    found = compared(judge.evidence(sheet))
    assert_same(found, compared(Evidence.of(judge.fit(sheet).score(sheet, level=None).rows)))


def test_it_needs_no_labels():
    table = judged()
    comparison = compared(Judge.evidence(*read(table, label=[], scale=(1, 5))))
    means = table.groupby("system")["judge"].mean()
    assert comparison.decision == "undecided" and comparison.labelled == 0
    assert comparison.judge_difference == pytest.approx(means["new"] - means["old"])
