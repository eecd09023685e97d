import unicodedata
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.features.base import STYLE, LightSettings
from ddbias_llm.features.light import Light, Overlap

TEXTS = st.text(max_size=30) | st.text("ab A1.-\n\r汤ก🍜\N{COMBINING ACUTE ACCENT}", max_size=30)
CHANGES = pytest.mark.parametrize(
    "change",
    [lambda text: text.replace("\n", "\r\n"), lambda text: unicodedata.normalize("NFD", text)],
    ids=["CRLF", "NFD"],
)


def features(texts, context=None):
    rows = Rows.of(as_items(texts, "texts"), ["text"], context=context)
    blocks = {**Light(LightSettings(), [])(rows, None), **Overlap(LightSettings().phrases)(rows, None)}
    return {name: block[0] for name, block in blocks.items()}


def flat(texts, context=None):
    return np.hstack(list(features(texts, context).values()))


def style(text):
    return dict(zip(STYLE, features([text])["style"][0], strict=True))


def test_length_and_style_by_hand():
    text = "Good soup, good pie!\n- 2 (hot)?"  # 31 characters, 19 of them in 6 words, of which 5 differ
    np.testing.assert_allclose(features([f"  {text}\n"])["length"], [[np.log(32), np.sqrt(31), np.log(6)]])
    once = ["list items", "capital", "digit", "line", "question", "exclamation", "comma"]
    assert style(text) == pytest.approx(
        dict.fromkeys(once, np.sqrt(1 / 31))
        | dict.fromkeys(["quote", "markup", "symbol"], 0)
        | {"word variety": 5 / 6, "pair variety": 1, "finished": 1, "bracket": np.sqrt(2 / 31)}
        | {"word length": np.log1p(19 / 6), "sentence length": np.log1p(3)}
    )


def test_repetition_and_a_text_that_breaks_off():
    assert [style("so on so on so")[name] for name in ("word variety", "pair variety", "finished")] == [0.4, 0.5, 0]
    assert style("on no")["word variety"] == 1


def test_each_ideograph_is_a_word():
    assert [style("汤很好很好。")[name] for name in ("word variety", "finished")] == [0.6, 1]


def test_content_is_the_root_of_each_runs_share_whatever_the_case():
    lower, upper, like, unlike = features(["aaaa", "AAAA", "aaaab", "zzzz"])["content"]
    assert lower @ lower == pytest.approx(1)
    shares = np.sort(lower[lower > 0]) ** 2
    np.testing.assert_allclose(shares / shares[0], np.round(shares / shares[0]), rtol=1e-5)  # counts of runs
    assert shares[-1] > shares[0]
    np.testing.assert_array_equal(lower, upper)
    assert lower @ like > 0.5 and lower @ unlike == 0


@pytest.mark.parametrize(
    "texts",
    [
        ["汤很好喝。", "服务太慢了", "汤很难喝。"],
        ["อาหารอร่อยมาก", "บริการแย่มาก"],
        ["الطعام لذيذ جدا", "الخدمة سيئة؟"],
        ["👍👍👍", "👎👎👎", "👨\u200d👩\u200d👧"],
        ["a", "b", "A", "7", "?", "好", "差", "👍", "👎", "\U00030000"],
    ],
    ids=["Chinese", "Thai", "Arabic", "emoji", "one character"],
)
def test_any_script_gives_finite_and_distinct_features(texts):
    together = flat(texts, context=texts[:1] * len(texts))
    assert np.isfinite(together).all()
    assert len(np.unique(flat(texts), axis=0)) == len(texts)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=6), st.integers(1, 100))
def test_a_rows_features_depend_neither_on_other_rows_nor_on_the_parts(rows, part):
    texts, context = map(list, zip(*rows, strict=True))
    alone = np.vstack([flat([text], [own]) for text, own in rows])
    np.testing.assert_array_equal(flat(texts, context), alone)
    with patch("ddbias_llm.features.light._PART_CHARACTERS", part):
        np.testing.assert_array_equal(flat(texts, context), alone)


@CHANGES
def test_line_ends_and_unicode_forms_make_no_difference(change):
    text, context = "Crème brûlée:\n- 맛있어요\n- très bon", "Et la crème\nbrûlée?"
    assert change(text) != text
    np.testing.assert_array_equal(flat([change(text)], [change(context)]), flat([text], [context]))


@CHANGES
def test_nor_do_they_to_the_length_of_one_field_among_several(change):
    light, text = Light(LightSettings(), []), "Crème\nbrûlée"
    changed, plain = (light(Rows.of_texts([row]), None) for row in [(change(text), "Yes."), (text, "Yes.")])
    np.testing.assert_array_equal(changed["length"], plain["length"])


def test_each_field_has_its_length_and_a_numeric_one_is_no_text():
    blocks = Light(LightSettings(), [1])(Rows.of_texts([("soup", "1", "ok"), ("soup", "4.25", "ok")]), None)
    np.testing.assert_allclose(blocks["length"][0, 0], [np.log(8), np.sqrt(7), np.log(3), np.log(5), np.log(3)])
    for block in blocks.values():
        np.testing.assert_array_equal(*block[0])


def test_overlap_with_a_context_by_hand():
    article = "The cat sat on the mat."
    texts = ["the CAT sat on a hat", "Dogs bark", article, "Dogs bark", "Dogs bark"]
    blocks = features(texts, [article, article, article, "Dogs do bark", None])
    expected = [[4 / 6, 3 / 5, 1 / 3, 4 / 5], [0, 0, 0, 0], [1, 1, 1, 1], [1, 0, 0, 2 / 3], [np.nan] * 4]
    np.testing.assert_allclose(blocks["fit"][:, :4], expected)
    np.testing.assert_allclose(blocks["fit"][:, 4], np.log([24, 24, 24, 13, np.nan]))
    first, second, third, other, empty = blocks["context"][:, 0]
    assert first == second == third != other and np.isnan(empty)
    assert not {"fit", "context"} & set(features(texts))
