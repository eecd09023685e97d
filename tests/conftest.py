import gc
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.priors import Tuning
from ddbias_llm.features.base import LightSettings
from ddbias_llm.fitted import default_tuning
from ddbias_llm.runtime.journal import Journal
from tests import tiny

# Tests compare with float32 figures on any CPU, also in the processes that they start.
os.environ["DDBIAS_CPU_BFLOAT16"] = "0"
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # with torch and transformers imported, full collections are slow


@pytest.fixture(scope="session")
def test_data():
    if "DDBIAS_TEST_DATA" not in os.environ:
        pytest.skip("needs CEBaB; set DDBIAS_TEST_DATA as docs/development.md describes")
    return Path(os.environ["DDBIAS_TEST_DATA"])


@pytest.fixture(scope="module")
def playwright():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="module")
def chromium(playwright):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    return playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def firefox(playwright):
    """An ordinary Firefox, driven by WebDriver BiDi. It cannot pretend to be a phone or a printer."""
    if not shutil.which("firefox"):
        pytest.skip("needs firefox on the PATH")
    from playwright.sync_api import Error

    launched = playwright.firefox.launch(channel="moz-firefox", executable_path=shutil.which("firefox"))
    try:
        launched.new_context().close()
    except Error as error:
        if "unknown command" not in error.message:
            raise
        pytest.skip(f"this Playwright cannot drive Firefox {launched.version}; playwright==1.62.0 can drive 153")
    return launched


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def page(chromium):
    with chromium.new_page() as tab:
        yield tab


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def make_pipe():
    def make(model=None, **options):
        defaults = {"tokenizer": tiny.tokenizer(), "template": tiny.TEMPLATE, "scale": (1, 5)}
        return DDbiasPipeline(model or tiny.model(), **defaults | options)

    return make


@pytest.fixture
def ddbias(monkeypatch, capsys):
    """Run the command in this process; gives (exit status, standard output, standard error)."""
    from ddbias_llm.cli import main

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["ddbias", *map(str, arguments)])
        capsys.readouterr()
        # As in a process of its own, warnings are printed and do not stop the command.
        with warnings.catch_warnings(action="default", category=UserWarning), pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def server(ddbias, monkeypatch):
    """Run a command that serves, on a thread of this process."""
    from tests.servers import ServerThread

    started = ServerThread(ddbias, monkeypatch)
    yield started
    started.stop()


@pytest.fixture
def retune(monkeypatch):
    """Call it to change every default of the method, as a later release might."""
    priors = {kind: prior._replace(median=prior.median / 5) for kind, prior in default_tuning().priors.items()}
    tuning = Tuning(priors, draws=16, line_limit=1, curve_width=3, width=1, moderation=0, doubt=0.2)
    light = LightSettings(style=["finished"], grams=[2], bits=6, phrases=[3])

    def change():
        for kind, values in [(Tuning, vars(tuning)), (LightSettings, vars(light))]:
            monkeypatch.setattr(kind.__init__, "__defaults__", tuple(values.values()))
        monkeypatch.setattr("ddbias_llm.fitted.default_tuning", lambda: tuning)
        monkeypatch.setattr("ddbias_llm.pairs.AsGiven.even_noise", 0.01)

    return change


class Killed(BaseException):
    pass


@pytest.fixture
def killed(ddbias, monkeypatch):
    """Run until so many parts are recorded."""

    def run(*arguments, parts=3):
        add, count = Journal.add, iter(range(parts - 1))

        def add_then_die(self, results):
            add(self, results)
            if next(count, None) is None:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Journal, "add", add_then_die)
            ddbias(*arguments)

    return run
