"""Finding out which API a server speaks, how long a prompt it takes, and whether it gives hidden states."""

from contextlib import suppress
from functools import cached_property

from ddbias_llm.data.rows import MAX_PROMPT_TOKENS
from ddbias_llm.models.served.api import DEFAULT_WINDOW, Api, split_url
from ddbias_llm.models.served.client import Client, Refused
from ddbias_llm.models.served.llama_cpp import LlamaCpp
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.openai_style import OpenAiStyle

API_OF_ENDPOINT = {"/chat/completions": "chat", "/completions": "completions", "/completion": "llama.cpp"}
WRONG_API_STATUSES = (400, 404, 405, 422, 501)


class Connection:
    """`context` is how many tokens a prompt and its reply may have together, if that is known.

    One that `seeks_probabilities` turns to a chat where only that gives them, and finds them among tokens that differ
    from a reply's text. One that `knows_router` asks llama.cpp's router through llama.cpp's own interface. Older fits
    did not, and their first pass must stay what they learned to correct.
    """

    def __init__(
        self,
        served: ServedModel,
        needs_probabilities: bool,
        seeks_probabilities: bool = True,
        knows_router: bool = True,
    ) -> None:
        self.served, self.seeks_probabilities = served, seeks_probabilities
        self.api = _find_api(served, needs_probabilities, seeks_probabilities, knows_router)
        self.context = served.window or self.api.context
        self.window = served.window or min(self.context or DEFAULT_WINDOW, MAX_PROMPT_TOKENS)

    @cached_property
    def has_states(self) -> bool:
        """Finding out costs a request, as does each state."""
        try:
            return isinstance(self.api, LlamaCpp) and bool(self.api.hidden_state("1").size)
        except Refused:  # It was started without --embeddings.
            return False


def _find_api(served: ServedModel, needs_probabilities: bool, seeks_probabilities: bool, knows_router: bool) -> Api:
    """Completions suit probabilities best, since they can be continued. A chat suits a written reply."""
    client = Client(served, "model")
    named = served.api or API_OF_ENDPOINT.get(split_url(served.url)[1])
    if named in (None, "llama.cpp"):
        native = LlamaCpp(served, client)
        if named or (knows_router if native.is_router else native.context):
            return native
    api = OpenAiStyle(served, client, chat=named == "chat" if named else not needs_probabilities)
    try:
        written = api.try_out(needs_probabilities)
    except Refused as refusal:
        if named or refusal.status not in WRONG_API_STATUSES:
            raise
        api = OpenAiStyle(served, client, chat=not api.chat)
        try:
            api.try_out(needs_probabilities)
        except Refused as other:
            raise (refusal if other.status == 404 else other) from None
        return api
    if needs_probabilities and seeks_probabilities and not named and not written.has_probabilities:
        return _chat_with_probabilities(served, client) or api
    return api


def _chat_with_probabilities(served: ServedModel, client: Client) -> Api | None:
    """Ollama's completions take the request for probabilities and give none, while its chat gives them."""
    chat = OpenAiStyle(served, client, chat=True)
    with suppress(Refused):
        if chat.try_out(probabilities=True).has_probabilities:
            return chat
    return None
