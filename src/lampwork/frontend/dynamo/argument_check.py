"""Checks a graph's tensors at each call, where the guards are Dynamo's and a user can weaken them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor

from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import example_of, fake_mode_of
from lampwork.frontend.aten.symbolic import SymbolTable
from lampwork.ir.nodes import SymbolSource
from lampwork.ir.sizes import Atom, Size, Symbol, as_atom, evaluate, symbols_of
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.state import TensorFacts, tensors_check


class ArgumentCheck:
    def __init__(self, graph: fx.GraphModule) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        numbers = SymbolTable(fake_mode_of(graph).shape_env)
        self._symbols: dict[Symbol, SymbolSource] = {}
        self._varying: list[tuple[SymbolSource, Size]] = []
        self._fixed: dict[int, tuple[Any, ...]] = {}
        for position, example in enumerate(map(example_of, placeholders)):
            sizes = [(SymbolSource(position, "value"), example)] if examples.as_symbol(example) is not None else []
            if type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested:
                layout = example.shape, example.stride()
                fixed = (tuple(size if type(size) is int else None for size in part) for part in layout)
                self._fixed[position] = example.dtype, example.device, example.is_conj(), example.is_neg(), *fixed
                sizes += [(SymbolSource(position, "size", n), size) for n, size in enumerate(example.shape)]
                sizes += [(SymbolSource(position, "stride", n), size) for n, size in enumerate(example.stride())]
            for source, size in ((source, numbers.convert(size)) for source, size in sizes if type(size) is not int):
                if not (
                    isinstance(symbol := as_atom(size), Symbol) and self._symbols.setdefault(symbol, source) is source
                ):
                    self._varying.append((source, size))
        self._varying = [(source, size) for source, size in self._varying if symbols_of(size) <= self._symbols.keys()]
        self._quick: Callable[..., bool] = lambda *_: False

    def passes(self, arguments: Sequence[Any]) -> bool:
        tensors = [arguments[position] for position in self._fixed]
        if tensors and not self._quick(*tensors):
            if not all(map(_fits, tensors, self._fixed.values())):
                return False
            facts = [
                TensorFacts.of(x)._replace(shape=fixed[-2], strides=fixed[-1])
                for x, fixed in zip(tensors, self._fixed.values(), strict=True)
            ]
            self._quick = tensors_check(tensors, facts)
        values: dict[Atom, int] = {symbol: _read(arguments, source) for symbol, source in self._symbols.items()}
        return all(
            _read(arguments, source) == evaluate(size, values) or _is_idle(arguments, source)
            for source, size in self._varying
        )


def _fits(tensor: Any, fixed: tuple[Any, ...]) -> bool:
    *kind, shape, strides = fixed
    if not (isinstance(tensor, Tensor) and tensor.layout == torch.strided and aten.has_memory(tensor)):
        return False
    if [tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()] != kind or tensor.dim() != len(shape):
        return False
    axes = zip(shape, strides, tensor.shape, tensor.stride(), strict=True)
    return all(size in (None, actual) and (stride in (None, step) or actual < 2) for size, stride, actual, step in axes)


def _read(arguments: Sequence[Any], source: SymbolSource) -> Any:
    value = arguments[source.position]
    return value if source.attribute == "value" else getattr(value, source.attribute)(source.dimension)


def _is_idle(arguments: Sequence[Any], source: SymbolSource) -> bool:
    """A stride that no address depends on."""
    tensor = arguments[source.position]
    return source.attribute == "stride" and (tensor.shape[source.dimension] < 2 or not tensor.numel())
