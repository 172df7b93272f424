"""Makes two launches of an attention that one kernel could not spread over a GPU.

With few queries, programs take parts of the keys, and a second kernel merges their results. The gradients of queries
and of keys are summed along different axes, so each has a kernel, and neither needs atomics.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lampwork.ir import kernel
from lampwork.ir.kernel import Launch, ScheduleItem, Strided
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import Shape, Size, estimate, maximum, minimum
from lampwork.targets.triton.hardware import Hardware
from lampwork.targets.triton.tiles import ceiling

MOST_PARTS = 32
_KEYS_WORTH_A_PART = 128
_KEYS_WORTH_A_MERGE = 512
_MOST_ROWS = 64


class Shapes(NamedTuple):
    batch: Size
    heads: Size
    key_heads: Size
    queries: Size
    keys: Size

    @classmethod
    def of(cls, body: kernel.Attention) -> Shapes:
        named = dict(body.operands)
        (batch, heads, queries, _), (_, key_heads, keys, _) = named["query"].shape, named["key"].shape
        return cls(
            batch, heads, key_heads, queries, keys * (named["block_table"].shape[1] if "block_table" in named else 1)
        )

    @property
    def group(self) -> Size:
        return self.heads // self.key_heads


@dataclass(frozen=True)
class AttentionPart(kernel.Attention):
    """Its results are float32, and have an axis before the others for the parts."""

    parts: Size


@dataclass(frozen=True)
class AttentionMerge(kernel.Attention):
    """It has those results as the further operands `outputs` and `log_sum_exps`."""

    parts: Size


def divide(step: ScheduleItem, hardware: Hardware) -> Iterator[ScheduleItem]:
    if isinstance(step, Launch) and isinstance(step.kernel, kernel.AttentionBackward):
        yield from _by_side(step, step.kernel)
    elif (
        isinstance(step, Launch)
        and isinstance(step.kernel, kernel.Attention)
        and (parts := _parts(step.kernel, hardware)) != 1
    ):
        yield from _in_parts(step, step.kernel, parts)
    else:
        yield step


def _parts(body: kernel.Attention, hardware: Hardware) -> Size:
    shapes = Shapes.of(body)
    rows, programs = shapes.queries * shapes.group, estimate(shapes.batch * shapes.key_heads)
    if body.pattern.grid or not (
        isinstance(rows, int) and rows <= _MOST_ROWS and 0 < programs <= hardware.multiprocessors // 2
    ):
        return 1
    if isinstance(shapes.keys, int) and shapes.keys <= _KEYS_WORTH_A_MERGE:
        return 1
    most = min(MOST_PARTS, 2 * hardware.multiprocessors // programs)
    return minimum(maximum(ceiling(shapes.keys, _KEYS_WORTH_A_PART), 1), most)


def _scratch(launch: Launch, shape: Shape) -> Value:
    value = Value(torch.float32, shape)
    value.node = launch.written[0].node
    return value


def _as_operand(value: Value, buffer: int) -> Strided:
    return Strided(buffer, value.dtype, value.shape, value.strides, 0)


def _in_parts(launch: Launch, body: kernel.Attention, parts: Size) -> Iterator[Launch]:
    shape, first = (parts, *launch.written[0].shape), len(launch.buffers)
    outputs, sums = partial = _scratch(launch, shape), _scratch(launch, shape[:-1])
    buffers, options = (*launch.buffers, *partial), (body.pattern, body.softcap, body.fill, parts)
    part = AttentionPart(body.operands, (("output", first), ("log_sum_exp", first + 1)), *options)
    yield dataclasses.replace(launch, kernel=part, buffers=buffers, written=partial)
    operands = (
        *body.operands,
        ("outputs", _as_operand(outputs, first)),
        ("log_sum_exps", _as_operand(sums, first + 1)),
    )
    yield dataclasses.replace(
        launch, kernel=AttentionMerge(operands, body.results, *options), buffers=buffers, work=outputs.elements
    )


def _by_side(launch: Launch, body: kernel.AttentionBackward) -> Iterator[Launch]:
    """`delta` is the product of each output with its gradient, which the first leaves for the second."""
    delta, number = _scratch(launch, dict(body.operands)["log_sum_exp"].shape), len(launch.buffers)
    of_keys = tuple(result for result in body.results if result[0] in ("grad_key", "grad_value"))
    of_queries = (*(result for result in body.results if result not in of_keys), ("delta", number))
    buffers = (*launch.buffers, delta)
    for operands, results in (
        (body.operands, of_queries),
        ((*body.operands, ("delta", _as_operand(delta, number))), of_keys),
    ):
        one = dataclasses.replace(body, operands=operands, results=results)
        yield dataclasses.replace(launch, kernel=one, buffers=buffers, written=tuple(buffers[n] for _, n in results))
