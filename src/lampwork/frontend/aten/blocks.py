"""Expands `cond`, `while_loop`, `scan` and `map` in line, as blocks of calls that write their results to memory."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from lampwork.frontend.aten.examples import depends_on_data
from lampwork.frontend.aten.fake_run import example_of, source_line
from lampwork.frontend.aten.recorder import snapshot
from lampwork.frontend.aten.traced import TracedTensor
from lampwork.ir.aten_calls import AtenCall, Control, Expansion, Ref
from lampwork.ir.sizes import Size, Symbol
from lampwork.support.trees import leaves

_aten = torch.ops.aten
_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymBool: torch.bool, int: torch.int64, bool: torch.bool}


class Expander(Protocol):
    expansion: Expansion

    def new_storage(self) -> int: ...
    def note_write(self, ref: Ref) -> None: ...
    def convert(self, leaf: Any) -> Any: ...
    def run(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> Any: ...


def can_inline(name: str, node: fx.Node) -> bool:
    """Memory for the results is taken before a block runs, so a `cond` whose branches differ in size cannot be."""
    given = {str(size) for one in node.all_input_nodes if _is_tensor(one) for size in example_of(one).shape}
    results = leaves(example_of(node))
    sizes = [size for one in results if isinstance(one, Tensor) for size in one.shape]
    is_plain = all(isinstance(one, (Tensor, *_NUMBER_TYPES)) for one in results)
    return is_plain and not (name == "cond" and any(depends_on_data(size) and str(size) not in given for size in sizes))


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example_of(node), Tensor)


def _parameters(graph: fx.GraphModule) -> list[Any]:
    return [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]


class BlockWriter:
    """Each public method has the name of an operator, and takes its arguments."""

    def __init__(self, expander: Expander, node: fx.Node) -> None:
        self.expander, self.origin, self.examples = expander, source_line(node), leaves(example_of(node))

    def cond(self, predicate: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]) -> Any:
        results = list(map(self._allocate, self.examples))
        with self._block(Control.IF, self._operand(predicate)):
            self._assign(results, self.expander.run(if_true, operands))
            self._emit(Control.ELSE)
            self._assign(results, self.expander.run(if_false, operands))
        return self._read(results, self.examples)

    def while_loop(
        self, condition: fx.GraphModule, body: fx.GraphModule, initial: Sequence[Any], others: Sequence[Any]
    ) -> Any:
        state = list(map(self._allocate, _parameters(body)[: len(initial)]))
        goes_on = self._allocate(True)
        self._assign([goes_on, *state], [True, *initial])
        with self._block(Control.WHILE, goes_on.ref):
            self._assign([goes_on], self.expander.run(condition, [*self._read(state, _parameters(condition)), *others]))
            with self._block(Control.IF, goes_on.ref):
                self._update(state, self.expander.run(body, [*self._read(state, _parameters(body)), *others]))
        return self._read([self._like(*pair) for pair in zip(self.examples, state, strict=True)], self.examples)

    def scan(self, body: fx.GraphModule, initial: Sequence[Any], inputs: Sequence[Any], others: Sequence[Any]) -> Any:
        parameters, carried = _parameters(body), len(initial)
        state, stacks = (list(map(self._allocate, some)) for some in (parameters[:carried], self.examples[carried:]))
        self._assign(state, initial)
        counter = Symbol(f"step{self.expander.new_storage()}", 0, 0)
        with self._block(Control.FOR, inputs[0].ref.shape[0], counter):
            items = [
                self._like(example, _item(one, counter.expr))
                for one, example in zip(inputs, parameters[carried:], strict=False)
            ]
            results = leaves(self.expander.run(body, [*state, *items, *others]))
            self._assign([_item(stack, counter.expr) for stack in stacks], results[carried:])
            self._update(state, results[:carried])
        return (*map(self._like, self.examples, state), *stacks)

    def map_impl(self, body: fx.GraphModule, inputs: Sequence[Any], others: Sequence[Any]) -> Any:
        return self.scan(body, (), inputs, others)

    def _emit(self, operator: Any, *arguments: Any, result: Any = None) -> None:
        self.expander.expansion.calls.append(AtenCall(operator, arguments, {}, result, self.origin))

    @contextlib.contextmanager
    def _block(self, control: Control, *arguments: Any) -> Iterator[None]:
        self._emit(control, *arguments)
        yield
        self._emit(Control.END)

    def _operand(self, value: Any) -> Any:
        return value.ref if isinstance(value, TracedTensor) else self.expander.convert(value)

    def _allocate(self, example: Any) -> TracedTensor:
        """A number gets a tensor of no dimensions."""
        is_tensor = isinstance(example, Tensor)
        fake = torch.empty_like(example) if is_tensor else torch.empty((), dtype=_NUMBER_TYPES[type(example)])
        ref = self.expander.convert(snapshot(fake, self.expander.new_storage()))
        self._emit(_aten.empty.memory_format, ref.shape, result=ref)
        return TracedTensor(ref, fake)

    def _assign(self, targets: Sequence[TracedTensor], values: Any) -> None:
        for target, value in zip(targets, leaves(values), strict=True):
            source = self._operand(value)
            if not isinstance(source, Ref):
                self._emit(_aten.scalar_tensor.default, source, result=(source := self._fresh(target.ref)))
            self._emit(_aten.copy_.default, target.ref, source, result=target.ref)
            self.expander.note_write(target.ref)

    def _fresh(self, like: Ref) -> Ref:
        return like.on(self.expander.new_storage())

    def _like(self, example: Any, value: Any) -> TracedTensor:
        self._assign([copy := self._allocate(example)], [value])
        return copy

    def _update(self, state: Sequence[TracedTensor], values: Any) -> None:
        """A new value may be a view of the old state, so all are read before any is written."""
        self._assign(state, [self._like(one.pattern, value) for one, value in zip(state, leaves(values), strict=True)])

    def _read(self, stored: Sequence[TracedTensor], examples: Sequence[Any]) -> tuple[Any, ...]:
        """Where an example is a number, its symbol gets the stored value."""
        for one, example in zip(stored, examples, strict=False):
            if not isinstance(example, Tensor):
                self._emit(_aten._local_scalar_dense.default, one.ref, result=self.expander.convert(example))
        return tuple(one if isinstance(x, Tensor) else x for one, x in zip(stored, examples, strict=False))


def _item(stack: TracedTensor, position: Size) -> TracedTensor:
    """It is only ever copied, so it needs no fake of its own."""
    ref = stack.ref
    offset = ref.offset + position * ref.strides[0]
    item = dataclasses.replace(ref, shape=ref.shape[1:], strides=ref.strides[1:], offset=offset)
    return TracedTensor(item, stack.pattern, is_view=True)
