import csv
import io
import itertools
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddbias_llm.data.files import replacing
from ddbias_llm.data.tables import read_table, write_table
from ddbias_llm.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "in.csv", ["text", "label"], **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, good",4.5\nNA,2\n',
        '\ufefftext,label\r\n"Café, good",4.5\r\nNA,2',
        "text;label\nCafé, good;4,5\nNA;2\n",
        "text\tlabel\nCafé, good\t4.5\nNA\t2\n",
        'My reviews,\n\nText, label \n"Café, good", 4.5\n,\n\nNA,2,\n,\n',
        'text,label\r"Café, good","4,5"\rNA,2\r',
        "\ufefftext\tlabel\r\nCafé, good\t4.5\r\nNA\t2\r\n".encode("utf-16-le"),  # Excel's "Unicode Text"
        "\ufefftext\tlabel\r\nCafé, good\t4.5\r\nNA\t2\r\n".encode("utf-16-be"),
    ],
)
def test_files_as_people_save_them(read, content):
    table = read(content)
    assert list(table.column("text")) == ["Café, good", "NA"]
    assert list(table.numbers("label")) == [4.5, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\nCafé,4\n".encode("cp1252"), "--encoding"),
        ("text,label\nok,4\n".encode("utf-16-le"), "--encoding"),
        ("text,label\nok,4\n".encode("utf-32"), "UTF-32, save it as UTF-8"),
        ("text,label\nok,é".encode()[:-1], "not utf-8 text"),
        ("", "empty"),
        ("review,label\nok,4\n", "no column 'text'.*'review'"),
        ("text,label\nok,4\ngood, cheap,5\n", "row 3: 3 cells"),
        ('text,label\n"ok,4\nfine,3\n', "row 2.*quote"),
        ("text,label\nok,4\nfine,four\n", "row 3.*not a number"),
        ('text,label\nok,"1,234"\n', "row 2.*ambiguous"),
        ("text;label\nok;1.234\nfine;2,5\n", "row 2.*ambiguous"),
        ("text,label,label\nok,4,5\n", "2 columns named 'label'"),
    ],
)
def test_faults_are_named(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content).numbers("label")


def test_a_named_encoding(read):
    assert list(read("text,label\nCafé,4\n".encode("cp1252"), encoding="cp1252").column("text")) == ["Café"]
    assert list(read("text,label\nCafé,4\n", encoding="cp1252").column("text")) == ["CafÃ©"]
    with pytest.raises(InputError, match="base64 is not a known text encoding"):
        read("text,label\nok,4\n", encoding="base64")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_chunk_may_end_inside_a_character_or_a_line_ending(read, monkeypatch, encoding, size):
    monkeypatch.setattr("ddbias_llm.data.tables.text.CHUNK_BYTES", size)
    table = read('text,label\r\n"é\r\n👩\u2028",4\r\n\r\nb,2\rc,3'.encode(encoding))
    assert table.column("text").to_dict() == {2: "é\r\n👩\u2028", 4: "b", 5: "c"}


