"""LSTM, GRU and RNN. A layer multiplies all its inputs at once, and then loops over the steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.sizes import Size, maximum
from lampwork.lowering.linear import matmul
from lampwork.lowering.movement import place
from lampwork.lowering.promotion import equals
from lampwork.lowering.reductions import scan
from lampwork.lowering.table import Declined, lowers


class _Weights(NamedTuple):
    """Of one direction of one layer."""

    of_input: Array
    of_state: Array
    input_bias: Array | None
    state_bias: Array | None
    projection: Array | None


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    x.builder.require_equal(x.shape[-1], weight.shape[1])
    if isinstance(x.shape[-1], int) and x.shape[-1] != weight.shape[1]:
        raise Declined
    product = matmul(x.to(weight.dtype), x.builder.transpose(weight))
    return product if bias is None else product + bias.widen()


def _gates(x: Array, count: int) -> list[Array]:
    width = x.shape[1] // count
    return [x.builder.narrow(x, 1, number * width, width) for number in range(count)]


# ---- cells. Each takes the input's share of the gates, and returns the new states

_Store = Callable[[int, Array], Array]
"""Writes the state with some number, and returns it as it is stored."""


def _lstm(from_input: Array, states: Sequence[Array], weights: _Weights, store: _Store) -> None:
    gates = from_input + _linear(states[0], weights.of_state, weights.state_bias)
    admit, keep, candidate, emit = _gates(gates, 4)
    cell = store(1, keep.apply("sigmoid") * states[1].widen() + admit.apply("sigmoid") * candidate.apply("tanh"))
    hidden = emit.apply("sigmoid") * cell.widen().apply("tanh")
    store(0, hidden if weights.projection is None else _linear(hidden, weights.projection))


def _gru(from_input: Array, states: Sequence[Array], weights: _Weights, store: _Store) -> None:
    given, held = _gates(from_input, 3), _gates(_linear(states[0], weights.of_state, weights.state_bias), 3)
    reset, keep = ((given[n] + held[n]).apply("sigmoid") for n in range(2))
    candidate = (given[2] + reset * held[2]).apply("tanh")
    store(0, (states[0].widen() - candidate) * keep + candidate)


def _plain(
    activation: Callable[[Array], Array], from_input: Array, states: Sequence[Array], weights: _Weights, store: _Store
) -> None:
    store(0, activation(from_input + _linear(states[0], weights.of_state, weights.state_bias)))


_CELLS: dict[str, Callable[..., None]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": functools.partial(_plain, lambda x: x.apply("tanh")),
    "rnn_relu": functools.partial(_plain, lambda x: x.apply("maximum", 0)),
}


# ---- layers


def _direction(
    cell: Callable[..., None],
    x: Array,
    initial: Sequence[Array],
    weights: _Weights,
    output: Array,
    is_reverse: bool,
    is_live: Array | None,
) -> list[Array]:
    """Fills one direction's part of the output, and returns that and the last states. `x` is [step, row, channel]."""
    b, (steps, rows, _) = x.builder, x.shape
    from_inputs = _linear(x, weights.of_input, weights.input_bias)
    carried = [output, *map(b.copy, initial)]
    with b.loop(steps, carried) as counter:
        step = steps - 1 - counter if is_reverse else counter

        def at_step(values: Array) -> Array:
            return b.view(values, values.shape[1:], lambda *at: (step, *at))

        def store(number: int, state: Array) -> Array:
            old = carried[1 + number]
            state = state.to(old.dtype) if is_live is None else at_step(is_live).select(state.to(old.dtype), old)
            carried[1 + number] = b.overwrite(old, state)
            return carried[1 + number]

        cell(at_step(from_inputs), carried[1:], weights, store)
        width = carried[1].shape[1]
        carried[0] = place(carried[0], b.reshape(carried[1], (1, rows, width)), (step, 0, width * is_reverse))
    return carried


def _layers(
    cell: Callable[..., None], x: Array, hidden: Array | Sequence[Array], rest: Sequence[Any], is_live: Array | None
) -> list[Array]:
    b, (parameters, has_biases, layers, dropout, trains, is_bidirectional) = x.builder, rest[:6]
    initial, directions = [hidden] if isinstance(hidden, Array) else hidden, 1 + is_bidirectional
    is_mixed = any(one.dtype != x.dtype for one in (*initial, *parameters))
    if is_mixed or (trains and layers > 1 and not equals(dropout, 0)):
        raise Declined
    b.require_positive(x.shape[0], RuntimeError, "Expected sequence length to be larger than 0 in RNN")
    last, count = [b.empty(x.dtype, one.shape) for one in initial], len(parameters) // (layers * directions)
    for layer in range(layers):
        output = b.empty(x.dtype, (*x.shape[:2], directions * initial[0].shape[2]))
        for number in range(layer * directions, (layer + 1) * directions):
            own = list(parameters[number * count :][:count])
            weights = _Weights._make([*own[:2], *[None] * (0 if has_biases else 2), *own[2:], None][:5])
            first = [b.reshape(b.narrow(one, 0, number, 1), one.shape[1:]) for one in initial]
            first = [b.broadcast(one, (x.shape[1], one.shape[1])) for one in first]
            output, *states = _direction(cell, x, first, weights, output, number % directions == 1, is_live)
            last = [
                place(stack, b.reshape(one, (1, *one.shape)), (number, 0, 0))
                for stack, one in zip(last, states, strict=True)
            ]
        x = output
    return [x, *last]


