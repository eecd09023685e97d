"""llama.cpp, as a peer to measure against and a real server to test on."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from ddbias_llm.errors import InputError

# conda-forge's build is four times slower through its BLAS device.
WITHOUT_BLAS = ("-dev", "none", "--no-op-offload", "-fa", "on")
START_SECONDS = 120


class Running(NamedTuple):
    url: str
    pid: int


def write_gguf(name: str, path: Path) -> Path:
    """A Llama model that has SmolLM2's kind of tokenizer, in float32."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama":
        raise InputError(f"Only Llama models are converted for llama.cpp, and {name!r} is a {config.model_type}.")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens, control = tokenizer.convert_ids_to_tokens(range(config.vocab_size)), tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        weight = parameter.detach()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, transformers halves
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(str(names.get_name(key, try_suffixes=(".weight",))), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def serving(weights: Path, *options: str) -> Iterator[Running]:
    """`llama-server`, from the PATH, on a free port of this machine alone."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["llama-server", "-m", str(weights), "--host", "127.0.0.1", "--port", str(port), *WITHOUT_BLAS, *options]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ChildProcessError(f"llama-server did not start: {log.read()[-1000:]}")
                time.sleep(0.1)
            yield Running(url, process.pid)
        finally:
            process.kill()


def _healthy(url: str) -> bool:
    with suppress(httpx.RequestError):
        return httpx.get(f"{url}/health").is_success
    return False
