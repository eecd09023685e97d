"""Files as people have them give the clean file's result, or one message that names the cause."""

import bz2
import errno
import gzip
import io
import json
import lzma
import os
import shlex
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from ddbias_llm.data.tables import arrow, read_table, write_table

CLEAN = pd.DataFrame(
    {
        "text": [f"Café visit {'well ' * n}" for n in range(20)],
        "label": [1, 2, 3, 4, 5] * 4,
        "judge": [2, 2, 3, 5, 5] * 4,
    }
)
ROWS = pd.DataFrame({"text": ["Good soup", "Cold fish"], "judge": [4, 2]})
CSV = ROWS.to_csv(index=False).encode()


def as_bytes(write):
    write(file := io.BytesIO())
    return file.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"page {number}", number)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def predict(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CLEAN.to_csv("clean.csv", index=False)

    def run(name="in.csv", content=CSV, flags="", clean="--clean clean.csv --scale 1 5"):
        if name == "-":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        elif content is not None:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        scores = "" if "--score-column" in flags else "--score-column judge"
        status, out, err = ddbias("predict", "--input", name, *shlex.split(f"{clean} {scores} {flags}"))
        assert (status == 2) == (err.count("Error: ") == 1) and "Traceback" not in err
        return SimpleNamespace(status=status, err=err, rows=pd.read_csv(io.StringIO(out)) if out else None)

    return run


SAME = {
    "columns.json": ROWS.to_json(),
    "indented.json": ROWS.to_json(indent=2),
    "lists.json": json.dumps(ROWS.to_dict("list")),
    "records.json": ROWS.to_json(orient="records", indent=1),
    "-": ROWS.to_json(orient="records").encode(),
    "joined.jsonl": '{"text": "Good soup", "judge": 4}\n\ufeff{"text": "Cold fish", "judge": 2}\n',
    "a.csv.gz": gzip.compress(CSV),
    "a.csv.bz2": bz2.compress(CSV),
    "a.jsonl.xz": lzma.compress(ROWS.to_json(orient="records", lines=True).encode()),
    "a.pq": ROWS.to_parquet(),
    "binary.parquet": ROWS.assign(text=ROWS["text"].str.encode("utf-8")).to_parquet(),
    "spaced.csv": '"text", "judge"\n"Good soup", "4"\n"Cold fish", "2"\n',
    "spaced once.csv": 'judge, text\n4, "Good soup"\n2, Cold fish\n',
    "cat.csv": "text,judge\nGood soup,4\n\ufefftext,judge\nCold fish,2\n",
    "padded.csv": CSV + bytes(100),
    "ended.csv": CSV.strip() + b"\x1a",
    "index.csv": ",text,judge,kind\n0,Good soup,4,judge\n1,Cold fish,2,text\n",
    "half an emoji.jsonl": '{"text": "Good soup", "judge": "Score: 4 \\ud83d"}\n{"text": "Cold fish", "judge": 2}',
    "full width.csv": "text,judge\nGood soup,\uff14\nCold fish,2\n",
    "fractions.csv": "text,judge\nGood soup,4/5\nCold fish,2/5\n",
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_as_from_a_plain_file(predict, name):
    shown = ["text", "first_pass", "prediction"]
    pd.testing.assert_frame_equal(predict(name, SAME[name]).rows[shown], predict().rows[shown])


def sheet_with(old, new, part="xl/worksheets/sheet1.xml"):
    whole, damaged = (
        zipfile.ZipFile(io.BytesIO(as_bytes(workbook([ROWS.columns.tolist(), ["a", 4]]).save))),
        io.BytesIO(),
    )
    assert old in whole.read(part)
    with zipfile.ZipFile(damaged, "w") as file:
        for name in whole.namelist():
            file.writestr(name, whole.read(name).replace(old, new) if name == part else whole.read(name))
    return damaged.getvalue()


REFUSED = {
    **{f"{orient}.json": (ROWS.to_json(orient=orient), "orient='records'") for orient in ("split", "table", "index")},
    "wrapped.json": ('{"data": [{"text": "Good", "judge": 4}]}', "keys ['data']"),
    "uneven.json": ('{"text": ["a", "b"], "judge": [4]}', "layout"),
    "-": (ROWS.to_parquet(), "is a Parquet file"),
    "book.csv": (as_bytes(ROWS.to_excel), "is a workbook"),
    "packed.csv": (gzip.compress(CSV), "packed with gzip"),
    "cut.csv.gz": (gzip.compress(CSV)[:-12], "cut short"),
    "plain.csv.xz": (CSV, "cut short or damaged"),
    "a.parquet.gz": (b"", ".parquet.gz file"),
    "reordered.csv": ("text,judge\nGood,4\njudge,text\n2,Cold\n", "row 3: the header is repeated"),
    "sorted.csv": ("Good,4,\ntext,judge,notes\nWarm,2,\n", "header in row 2, below what looks like data"),
    "sorted.xlsx": (as_bytes(workbook([["Good", 4], ["text", "judge"], ["Warm", 2]]).save), "looks like data"),
    "tabs.tsv": ('judge\ttext\n4\t"def f():\n\treturn 1"\n', "row 2: a quote may open a text"),
    "two sheets.xlsx": (as_bytes(workbook(*[[["text", "judge"], ["Good", 4]]] * 2).save), "['page 0', 'page 1']"),
    "formula.xlsx": (as_bytes(workbook([["text", "judge"], ["Good", "=1+1"]]).save), "row 2: judge is a formula"),
    "picture.parquet": (ROWS.assign(text=b"\xff\xd8").to_parquet(), "'text' holds bytes"),
    "far.parquet": (
        ROWS.assign(day=pd.array([3000000] * 2, "int32[pyarrow]").astype("date32[pyarrow]")).to_parquet(
            store_schema=False
        ),
        "'day'",
    ),
    "cut.xlsx": (sheet_with(b"</sheetData>", b"<row"), "not a whole"),
    "nan.xlsx": (sheet_with(b"<v>4</v>", b"<v>NaN</v>"), "not a whole"),
    "fill.xlsx": (sheet_with(b'<fills count="2">', b"<fills><fill/>", "xl/styles.xml"), "not a whole"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(predict, name):
    result = predict(name, REFUSED[name][0])
    assert result.status == 2 and REFUSED[name][1] in result.err


@pytest.mark.parametrize(
    "texts",
    [['"Best soup', "Cold", 'Pizza was 12"', "Ok"], ['"Best soup in town', "Ok"], ['"Fresh" fish was not', "Ok"]],
)
def test_quotes_in_a_tsv_without_quoting_are_text(predict, texts):
    assert list(predict("a.tsv", "text\tjudge\n" + "".join(f"{text}\t3\n" for text in texts)).rows["text"]) == texts


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    def read(content):
        (tmp_path / "a.csv").write_text(content)
        return list(read_table(tmp_path / "a.csv", ["text"]).column("text"))

    assert read(",text,kind\n0,Good soup,audio\n1,Cold fish,text\n2,Nice,audio\n") == ["Good soup", "Cold fish", "Nice"]
    assert read("text\nGood\nThey use email; text; phone\ntext\n") == ["Good", "They use email; text; phone", "text"]
    with pytest.raises(ValueError, match=r"only in row 3.*'review'"):
        read("review,kind\nGood soup,audio\nCold fish,text\nNice,audio\n")
    with pytest.raises(ValueError, match=r"only in row 2.*'review'"):
        read("review,kind,n\nGood soup,text,1\nNice,audio,2\n")
    assert read("Exported,2026\nid,text\n1,Nice\n") == ["Nice"]
    assert read("My reviews\n\ntext\nNice\n") == ["Nice"]


def test_nested_fields_and_folders_of_parts(predict):
    nested = '{"r": {"text": "Good soup"}, "s": {"judge": 4}}'
    Path("nested.jsonl").write_text(
        "\n".join(json.dumps({"r": {"text": t}, "label": y, "s": {"judge": s}}) for t, y, s in CLEAN.to_numpy())
    )
    flags, clean = "--text-column r.text --score-column s.judge", "--clean nested.jsonl --scale 1 5"
    from_nested = predict("a.jsonl", nested, flags, clean).rows["prediction"][0]
    assert from_nested == pytest.approx(predict().rows["prediction"][0], rel=1e-12)
    assert "no column 's.judge'" in predict("a.jsonl", nested.replace("judge", "grade"), flags, clean).err
    Path("a.parquet").mkdir()
    Path("a.parquet/_SUCCESS").touch()
    for part in (1, 0):
        ROWS[part : part + 1].to_parquet(f"a.parquet/part-{part}.parquet", index=False)
    pd.testing.assert_frame_equal(predict("a.parquet", None).rows, predict().rows)
    ROWS.assign(more=1).to_parquet("a.parquet/part-2.parquet")
    assert "differ in their columns" in predict("a.parquet", None).err


def test_each_file_has_its_own_encoding(predict):
    line, expected = "text,judge\nCafé crème,4\n", predict(content="text,judge\nCafé crème,4\n").rows
    CLEAN.to_csv("clean.csv", index=False, encoding="cp1252")
    for flags in ("--clean-encoding cp1252", "--encoding cp1252 --input-encoding utf-8"):
        result = predict(content=line, flags=flags)
        assert result.rows.equals(expected) and "encoding" not in result.err
    for content in ("\ufeff" + line, line.encode("cp1252")):
        assert predict(content=content, flags="--encoding cp1252").rows.equals(expected)
    older = predict("a.jsonl", '{"text": "Café crème", "judge": 4}'.encode("cp1252"), "--encoding cp1252")
    assert older.rows.equals(expected) and "UTF-8" not in older.err


@pytest.mark.parametrize("named", ["utf-16", "utf-16-le", "shift_jis", "iso2022_jp", "gbk"])
@pytest.mark.parametrize("text", ["料理", "Soup"])
def test_a_byte_order_mark_overrules_the_named_encoding(tmp_path, named, text):
    for encoding in (named, "utf-16", "utf-8-sig"):
        (tmp_path / "a.csv").write_text(f"text\n{text}\n", encoding)
        assert list(read_table(tmp_path / "a.csv", ["text"], named).column("text")) == [text]


@pytest.mark.parametrize(
    ("top", "spell"),
    [
        (1, lambda n: "TRUE" if n else "FALSE"),
        (1, lambda n: "PASS" if n else "FAIL"),
        (1, bool),
        (100, "{}%".format),
        (5000, "${:,}".format),
    ],
)
def test_labels_with_units(predict, top, spell):
    labels = (CLEAN["label"] > 2) * 1 if top == 1 else CLEAN["label"] * top // 5
    results = []
    for column in (labels, labels.map(spell)):
        CLEAN.assign(label=column).to_parquet("clean.parquet")
        results.append(predict(clean=f"--clean clean.parquet --scale 1 5 --label-range 0 {top}").rows)
    pd.testing.assert_frame_equal(*results)


@pytest.mark.parametrize("top", [1, 100])
def test_a_workbook_s_percentages_are_read_as_they_are_shown(predict, top):
    book = workbook([list(CLEAN), *CLEAN.assign(label=CLEAN["label"] / 5).to_numpy().tolist()])
    for cell in book.worksheets[0]["B"]:
        cell.number_format = "0%"
    book.save("clean.xlsx")
    CLEAN.assign(label=CLEAN["label"] * top / 5).to_csv("clean.csv")
    shown, plain = (
        predict(clean=f"--clean clean.{kind} --scale 1 5 --label-range 0 {top}") for kind in ("xlsx", "csv")
    )
    pd.testing.assert_frame_equal(shown.rows, plain.rows)


@pytest.mark.parametrize(
    ("labels", "refused"),
    [
        ("1.200 2.500 950 3.100 800", True),
        ("3.125 4.5 1 2 500", False),
        ("3.667 4 1 2.333 5", False),
        ("33.333 66.667 100 0 50", False),
        ("3.125 4.500 1.000 2.250 5.000", False),
    ],
)
def test_a_point_that_may_mark_thousands(predict, labels, refused):
    CLEAN.assign(label=labels.split() * 4).to_csv("clean.csv")
    result = predict(flags="--label-range 0 5000")
    assert ("thousands" in result.err, result.status) == (refused, 2 * refused)


def test_a_summary_row_is_no_example(predict):
    expected = predict().rows
    Path("clean.csv").write_text(CLEAN.to_csv(index=False) + "Total,60,68\nAverage,3.1,3.9\n", "utf-8")
    result = predict()
    assert result.rows.equals(expected) and "rows 22, 23: a summary" in result.err
    assert "row 4: what looks like a summary" in predict(content=CSV + b"Average,3\n").err


def test_a_last_review_that_says_average_is_not_dropped(predict):
    Path("clean.csv").write_text(CLEAN.to_csv(index=False) + "Average,3,3\n", "utf-8")
    result = predict()
    assert result.status == 2 and "row 22: 'average' may be a summary" in result.err


@pytest.mark.parametrize("score", ["", "N/A", "85", "-1"])
def test_a_row_without_a_score_on_the_scale_stays_empty(predict, score):
    result = predict(content=f"text,judge\nGood,4\nCold,{score}\n")
    assert list(result.rows["prediction"].isna()) == [False, True] and "row 3" in result.err
    if score[-1:].isdigit():
        assert score in result.err and "1 to 5" in result.err


def test_a_workbook_s_errors_are_counted_and_its_other_formulas_kept(predict):
    rows = [["text", "judge", "more"], ["Good", 4, "=1+1"], ["#NAME?", 3, 2]]
    book = workbook(rows[:1], rows, rows)
    book["page 2"].sheet_state = "hidden"
    result = predict("a.xlsx", as_bytes(book.save))
    assert list(result.rows["prediction"].isna()) == [False, True] and "row 3: an error such as #NAME?" in result.err
    table = read_table(Path("a.xlsx"), ["judge"])
    assert list(table.column("more")) == ["=1+1", "2"]
    with pytest.raises(ValueError, match="row 2: more is a formula that was never computed"):
        table.answers("more")


def test_formulas_in_csv(predict):
    content = "text,judge,change\n=1+1,4,-2\n@SUM(A1),4,+3\n+1+1,4,-.5\nFine,4,0\n"
    escaped = predict(content=content)
    assert list(escaped.rows["text"]) == ["'=1+1", "'@SUM(A1)", "'+1+1", "Fine"] and "formula" not in escaped.err
    assert list(escaped.rows["change"]) == [-2, 3, -0.5, 0]
    assert predict(content=content, flags="--escape-formulas").rows.equals(escaped.rows)
    raw = predict(content=content, flags="--no-escape-formulas")
    assert list(raw.rows["text"]) == ["=1+1", "@SUM(A1)", "+1+1", "Fine"]


@pytest.mark.parametrize("name", ["o.csv.gz", "o.csv.bz2", "o.tsv.zst", "o.jsonl.xz", "o.pq", "o.dataset"])
@pytest.mark.parametrize("content", [CSV, b"text,judge\n"])
def test_an_output_is_in_the_format_of_its_name(predict, name, content):
    assert predict(content=content, flags=f"--output {name}").status == 0
    assert Path(name).is_dir() or not Path(name).read_bytes().startswith((b"text", b"{"))
    if content == CSV or "json" not in name:
        assert len(read_table(Path(name), ["text", "prediction"]).cells) == content.count(b"\n") - 1


@pytest.mark.parametrize("name", ["o.feather", "o.html", "o.xslx", "o.parqet", "o.xlsx.gz", "o.zip"])
def test_other_formats_are_refused(predict, name):
    assert "Cannot write" in predict(flags=f"--output {name}").err and not list(Path().glob("o.*"))


TYPED = {
    "money": pa.array([Decimal("12345678901234567.89"), None], pa.decimal128(20, 2)),
    "size": pa.DictionaryArray.from_arrays([1, 0], ["small", "large"], ordered=True),
    "small": pa.array([1, 2], pa.int8()),
    "ratio": pa.array([np.inf, np.nan], pa.float32()),
    "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
    "when": pa.array([1_700_000_000_123_456_789, 0], pa.timestamp("ns")),
    "huge": pa.array([2**64 - 1, 0], pa.uint64()),
    "nothing": pa.array([None, None], pa.int64()),
    "raw": pa.array([b"a", b"\xff"]),
    "id": pa.array([uuid.UUID(int=5).bytes] * 2, pa.uuid()),
}


def test_typed_columns_in_each_output(predict, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 3)
    monkeypatch.setattr("ddbias_llm.runtime.jobs.CHUNK_ROWS", 2)
    parquet.write_table(pa.concat_tables([pa.table(ROWS.to_dict("list") | TYPED)] * 4), "in.parquet")
    for kind in ("parquet", "xlsx", "jsonl"):
        assert predict("in.parquet", None, f"--output o.{kind}").status == 0
    before, after = (parquet.read_table(name, columns=list(TYPED)) for name in ("in.parquet", "o.parquet"))
    assert before.schema == after.schema and repr(before.to_pylist()) == repr(after.to_pylist())
    assert after["size"].chunks[0].dictionary.to_pylist() == ["small", "large"]
    for name in ("o.xlsx", "o.jsonl"):
        cells = read_table(Path(name), ["text"]).cells
        assert list(cells.iloc[0][["money", "ratio", "id"]]) == ["12345678901234567.89", "inf", str(uuid.UUID(int=5))]
        assert list(cells["raw"][:2]) == ["a", "base64:/w=="]


@pytest.mark.parametrize(("kind", "meta"), [("xlsx", "{}"), ("parquet", "{}"), ("jsonl", {})])
def test_half_an_emoji_and_an_empty_object(predict, kind, meta):
    assert predict("a.jsonl", r'{"text": "a\ud83d", "judge": 4, "meta": {}}', f"--output o.{kind}").status == 0
    table = read_table(Path(f"o.{kind}"), ["text"])
    assert (list(table.column("text")), list(table.cells["meta"])) == (["a?"], [meta])


def test_an_output_keeps_its_mode_and_a_read_only_one_stays(predict, monkeypatch):
    (output := Path("o.csv")).touch(0o600)
    assert predict(flags="--output o.csv").status == 0 and output.stat().st_mode & 0o777 == 0o600
    output.chmod(0o444)
    assert "o.csv is not writable" in predict(flags="--output o.csv").err
    monkeypatch.setattr(os, "access", lambda _, mode: not mode & os.W_OK)  # a folder's mode does not stop root
    assert "new.xlsx is not writable" in predict(flags="--output new.xlsx").err


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "jsonl", "xlsx", "parquet"])
def test_a_full_disk_names_the_output_and_leaves_the_earlier_one(tmp_path, monkeypatch, kind):
    (output := tmp_path / f"o.{kind}").write_text("earlier")
    monkeypatch.setattr(Path, "open", lambda _, mode: open("/dev/full", mode))  # noqa: PTH123, SIM115
    with pytest.raises(OSError) as fault:
        write_table(CLEAN, output)
    monkeypatch.undo()
    assert (fault.value.errno, fault.value.filename) == (errno.ENOSPC, str(output))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_saved_fit_is_an_input_and_a_report_may_go_to_standard_output(predict, ddbias):
    assert ddbias(*shlex.split("fit --clean clean.csv --score-column judge --scale 1 5 --save fit"))[0] == 0
    assert "a part of the input fit" in predict(flags="--output fit/pipeline.json", clean="--fitted fit").err
    status, out, _ = ddbias("evaluate", "--fitted", "fit", "--report", "-")
    assert status == 0 and out.lower().startswith("<!doctype html>") and not Path("-").exists()


@pytest.mark.parametrize("spelled", ["{:,}", "${}", "{} kg", "1 {}", "1\N{NO-BREAK SPACE}{}"])
def test_an_amount_with_a_unit_or_in_groups_is_refused(predict, spelled):
    prices = [spelled.format(1100.5 + row if "," in spelled else 100.5 + row) for row in range(len(CLEAN))]
    CLEAN.assign(price=prices).to_csv("clean.csv", index=False)
    run = predict(content=ROWS.assign(price=prices[:2]).to_csv(index=False), flags="--covariate price")
    assert run.status == 2
    assert f"row 2: price is {prices[0]!r}" in run.err and "without a unit or a thousands separator" in run.err


def test_a_few_words_do_not_turn_numbers_into_categories(tmp_path):
    pd.DataFrame({"price": [*range(12), "#DIV/0!", "about 5", "?"]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="row 14: price is '#DIV/0!'"):
        read_table(tmp_path / "a.csv", ["price"]).values(["price"])


def test_sizes_that_recur_and_versions_are_categories(tmp_path):
    columns = {"size": ["8 oz", "12 oz"] * 10, "version": [f"1.{minor}.2 rc" for minor in range(20)]}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv")
    assert read_table(tmp_path / "a.csv", ["size"]).values(list(columns)).to_dict("list") == columns
