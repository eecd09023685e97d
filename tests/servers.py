"""Servers for tests, all on loopback."""

import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import uvicorn

from ddbias_llm.web import LOOPBACK, Listener

PATIENCE = 60  # seconds


class ServerThread:
    """A command's server, which starts far sooner here than in a process. It keeps its port when it is restarted."""

    def __init__(self, ddbias, monkeypatch):
        self._ddbias, self._monkeypatch = ddbias, monkeypatch
        self._running = None
        self.port = 0

    def start(self, *arguments):
        """Return the link that the command prints."""
        self.stop()
        served = []
        self._monkeypatch.setattr("signal.signal", lambda *_: None)
        self._monkeypatch.setattr(Listener, "run", lambda at, *given, **_: served.extend([at.connection.dup(), *given]))
        status, _, errors = self._ddbias(*arguments, "--port", self.port)
        assert not status, errors
        connection, app, announcement = served
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([connection],), daemon=True)
        thread.start()
        self._running = server, thread
        link = re.search(r"http\S+", announcement)[0]
        self.port = urlsplit(link).port
        return link

    def stop(self):
        if self._running:
            server, thread = self._running
            while not server.started and thread.is_alive():
                time.sleep(0.01)
            server.should_exit = True
            thread.join(PATIENCE)
            self._running = None


@contextmanager
def nginx(folder, port, changes=()):
    """Put nginx before a port, as docs/serving.md configures it. Gives its address. Its certificate is cert.pem."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not (program and shutil.which("openssl")) and "CI" not in os.environ:
        pytest.skip("needs nginx and openssl on the PATH")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    names = f"-subj /CN=test -addext subjectAltName=IP:{LOOPBACK}"
    subprocess.run(["openssl", *request.split(), *names.split()], cwd=folder, check=True, capture_output=True)

    docs = (Path(__file__).parents[1] / "docs" / "serving.md").read_text(encoding="utf-8")
    block = re.search(r"```nginx\n(.*?)```", docs, re.DOTALL)[1]
    with socket.create_server((LOOPBACK, 0)) as free:
        address = f"{LOOPBACK}:{free.getsockname()[1]}"
    for old, new in {"listen 443": f"listen {address}", ":8000": f":{port}", **dict(changes)}.items():
        assert old in block
        block = block.replace(old, new)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    settings = f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {paths} {block} }}"
    (folder / "nginx.conf").write_text(settings)

    with subprocess.Popen([program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]) as process:
        try:
            while not (folder / "nginx.pid").exists():  # It is written once nginx has the port.
                assert process.poll() is None
                time.sleep(0.01)
            yield f"https://{address}"
        finally:
            process.kill()
