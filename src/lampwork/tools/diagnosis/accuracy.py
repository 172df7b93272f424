"""What quantizing costs a model on some calls: each layer by itself, and the whole."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lampwork.dispatch.api import compile
from lampwork.ir.formats import Layout
from lampwork.ir.quantization import rounded
from lampwork.quantization.api import quantize
from lampwork.quantization.layers import QuantizedLayer
from lampwork.support.calls import Arguments
from lampwork.tools.diagnosis.comparison import named_leaves


@dataclass
class Error:
    """The norm of the differences over the norm of the right values, both over all calls."""

    differences: float = 0.0
    values: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = actual.double(), expected.double()
        self.differences += float((actual - expected).where(actual != expected, 0).square().sum())
        self.values += float(expected.nan_to_num(0, 0, 0).square().sum())

    def __float__(self) -> float:
        return float((self.differences / self.values) ** 0.5) if self.values else 0.0


@dataclass
class LayerCost:
    """A layer's errors, given the input that the float model gave it."""

    name: str
    layout: Layout
    of_weights: Error
    in_all: Error
    """With its activations rounded too."""


@dataclass
class Cost:
    layers: list[LayerCost]
    """Those that ran, the worst first."""
    results: dict[str, Error]
    float_bytes: int
    bytes: int


@torch.no_grad()
def measure_cost(
    model: nn.Module,
    calls: Iterable[tuple[Sequence[Any], Mapping[str, Any]]],
    format: str,
    calibration: Iterable[Arguments] | None,
    keep_float: Sequence[str],
) -> Cost:
    twin = quantize(copy.deepcopy(model), format, calibration, keep_float)
    fast, layers, results = compile(twin), list[LayerCost](), dict[str, Error]()
    with contextlib.ExitStack() as hooks:
        for name, layer in twin.named_modules():
            if isinstance(layer, QuantizedLayer):
                layers.append(LayerCost(name, layer.layout_of(layer.quantized_names[0]), Error(), Error()))
                hook = functools.partial(_compare, layers[-1], layer)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        for args, kwargs in calls:
            expected, actual = (
                dict(named_leaves(one(*copy.deepcopy(args), **copy.deepcopy(kwargs)))) for one in (model, fast)
            )
            for name, right in expected.items():
                if (
                    isinstance(right, Tensor)
                    and right.is_floating_point()
                    and getattr(actual.get(name), "shape", None) == right.shape
                ):
                    results.setdefault(name or "the result", Error()).add(actual[name], right)
    layers = sorted((one for one in layers if one.in_all.values), key=lambda one: -float(one.in_all))
    return Cost(layers, results, _bytes(model), _bytes(twin))


def _compare(
    cost: LayerCost, layer: QuantizedLayer, _: nn.Module, args: Sequence[Any], kwargs: Any, expected: Any
) -> None:
    if not isinstance(expected, Tensor):
        return
    cost.of_weights.add(actual := layer.forward(*args, **kwargs), expected)
    if args and layer.quantized_names == ("weight",) and not isinstance(layer, nn.Embedding):
        dimension = -1 - len(getattr(layer, "kernel_size", ()))
        x = args[0].movedim(dimension, -1)
        x = (
            rounded(x.reshape(-1, x.shape[-1]), cost.layout.activations, layer._buffers["weight_scaling"])
            .to(x.dtype)
            .view(x.shape)
        )
        actual = layer.forward(x.movedim(-1, dimension), *args[1:], **kwargs)
    cost.in_all.add(actual, expected)


def _bytes(model: nn.Module) -> int:
    return sum(one.nbytes for one in (*model.parameters(), *model.buffers()))
