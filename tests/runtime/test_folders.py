"""Folders and globs as input, and a folder as the output of `ddbias predict`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pyarrow import parquet

from ddbias_llm.data.tables import arrow, read_table, write_table
from ddbias_llm.errors import InputError
from ddbias_llm.runtime import sharded
from ddbias_llm.runtime.cluster import Needs, plan
from tests.allowed_warnings import allowing
from tests.runtime.test_batches import fit_of_classes, sheet

pytestmark = allowing("narrow labels", "far text")
PREDICT = ["predict", "--fitted", "fit", "--score-column", "judge", "--covariate", "price"]
STORED = Path(__file__).parents[1] / "fixtures" / "folder-1"
ROWS, _ = sheet(23)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sharded, "LIGHT_ROWS", 5)
    monkeypatch.setattr(arrow, "BATCH_ROWS", 3)
    Path("in").mkdir()
    shutil.copytree(STORED / "fit", "fit")


def write_input(suffix, rows=ROWS):
    for name, part in {"a": rows[:12], "b": rows[12:]}.items():
        write_table(part, Path(f"in/{name}{suffix}"))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl.gz", ".parquet", ".xlsx"])
def test_a_folder_gets_what_one_file_would_and_a_rerun_writes_only_what_is_missing(ddbias, suffix):
    write_input(suffix)
    assert ddbias(*PREDICT, "--input", f"in/*{suffix}", "--output", f"whole{suffix}")[0] == 0
    assert ddbias(*PREDICT, "--input", "in", "--output", "out")[0] == 0
    files = sorted(Path("out").glob("part-*"))
    assert len(files) == 6
    files[1].unlink()
    files[5].rename(f"out/.123.{files[5].name}")
    kept = files[0].stat().st_mtime_ns
    status, _, said = ddbias(*PREDICT, "--input", "in", "--output", "out")
    assert status == 0 and "Resuming after 17 of 23 rows" in said and files[0].stat().st_mtime_ns == kept
    assert sorted(contents("out")) == [sharded.RECORD, *(file.name for file in files)]
    whole, parts = (
        read_table(Path(name), ["id"]).values(["id", "price", "prediction", "upper"]).reset_index(drop=True)
        for name in (f"whole{suffix}", "out")
    )
    pd.testing.assert_frame_equal(parts, whole, rtol=1e-9)
    assert parts["id"].tolist() == ROWS["id"].tolist()


def test_a_stored_folder_is_finished_and_one_of_another_run_is_refused(ddbias, monkeypatch):
    monkeypatch.setattr(sharded, "LIGHT_ROWS", 100)  # The folder's own record decides.
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    command, before = [*PREDICT, "--input", "in", "--output", "out"], contents("out")
    with pytest.raises(InputError, match="has not finished"):
        read_table(Path("out"), ["id"])
    fit_of_classes("other")
    for changed, words in [
        ([*command, "--level", "0.8"], "another fit or other options"),
        ([*command, "--explain"], "another fit or other options"),
        (["other" if word == "fit" else word for word in command], "another fit or other options"),
        (["in/a*" if word == "in" else word for word in command], "another input"),
    ]:
        assert words in ddbias(*changed)[2]
    original = Path("in/b.csv").read_text()
    Path("in/b.csv").write_text(original.replace("soup", "stew"))
    assert "another input" in ddbias(*command)[2] and contents("out") == before
    Path("in/b.csv").write_text(original)
    assert "Resuming after 10 of 23 rows" in ddbias(*command)[2]
    assert read_table(Path("out"), ["id"]).numbers("id").tolist() == list(range(23))


def test_a_shard_that_kills_each_worker_ends_the_run_and_the_next_run_tries_again(ddbias, monkeypatch):
    write_input(".csv")
    predict, command = sharded.FolderJob._predict_shard, [*PREDICT, "--input", "in", "--output", "out"]

    def with_deaths_on_the_next(job, shard):
        Path("out/.0.part-0000001.csv.tries").write_text("." * sharded.MAX_TRIES)
        return predict(job, shard)

    with monkeypatch.context() as patch:
        patch.setattr(sharded.FolderJob, "_predict_shard", with_deaths_on_the_next)
        assert "4 workers died on the 5 rows" in ddbias(*command)[2]
    Path("out/.0.part-0000001.csv.tries").write_text("." * sharded.MAX_TRIES)
    assert "Resuming after 5 of 23 rows" in ddbias(*command)[2]
    assert len(contents("out")) == 6 + 1


def test_bad_rows_are_named_and_all_parquet_files_have_one_schema_and_their_folders(ddbias):
    fit_of_classes("classes")
    rows = ROWS.astype({"price": str, "id": "int16"})
    rows.loc[:4, "price"] = "dear"
    for year, part in {2025: rows[:12], 2026: rows[12:]}.items():
        Path(f"in/year={year}").mkdir()
        part.to_parquet(f"in/year={year}/a.parquet", index=False)
    command = ["classes" if word == "fit" else word for word in PREDICT]
    assert "in/**/*.parquet" in ddbias(*command, "--input", "in", "--output", "out")[2]
    status, _, said = ddbias(*command, "--input", "in/**/*.parquet", "--output", "out")
    assert status == 0 and "rows 1 of year=2025/a.parquet, 2 of" in said and "'dear'" in said
    assert len({parquet.read_schema(file) for file in Path("out").rglob("*.parquet")}) == 1
    results = pd.read_parquet("out")
    assert results["prediction"].isna().tolist() == [True] * 5 + [False] * 18
    assert results["id"].dtype == "int16" and results["year"].tolist() == [2025] * 12 + [2026] * 11


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--input in --output in", "also an input"),
        ("--input in --output in/out", "a part of the input"),
        ("--input in --output in/c.csv", "a part of the input"),
        ("--input in/* --output in/a.csv", "also an input"),
        ("--input in/*.csv --output in/c.csv", "a part of the input"),
        ("--input in/**/*.csv --output in/out", "a part of the input"),
        ("--input in --output fit", "also an input"),
        ("--input in --output .", "holds other files"),
        ("--input in/*.tsv --output out", "No file matches"),
        ("--input in --output out.csv --ray local", "writes a folder"),
        ("--input in --output out --ray ray://127.0.0.1:1", "ray job submit"),
        ("--input in --output out --ray-cpus 2", "goes with --ray"),
        ("--input in --output out --context-column text", "context"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_file(ddbias, flags, words):
    write_input(".csv")
    before = sorted(filter(Path.is_file, Path().rglob("*")))
    status, _, said = ddbias(*PREDICT, *flags.split())
    assert status == 2 and words in said
    assert sorted(filter(Path.is_file, Path().rglob("*"))) == before


def test_the_files_of_a_folder_are_one_table():
    Path("in/a.csv").write_text("text,label\nOne,1\nTwo,3\nAverage,2\n")
    Path("in/b[1].jsonl").write_text('{"label": 4, "text": "Three"}\n')
    for other in ("_SUCCESS", "_meta.json", ".hidden.csv", "~$a.xlsx", "README.md"):
        Path("in", other).write_text("x")
    with pytest.warns(UserWarning, match="row 4 of a.csv: a summary"):
        labels = read_table(Path("in"), ["text"]).numbers("label")
    assert labels.to_dict() == {"2 of a.csv": 1, "3 of a.csv": 3, "1 of b[1].jsonl": 4}
    assert len(read_table(Path("in/b[1].jsonl"), ["text"]).cells) == 1
    Path("in/c.csv").write_text("text,stars\nFour,1\n")
    with pytest.raises(InputError, match=r"differ in their columns.*c\.csv"):
        read_table(Path("in"), ["text"])


def test_fit_and_audit_take_a_folder_or_a_glob(ddbias):
    rows, labels = sheet(40)
    write_input(".csv", rows.assign(label=labels))
    scale = ["--scale", "1", "5", "--score-column", "judge"]
    assert ddbias("fit", "--clean", "in", *scale, "--save", "new")[0] == 0
    listed, *others = (
        json.loads(ddbias("audit", *files, *scale, "--json")[1])
        for files in (["in/a.csv", "in/b.csv"], ["in"], ["in/*.csv"])
    )
    assert others == [listed, listed]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('input = "in"\nray = "127.0.0.1:1"', "would send your fit"),
        ('input = "in"\nray = "auto"', "would send your fit"),
        ('input = "linked"', "leads out of its folder"),
        ('input = "link*/*.csv"', "leads out of its folder"),
    ],
)
def test_a_file_of_settings_that_was_only_found_reaches_no_cluster_and_no_other_folder(ddbias, setting, words):
    Path("linked").mkdir()
    Path("linked/a.csv").symlink_to(STORED / "in" / "a.csv")
    Path("ddbias.toml").write_text(setting)
    assert words in ddbias(*PREDICT, "--output", "out")[2]


def test_workers_are_planned_to_fit_the_nodes():
    nodes = [{"memory": 1}, {"CPU": 4}, {"CPU": 16, "GPU": 2}]
    assert plan(nodes, Needs(False, None, None)) == (20, {"num_cpus": 1, "num_gpus": 0})
    assert plan(nodes, Needs(True, None, None)) == (2, {"num_cpus": 1, "num_gpus": 1})
    assert plan(nodes, Needs(True, "cpu", None)) == (5, {"num_cpus": 4, "num_gpus": 0})
    for needs in (Needs(True, "cuda", None), Needs(False, None, 5)):
        with pytest.raises(InputError, match="has room for a worker"):
            plan(nodes[:2], needs)
