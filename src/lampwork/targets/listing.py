"""What the report shows of a program: its IR, steps, C and memory, each tied to the user's lines.

It is stored with every graph and seldom read, so it is kept as compressed JSON.
"""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lampwork.ir import nodes
from lampwork.ir.kernel import Launch
from lampwork.ir.nodes import SourceLine, Value
from lampwork.ir.printer import format_node, format_type
from lampwork.ir.sizes import estimate
from lampwork.runtime.workload import Workload
from lampwork.targets.planning import Plan


class Statement(NamedTuple):
    text: str
    lines: Sequence[int]
    """Places in `Listing.lines`."""


class ListedStep(NamedTuple):
    name: str
    """A kernel's, or that of what runs in torch."""
    kind: str
    result: str
    lines: Sequence[int]
    """Its own line, and then those that are fused into it."""
    after: Sequence[int]
    """The steps whose results it reads."""
    operations: int
    bytes: int
    """The bytes that it reads and writes. Both counts are at the traced sizes, and are 0 for a call of torch."""


class LiveRange(NamedTuple):
    """A value in the arena, from the step that writes it to the last that reads it."""

    offset: int
    bytes: int
    first: int
    last: int


class Listing(NamedTuple):
    lines: Sequence[SourceLine]
    ir: Sequence[Statement]
    c: Sequence[Statement]
    steps: Sequence[ListedStep]
    arena: Sequence[LiveRange]

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self).encode(), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> Listing:
        parts = zip(
            (SourceLine, Statement, Statement, ListedStep, LiveRange), json.loads(zlib.decompress(packed)), strict=True
        )
        return cls._make([kind._make(one) for one in part] for kind, part in parts)  # type: ignore[attr-defined]


def make_listing(plan: Plan, workload: Workload, functions: Sequence[str]) -> Listing:
    """`functions` has the C of each kernel, in the order of their first launches."""
    numbers: dict[SourceLine, int] = {}

    def number(*origins: SourceLine | None) -> list[int]:
        return [numbers.setdefault(origin, len(numbers)) for origin in dict.fromkeys(origins) if origin]

    names: dict[Value, str] = {}
    ir = [Statement(format_node(node, names), number(node.origin)) for node in plan.graph.nodes]

    costs = [(estimate(job.operations), estimate(job.bytes)) for job in workload.jobs]
    cost_of = {launch: costs[job] for launch, job in zip(plan.launches, workload.launches, strict=True)}
    steps: list[ListedStep] = []
    writers: dict[Value, int] = {}
    uses: defaultdict[Value, list[int]] = defaultdict(list)
    lines_of_kernels: defaultdict[str, set[int]] = defaultdict(set)
    for step in _in_order(plan):
        if isinstance(step, Launch):
            name, kind = plan.kernel_names[step], type(step.kernel).__name__
            buffers, written = step.buffers, step.written
            # Equal constants are one node, whose line is that of the first.
            computing = (node for node in _fused_into(step) if any(value.rank for value in node.results))
            lines = number(step.origin, *(node.origin for node in computing))
            lines_of_kernels[name].update(lines)
            cost = cost_of[step]
        else:
            name, kind, lines, cost = str(step.function), "HostCall", number(step.origin), (0, 0)
            buffers, written = (tuple(map(plan.writes.owner, values)) for values in (step.operands, step.results))
        after = sorted({writers[buffer] for buffer in buffers if buffer in writers})
        writers.update(dict.fromkeys(written, len(steps)))
        for buffer in buffers:
            uses[buffer].append(len(steps))
        result = "".join(map(format_type, written[:1])).partition(" strides")[0]
        steps.append(ListedStep(name, kind, result, lines, after, *cost))

    c = [Statement(text, sorted(lines)) for text, lines in zip(functions, lines_of_kernels.values(), strict=True)]
    return Listing(list(numbers), ir, c, steps, list(_live_ranges(plan, uses)))


def _in_order(plan: Plan) -> Iterator[Launch | nodes.HostCall]:
    steps = [*plan.prologue, *(step for stage in plan.stages for step in (*stage.actions, *stage.launches))]
    return (step for step in steps if isinstance(step, Launch | nodes.HostCall))


def _fused_into(launch: Launch) -> list[nodes.Node]:
    """Back from what it writes to what it reads. A scatter's buffer was made by another node, so that has none."""
    found = [value.node for value in launch.written[:1] if not isinstance(value.node, nodes.Empty | nodes.Input)]
    seen = set(launch.buffers)
    for node in found:
        inlined = [operand for operand in dict.fromkeys(node.operands) if operand not in seen]
        seen.update(inlined)
        found += (operand.node for operand in inlined if not operand.node.overwrites)
    return found


def _live_ranges(plan: Plan, uses: dict[Value, list[int]]) -> Iterator[LiveRange]:
    offsets, end = {}, 0
    for cell in (cell for stage in plan.call_stages for cell in stage.cells):
        offsets[plan.slots[cell]], end = end, end + cell.estimate
    for buffer, steps in uses.items():
        if (slot := plan.slots[buffer]) in offsets:
            yield LiveRange(offsets[slot], estimate(buffer.bytes), steps[0], steps[-1])
