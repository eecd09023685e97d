import json
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyarrow import parquet

from ddbias_llm import DDbiasPipeline
from ddbias_llm.data.tables import open_table, write_parts
from ddbias_llm.runtime import jobs
from ddbias_llm.runtime.journal import Journal
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "suspect label", "empty text")

ROWS = 51


@pytest.fixture
def command(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "PART_ROWS", 8)
    monkeypatch.setattr(jobs, "CHUNK_ROWS", 16)
    tiny.DEMO[:12].to_csv("clean.csv", index=False)
    texts = ["" if index in (3, 41) else text for index, text in enumerate(tiny.TEXTS[12 : 12 + ROWS])]
    pd.DataFrame({"id": [f"{index:03}" for index in range(ROWS)], "text": texts}).to_csv("in.csv", index=False)
    prompt = ["--template", tiny.TEMPLATE, "--scale", "1", "5", "--second-pass", "solve"]
    return ["predict", "--model", str(model_folder), "--clean", "clean.csv", "--input", "in.csv", *prompt]


def test_parts_give_the_pipelines_numbers_and_each_warning_once(ddbias, command, make_pipe):
    status, _, errors = ddbias(*command, "--output", "out.csv")
    result, pipe = pd.read_csv("out.csv"), make_pipe(second_pass="solve").fit(tiny.TEXTS[:12], tiny.LABELS[:12])
    assert (status, list(result["id"])) == (0, list(range(ROWS)))
    np.testing.assert_allclose(result["prediction"], pipe.predict(result["text"]), atol=1e-4)
    assert errors.count("is empty in") == errors.count("is empty in rows 5, 43,") == 1
    assert ddbias(*command)[1] == Path("out.csv").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["clean.csv", "in.csv", "out.csv"]


def test_a_run_without_examples_names_the_window_that_shortened_its_rows(ddbias, command):
    pd.DataFrame({"text": ["very " * 99, "Fine."] * 9}).to_csv("in.csv")
    model = tiny.save(Path("short"), max_position_embeddings=64)
    errors = ddbias("predict", "--model", model, "--input", "in.csv", "--scale", 1, 5)[2]
    assert errors.count("9 rows were too long for the model's 64 tokens") == errors.count("nothing was corrected") == 1


def test_a_journal_cut_anywhere_resumes_to_the_same_bytes(ddbias, killed, command):
    ddbias(*command, "--output", "whole.csv")
    Path("out.csv").write_text("earlier output")
    killed(*command, "--output", "out.csv", parts=7)
    assert Path("out.csv").read_text() == "earlier output"
    journal = Path("out.csv.partial").read_bytes()
    header = journal.index(b"\n")  # which appears whole or not at all
    for end in [header, *np.random.default_rng(0).integers(header, len(journal), 18), len(journal)]:
        Path("out.csv.partial").write_bytes(journal[:end])
        assert ddbias(*command, "--output", "out.csv", "--resume")[0] == 0
        assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_resuming_twice_repeats_no_work_and_clears_up(ddbias, killed, command):
    killed(*command, "--output", "out.parquet", "--resume", parts=2)
    with Path("out.parquet.partial").open("a") as file:
        file.write("\n[16, [[2.5")
    killed(*command, "--output", "out.parquet", "--resume", parts=3)
    Path(".123.out.parquet").write_text("a killed run's draft")
    assert "Resuming after 40 of 51 rows" in ddbias(*command, "--output", "out.parquet", "--resume")[2]
    assert list(pd.read_parquet("out.parquet")["id"]) == [f"{index:03}" for index in range(ROWS)]
    assert sorted(path.name for path in Path().iterdir()) == ["clean.csv", "in.csv", "out.parquet"]


def test_a_run_resumes_with_the_fit_that_it_stored(ddbias, killed, command, monkeypatch):
    ddbias(*command, "--output", "whole.csv")
    killed(*command, "--output", "out.csv")
    monkeypatch.delattr(DDbiasPipeline, "fit")  # A later release might fit in any other way.
    assert "Resuming after 24 of 51 rows" in ddbias(*command, "--output", "out.csv", "--resume")[2]
    assert Path("out.csv").read_text() == Path("whole.csv").read_text()


def test_a_run_with_a_saved_fit_resumes_only_with_that_fit(ddbias, killed, command):
    fitting = ["fit", *(word for word in command[1:] if word not in ("--input", "in.csv")), "--save", "fit"]
    predicting = ["predict", "--fitted", "fit", "--input", "in.csv", "--output", "out.csv"]
    ddbias(*fitting)
    killed(*predicting)
    Path("fit").rename("moved")
    tiny.DEMO[:12].assign(label=tiny.LABELS[1:13]).to_csv("clean.csv")
    ddbias(*fitting)
    assert "Cannot resume: the fit" in ddbias(*predicting)[2]
    assert "Resuming after 24 of 51 rows" in ddbias(*changed(predicting, "--fitted", "moved"))[2]


