import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddbias_llm.errors import InputError
from ddbias_llm.files import replacing
from ddbias_llm.tables import read_table, write_table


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


@given(st.lists(st.text(st.sampled_from('0a,;"\n\r\t =é'), max_size=8), min_size=1, max_size=5))
def test_cells_come_out_as_they_went_in(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "out.csv"
    write_table(pd.DataFrame({"id": "001806", "text": texts}), path)
    assert read_table(path, ["text"]).cells.to_numpy().tolist() == [["001806", text] for text in texts]


def test_a_failed_write_leaves_the_earlier_output(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "out.csv") as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
