"""Both servers behind a real nginx with TLS."""

import ssl
from urllib.parse import urlsplit

import httpx
import pandas as pd
import pytest

from ddbias_llm.labels.filled import read_entries
from ddbias_llm.web import TOKEN_VARIABLE
from tests.browser import Rater
from tests.runtime.test_app import FIT, PATIENCE, ROW
from tests.servers import nginx

NAME = {"Host": "judge.invalid"}  # Only the header has it.


def test_serve_answers_those_with_the_token_and_nobody_if_it_has_none(server, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    server.start("serve", FIT)
    with nginx(tmp_path, server.port) as url:
        trusted = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        with httpx.Client(base_url=url, headers=NAME, verify=trusted, timeout=PATIENCE, trust_env=False) as client:
            assert client.get("/health").status_code == 200
            assert client.post("/predict", json={"rows": [ROW]}).status_code == 401
            client.headers["Authorization"] = "Bearer secret"
            assert client.post("/predict", json={"rows": [ROW]}).json()["rows"][0]["prediction"] > 0
            assert client.post("/predict", content='{"rows": []}' + " " * 7_000_000).json() == {"rows": []}

            monkeypatch.delenv(TOKEN_VARIABLE)
            server.start("serve", FIT)
            assert TOKEN_VARIABLE in client.post("/predict", json={"rows": [ROW]}).json()["detail"]


@pytest.mark.parametrize(("path", "changes"), [("/", {}), ("/label/", {"proxy_set_header Host $host;": ""})])
def test_the_page_saves_labels_and_says_when_its_server_is_down(server, browser, tmp_path, monkeypatch, path, changes):
    monkeypatch.setenv(TOKEN_VARIABLE, "a+token")
    pd.DataFrame({"text": ["One", "Two", "Three"]}).to_csv(tmp_path / "sheet.csv", index=False)
    command = ["label", tmp_path / "sheet.csv", "--page", "--output", tmp_path / "labels.jsonl", "--scale", 1, 5]
    query = urlsplit(server.start(*command)).query
    with (
        nginx(tmp_path, server.port, changes | {"location /": f"location {path}"}) as url,
        browser.new_page(ignore_https_errors=True) as tab,
    ):
        rater = Rater(tab, f"{url}{path}?{query}")
        assert rater.press("4") == "Saved: 4"
        server.stop()
        rater.press("2")
        assert rater.reads("#problem").startswith("Not saved. The server does not answer")
        server.start(*command)
        assert rater.press("2") == "Saved: 2"
    assert [entry.labels["label"] for entry in read_entries(tmp_path / "labels.jsonl")] == [4, 2]
