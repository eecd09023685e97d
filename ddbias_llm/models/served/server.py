"""A server as a learner's back end."""

from functools import cached_property

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS
from ddbias_llm.models.backend import ROUNDING, Questioner
from ddbias_llm.models.prompts.wording import Wording
from ddbias_llm.models.replying import ReplySettings
from ddbias_llm.models.served.api import DEFAULT_WINDOW, Api, split_url
from ddbias_llm.models.served.client import Client, Refused
from ddbias_llm.models.served.llama_cpp import LlamaCpp
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.openai_style import OpenAiStyle
from ddbias_llm.models.served.questioners import QUESTIONERS

_API_OF = {"/chat/completions": "chat", "/completions": "completions", "/completion": "llama.cpp"}


class Server:
    """`context` is what a prompt and its reply may have together, if that is known."""

    rounding = ROUNDING["half"]

    def __init__(self, served: ServedModel, reply: str) -> None:
        self.served, self.api = served, _connect(served, QUESTIONERS[reply].weighs)
        self.context = served.window or self.api.context
        self.window = served.window or min(self.context or DEFAULT_WINDOW, MAX_PROMPT_TOKENS)

    @cached_property
    def has_states(self) -> bool:
        """Finding out costs a request, as does each state."""
        try:
            return isinstance(self.api, LlamaCpp) and bool(self.api.hidden_state("1").size)
        except Refused:  # it was started without --embeddings
            return False

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        return QUESTIONERS[replies.kind](self, wording, scale, replies)


def _connect(served: ServedModel, probabilities: bool) -> Api:
    """Completions suit probabilities best, since they can be continued; a chat suits a written reply."""
    client, name = Client(served, "model"), served.api or _API_OF.get(split_url(served.url)[1])
    if name in (None, "llama.cpp"):
        native = LlamaCpp(served, client)
        if name or native.context:
            return native
    api = OpenAiStyle(served, client, chat=name == "chat" if name else not probabilities)
    try:
        api.try_out(probabilities)
    except Refused as refusal:
        if name or refusal.status not in (400, 404, 405, 422, 501):
            raise
        api = OpenAiStyle(served, client, chat=not api.chat)
        try:
            api.try_out(probabilities)
        except Refused as other:
            raise (refusal if other.status == 404 else other) from None
    return api
