"""Every block of Python or shell commands in the manual runs as it is written, or is listed here with its reason."""

import re
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from synthetic import presets
from synthetic.training import LinearSchedule
from tests.docs import assumed
from tests.docs.pages import BLOCKS, free_names
from tests.docs.terminal import OUTPUT_FLAGS, Terminal, check_without_running, commands
from tests.scorers.served.host import Host

# Tiny models and a handful of labels draw many warnings, which other tests are about.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The commands that are not run, by their first words. Those of this project still have their arguments parsed.
NOT_RUN = {
    "pytest": "It is these tests.",
    "llama-server": "It is another tool, which tests/scorers/served starts.",
    "accelerate launch --multi_gpu": "It needs several GPUs; tests/runtime/test_job.py runs two CPU processes.",
    "pip install .[ray]": "It changes the environment, which has that extra already.",
    "ddbias predict --fitted fit --input reviews --output results --ray": "tests/runtime starts a cluster.",
    "ddbias yelp build": "It needs Yelp's dump, or a simulated one and DistilBERT; tests/paper builds a small one.",
    "ddbias yelp run": "It needs the tables of that build; tests/paper runs it on small ones.",
}
# The blocks of Python that are only compiled, by a module that they import.
NOT_INSTALLED = {"inspect_ai": "It is another tool.", "pyspark.sql": "It is another tool, which needs Java."}
NO_PROGRAMS = ("", "json", "nginx", "toml", "xml")
OF_OTHER_TOOLS = ("js", "yaml")  # tests/cli/test_compare.py runs the steps of the job for CI.
RUN_ELSEWHERE = "Week after week"  # tests/cli/test_weeks.py runs that section, with its file of settings.
ON_A_DATASET = "= dataset.map"  # tests/runtime runs those blocks, on datasets of Ray and of Hugging Face.

PYTHON = [block for block in BLOCKS if block.language == "python" and ON_A_DATASET not in block.code]
SHELL = [block for block in BLOCKS if block.language == "sh" and block.heading != RUN_ELSEWHERE]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return assumed.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def mock():
    with Host() as server:
        server.pages["/v1/models"] = {"data": [{"id": "my-model"}]}
        server.writes = lambda text: str(1 + len(text) % 5)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.url
        server.shutdown()


@pytest.fixture
def terminal(tmp_path, monkeypatch, ddbias, model, mock):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    brief = LinearSchedule(steps=60, batch=200, pool=400)
    monkeypatch.setitem(presets.PRESETS, "quick", replace(presets.PRESETS["quick"], linear=brief))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assumed.lay_out(model)
    terminal = Terminal(ddbias, monkeypatch, mock)
    yield terminal
    terminal.stop_servers()


def write_inputs(block, terminal):
    """Write the files that a block mentions, unless its first mention of one is as an output."""
    for name, write in assumed.files(block, terminal.ddbias).items():
        mention = re.search(rf'(\S+) +{re.escape(name)}(?![\w.])|read_csv\("{re.escape(name)}"', block.code)
        if mention and mention[1] not in (*OUTPUT_FLAGS, "ddbias", "#"):
            write(Path(name))


def listed_as(command):
    return next((start for start in NOT_RUN if f"{command} ".startswith(f"{start} ")), None)


@pytest.mark.parametrize("block", SHELL, ids=str)
def test_shell(block, terminal):
    write_inputs(block, terminal)
    found = commands(block.code)
    assert found or block.code.startswith("export ")
    for command in found:
        if listed_as(command):
            check_without_running(command.words)
        else:
            terminal.run(command)


@pytest.mark.parametrize("block", PYTHON, ids=str)
def test_python(block, terminal, mock):
    code = re.sub(r'(?<=")https?://[^/"]+', mock, block.code)
    program = compile(code, str(block), "exec")
    if any(f"from {module}" in code for module in NOT_INSTALLED):
        return
    if ".csv" in code:
        write_inputs(block, terminal)
    known = assumed.variables(block, mock)
    if block.page == "development":
        known |= {name: lambda name=name: assumed.inner_class(name) for name in re.findall(r"\b[A-Z]\w+", code)}
    exec(program, {name: known[name]() for name in free_names(code) & set(known)})


def test_no_block_escapes_by_its_language():
    for block in BLOCKS:
        assert block.language in ("python", "sh", *NO_PROGRAMS, *OF_OTHER_TOOLS), block
        if not block.language:
            assert not re.search(r"^(\$ |>>> |\./run |ddbias |python |from |import )", block.code, re.MULTILINE), block


def test_all_that_is_listed_is_in_the_manual():
    assert {listed_as(command) for block in SHELL for command in commands(block.code)} - {None} == set(NOT_RUN)
    assert all(any(f"from {module}" in block.code for block in PYTHON) for module in NOT_INSTALLED)
