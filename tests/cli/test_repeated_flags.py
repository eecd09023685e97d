"""A flag that is given twice counts twice, or is refused."""

import json
from pathlib import Path

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from ddbias_llm import cli
from recipes import finetune_llama
from tests import judged

OPTIONS = ["--score-column", "judge", "--scale", 1, 5]


def commands(command, path=()):
    inner = getattr(command, "commands", {})
    return [one for name in inner for one in commands(inner[name], (*path, name))] or [(path, command)]


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (rows := judged.table(40)).to_csv("all.csv", index=False)
    return rows


@pytest.mark.parametrize("app", [cli.app, finetune_llama.app], ids=["ddbias", "recipe"])
def test_no_flag_of_any_command_drops_a_value(app):
    tried = 0
    for path, command in commands(typer.main.get_command(app)):
        for option in command.params:
            if option.param_type_name == "option" and not (option.multiple or option.is_flag):
                twice = [word for value in "12" for word in (option.opts[0], *value * option.nargs)]
                with pytest.raises(Exception, match=f"{option.opts[0]} takes one value"):
                    command.make_context(" ".join(path), twice)
                tried += 1
    assert tried > 10


def test_the_refusal_is_a_mistake_and_the_same_value_twice_is_none(ddbias, rows):
    refused = CliRunner().invoke(cli.app, ["predict", "--input=a.csv", "--input", "b.csv"])
    assert refused.exit_code == 2 and "--input takes one value" in refused.output
    assert ddbias("evaluate", "--clean", "all.csv", *OPTIONS, *OPTIONS, "--json", "--json")[0] == 0


def test_several_clean_files_count_as_one_whatever_their_form(ddbias, rows):
    rows[:15].to_csv("a.csv", index=False, sep=";", decimal=",")
    rows[15:].rename(columns=str.title).iloc[:, ::-1].to_parquet("b.parquet")
    options = [*OPTIONS, "--covariate", "price", "--group", "question", "--by", "system", "--json"]
    whole = json.loads(ddbias("evaluate", "--clean", "all.csv", *options)[1])
    parts = json.loads(ddbias("evaluate", "--clean", "a.csv", "--clean", "b.parquet", "--clean", "a.csv", *options)[1])
    assert parts["labels"] == 40
    for table in ("errors", "groups"):
        pd.testing.assert_frame_equal(pd.DataFrame(parts[table]), pd.DataFrame(whole[table]))


def test_a_bad_row_is_named_with_its_file_and_no_clean_file_is_overwritten(ddbias, rows):
    rows[:3].assign(label=[2, 9, 3]).to_csv("b.csv", index=False)
    both = ["--clean", "all.csv", "--clean", "b.csv", *OPTIONS]
    assert "row b.csv:3 is 9" in ddbias("evaluate", *both)[2]
    kept = Path("all.csv").read_text()
    assert ddbias("predict", *both, "--input", "b.csv", "--output", "all.csv")[0] == 2
    assert Path("all.csv").read_text() == kept