def changed(command, flag=None, value=None):
    """The command with another value for one flag."""
    place = command.index(flag) if flag in command else len(command)
    return [*command[:place], flag, value, *command[place + 2 :]] if flag else command


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))
    return []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: edit("in.csv", "049,", "099,"), "the input"),
        (lambda: tiny.DEMO[:12].assign(label=tiny.LABELS[1:13]).to_csv("clean.csv") or [], "the fit"),
        (lambda: ["--level", "0.8"], "the fit"),
        (lambda: ["--template", "Text: {text}\nStars: "], "the fit"),
        (lambda: ["--model", tiny.save(Path("other"), seed=1)], "the fit"),
        (lambda: edit("out.csv.partial", '"format": 4', '"format": 5'), "this release did not write"),
    ],
)
def test_resume_refuses_a_change(ddbias, killed, command, change, named):
    killed(*command, "--output", "out.csv")
    extra, kept = change(), Path("out.csv.partial").read_bytes()
    status, _, errors = ddbias(*changed(command, *extra), "--output", "out.csv")
    assert status == 2 and f"Cannot resume: {named}" in errors
    assert Path("out.csv.partial").read_bytes() == kept and not Path("out.csv").exists()
    Path("out.csv.partial").unlink()
    assert ddbias(*changed(command, *extra), "--output", "out.csv")[0] == 0


def test_the_same_command_again_goes_on_where_it_stopped(ddbias, killed, command):
    killed(*command, "--output", "out.csv", parts=3)
    killed(*command, "--output", "out.csv", parts=1)
    assert "Resuming after 32 of 51 rows" in ddbias(*command, "--output", "out.csv")[2]
    assert Path("out.csv").read_text() == ddbias(*command)[1]


def test_resume_needs_an_output(ddbias, command):
    status, _, errors = ddbias(*command, "--resume")
    assert status == 2 and "--output" in errors


def test_a_fault_in_the_last_row_is_found_before_the_model_is_loaded(ddbias, command):
    with Path("in.csv").open("a") as file:
        file.write("050,one,too many\n")
    status, output, errors = ddbias(*changed(command, "--model", "no/such/model"))
    assert (status, output) == (2, "") and "row 53: 3 cells" in errors


def test_an_input_that_changes_during_the_run_is_refused(ddbias, command, monkeypatch):
    add = Journal.add
    monkeypatch.setattr(Journal, "add", lambda *given: (add(*given), edit("in.csv", "\n", "\n\n")))
    status, _, errors = ddbias(*command, "--output", "out.csv")
    assert status == 2 and "changed while" in errors and not Path("out.csv").exists()


def test_a_decimal_comma_is_known_from_another_part(ddbias, command):
    Path("in.csv").write_text("text;old\n" + "Good.;2,5\n" + "Fine.;1,250\n" * 20)
    tiny.DEMO[:12].assign(old=3).to_csv("clean.csv")
    ddbias(*command, "--score-column", "old", "--output", "out.csv")
    assert list(pd.read_csv("out.csv")["first_pass"]) == [2.5] + [1.25] * 20


def test_columns_whose_types_differ_between_parts(ddbias, command):
    early = {"text": "Good.", "grows": 1, "mixed": 1, "huge": 2**60 + 1}
    late = {"text": "Bad.", "grows": 1.5, "mixed": "a", "huge": 0.5, "late": [1]}
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [early] * 16 + [late]))
    ddbias(*changed(command, "--input", "in.jsonl"), "--output", "out.parquet")
    first, *_, last = parquet.read_table("out.parquet", columns=list(late)).to_pylist()
    assert first == early | {"mixed": "1", "huge": str(2**60 + 1), "late": None}
    assert last == late | {"huge": "0.5"}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_tables_pass_through_in_flat_memory(tmp_path, suffix):
    def peak(parts):
        source = tmp_path / f"{parts}{suffix}"
        frames = (pd.DataFrame({"text": [f"{part} {row} " * 400 for row in range(64)]}) for part in range(parts))
        write_parts(list(frames).__iter__, source)
        tracemalloc.start()
        with open_table(source, ["text"]) as file:
            write_parts(lambda: (part.cells for part in file.parts(64)), tmp_path / f"copy{suffix}")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(120) < 1.5 * peak(40)


@pytest.mark.slow
def test_two_processes_finish_one_processs_run(ddbias, killed, command):
    ddbias(*command, "--output", "one.csv")
    killed(*command, "--output", "two.csv", parts=1)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port} -m ddbias_llm"
    accelerate = [Path(sys.executable).with_name("accelerate"), "launch", *launch.split()]
    done = subprocess.run([*accelerate, *command, "--output", "two.csv", "--resume"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("is empty in") == done.stderr.count("Resuming after 8 ") == 1
    pd.testing.assert_frame_equal(pd.read_csv("two.csv"), pd.read_csv("one.csv"), atol=1e-4)
