"""llama.cpp's speed on a model of Llama's architecture, by its own `llama-bench`."""

import json
import subprocess
import tempfile
from pathlib import Path

from torch import nn

TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}


def write_gguf(model: nn.Module, kind: str, path: Path) -> None:
    """For timing only: it has no vocabulary, and its heads are in transformers' order."""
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
        form = gguf.GGMLQuantizationType[TYPES[kind] if weight.dim() > 1 else "F32"]
        values = gguf.quants.quantize(weight.detach().float().numpy(), form)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(
    program: Path, model: nn.Module, kind: str, tokens: int, threads: int, rounds: int
) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, kind, path := Path(folder) / "model.gguf")
        settings = ["-p", 0, "-n", tokens, "-t", threads, "-r", rounds, "-o", "json"]
        done = subprocess.run([program, "-m", path, *map(str, settings)], capture_output=True, text=True, check=True)
    return json.loads(done.stdout)[0]["samples_ts"]
