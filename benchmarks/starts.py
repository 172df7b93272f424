"""How long the calls take that compile more than once: a first reply through `generate`, and new sizes of image.

Each case has a new process and an empty cache. Those from timm and torchvision run where they are installed.
"""

import compileall
import importlib.util
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

import lampwork as lw
from benchmarks import workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish
from lampwork.support.version import PACKAGE

IMAGES = ((224, 224), (256, 192), (201, 230))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds_of(call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*args, **kwargs)
    return time.perf_counter() - start, result


@torch.no_grad()
def first_reply(layers: int | None, cache: str) -> tuple[float, int]:
    """The seconds, and the traces. With a number of layers, SmolLM2 has that many and random weights."""
    if layers:
        config = transformers.AutoConfig.for_model(**workloads.CONFIGURATIONS[SMOLLM] | {"num_hidden_layers": layers})
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    else:
        model = workloads.pretrained("AutoModelForCausalLM", SMOLLM)
    prompt, settings = workloads.tokens(1, 20)[0], {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    expected = model.generate(prompt, **settings)
    seconds, reply = seconds_of(lambda: lw.compile(model, cache_dir=cache).generate(prompt, **settings))
    assert reply.equal(expected)
    return seconds, lw.counters.traces


def swin() -> torch.nn.Module:
    return transformers.SwinModel(transformers.SwinConfig(depths=[2, 2], num_heads=[3, 6]))


def mobilenet() -> torch.nn.Module:
    return workloads.load("mobilenet")[0]


def efficientnet() -> torch.nn.Module:
    return importlib.import_module("timm").create_model("tf_efficientnet_b0")


def faster_rcnn() -> torch.nn.Module:
    detection = importlib.import_module("torchvision.models.detection")
    return detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None)


VISION = {
    "Swin, four blocks": (swin, "transformers"),
    'MobileNetV2, "same" padding': (mobilenet, "transformers"),
    'EfficientNet-B0, "same" padding': (efficientnet, "timm"),
    "Faster R-CNN": (faster_rcnn, "torchvision"),
}


@torch.no_grad()
def new_sizes(name: str, cache: str) -> list[float]:
    torch.manual_seed(0)
    model, times = VISION[name][0]().eval(), []
    compiled = lw.compile(model, cache_dir=cache)
    for size in IMAGES:
        seconds, result = seconds_of(compiled, image := torch.rand(1, 3, *size))
        torch.testing.assert_close(result[0], model(image)[0], atol=1e-3, rtol=1e-3)
        times.append(seconds)
    return times


def in_new_processes(count: int, function: Callable[..., Any], argument: Any) -> list[Any]:
    """One after another, with one cache."""
    results = []
    with tempfile.TemporaryDirectory(prefix="lampwork-bench-") as cache:
        for _ in range(count):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(function, argument, cache).result())
    return results


def main(output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS) -> None:
    compileall.compile_dir(PACKAGE, quiet=1)
    titles = {None: "SmolLM2-135M, which has 30 layers", 4: "With 4 layers", 40: "With 40 layers"}
    replies = {title: in_new_processes(2, first_reply, layers) for layers, title in titles.items()}
    installed = [name for name, (_, library) in VISION.items() if importlib.util.find_spec(library)]
    sizes = {name: in_new_processes(1, new_sizes, name)[0] for name in installed}
    tables = {
        "replies": markdown_table(
            ["Model", "Cold", "Warm", "Traces when warm"],
            [
                [title, f"{cold:.1f}", f"{warm:.2f}", str(traces)]
                for title, ((cold, _), (warm, traces)) in replies.items()
            ],
        ),
        "sizes": markdown_table(
            ["Model", *("x".join(map(str, size)) for size in IMAGES)],
            [[name, *(f"{one:.1f}" for one in times)] for name, times in sizes.items()],
        ),
    }
    data = {"replies": replies, "sizes": sizes, "tables": tables}
    publish(output / "starts", describe_machine("auto", torch.get_num_threads()), "\n\n".join(tables.values()), data)


if __name__ == "__main__":
    typer.run(main)
