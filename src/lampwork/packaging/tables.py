"""Writes what `runtime/c/package.h` asks of generated code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lampwork.frontend.export.flattening import SizeSource
from lampwork.ir.aten_calls import Formula
from lampwork.ir.sizes import Atom, Expr, Quotient, Shape, Symbol, show, symbols_of
from lampwork.packaging.container import ONLY_FUNCTION
from lampwork.runtime import script
from lampwork.runtime.blocks import lay_out
from lampwork.runtime.script import Script
from lampwork.support.dtypes import DTYPES
from lampwork.targets.cpu.emitter import syntax
from lampwork.targets.cpu.emitter.syntax import Writer

_COMPARISONS = {"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<="}
_COMPARISONS |= {"StrictGreaterThan": ">", "GreaterThan": ">="}
_CONNECTIVES = {"And": ("&&", "and"), "Or": ("||", "or")}


class Port(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    strides: Shape = ()
    is_written: bool = False
    is_number: bool = False

    @property
    def fixed_shape(self) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self.shape]


class WeightPlaces(NamedTuple):
    offsets: Sequence[int]
    stored_bytes: int
    zero_bytes: int
    state: Sequence[tuple[int, int]] | None
    """The offset and the bytes of each weight that any function writes to."""


@dataclass
class Tables:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    symbols: dict[Symbol, SizeSource]
    relations: Sequence[Formula]
    weights: WeightPlaces
    writes_weights: bool
    script: Script | None
    """This is None for a package that needs torch."""
    arguments: Sequence[int]
    name: str = ONLY_FUNCTION


def is_plain_relation(condition: object, symbols: Iterable[Symbol]) -> bool:
    """Whether it only compares polynomials of these symbols."""
    if not isinstance(condition, Formula):
        return False
    if condition.function in _CONNECTIVES:
        return all(is_plain_relation(one, symbols) for one in condition.operands)
    sizes = [one for one in condition.operands if isinstance(one, int | Expr)]
    return condition.function in _COMPARISONS and len(sizes) == 2 and symbols_of(*sizes) <= set(symbols)


def write_tables(tables: Tables) -> str:
    out, program = Writer(), tables.script
    out.line('#include "package.h"', '#include "scalar.h"', "")
    _array(out, "lw_port inputs", map(_port, tables.inputs))
    _array(out, "lw_port outputs", map(_port, tables.outputs))
    _array(out, "lw_symbol_source sources", map(_braces, tables.symbols.values()))
    _array(out, "int64_t weight_offsets", map(str, tables.weights.offsets))
    _array(out, "lw_span state", map(_braces, tables.weights.state or ()))
    _array(out, "int32_t arguments", map(str, tables.arguments))
    _array(out, "lw_output_plan output_plans", _output_plans(program) if program else ())
    offsets, constant_bytes = lay_out(constant.bytes for constant in (program.constants if program else ()))
    _array(out, "int64_t constant_offsets", map(str, offsets))
    failures = program.failures if program else ()
    _array(
        out, "lw_failure failures", (_braces((_text(f.error.__name__), _text(f.message), f.details)) for f in failures)
    )

    declarations = [f"const int64_t {one.name} = symbols[{n}];" for n, one in enumerate(tables.symbols)]
    with out.block("static void lay_out(const int64_t *symbols, int32_t input, lw_tensor *expected)"):
        out.line(*declarations)
        for number, port in enumerate(tables.inputs):
            with out.block(f"if (input == {number})"):
                for d, (size, stride) in enumerate(zip(port.shape, port.strides, strict=True)):
                    out.line(
                        f"expected->shape[{d}] = {syntax.size(size)}, expected->strides[{d}] = {syntax.size(stride)};"
                    )
    with out.block("static const char *broken_relation(const int64_t *symbols)"):
        out.line(*declarations)
        out.line(*(f"if (!({_in_c(one)})) return {_text(_in_words(one, tables))};" for one in tables.relations))
        out.line("return NULL;")

    signature = _braces((len(tables.inputs), len(tables.outputs), "inputs", "outputs"))
    weights = len(tables.weights.offsets), "weight_offsets", tables.weights.stored_bytes, int(tables.writes_weights)
    with out.block("const lw_package lw_this_package =", ";"):
        out.line(f"{_braces((signature, len(tables.symbols), *weights, int(program is None)))},")
        out.line(f"sources, lay_out, broken_relation, arguments, {len(tables.arguments)},")
        out.line(f"{program.slot_count if program else 0}, output_plans, failures,")
        out.line(f"constant_offsets, {len(offsets)}, {constant_bytes}, {tables.weights.zero_bytes},")
        out.line(f"{_braces((_text(tables.name), 'state', len(tables.weights.state or ())))},")
    return out.text()


def _braces(parts: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, parts)) or 0}}}"


def _array(out: Writer, declaration: str, items: Iterable[str]) -> None:
    with out.block(f"static const {declaration}[] =", ";"):
        out.line(*([f"{item}," for item in items] or ["0" if declaration.startswith("int") else "{0}"]))


def _text(text: str) -> str:
    """A string literal, in which all but the plainest characters are octal."""
    spelled = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(spelled)}"'


def _port(port: Port) -> str:
    return _braces(
        (
            _text(port.name),
            hex(DTYPES[port.dtype].code),
            len(port.shape),
            int(port.is_written),
            _braces(port.fixed_shape),
        )
    )


def _output_plans(program: Script) -> list[str]:
    def sizes(shape: script.SlotSizes) -> str:
        return _braces(~size.number if isinstance(size, script.Slot) else size for size in shape)

    def plan(output: script.SlotTensor | script.TensorView) -> str:
        """A complex output is a view of all of a real tensor."""
        request, allocation = allocations[output.base if isinstance(output, script.TensorView) else output]
        layout = output if isinstance(output, script.TensorView) else allocation
        return _braces((allocation.slot, request, sizes(layout.shape), sizes(layout.strides)))

    allocations: dict[object, tuple[int, script.Allocate]] = {
        script.SlotTensor(action.slot): (request, action)
        for request, actions in enumerate((program.prologue, *program.requests), start=-1)
        for action in actions
        if isinstance(action, script.Allocate)
    }
    return list(map(plan, program.outputs))


def _in_c(relation: object) -> str:
    if not isinstance(relation, Formula):
        assert isinstance(relation, int | Expr)
        return syntax.size(relation)
    sign = _COMPARISONS.get(relation.function) or _CONNECTIVES[relation.function][0]
    return f" {sign} ".join(f"({_in_c(one)})" for one in relation.operands)


def _in_words(relation: Formula, tables: Tables) -> str:
    def spell(atom: Atom) -> str:
        if not isinstance(atom, Symbol):
            first, second = (show(one, spell) for one in atom.operands)
            return f"(({first}) // ({second}))" if isinstance(atom, Quotient) else f"max({first}, {second})"
        number, dimension, factor, offset, _, _ = tables.symbols[atom]
        name = tables.inputs[number].name + (f".shape[{dimension}]" if dimension >= 0 else "")
        return name if (factor, offset) == (1, 0) else f"(({name} - {offset}) // {factor})"

    def side(part: object) -> str:
        return f"({_in_words(part, tables)})" if isinstance(part, Formula) else show(part, spell)  # type: ignore[arg-type]

    sign = _COMPARISONS.get(relation.function) or _CONNECTIVES[relation.function][1]
    return f" {sign} ".join(map(side, relation.operands))
