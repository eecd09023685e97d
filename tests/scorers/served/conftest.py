import threading

import pytest

from ddbias_llm.scorers.served import client
from tests.scorers.served.host import Host


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 1e-5)
    with Host() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()
