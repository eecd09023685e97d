import re

import numpy as np
import pytest

from benchmarks.judges import __main__ as suite
from benchmarks.judges import priors
from benchmarks.judges.protocol import EVERY_COLUMN, RIVALS
from benchmarks.judges.sets import load_sets
from ddbias_llm import InputError
from tests import judged


@pytest.fixture
def data(tmp_path):
    """Stars with every column, and yes/no labels with a single judge."""
    stars, other = judged.table(132), judged.table(130, seed=1)
    stars = stars.rename(columns={"second": "judge_2", "third": "judge_3", "question": "context"})
    stars.assign(judge=stars["judge"].clip(1, 5), group=stars.index // 3).to_parquet(tmp_path / "stars.parquet")
    answers = other[["text"]].assign(label=1 * (other["label"] > 3), judge=other["judge"] / 6, group=other.index)
    answers.to_parquet(tmp_path / "answers.parquet")
    return tmp_path


def test_the_page_has_every_set_and_method(data):
    suite.main(data, data / "page.md", embedder="none", runs=data / "runs", draws=1, workers=1)
    page = (data / "page.md").read_text(encoding="utf-8")
    assert not re.search(r"\b(nan|inf)\b", page, re.IGNORECASE)
    assert all(name in page for name in ("stars", "answers", *RIVALS))
    assert 0 < float(re.search(rf"^\| {EVERY_COLUMN} +\| +([\d.]+)", page, re.MULTILINE)[1]) < 1


def test_the_search_for_priors_prints_its_table(data, monkeypatch, capsys):
    monkeypatch.setattr(priors, "CHANGES", [("category", 1 / 3), ("category", 3)])
    priors.main(data, draws=1, workers=1)
    printed = capsys.readouterr().out
    assert "nan" not in printed.lower()
    assert len(re.findall(r"\| +\d\.\d{3} ", printed)) == 9
    assert "Chosen on all:" in printed


def test_a_draw_is_repeatable_and_keeps_its_groups_from_the_test_rows(data):
    for one in load_sets(data):
        clean, test = one.draw(30, seed=0)
        assert len(clean) == 30 and not np.isin(clean["group"], test["group"]).any()
        assert list(one.draw(30, seed=0)[0].index) == list(clean.index) != list(one.draw(30, seed=1)[0].index)


def test_a_folder_without_sets_is_refused(tmp_path):
    with pytest.raises(InputError, match="none of the judge sets"):
        load_sets(tmp_path)
