"""llama.cpp's speed on a model of Llama's architecture, by its own `llama-bench` and `llama-server`."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn


def write_gguf(model: nn.Module, tokenizer: Any, kind: str, path: Path) -> None:
    """The embedding has 8 bits. The tokenizer must be a byte-level BPE."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in pieces["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        form = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 else "Q8_0" if "embed" in name else kind]
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = gguf.quants.quantize(weight.detach().float().numpy(), form)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate(folder: Path, model: Path, threads: int, prompt: int = 0, reply: int = 0, context: int = 0) -> float:
    """Tokens a second, for a prompt or for decoding. It is the better of those with and without flash attention."""
    settings = ["-p", prompt, "-n", reply, "-d", context, "-t", threads, "-fa", "0,1", "-r", 1, "-o", "json"]
    command = [folder / "llama-bench", "-m", model, *map(str, settings)]
    return max(test["avg_ts"] for test in json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


@contextlib.contextmanager
def server(folder: Path, model: Path, threads: int, clients: int) -> Iterator[str]:
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = ["--host", "127.0.0.1", "--port", port, "-t", threads, "-np", clients, "-c", 512 * clients]
    command = [folder / "llama-server", "-m", model, *map(str, settings)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not _is_ready(f"http://127.0.0.1:{port}/health"):
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(url):
        return True
    return False
