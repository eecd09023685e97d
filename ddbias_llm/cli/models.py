"""Flags that say which model to use, and where it runs."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from ddbias_llm.errors import InputError


@dataclass
class ServerOptions:
    server: Annotated[str | None, Option(help="URL of a server that runs the model; --model is its name there.")] = None
    server_api: Annotated[str | None, Option(help="llama.cpp, completions or chat. By default found out.")] = None
    server_window: Annotated[int | None, Option(help="Its longest prompt in tokens, if it does not tell.")] = None
    api_key_env: Annotated[str | None, Option(help="Variable that holds its key. By default DDBIAS_API_KEY.")] = None
    embedder_server: Annotated[str | None, Option(help="URL of a server that runs the embedder.")] = None
    concurrency: Annotated[int | None, Option(help="Requests under way at once. By default 4.")] = None
    timeout: Annotated[float | None, Option(help="Seconds until a request is tried again. By default 120.")] = None
    retries: Annotated[int | None, Option(help="How often it is tried again. By default 10.")] = None

    def sources(self, model: str | None, embedder: str | None) -> dict[str, Any]:
        """The pipeline's `model` and `embedder`."""
        from ddbias_llm.models.served.model import ServedModel

        own = _given(api=self.server_api, window=self.server_window, api_key_env=self.api_key_env)
        common = _given(concurrency=self.concurrency, timeout=self.timeout, retries=self.retries)
        if self.server is None and (own or (common and self.embedder_server is None)):
            raise InputError("The options for a server, such as --server-api and --timeout, need --server.")
        return {
            "model": model if self.server is None else ServedModel(self.server, model=model, **own, **common),
            "embedder": ServedModel(self.embedder_server, model=embedder, **common)
            if self.embedder_server
            else embedder,
        }


@dataclass(kw_only=True)
class ModelOptions:
    model: Annotated[str | None, Option(help="Hub name, folder or PEFT adapter of a causal language model.")] = None
    embedder: Annotated[str | None, Option(help="A sentence encoder to take features from, in place of it.")] = None
    tokenizer: Annotated[str | None, Option(help="Hub name or folder of the tokenizer, if not the model's.")] = None
    revision: Annotated[str | None, Option(help="Branch, tag or commit of a Hub model.")] = None
    embedder_revision: Annotated[str | None, Option(help="The same for a sentence encoder.")] = None
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. By default the best present.")] = None
    device_map: Annotated[str | None, Option(help="auto spreads a model over several GPUs.")] = None
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16, float16, or int8 on a CPU. By default what suits the device.")
    ] = None
    batch_size: Annotated[int | None, Option(help="The most texts in one forward pass.")] = None
    serving: ServerOptions

    def arguments(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "serving"}
        return own | self.serving.sources(self.model, self.embedder)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
