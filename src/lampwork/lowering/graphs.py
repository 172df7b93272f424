"""Turns a list of ATen calls into a graph: by its rule where a call has one, and as a host call where not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import CPU, AtenCall, Control, Expansion, Formula, Ref, Unlowerable, sizes_in
from lampwork.ir.builder import Array, Builder
from lampwork.ir.indexing import dense_order, dense_strides
from lampwork.ir.nodes import Graph, SourceLine, Value
from lampwork.ir.sizes import Expr, Size, Symbol, as_atom, symbols_of
from lampwork.lowering.attention_operators import without_maxima
from lampwork.lowering.blocks import Blocks
from lampwork.lowering.complex_pairs import COMPLEX, Complex, as_real, parts_of
from lampwork.lowering.memory import Storages, WriteTarget
from lampwork.lowering.numbers import VIEWS_BY_DATA, RuntimeNumbers
from lampwork.lowering.promotion import PythonNumber
from lampwork.lowering.table import TABLE, Declined
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.aten import Operator
from lampwork.support.trees import leaves, map_leaves

_ITEM, _COPY, _TO_COPY, _VIEW_AS_REAL = map(aten.find, ("_local_scalar_dense", "copy_", "_to_copy", "view_as_real"))


class Fallback(NamedTuple):
    """A call that is left to torch. Draws, collectives and transfers are not counted: only torch can make them."""

    operator: str
    origin: SourceLine | None
    kind: Literal["built-in", "custom", "library"]


class Abilities(NamedTuple):
    """Which calls a target has kernels for. Those on the tensors of another device are always left to torch."""

    device: torch.device = CPU
    lacks: Callable[[AtenCall], bool] = lambda _: False
    is_for_library: Callable[[AtenCall], bool] = lambda _: False
    """Whether torch would hand it to a library, such as cuBLAS, that does it at least as well."""


def lower(expansion: Expansion, abilities: Abilities, inputs_overlap: bool) -> tuple[Graph, list[Fallback], set[int]]:
    """Also returns the operators that are left to torch, and the positions of the arguments that are written."""
    lowering = _Lowering(expansion, abilities)
    for position, call in enumerate(expansion.calls):
        try:
            lowering.add(call, expansion.calls, position)
        except Unlowerable as obstacle:
            obstacle.origin = call.origin
            raise
    lowering.finish(expansion)
    graph = Graph(lowering.builder.nodes, dict(expansion.symbols), inputs_overlap)
    roots = {position: lowering.memory.root(ref) for position, ref in expansion.all_inputs.items()}
    written = {position for position, root in roots.items() if not isinstance(root.node, nodes.Input)}
    return graph, lowering.fallbacks, written


class _Lowering:
    def __init__(self, expansion: Expansion, abilities: Abilities) -> None:
        self.builder, self.abilities = Builder(expansion.symbols), abilities
        self.memory = Storages(self.builder, abilities.device)
        self.numbers = RuntimeNumbers(self.builder, expansion.derived)
        self.blocks = Blocks(self.memory, self.numbers)
        self.fallbacks: list[Fallback] = []
        for position, ref in expansion.all_inputs.items():
            self.require_known([*ref.shape, *ref.strides])
            self.memory.add_argument(position, ref, position in expansion.consumed)

    def require_known(self, sizes: list[Size]) -> None:
        if unknown := symbols_of(*sizes) - self.builder.symbols:
            raise Unlowerable(f"nothing gives the size {unknown.pop()} a value")

    def add(self, call: AtenCall, calls: Sequence[AtenCall], position: int) -> None:
        self.builder.origin = call.origin
        call = without_maxima(call, self.abilities.device)
        parts = leaves((call.arguments, call.keywords, call.result))
        if sizes := [size for size in call.sizes if isinstance(size, Expr)]:
            self.numbers.derive(*sizes)
            self.require_known(sizes_in((call.arguments, call.keywords)))
        if isinstance(call.operator, Control):
            self.blocks.add(call.operator, call.arguments, calls[position + 1 :])
            return
        if isinstance(call.operator, Operator) and call.operator in VIEWS_BY_DATA:
            VIEWS_BY_DATA[call.operator](
                self.builder, call.result, *aten.bind(call.operator, call.arguments, call.keywords)
            )
            return
        is_complex = any(isinstance(one, complex) or getattr(one, "dtype", None) in COMPLEX for one in parts)
        if call.operator in TABLE.of_complex or not is_complex:
            self.view_as_real([one for one in parts if isinstance(one, Ref) and one in self.memory])
        is_ours = not (self.abilities.lacks(call) or self.abilities.is_for_library(call))
        if isinstance(call.operator, Operator) and is_ours and all(map(self.is_plain, parts)):
            try:
                (self.apply_complex_rule if is_complex else self.apply_rule)(call, call.operator)
                return
            except Declined:
                for result in leaves(call.result):
                    if isinstance(result, Ref) and result not in leaves((call.arguments, call.keywords)):
                        self.memory.roots.pop(result.storage, None)
        self.call_host(call)

    def is_plain(self, leaf: Any) -> bool:
        return not isinstance(leaf, Ref) or self.memory.is_plain(leaf)

    def view_as_real(self, refs: list[Ref]) -> None:
        """Makes readable the complex tensors that torch has returned."""
        for ref in refs:
            if (root := self.memory.root(ref)).dtype in COMPLEX:
                window = nodes.Window(0, root.dtype, root.shape, root.strides, 0)
                real = as_real(Ref(ref.storage, root.dtype, root.shape, root.strides, 0, device=ref.device))
                call = nodes.HostCall(_VIEW_AS_REAL, (window,), {}, kept=(0,))
                self.memory.adopt_as_real(ref, *self.builder.append(call, [root], _receptacle(real)))

    # ---- by a rule

    def operand(self, leaf: Any) -> Any:
        if isinstance(leaf, Formula):
            return PythonNumber.of(self.numbers.value(leaf))
        if not isinstance(leaf, Ref):
            return leaf
        return self.memory.read_complex(leaf) if leaf.dtype in COMPLEX else self.memory.read(leaf)

    def apply_complex_rule(self, call: AtenCall, operator: Operator) -> None:
        if (rule := TABLE.of_complex.get(operator)) is None:
            raise Declined
        arguments = aten.bind(operator, call.arguments, call.keywords)
        value = rule(self.builder, call.result, *map_leaves(self.operand, arguments))
        if operator is _COPY:
            is_complex = call.result.dtype in COMPLEX
            targets = parts_of(call.result) if is_complex else [call.result]
            _require_writable(targets)
            for target, part in zip(
                targets, list(map(self.builder.copy, value if is_complex else [value])), strict=True
            ):
                self.memory.write(target, part)
        elif call.result.dtype in COMPLEX:
            self.memory.define_complex(call.result, Complex.of(self.builder, value, call.result.dtype.to_real()))
        else:
            self.define(call.result, value)

    def apply_rule(self, call: AtenCall, operator: Operator) -> None:
        arguments = aten.bind(operator, call.arguments, call.keywords)
        written = [leaf for leaf in leaves(aten.written(operator, call.arguments, call.keywords)) if leaf is not None]
        _require_writable(written)
        if operator is _ITEM:
            self.numbers.bind(call.result, self.builder.reshape(self.memory.read(arguments[0]), ()))
        elif update := TABLE.updates.get(operator):
            others = map_leaves(self.operand, arguments[1:])
            if not written:
                self.define(call.result, self.memory.read(arguments[0]))
            update(self.builder, WriteTarget(self.memory, written[0] if written else call.result), *others)
        elif rule := TABLE.lowerings.get(operator):
            operands = [
                WriteTarget(self.memory, one) if isinstance(one, Ref) and any(one is ref for ref in written) else one
                for one in arguments
            ]
            first_new = len(self.builder.nodes)
            results = rule(self.builder, call.result, *map_leaves(self.operand, operands))
            fresh = {result for node in self.builder.nodes[first_new:] for result in node.results}
            for ref, value in zip(leaves(call.result), leaves(results), strict=True):
                if isinstance(ref, Ref):
                    self.define(ref, value, fresh)
        else:
            raise Declined

    def define(self, ref: Ref, value: Any, unowned: set[Value] | None = None) -> None:
        if ref in self.memory:
            raise Declined
        value = self.builder.broadcast(self.builder.cast(value, ref.dtype), ref.shape)
        if unowned and value in unowned and isinstance(value.node, nodes.Elementwise | nodes.Scatter | nodes.Empty):
            unowned.remove(value)
        else:
            value = self.builder.copy(value)
        self.memory.define(ref, value)

    # ---- by torch

    def present(self, tree: Any, operands: dict[Value, int], may_be_whole: bool = True) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return self.memory.expose(leaf, operands, may_be_whole)
            if isinstance(leaf, Formula):
                scalar = self.builder.copy(self.numbers.value(leaf))
                scalar.pinned = ()
                return nodes.Item(operands.setdefault(scalar, len(operands)))
            return leaf

        return map_leaves(convert, tree)

    def call_host(self, call: AtenCall) -> None:
        assert not isinstance(call.operator, Control)
        function: Callable[..., Any] = call.operator
        written: list[Ref] = []
        if isinstance(call.operator, Operator):
            written = [ref for ref in leaves(aten.written(call.operator, call.arguments, call.keywords)) if ref]
            if not aten.is_built_in(call.operator):
                if call.autocast:
                    function = aten.UnderAutocast(function, call.autocast, self.abilities.device.type)
                is_bookkeeping = call.operator.namespace == "lampwork" and not TABLE.has_lowering(call.operator)
                if not (is_bookkeeping or call.operator.namespace.endswith("c10d_functional")):
                    self.fallbacks.append(Fallback(call.operator.name(), call.origin, "custom"))
            elif self.abilities.is_for_library(call):
                self.fallbacks.append(Fallback(str(call.operator), call.origin, "library"))
            elif (TABLE.has_lowering(call.operator) or not aten.is_random(call.operator)) and not self.is_transfer(
                call
            ):
                self.fallbacks.append(Fallback(str(call.operator), call.origin, "built-in"))

        operands: dict[Value, int] = {}
        arguments, keywords = self.present((call.arguments, call.keywords), operands)
        targets = {self.memory.root(ref): ref for ref in written}
        versions = [Array(old.dtype, old.shape, old.pinned) for old in targets]

        returned = leaves(call.result)
        places = [
            place
            for place, leaf in enumerate(returned)
            if isinstance(leaf, Expr | Formula) or (isinstance(leaf, Ref) and leaf not in self.memory)
        ]
        received = [_receptacle(returned[place]) for place in places]
        learns = self.learn([size for value in received for size in value.shape])
        node = nodes.HostCall(
            function, arguments, keywords, tuple(map(operands.__getitem__, targets)), tuple(places), learns
        )
        self.builder.append(node, list(operands), *versions, *received)  # type: ignore[arg-type]

        for ref, version in zip(targets.values(), versions, strict=True):
            self.memory.replace_root(ref, version)
        for place, value in zip(places, received, strict=True):
            if not isinstance(leaf := returned[place], Ref):
                self.numbers.bind(leaf, value)
            elif leaf in self.memory:
                raise Unlowerable(f"two results of {call.operator} share memory")
            elif leaf.conjugate or leaf.negative or (value.pinned != leaf.strides and not self.memory.is_plain(leaf)):
                raise Unlowerable(f"{call.operator} returns a view of a tensor of its own")
            else:
                self.memory.define(leaf, value)

    def is_transfer(self, call: AtenCall) -> bool:
        """Whether it only copies between devices, or works on a number that is passed as a tensor on the CPU."""
        refs = [leaf for leaf in leaves((call.arguments, call.keywords, call.result)) if isinstance(leaf, Ref)]
        elsewhere = [ref for ref in refs if ref.device != self.abilities.device]
        is_number = len(elsewhere) == len(refs) and not any(ref.shape for ref in refs)
        return bool(elsewhere) and (is_number or call.operator in (_COPY, _TO_COPY))

    def learn(self, sizes: list[Size]) -> tuple[Symbol, ...]:
        """The symbols that a host call's results give values to."""
        unknown = symbols_of(*sizes) - self.builder.symbols
        if not unknown <= set(map(as_atom, sizes)):
            raise Unlowerable("a size that depends on data appears only inside a formula")
        self.builder.symbols |= unknown
        return tuple(sorted(unknown))

    def finish(self, expansion: Expansion) -> None:
        self.builder.origin = None
        self.numbers.derive(*sizes_in(expansion.outputs))
        self.require_known(sizes_in(expansion.outputs))
        operands: dict[Value, int] = {}
        outputs = [
            self.present(output, operands, place in expansion.whole_outputs)
            for place, output in enumerate(expansion.outputs)
        ]
        saved = frozenset(outputs[place].operand for place in expansion.saved)
        self.builder.append(nodes.Return(tuple(outputs), saved), list(operands))  # type: ignore[arg-type]


def _require_writable(refs: Sequence[Ref]) -> None:
    """Eager refuses most writes to an expanded tensor, and negates what is written to a negative view."""
    for ref in refs:
        if ref.negative or any(stride == 0 and size != 1 for size, stride in zip(ref.shape, ref.strides, strict=True)):
            raise Declined


def _receptacle(result: Ref | Expr | Formula) -> Array:
    if isinstance(result, Ref):
        is_dense = result.offset == 0 and dense_order(result.shape, result.strides) is not None
        return Array(result.dtype, result.shape, result.strides if is_dense else dense_strides(result.shape))
    return Array(torch.float64 if isinstance(result, Formula) and result.function == "Symbol" else torch.int64, (), ())
