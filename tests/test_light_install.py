"""The light distribution has the same package, and what it leaves out is named where it is needed."""

import subprocess
import sys
import tomllib
from pathlib import Path

from tests.scorers.served.conftest import host  # noqa: F401  a fixture

ROOT = Path(__file__).parents[1]
FULL, LIGHT = (
    tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for folder in (ROOT, ROOT / "lite")
)
# The libraries that only the full distribution brings, by the names under which they are imported.
LEFT_OUT = {
    "accelerate": "accelerate",
    "datasets": "datasets",
    "huggingface-hub": "huggingface_hub",
    "matplotlib": "matplotlib",
    "orjson": "orjson",
    "peft": "peft",
    "psutil": "psutil",
    "sentence-transformers": "sentence_transformers",
    "torch": "torch",
    "transformers": "transformers",
    "tzfpy": "tzfpy",
    "vaderSentiment": "vaderSentiment",
}
SHEET = ROOT / "tests" / "fixtures" / "audit-1" / "sheet.csv"
DEMO = ROOT / "ddbias_llm" / "data" / "demo_judge.csv"
CLEAN = ROOT / "tests" / "fixtures" / "format-3" / "clean.csv"

# This hides those libraries from the import system. Each line of its input is a command.
WITHOUT_THEM = f"""
import shlex, sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {list(LEFT_OUT.values())} else find(name, *rest)
from ddbias_llm.cli import main
for line in sys.stdin:
    sys.argv = ["ddbias", *shlex.split(line)]
    try:
        main()
    except SystemExit as stop:
        print("\\nexit status", stop.code, file=sys.stderr)
"""


def run_lightly(commands, folder):
    """Returns each command's exit status, and what it wrote to standard error."""
    lines = "\n".join(commands)
    done = subprocess.run([sys.executable, "-c", WITHOUT_THEM], input=lines, cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    results, said = [], ""
    for line in done.stderr.splitlines():
        if line.startswith("exit status"):
            results.append((int(line.split()[-1]), said))
        said = "" if line.startswith("exit status") else said + line
    assert len(results) == len(commands)
    return results


def test_the_two_distributions_differ_only_in_what_is_left_out():
    kept = [library for library in FULL["dependencies"] if library.partition(">")[0] not in LEFT_OUT]
    assert LIGHT["dependencies"] == kept
    assert (LIGHT["scripts"], LIGHT["requires-python"]) == (FULL["scripts"], FULL["requires-python"])


def test_given_scores_and_served_models_need_none_of_it(tmp_path, host):  # noqa: F811
    scored = f"--clean '{CLEAN}' --score-column judge --scale 1 5"
    commands = [
        f"import '{ROOT / 'tests/fixtures/logs/inspect-wordy.eval'}' --output imported.parquet",
        f"label '{SHEET}' --system-column system -k 5 --output todo.xlsx",
        f"audit '{SHEET}' --system-column system --scale 1 5 --report audit.html",
        f"compare '{DEMO}' --baseline Verbose --candidate Concise --scale 1 5 --markdown summary.md",
        f"fit {scored} --save fit",
        f"evaluate {scored} --report evaluation.html",
        f"predict --fitted fit --input '{CLEAN}' --score-column judge --output predicted.csv",
        f"fit --clean '{CLEAN}' --scale 1 5 --server {host.url} --model served --second-pass solve --save served",
        f"predict --fitted served --input '{CLEAN}' --output served.csv",
    ]
    results = run_lightly(commands, tmp_path)
    assert [status for status, _ in results] == [0] * len(commands), results
    assert all((tmp_path / command.split()[-1]).exists() for command in commands)


def test_anything_else_names_the_install_that_it_needs(tmp_path):
    rows = f"--clean '{CLEAN}' --input '{CLEAN}' --scale 1 5"
    commands = [
        "demo",
        f"predict {rows} --model openai-community/gpt2",
        f"predict {rows} --model '{ROOT / 'tests/fixtures/format-1/model'}'",
        f"predict {rows} --score-column judge --embedder an/encoder",
        f"select --input '{CLEAN}' --proxy system -k 5 --model an/encoder",
        "audit hf:some/rows --scale 1 5",
        "yelp build dump --output built",
        "yelp run built --task ror",
    ]
    for command, (status, said) in zip(commands, run_lightly(commands, tmp_path), strict=True):
        assert status == 2 and "light install leaves out" in said and "`pip install .`" in said, (command, said)
