"""What quantizing does to SmolLM2's predictions and MiniLM's embeddings, beside llama.cpp's formats."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import gguf
import torch
import torch.nn.functional as F
import transformers
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import real_inputs, workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish

CASES = {
    "int8": ("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0"),
    "int4": ("HuggingFaceTB/SmolLM2-360M-Instruct", "Q4_0"),
}
ENCODER = real_inputs.TOKENIZERS["minilm"]
LENGTH = 256


def in_gguf_format(model: nn.Module, name: str) -> nn.Module:
    """Only its weights are rounded, though llama.cpp rounds activations too. The embedding gets 8 bits."""
    twin = copy.deepcopy(model)
    for weight in (one for one in twin.parameters() if one.dim() == 2):
        kind = gguf.GGMLQuantizationType["Q8_0" if weight is twin.get_input_embeddings().weight else name]
        weight.copy_(torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), kind), kind)))
    return twin


def predictions(forward: Callable[..., Tensor], passages: Tensor) -> Tensor:
    return torch.cat([forward(one, use_cache=False).logits[0].log_softmax(-1) for one in passages.split(1)])


def linear_bits(model: nn.Module) -> float:
    layers = [one for one in model.modules() if isinstance(one, nn.Linear) and one is not model.get_output_embeddings()]
    layouts = [layer.layout_of("weight") for layer in layers]
    return 8 * sum(one.bytes for one in layouts) / sum(one.weights for one in layouts)


def rows_of(format: str, count: int, calibrating: int) -> list[list[str]]:
    name, peer = CASES[format]
    model, passages = (
        workloads.pretrained("AutoModelForCausalLM", name),
        real_inputs.passages(name, LENGTH, count, False),
    )
    right = predictions(model, passages)

    def divergence(forward: Callable[..., Tensor]) -> float:
        return float(F.kl_div(predictions(forward, passages), right, reduction="batchmean", log_target=True))

    theirs, short = divergence(in_gguf_format(model, peer)), name.partition("/")[2]
    rows = [[short, peer, f"{int(peer[1]) + 0.5:.2f}", f"{theirs:.5f}", "1.00"]]
    calls = [
        {"input_ids": one, "use_cache": False} for one in real_inputs.passages(name, LENGTH, calibrating, True).split(1)
    ]
    for title, calibration in ((format, None), (f"{format}, calibrated", calls)):
        quantized = lw.quantize(copy.deepcopy(model), format, calibration)
        ours = divergence(lw.compile(quantized, fullgraph=True, strict=True))
        rows.append([short, title, f"{linear_bits(quantized):.2f}", f"{ours:.5f}", f"{ours / theirs:.2f}"])
    return rows


def least_cosine() -> tuple[int, float]:
    encoder, tokenizer = workloads.pretrained("AutoModel", ENCODER), transformers.AutoTokenizer.from_pretrained(ENCODER)
    sentences = tokenizer(
        real_inputs.text(False).split(". "), padding=True, truncation=True, max_length=128, return_tensors="pt"
    )
    embeddings = [
        (forward(**sentences).last_hidden_state * sentences.attention_mask[..., None]).sum(1)
        for forward in (encoder, lw.compile(encoder, quantize="int8"))
    ]
    return len(embeddings[0]), float(F.cosine_similarity(*embeddings).min())


@torch.no_grad()
def main(
    passages: Annotated[int, typer.Option(min=1, max=8, help=f"Of {LENGTH} tokens, to measure on.")] = 8,
    calibrating: Annotated[int, typer.Option(min=1, help="How many other passages calibrate.")] = 16,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """The divergence is the mean Kullback-Leibler divergence of each token's prediction from float32's."""
    rows = [row for format in CASES for row in rows_of(format, passages, calibrating)]
    table = markdown_table(("Model", "Format", "Bits for a linear weight", "Divergence", "Over the first"), rows, 2)
    cosine = "The least cosine between MiniLM's embeddings of {} sentences in int8 and in float32 is {:.5f}.".format(
        *least_cosine()
    )
    publish(output / "accuracy", describe_machine("auto", torch.get_num_threads()), f"{table}\n\n{cosine}", {})


if __name__ == "__main__":
    typer.run(main)
