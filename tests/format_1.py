"""What the fits in fixtures/format-1 were made with, and need again to be loaded. Nothing here may change."""

import json
import math
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "fixtures" / "format-1"


def count_letters(texts):
    return np.array([[text.count(letter) / len(text) for letter in "aeost "] for text in texts])


class _Host(BaseHTTPRequestHandler):
    """OpenAI-style completions, whose answer is a checksum of the prompt."""

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        share = (zlib.crc32(prompt.encode()) % 98 + 1) / 100
        top = {" 5": math.log(share), " 1": math.log(1 - share)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"logprobs": {"tokens": [" 1"], "top_logprobs": [top]}}]}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Host) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
