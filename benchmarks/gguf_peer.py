"""llama.cpp's speed on a model of Llama's architecture, by its own `llama-bench`."""

import json
import subprocess
from pathlib import Path

from torch import nn


def write_gguf(model: nn.Module, kind: str, path: Path) -> None:
    """For timing only: it has no vocabulary, and its heads are in transformers' order. The embedding has 8 bits."""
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
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        form = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 else "Q8_0" if "embed" in name else kind]
        values = gguf.quants.quantize(weight.detach().float().numpy(), form)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(program: Path, model: Path, prompt: int, reply: int, threads: int) -> tuple[float, float]:
    """Tokens a second, for a prompt and for decoding."""
    settings = ["-p", prompt, "-n", reply, "-t", threads, "-r", 1, "-o", "json"]
    done = subprocess.run([program, "-m", model, *map(str, settings)], capture_output=True, text=True, check=True)
    return tuple(test["avg_ts"] for test in json.loads(done.stdout))