def _of_a_batch(cell: Callable[..., None], b: Builder, out: Any, x: Array, hidden: Any, *rest: Any) -> list[Array]:
    def steps_first(x: Array) -> Array:
        return b.transpose(x, 0, 1) if rest[6] else x

    output, *last = _layers(cell, steps_first(x), hidden, rest, None)
    return [steps_first(output), *last]


def _of_a_packed_sequence(
    cell: Callable[..., None], b: Builder, out: Sequence[Ref], data: Array, sizes: Array, hidden: Any, *rest: Any
) -> list[Array]:
    """It is padded, and a sequence that has ended keeps its state."""
    rows = (hidden if isinstance(hidden, Array) else hidden[0]).shape[1]
    padded, is_live = _unpack(data, sizes, rows)
    output, *last = _layers(cell, padded, hidden, rest, is_live)
    return [_pack(output, sizes, data.shape[0]), *last]


for _name, _cell in _CELLS.items():
    lowers(f"{_name}.input")(functools.partial(_of_a_batch, _cell))
    lowers(f"{_name}.data")(functools.partial(_of_a_packed_sequence, _cell))


# ---- packed sequences. `sizes` has the number of sequences that are still going at each step


def _places(sizes: Array, rows: Size, total: Size) -> tuple[Array, Array]:
    """For each step and row: whether it has an element, and where that lies in the packed data."""
    b, shape = sizes.builder, (sizes.shape[0], rows)
    is_valid = (sizes >= 0) & (sizes <= rows) & b.reduce("sum", sizes, [0]).eq(total)
    b.check(is_valid, RuntimeError, "the batch sizes of a packed sequence do not fit its data")
    row, starts = b.iota(shape, lambda _, row: row), b.reshape(scan("add", sizes, 0) - sizes, (shape[0], 1))
    return row < b.reshape(sizes, starts.shape), starts + row


def _unpack(data: Array, sizes: Array, rows: Size) -> tuple[Array, Array]:
    """Returns the steps of all rows, and which of them are real. The others repeat the first element."""
    b, (is_live, places) = data.builder, _places(sizes, rows, data.shape[0])
    b.require_positive(data.shape[0], RuntimeError, "a packed sequence has no elements")
    spread = (*places.shape, *[1] * (data.rank - 1))
    position = b.reshape(is_live.select(places, 0), spread), data.shape[0]
    padded = b.gather(data, (*places.shape, *data.shape[1:]), [position], lambda *at: (at[-1], *at[2:-1]))
    return padded, b.reshape(is_live, spread)


def _pack(padded: Array, sizes: Array, total: Size) -> Array:
    b, rows = padded.builder, padded.shape[1]
    is_live, places = _places(sizes, rows, total)
    cells = b.iota(places.shape, lambda step, row: step * rows + row)
    bins = is_live.select(places, total), total + 1  # the last takes the padding
    sources = b.scatter(b.empty(torch.int64, (total + 1,)), cells, lambda _, __, at: (at,), [bins])
    position = b.reshape(b.narrow(sources, 0, 0, total), (total, *[1] * (padded.rank - 2))), cells.elements
    shape = (total, *padded.shape[2:])
    return b.gather(padded, shape, [position], lambda *at: (at[-1] // rows, at[-1] % rows, *at[1:-1]))


@lowers("_pack_padded_sequence")
def pack_padded(b: Builder, out: Sequence[Ref], x: Array, lengths: Array, batch_first: bool) -> tuple[Array, Array]:
    x, (total, steps) = b.transpose(x, 0, 1) if batch_first else x, (one.shape[0] for one in out)
    b.require_positive(x.elements, RuntimeError, "Cannot pack empty tensors.")
    lengths = b.broadcast(lengths, x.shape[1:2])
    b.check(lengths > 0, RuntimeError, "Length of all samples has to be greater than 0")
    before = b.view(lengths, lengths.shape, lambda row: (maximum(row - 1, 0),))
    b.check(lengths <= before, RuntimeError, "`lengths` array must be sorted in decreasing order")
    b.check(lengths <= x.shape[0], RuntimeError, "a length is greater than that of the padded sequences")
    b.bind(total, b.reduce("sum", lengths, [0]))
    b.bind(steps, b.reduce("maximum", lengths, [0]))
    sizes = b.reduce("sum", (b.iota((steps, 1), lambda step, _: step) < lengths).to(torch.int64), [1])
    return _pack(b.narrow(x, 0, 0, steps), sizes, total), sizes


@lowers("_pad_packed_sequence")
def pad_packed(
    b: Builder, out: Sequence[Ref], data: Array, sizes: Array, batch_first: bool, fill: Any, _: Size
) -> tuple[Array, Array]:
    if out[0].shape[batch_first] != sizes.shape[0]:
        raise Declined
    (rows,) = out[1].shape
    b.bind(rows, b.reduce("maximum", sizes, [0]))
    padded, is_live = _unpack(data, sizes, rows)
    result = is_live.select(padded, fill)
    lengths = b.reduce("sum", b.reshape(is_live, is_live.shape[:2]).to(torch.int64), [0])
    return b.transpose(result, 0, 1) if batch_first else result, lengths
