"""Takes wrapper subclasses, such as torchao's quantized weights, out of a graph.

Each becomes its inner tensors. A node that uses one wraps them again and calls what it did, so expanding that node
records the plain operators that the subclass turns it into.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import example_of, function_of
from lampwork.ir.aten_calls import Unlowerable
from lampwork.support.pytorch import subclasses
from lampwork.support.trees import leaves, map_leaves


class Unwrapped(NamedTuple):
    graph: fx.GraphModule
    arguments: tuple[tuple[int, str], ...]
    """For each of its arguments: the position of the original, and the attributes that lead from there."""
    outputs: tuple[Tensor | None, ...]
    """For each of the original's outputs, the example of a wrapper that takes the next few of its own."""


def is_wrapper(example: Any) -> bool:
    return isinstance(example, Tensor) and subclasses.is_wrapper(example)


def can_unwrap(example: Tensor) -> bool:
    """A gradient would have to be wrapped too, and a distributed or jagged tensor has more state than its parts."""
    is_special = example.is_nested or type(example).__module__.startswith("torch.distributed")
    return not (is_special or (example.requires_grad and torch.is_grad_enabled()))


def unwrap(module: fx.GraphModule) -> Unwrapped | None:
    """It is None if no argument is a wrapper."""
    placeholders = module.graph.find_nodes(op="placeholder")
    if not any(is_wrapper(example_of(node)) for node in placeholders):
        return None
    unwrapper, arguments = _Unwrapper(), list[tuple[int, str]]()
    for position, node in enumerate(placeholders):
        arguments += ((position, path) for path in unwrapper.add_placeholder(node))
    *body, last = (node for node in module.graph.nodes if node.op != "placeholder")
    for node in body:
        unwrapper.add(node)
    returned = leaves(last.args[0])
    unwrapper.graph.output(tuple(leaves(fx.node.map_arg(returned, unwrapper.copies.__getitem__))))
    outputs = (
        example_of(one) if isinstance(one, fx.Node) and is_wrapper(example_of(one)) else None for one in returned
    )
    unwrapped = fx.GraphModule(module, unwrapper.graph)
    unwrapped.meta.update(module.meta)
    return Unwrapped(unwrapped, tuple(arguments), tuple(outputs))


def _parts(example: Any) -> Any:
    return list(subclasses.parts(example).values()) if is_wrapper(example) else example


class _Unwrapper:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        """A wrapper has a list of nodes."""
        self.functions: dict[Hashable, Callable[..., Any]] = {}

    def add_placeholder(self, node: fx.Node) -> list[str]:
        if not is_wrapper(example := example_of(node)):
            self.copies[node] = self.graph.node_copy(node)
            self.copies[node].meta |= {
                examples.WEIGHT: examples.is_weight(node),
                examples.NAME: examples.weight_name(node),
            }
            return [""]
        if not can_unwrap(example):
            raise Unlowerable(f"it has a tensor of the subclass {type(example).__name__}")
        parts, self.copies[node] = subclasses.parts(example), []
        for path, part in parts.items():
            self.copies[node].append(new := self.graph.placeholder(f"{node.name}_{len(self.copies[node])}"))
            new.meta = {
                "val": part,
                examples.WEIGHT: examples.is_weight(node),
                examples.NAME: examples.weight_name(node) + path,
            }
        return [path.removeprefix(".") for path in parts]

    def add(self, node: fx.Node) -> None:
        wrapped = [one for one in node.all_input_nodes if any(map(is_wrapper, leaves(example_of(one))))]
        if node.target is operator.getitem and wrapped and isinstance(example_of(wrapped[0]), tuple | list):
            self.copies[node] = self.copies[wrapped[0]][node.args[1]]
        elif wrapped or any(map(is_wrapper, leaves(example_of(node)))):
            arguments = fx.node.map_arg((node.args, node.kwargs), self.copies.__getitem__)
            call = self.graph.call_function(self.on_parts(node), arguments)
            call.meta = {"stack_trace": node.meta.get("stack_trace")}
            self.copies[node] = self.items(call, map_leaves(_parts, example_of(node)))
        else:
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)

    def items(self, node: fx.Node, example: Any) -> Any:
        if not isinstance(example, tuple | list):
            node.meta["val"] = example
            return node
        return [self.items(self.graph.call_function(operator.getitem, (node, n)), one) for n, one in enumerate(example)]

    def on_parts(self, node: fx.Node) -> Callable[..., Any]:
        """Equal layers get the same function, so that its expansion is remembered."""
        function, templates = function_of(node), fx.node.map_arg((node.args, node.kwargs), example_of)

        def call(args: Any, keywords: Any) -> Any:
            args, keywords = _wrapped_like(templates, (args, keywords))
            return map_leaves(_parts, function(*args, **keywords))

        return self.functions.setdefault((node.target, tuple(_describe(leaves(templates)))), call)


def _wrapped_like(template: Any, given: Any) -> Any:
    if is_wrapper(template):
        parts = iter(given)
        return subclasses.map_parts(lambda _: next(parts), template)
    if isinstance(template, dict):
        return {name: _wrapped_like(one, given[name]) for name, one in template.items()}
    if isinstance(template, tuple | list) and any(map(is_wrapper, leaves(template))):
        return type(given)(map(_wrapped_like, template, given))
    return given


def _describe(templates: list[Any]) -> Iterator[Hashable]:
    """Contexts are compared by their text, which is all that can be asked of any object."""
    for one in templates:
        if is_wrapper(one):
            names, context = one.__tensor_flatten__()
            has_tensors = any(isinstance(leaf, Tensor) for leaf in leaves(context))
            yield (
                type(one),
                str((one.shape, one.stride(), one.dtype, names)),
                object() if has_tensors else repr(context),
            )
            yield from _describe([getattr(one, name) for name in names])
        else:
            yield None
