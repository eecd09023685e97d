"""Which fields of a request an OpenAI-style host takes. It is learned from the host's refusals."""

import re
from typing import Any, NamedTuple

from ddbias_llm.models.prompts.wording import Messages
from ddbias_llm.models.served.client import Refused

ALTERNATIVES = (20, 5, 0)  # vLLM and OpenAI's chat give 20; OpenAI's completions refuse more than 5
LEAST_TOKENS = 16  # that some hosts will write


class Dialect(NamedTuple):
    limit_field: str = "max_tokens"
    least_tokens: int = 1
    temperature: bool = True
    system_message: bool = True
    alternatives: int = ALTERNATIVES[0]

    def body(self, prompt: str | Messages, tokens: int, probabilities: bool) -> dict[str, Any]:
        body: dict[str, Any] = {self.limit_field: max(tokens, self.least_tokens)}
        if self.temperature:
            body["temperature"] = 0
        count = self.alternatives * probabilities
        if isinstance(prompt, str):
            return body | {"prompt": prompt} | ({"logprobs": count} if count else {})
        if prompt[0]["role"] == "system" and not self.system_message:
            rule, first, *rest = prompt
            prompt = [first | {"content": f"{rule['content']}\n\n{first['content']}"}, *rest]
        return body | {"messages": prompt} | ({"logprobs": True, "top_logprobs": count} if count else {})

    def after(self, refusal: Refused) -> "Dialect | None":
        """Without what the host names as the fault, or None if there is nothing left to leave out."""
        if refusal.status not in (400, 403, 422):
            return None
        changes: dict[str, dict[str, Any]] = {
            r"max_completion_tokens": {"limit_field": "max_completion_tokens"},
            r"max_\w*tokens.*(minimum|at least|>=|greater|too (small|low))": {"least_tokens": LEAST_TOKENS},
            r"temperature": {"temperature": False},
            r"log.?prob": self.with_fewer_alternatives(),
            r"\bsystem\b|developer instruction": {"system_message": False},
        }
        others = (self._replace(**own) for fault, own in changes.items() if re.search(fault, refusal.said, re.I))
        return next((other for other in others if other != self), None)

    def with_fewer_alternatives(self) -> dict[str, Any]:
        return {"alternatives": next((count for count in ALTERNATIVES if count < self.alternatives), 0)}
