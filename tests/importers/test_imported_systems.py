"""The systems, groups, texts and further columns of imported logs; see fixtures/logs/make/kinds.sh."""

import json

import pytest

from ddbias_llm import InputError
from ddbias_llm.data.tables import read_table, write_table
from ddbias_llm.importers import import_logs
from ddbias_llm.importers.inspect_ai import unpack
from ddbias_llm.labels.ids import RowId, find_rows
from tests.allowed_warnings import allowing
from tests.importers.test_importers import LOGS, rows

pytestmark = allowing("no score")

VARIANTS = [LOGS / "inspect-sums-v1.eval", LOGS / "inspect-sums-v2.eval"]


def copy_of(log, path, **header):
    """Writes an .eval log as JSON, with some fields of its header changed."""
    content = unpack(log.read_bytes())
    content["eval"] |= header
    path.write_text(json.dumps(content))
    return path


def test_arguments_that_choose_the_questions_leave_one_system():
    table = rows("inspect-sums-v1.eval", "inspect-towns.eval")
    assert set(table["system"]) == {"mock/echo"} and table["group"].nunique() == 4
    assert list(table["subject"]) == ["sums", "sums", "towns", "towns"]


def test_arguments_that_change_how_the_same_questions_are_asked_name_the_systems():
    table = rows("inspect-sums-v1.eval", "inspect-sums-brief.eval", "inspect-towns.eval")
    assert table["system"].value_counts().to_dict() == {"mock/echo (brief=False)": 4, "mock/echo (brief=True)": 2}
    assert list(table["group"][:2]) == list(table["group"][2:4]) and table["group"].nunique() == 4


@pytest.mark.parametrize("other", ["inspect-chat.eval", "inspect-towns.eval"])
def test_a_system_stays_whole_when_one_of_its_tasks_is_run_again(tmp_path, other):
    again = copy_of(VARIANTS[0], tmp_path / "again.json", task_id="another")
    with pytest.warns(UserWarning, match="mock/echo ran a task more than once"):
        table = rows(VARIANTS[0], again, other)
    assert set(table["system"]) == {"mock/echo"} and list(table["group"][:2]) == list(table["group"][2:4])


def test_a_retry_stands_for_the_run_that_it_repeats(tmp_path):
    """`eval_retry` passes the task's id on to the new log."""
    retry = copy_of(VARIANTS[0], tmp_path / "retry.json", created="2999-01-01T00:00:00+00:00")
    with pytest.warns(UserWarning, match="Left out .*inspect-sums-v1.eval, since a later log is a retry"):
        assert list(rows(retry, VARIANTS[0])["system"]) == ["mock/echo"] * 2


def test_variants_are_named_by_their_files_until_a_field_is_given():
    with pytest.warns(UserWarning, match="give --system-from metadata.prompt"):
        assert rows(*VARIANTS)["system"][0] == "mock/echo (inspect-sums-v1)"
    for field, names in [("metadata.prompt", ["v1", "v2"]), ("tags", ["old", "new"])]:
        table = import_logs(VARIANTS, system_from=[field]).rows
        assert list(table["system"].unique()) == names and list(table["group"]) == ["quiz/1", "quiz/2"] * 2
    with pytest.raises(InputError, match=r"'prompt': a result in .*v1.eval has no such field; .*'metadata.prompt'"):
        import_logs(VARIANTS, system_from=["prompt"])


def test_a_field_never_puts_two_models_under_one_name(tmp_path):
    other = copy_of(VARIANTS[0], tmp_path / "other.json", model="mock/other", task_id="another")
    table = import_logs([*VARIANTS, other], system_from=["metadata.prompt"]).rows
    assert list(table["system"].unique()) == ["mock/echo / v1", "mock/echo / v2", "mock/other / v1"]


def test_a_variable_that_names_the_system_is_kept_from_the_raters():
    table = import_logs([LOGS / "promptfoo-0.126-kinds.json"], system_from=["vars.lang"]).rows
    assert list(table["system"].unique()) == ["en", "de", "fr"] and table["context"][0] == "Not JSON"


def test_an_inspect_conversation_is_whole_and_without_the_solvers_instructions():
    (row,) = rows("inspect-chat.eval").itertuples()
    again = "Are you sure? " * 9 + "Say so."
    assert row.context == "Is it raining?"
    assert row.text.split("\n\n") == [
        "user: Is it raining?",
        "assistant: Answer 2 to: Is it raining?",
        f"user: {again}",
        f"assistant: Answer 4 to: {again}",
    ]


@pytest.mark.parametrize("name", ["promptfoo-0.126-kinds.json", "inspect-towns.eval", "deepeval-4-kinds.json"])
def test_metadata_becomes_a_column(name):
    assert list(rows(name)["customer"][:2]) == ["north", "south"]


def test_a_variable_is_also_a_column_and_a_field_is_never_taken_for_a_label():
    table = rows("promptfoo-0.126-kinds.json")
    assert (table["lang"][1], table["context"][1]) == ("de", "lang: de\nquestion: Grader down")
    table = rows("deepeval-4-kinds.json")
    assert table["label"].isna().all() and set(table["metadata.label"]) == {"faq"}


def test_the_first_releases_blind_sheet_finds_its_rows_in_its_sheet_and_in_a_new_import(tmp_path):
    write_table(rows("promptfoo-nested.json", "inspect-wordy.eval", "deepeval-terse.json"), tmp_path / "new.csv")
    todo = read_table(LOGS / "first-todo.csv", ["id"])
    ids = list(todo.column("id").map(RowId.parse))
    sheets = [read_table(path, ["text"]) for path in (LOGS / "first-sheet.csv", tmp_path / "new.csv")]
    in_first, in_new = (find_rows(sheet, ids) for sheet in sheets)
    assert [sheets[0].column("text").iloc[in_first[row_id].position] for row_id in ids] == list(todo.column("text"))
    assert in_new == in_first and all(found.certain for found in in_new.values())
