import shlex
from pathlib import Path

import pandas as pd
import pytest
from openpyxl import load_workbook

from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.tables import read_table, write_table
from ddbias_llm.labels.arguments import as_filled_sheets
from ddbias_llm.labels.join import Request, join_labels

SHEET = pd.DataFrame(
    {
        "context": [f"question {row // 3}" for row in range(30)],
        "text": [f"answer {row}" for row in range(30)],
        "system": ["north", "south", "west"] * 10,
        "judge": 4.25,
    }
)


@pytest.fixture
def label(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, sheet=SHEET):
        write_table(sheet, Path("sheet.csv"))
        return ddbias("label", "sheet.csv", *shlex.split(flags))

    return run


def cells(name):
    return read_table(Path(name), ["id"]).cells


def joined(*names):
    request = Request([], None, ReplyReader(), 1)
    found = join_labels(read_table(Path("sheet.csv"), ["text"]), as_filled_sheets(names), request).found
    return found.set_index("position")["label"].sort_index()


def rows(name):
    return [int(text.split()[1]) for text in cells(name).text]


@pytest.mark.parametrize("suffix", ["xlsx", "csv", "jsonl", "parquet"])
def test_two_rounds_are_blind_even_and_joined_back(label, suffix):
    first, second = f"first.{suffix}", f"second.{suffix}"
    status, out, err = label(f"-k 7 --output {first} --system-column system --scale 1 5")
    assert (status, out) == (0, "") and f"ddbias audit sheet.csv --labels {first}" in err
    assert list(cells(first)) == ["id", "context", "text", "label", "notes", "draw"]
    assert rows(first) != sorted(rows(first))
    write_table(cells(first).assign(label=rows(first)), Path(first))
    assert label(f"-k 8 --output {second} --system-column system --labels {first}")[0] == 0
    write_table(cells(second).assign(label=rows(second)), Path(second))
    labels = joined(first, second)
    assert labels.tolist() == labels.index.tolist() and SHEET.system[labels.index].value_counts().tolist() == [5] * 3


def test_the_draw_follows_the_seed_and_not_the_scores(label):
    label("-k 5 --output a.csv")
    label("-k 5 --output b.csv", SHEET.assign(judge=range(30)))
    label("-k 5 --output c.csv --seed 1")
    assert rows("a.csv") == rows("b.csv") != rows("c.csv")


def test_an_id_has_no_part_that_marks_a_system(label):
    label("-k 30 --output a.csv --system-column system")
    assert all(cells("a.csv").id.str[start : start + 4].nunique() > 25 for start in range(8, 30))
    assert all(cells("a.csv").draw.str[start : start + 4].nunique() > 25 for start in range(14, 27))


def test_a_row_is_drawn_even_without_a_text_or_a_score(label):
    sheet = SHEET.assign(label=["good", "Bad"] * 13 + ["", "N/A", "", ""], text=[*SHEET.text[:28], "", " "])
    _, _, err = label("--output a.xlsx", sheet.assign(judge=[*SHEET.judge[:29], None]))
    drawn = read_table(Path("a.xlsx"), ["text"]).column("text")
    assert sorted(drawn.str.strip()) == ["", "", "answer 26", "answer 27"] and "Only 4 rows are left" in err
    assert load_workbook("a.xlsx").active.data_validations.dataValidation[0].formula1 == '"Bad,good"'


def test_pairs_are_even_whichever_system_comes_first(label):
    sheet = SHEET.assign(notes="=rival", a=list("xy" * 12 + "x" * 6), b=list("yx" * 12 + "z" * 6))
    label("-k 12 --output a.csv --text-column text --text-column notes --system-column a --system-column b", sheet)
    assert sum(row >= 24 for row in rows("a.csv")) == 6
    assert set(cells("a.csv")["notes (text)"]) == {"=rival"} and ",'=rival," in Path("a.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "labels", "options"),
    [
        ("", None, "1,2,3,4,5"),
        ("", [0, 1], "0,1"),
        ("", [2, 6.5], "1,2,3,4,5,6,7"),
        ("--scale -1 1", [4], "-1,0,1"),
        ("--choices poor=1,fair=2", None, "poor,fair"),
        ("--scale 1 2 --step 0.5", None, [1, 1.5, 2]),
        ("--choices 'A>B,=B'", None, ["A>B", "=B"]),
    ],
)
def test_a_workbook_offers_the_labels_and_takes_others(label, flags, labels, options):
    label(f"-k 4 --output a.xlsx {flags}", SHEET.assign(label=pd.Series(labels, dtype=float)))
    book = load_workbook("a.xlsx")
    (drop_down,) = book.active.data_validations.dataValidation
    assert drop_down.sqref == "D2:D5" and not drop_down.showErrorMessage
    if isinstance(options, str):
        assert drop_down.formula1 == f'"{options}"'
    else:
        name, span = drop_down.formula1.split("!")
        assert [cell.value for (cell,) in book[name][span]] == options
    assert book.active.freeze_panes == "A2" and book.active["C2"].alignment.wrap_text


def test_any_text_fits_a_workbook_and_comes_back(label):
    texts = ["=SUM(A1)", "a\x00\x1b_x0041_", "long " * 9000, "\N{GRINNING FACE}" * 20_000, "\x01" * 9000]
    _, _, err = label("-k 5 --output a.xlsx", pd.DataFrame({"text": texts}))
    assert "3 texts are too long" in err
    book = load_workbook("a.xlsx")
    for _, text, answer, *_ in book.active.iter_rows(min_row=2):
        assert text.data_type == "s" and len(text.value.encode("utf-16-le")) <= 2 * 32_767
        answer.value = "=al\N{GRINNING FACE}_".index(text.value[0])
    book.save("a.xlsx")
    assert joined("a.xlsx").tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("column", "encoding"), [("label", "utf-8"), ("second", "utf-8"), ("notes", "utf-8"), ("label", "utf-16")]
)
def test_only_an_unfilled_sheet_is_overwritten(label, column, encoding):
    assert label("-k 3 --output a.csv")[0] == label("-k 4 --output a.csv")[0] == 0
    cells("a.csv").assign(**{column: [3, None, None, None]}).to_csv("a.csv", index=False, encoding=encoding)
    before = Path("a.csv").read_bytes()
    status, _, err = label("--output a.csv")
    assert status == 2 and "another name" in err and Path("a.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output sheet.csv", "also an input"),
        ("--scale 1 5 --choices no,yes", "either --scale"),
        ("--system-column system --system-column judge", "twice for pairs"),
        ("--context-column system --system-column system", "different ones"),
        ("--label-column human", "no column 'human'"),
        ("--label-column judge", "nothing to draw"),
    ],
)
def test_mistakes_are_named(label, flags, message):
    status, _, err = label(flags)
    assert status == 2 and message in err
