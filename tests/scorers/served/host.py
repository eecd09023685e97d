"""A mock of an OpenAI-style host, for what a real server will not do on demand."""

import json
import math
import re
import time
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ddbias_llm import DDbiasPipeline, ServedModel


class Host(ThreadingHTTPServer):
    """It `writes` a reply to the last turn of each prompt, unless it `answers` the request with a status and a body.

    A reply is a text, or a list of tokens. A token may be a dict of probabilities, of which the first is written.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        self.pages = {"/v1/models": {"data": [{"id": "judge"}]}}
        self.writes, self.answers = lambda text: "2", lambda request: None

    def pipeline(self, api="chat", served=(), **options):
        prompt = {"instruction": "Judge this."} | ({} if "choices" in options else {"scale": (1, 5)})
        return DDbiasPipeline(ServedModel(**{"url": self.url, "api": api} | dict(served)), **prompt | options)

    def asked(self, word):
        return [request for request in self.seen if word in request.text]


DROP = (0, None)


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        self.time, self.route = time.monotonic(), self.path.partition("?")[0]
        self.body = body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        self.limit = body.get("max_tokens") or body.get("max_completion_tokens") or 0
        self.text = body["messages"][-1]["content"] if "messages" in body else body.get("prompt", "")
        self.server.seen.append(self)
        self._send(*self.server.answers(self) or self._usual())

    do_GET = do_POST

    def _usual(self):
        if self.route in self.server.pages:
            return 200, self.server.pages[self.route]
        if self.route.endswith("/embeddings"):
            vectors = [[1, len(text) / 100, text.count("o")] for text in self.body["input"]]
            return 200, {"data": [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]}
        if self.route.endswith("/completions"):
            return 200, {"choices": [self._choice(self.server.writes(self.text))]}
        return 404, {}

    def _choice(self, reply):
        tokens = re.findall(r"</?think>| ?[^\W\d]+| ?\d|(?s:.)", reply) if isinstance(reply, str) else reply
        steps = [{token: 1} if isinstance(token, str) else token for token in tokens[: self.limit]]
        written = [next(iter(step)) for step in steps]
        tops = [{token: math.log(p) if p else -9999 for token, p in step.items()} for step in steps]
        if "messages" in self.body:
            listed = [[{"token": token, "logprob": p} for token, p in top.items()] for top in tops]
            choice = {"message": {"content": "".join(written)}}
            logprobs = {"content": [top[0] | {"top_logprobs": top} for top in listed]}
        else:
            choice, logprobs = {"text": "".join(written)}, {"tokens": written, "top_logprobs": tops}
        ending = "length" if len(tokens) >= self.limit else "stop"
        return choice | {"logprobs": logprobs if self.body.get("logprobs") else None, "finish_reason": ending}

    def _send(self, status, body, headers=()):
        if status:
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(data)} | dict(headers)).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def choice(content=None, **fields):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": "stop", **fields}]}


def warned(call, *arguments, **options):
    """The result, and the text of every warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return call(*arguments, **options), "\n".join(str(one.message) for one in caught)
