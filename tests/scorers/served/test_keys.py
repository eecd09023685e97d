"""Where a key goes. Both hosts are mocks on loopback."""

import io
import json
import pickle
import threading

import numpy as np
import pytest
from sklearn.base import clone

from ddbias_llm import DDbiasPipeline, InputError, ServedModel
from tests.allowed_warnings import allowing
from tests.scorers.served.host import Host, error

pytestmark = allowing("no states")

KEYS = {"DDBIAS_API_KEY": "first/secret-0123456789", "DDBIAS_EMBEDDER_API_KEY": "second-secret"}
TEXTS, LABELS = [f"Row {n % 5 + 1}{' oh' * n}" for n in range(20)], [1, 2, 3, 4, 5] * 4


def digit(text):
    return text.rpartition("Row ")[2][:1] if "Row " in text else str(len(text) % 5 + 1)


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
    DDbiasPipeline.load(folder)
    DDbiasPipeline.load(folder, model=ServedModel(host.url, api="chat"))
    DDbiasPipeline.load(folder, model=ServedModel(other.url, api="chat"))
    assert other.seen and not keys_at(other) and keys_at(host) == {KEYS["DDBIAS_API_KEY"]}
    monkeypatch.setenv("DDBIAS_KEY_HOSTS", "127.0.0.1")
    DDbiasPipeline.load(folder)
    assert keys_at(other) == set(KEYS.values())


def test_a_host_that_only_a_fit_names_gets_no_key_however_the_fit_is_used(other, folder, tmp_path_factory):
    pipe = DDbiasPipeline.load(folder)
    pipe.save(again := tmp_path_factory.mktemp("again"))
    for copy in (pipe, pickle.loads(pickle.dumps(pipe)), clone(pipe).fit(TEXTS, LABELS), DDbiasPipeline.load(again)):
        other.seen.clear()
        copy.predict(TEXTS[:2])
        assert {request.route for request in other.seen} >= {"/v1/embeddings", "/v1/chat/completions"}
        assert not keys_at(other)


@pytest.mark.parametrize("in_a_terminal", [False, True])
@pytest.mark.parametrize("command", ["predict", "serve"])
def test_nor_on_the_command_line(other, folder, ddbias, monkeypatch, tmp_path_factory, command, in_a_terminal):
    (rows := tmp_path_factory.mktemp("rows") / "in.csv").write_text("text\nRow 2\n")
    monkeypatch.setattr("sys.stdin", typed := io.StringIO("y\ny\n"))
    monkeypatch.setattr(typed, "isatty", lambda: in_a_terminal)
    other.answers = lambda request: None if "Authorization" in request.headers else error(401, "no key")
    arguments = ["--fitted", folder, "--input", rows] if command == "predict" else [folder, "--port", 0]
    status, _, errors = ddbias(command, *arguments)
    assert other.seen and not keys_at(other)
    assert status == 2 and f"If 127.0.0.1:{other.server_port} may have the one in DDBIAS_API_KEY" in errors


@pytest.mark.parametrize(("role", "variable"), [("model", "DDBIAS_API_KEY"), ("embedder", "DDBIAS_EMBEDDER_API_KEY")])
def test_naming_one_server_gives_no_key_to_the_other(host, other, folder, role, variable):
    DDbiasPipeline.load(folder, **{role: ServedModel(host.url, api="chat" if role == "model" else None)})
    assert keys_at(host) == {KEYS[variable]} and other.seen and not keys_at(other)


def test_a_fit_with_a_key_of_its_own_does_not_get_the_usual_one(host, folder, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "third-secret")
    host.pipeline(served={"api_key_env": "OTHER_KEY"}, second_pass="solve").fit(TEXTS, LABELS).save(folder)
    host.seen.clear()
    monkeypatch.setenv("DDBIAS_KEY_HOSTS", "127.0.0.1")
    for _ in range(2):
        DDbiasPipeline.load(folder).save(folder)
        assert host.seen and not keys_at(host)
    host.answers = lambda _: error(401, "no key")
    with pytest.raises(InputError, match="api_key_env=NAME"):
        DDbiasPipeline.load(folder)


def test_a_folder_cannot_choose_the_variable(host, folder, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "third-secret")
    manifest = json.loads((folder / "pipeline.json").read_text())
    manifest["parameters"]["model"]["api_key_env"] = "OTHER_KEY"
    (folder / "pipeline.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("DDBIAS_KEY_HOSTS", "127.0.0.1")
    with pytest.raises(InputError, match=r"damaged \(parameters\.model"):
        DDbiasPipeline.load(folder)
    assert "third-secret" not in keys_at(host)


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
