"""Which fields of a request an OpenAI-style host takes. It is learned from the host's refusals."""

import re
import sys
from typing import Any, NamedTuple

from ddbias_llm.models.prompts.wording import Messages
from ddbias_llm.models.served.client import Filtered, Refused, TooLong

ALTERNATIVES = (20, 5, 0)  # vLLM and OpenAI's chat give 20; OpenAI's completions refuse more than 5
LEAST_TOKENS = 16  # that some hosts will write

_LIMIT = r"max_\w*tokens"
_OVER_THE_CAP = re.compile(rf"{_LIMIT}.*(at most|maximum|less than|valid range|<=)", re.I)
_ABOUT_THE_PROMPT = re.compile(r"context|input|prompt", re.I)


class Dialect(NamedTuple):
    limit_field: str = "max_tokens"
    least_tokens: int = 1
    most_tokens: int = sys.maxsize
    temperature: bool = True
    system_message: bool = True
    alternatives: int = ALTERNATIVES[0]

    def body(self, prompt: str | Messages, tokens: int, probabilities: bool) -> dict[str, Any]:
        body: dict[str, Any] = {self.limit_field: max(min(tokens, self.most_tokens), self.least_tokens)}
        if self.temperature:
            body["temperature"] = 0
        count = self.alternatives * probabilities
        if isinstance(prompt, str):
            return body | {"prompt": prompt} | ({"logprobs": count} if count else {})
        if prompt[0]["role"] == "system" and not self.system_message:
            rule, first, *rest = prompt
            prompt = [first | {"content": f"{rule['content']}\n\n{first['content']}"}, *rest]
        return body | {"messages": prompt} | ({"logprobs": True, "top_logprobs": count} if count else {})

    def after(self, refusal: Refused, tokens: int) -> "Dialect | None":
        """Without what the host names as the fault in a request for `tokens`, or None if nothing is left to change."""
        if refusal.status not in (400, 403, 422) or isinstance(refusal, Filtered):
            return None
        half = min(tokens, self.most_tokens) // 2
        if half >= LEAST_TOKENS and _OVER_THE_CAP.search(refusal.said) and not _ABOUT_THE_PROMPT.search(refusal.said):
            return self._replace(most_tokens=half)
        if isinstance(refusal, TooLong):
            return None
        changes: dict[str, dict[str, Any]] = {
            r"max_completion_tokens": {"limit_field": "max_completion_tokens"},
            _LIMIT: {"least_tokens": LEAST_TOKENS} if tokens < LEAST_TOKENS else {},
            r"temperature": {"temperature": False},
            r"log.?prob": self.with_fewer_alternatives(),
            r"\bsystem\b|developer instruction|roles must alternate": {"system_message": False},
        }
        others = (self._replace(**own) for fault, own in changes.items() if re.search(fault, refusal.said, re.I))
        return next((other for other in others if other != self), None)

    def with_fewer_alternatives(self) -> dict[str, Any]:
        return {"alternatives": next((count for count in ALTERNATIVES if count < self.alternatives), 0)}
