"""Where a key goes. Both hosts are mocks on loopback."""

import io
import json
import threading
import warnings
from contextlib import nullcontext

import numpy as np
import pytest

from ddbias_llm import DDbiasPipeline, InputError, ServedModel
from tests.allowed_warnings import allowing
from tests.models.served.host import Host, error, warned

pytestmark = allowing("saved server", "no states", "withheld key")

KEYS = {"DDBIAS_API_KEY": "first/secret-0123456789", "DDBIAS_EMBEDDER_API_KEY": "second-secret"}
TEXTS, LABELS = [f"Row {n % 5 + 1}{' oh' * n}" for n in range(20)], [1, 2, 3, 4, 5] * 4


def digit(text):
    return text.rpartition("Row ")[2][:1]


def keys_at(host):
    return {request.headers.get("Authorization", "").removeprefix("Bearer ") for request in host.seen} - {""}


@pytest.fixture
def folder(host, tmp_path, monkeypatch):
    monkeypatch.delenv("DDBIAS_KEY_HOSTS", raising=False)
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    host.writes = digit
    host.pipeline(embedder=ServedModel(host.url), second_pass="solve").fit(TEXTS, LABELS).save(tmp_path)
    host.seen.clear()
    return tmp_path


@pytest.fixture
def other(host, folder):
    """The folder names it, in place of `host`."""
    with Host() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        server.writes, manifest = digit, folder / "pipeline.json"
        manifest.write_text(manifest.read_text().replace(host.url, server.url))
        yield server
        server.shutdown()


def test_only_listed_hosts_get_a_key(host, other, folder, monkeypatch):
    monkeypatch.setenv("DDBIAS_KEY_HOSTS", f"example.org, 127.0.0.1:{host.server_port}")
    _, said = warned(DDbiasPipeline.load, folder)
    DDbiasPipeline.load(folder, model=ServedModel(host.url, api="chat"))
    assert other.seen and not keys_at(other) and f"{other.server_port} is not in DDBIAS_KEY_HOSTS" in said
    assert keys_at(host) == {KEYS["DDBIAS_API_KEY"]}
    monkeypatch.setenv("DDBIAS_KEY_HOSTS", "127.0.0.1")
    assert "KEY" not in warned(DDbiasPipeline.load, folder)[1] and keys_at(other) == set(KEYS.values())


@pytest.mark.parametrize("variable", KEYS)
def test_without_a_list_the_warning_comes_before_any_request(host, other, folder, variable):
    given = {"model": ServedModel(host.url, api="chat")} if "EMBEDDER" in variable else {}
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=f"{other.url}.*{variable}.*_HOSTS"):
        DDbiasPipeline.load(folder, **given)
    assert not other.seen


@pytest.mark.parametrize(("typed", "sent"), [("\n", False), ("y\nyes\n", True)])
def test_a_terminal_is_asked(other, folder, monkeypatch, typed, sent):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal(typed))
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    with nullcontext() if sent else pytest.raises(InputError, match="Nothing was sent"):
        DDbiasPipeline.load(folder)
    assert bool(other.seen) is sent and f"127.0.0.1:{other.server_port}? [y/N]" in shown.getvalue()


def test_a_fit_with_a_key_of_its_own_does_not_get_the_usual_one(host, folder, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "third-secret")
    host.pipeline(served={"api_key_env": "OTHER_KEY"}, second_pass="solve").fit(TEXTS, LABELS).save(folder)
    host.seen.clear()
    for _ in range(2):
        pipe, said = warned(DDbiasPipeline.load, folder)
        pipe.save(folder)
        assert host.seen and not keys_at(host) and "api_key_env=NAME" in said


def test_a_folder_cannot_choose_the_variable(host, folder, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "third-secret")
    manifest = json.loads((folder / "pipeline.json").read_text())
    manifest["parameters"]["model"]["api_key_env"] = "OTHER_KEY"
    (folder / "pipeline.json").write_text(json.dumps(manifest))
    DDbiasPipeline.load(folder)
    assert keys_at(host) == set(KEYS.values())


@pytest.mark.parametrize("pasted", ["sk-pasted-123", "gsk_AbCdEf0123456789AbCdEf0123"])
def test_a_key_in_place_of_its_variable_is_not_quoted(pasted):
    with pytest.raises(InputError, match="not the key") as refusal:
        ServedModel("http://localhost:8080", api_key_env=pasted)
    assert pasted not in str(refusal.value)


@pytest.mark.parametrize("quoted", [KEYS["DDBIAS_API_KEY"][:16], KEYS["DDBIAS_API_KEY"].replace("/", "\\/")])
def test_no_run_of_a_key_is_shown(host, folder, quoted):
    host.answers = lambda _: (403, f'{{"error": "bad key {quoted}"}}'.encode())
    with pytest.raises(InputError, match=r"bad key \[key\]") as refusal:
        host.pipeline().predict(TEXTS[:1])
    assert "secret" not in str(refusal.value)


def test_saving_asks_nothing_and_loading_compares_several_texts(host, folder):
    pipe = DDbiasPipeline.load(folder)
    host.answers = lambda _: error(503, "down")
    pipe.save(folder)
    host.answers, host.writes = (
        lambda _: None,
        lambda text: [{"1": 0.75, "2": 0.25}] if digit(text) == "1" else digit(text),
    )
    np.testing.assert_allclose(DDbiasPipeline.load(folder).predict(TEXTS[1:4]), pipe.predict(TEXTS[1:4]))
    host.writes = lambda _: "1"
    with pytest.raises(InputError, match="another model"):
        DDbiasPipeline.load(folder)