TEXTS = st.text(
    st.sampled_from("0a,;|\"'\n\r\t =é_x\\{[\ufeff\x1a\x0b\u2028👩") | st.characters(codec="utf-8"), max_size=8
)
NUMBERS = st.none() | st.floats(-1e12, 1e12).map(lambda number: float(f"{number:.15g}"))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "jsonl", "jsonl.zst", "parquet", "xlsx", "dataset"])
@given(rows=st.lists(st.tuples(TEXTS, st.integers(-(2**70), 2**70), NUMBERS), min_size=1, max_size=5))
def test_cells_come_out_as_they_went_in(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.mktemp("table") / f"out.{suffix}"
    write_table(pd.DataFrame(rows, columns=["text", "id", "label"], dtype=object), path)
    table = read_table(path, ["text"])
    texts, ids, labels = zip(*rows, strict=True)
    assert (tuple(table.column("text")), tuple(map(int, table.column("id")))) == (texts, ids)
    np.testing.assert_allclose(table.numbers("label"), np.array(labels, float), rtol=1e-15, atol=1e-300)


def test_a_failed_write_leaves_the_earlier_output(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "out.csv") as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


AWKWARD = ["=1+1", "NA", "null", "a\r\nb", "tab\there", "\x0b_x0041_", "Café 👩", "#N/A"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".dataset"])
def test_every_format_keeps_its_cells(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    for _ in range(2):  # the second replaces the first
        write_table(pd.DataFrame({"id": "001806", "text": AWKWARD, "label": [0.125, None, *range(6)]}), path)
    table = read_table(path, ["text", "label"])
    assert list(table.column("text")) == AWKWARD
    assert set(table.column("id")) == {"001806"}
    assert list(table.numbers("label").fillna(-1)) == [0.125, -1, *range(6)]
    assert list(tmp_path.iterdir()) == [path]


def test_a_formula_stays_text_in_a_workbook_and_in_csv(tmp_path):
    for name in ("out.xlsx", "out.csv"):
        write_table(pd.DataFrame({"=head": ["=1+1"]}), tmp_path / name)
    assert [cell.data_type for (cell,) in openpyxl.load_workbook(tmp_path / "out.xlsx").active] == ["s", "s"]
    assert (tmp_path / "out.csv").read_text() == "'=head\n'=1+1\n"


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_no_text_is_written_as_a_formula_and_each_comes_back(tmp_path, name, delimiter):
    texts = ["".join(signs) for count in range(5) for signs in itertools.product("'=+-@\t\ra ", repeat=count)]
    write_table(pd.DataFrame({"-text": texts, "'=n": 1}), tmp_path / name)
    with (tmp_path / name).open(newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@\t\r"))]
    assert list(read_table(tmp_path / name, ["-text", "'=n"]).column("-text")) == texts


def test_numbers_with_a_sign_stay_numbers_and_no_delimiter_starts_a_formula(tmp_path):
    cells = [-1.5, -2, -np.inf, "-1.5", "+3", "-1e-5", "-1+1", "a;=1"]
    write_table(pd.DataFrame({"n": cells}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["n", *map(str, cells[:6]), "'-1+1", '"a;=1"']


def test_other_programs_apostrophes_and_formulas_are_read_as_they_stand(read):
    texts = ["'Tis good", "'=' assigns", "'--force' is a flag", "'-1.5", "''", "=1+1", "- a list"]
    assert list(read(pd.DataFrame({"text": texts, "label": 1}).to_csv()).column("text")) == texts


@pytest.mark.parametrize("saved", ["'- a list", '"\'- a list"', "- a list"])
def test_a_spreadsheet_may_keep_the_apostrophe_or_drop_it(read, saved):
    assert list(read(f"\ufefftext;label\r\n{saved};4\r\n").column("text")) == ["- a list"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_lookalikes_stay_apart_and_a_choice_is_not_missing(tmp_path, suffix):
    texts, labels = ["1,000", "1", "3.10", "3.1", "007", "7"], ["n/a", "NA", "null", "1", "", "0"]
    write_table(pd.DataFrame({"text": texts, "label": labels, "other": "None"}), tmp_path / f"out{suffix}")
    table = read_table(tmp_path / f"out{suffix}", ["text"])
    assert [list(table.column(name)) for name in table.cells] == [texts, labels, ["None"] * 6]
    assert list(table.answers("label")[table.filled("label")]) == [1, 0]
    choices = ["N/A", "null", "0", "1"]
    assert list(table.answers("label", choices=choices)[table.filled("label", choices)]) == ["n/a", "null", "1", "0"]


def test_a_workbook_as_people_keep_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["My reviews"], [], [None, "id", "Text", " label "], [None, 1806, "Fine.", "4,5"], [], [None, 2, 7, 3]):
        sheet.append(row)
    sheet["B4"].number_format = "000000"
    book.save(tmp_path / "in.xlsx")
    table = read_table(tmp_path / "in.xlsx", ["text", "label"])
    assert (list(table.column("id")), list(table.column("text"))) == (["001806", "2"], ["Fine.", "7"])
    assert table.numbers("label").to_dict() == {4: 4.5, 6: 3}


def test_json_keeps_its_types_through_parquet(tmp_path):
    lines = '{"id": 9007199254740993, "text": "a", "tags": ["x"]}\n{"id": null, "text": "b", "tags": []}\n'
    (tmp_path / "in.jsonl").write_text(lines)
    write_table(read_table(tmp_path / "in.jsonl", ["text"]).cells, tmp_path / "between.parquet")
    write_table(read_table(tmp_path / "between.parquet", ["text"]).cells, tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == lines


@pytest.mark.parametrize("content", [b"text,label\nok,4\n", b'{"text": "ok", "label": 4}\n'])
def test_standard_input(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert list(read_table(Path("-"), ["text", "label"]).numbers("label")) == [4]


def test_datasets_by_name_and_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("reviews").mkdir()  # load_dataset takes a folder in the Hub's layout for a name
    for split in ("train", "test"):
        Path(f"reviews/{split}.jsonl").write_text(f'{{"text": "{split}"}}')
    assert list(read_table(Path("hf:reviews:test"), ["text"]).column("text")) == ["test"]
    with pytest.raises(InputError, match="name one, as in hf:reviews:train"):
        read_table(Path("hf:reviews"), ["text"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.xlsx", "not a whole"), ("a.parquet", "not a whole"), ("a.jsonl", "row 1"), ("a.xls", ".xlsx")],
)
def test_a_file_that_is_not_what_its_name_says(tmp_path, name, cause):
    (tmp_path / name).write_text("text,label\nok,4\n")
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / name, ["text"])


def test_a_text_too_long_for_a_workbook_is_refused_and_not_cut(tmp_path):
    with pytest.raises(InputError, match="32,767"):
        write_table(pd.DataFrame({"text": ["a" * 40_000]}), tmp_path / "out.xlsx")
