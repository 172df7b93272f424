"""The backward programs of a traced autograd graph, and what they need saved.

Autograd runs backward on the fake tensors, which gives the very calls that eager would make. With `create_graph` that
run is a forward pass like any other, and has a tape of its own. So derivatives of any order are traced alike.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lampwork.frontend.aten.fake_run import first_line
from lampwork.frontend.autodiff.partition import Edge, Subgraph, edge_of, reachable, run_backward
from lampwork.frontend.autodiff.recomputation import Recomputation
from lampwork.frontend.autodiff.recording import Recording
from lampwork.frontend.autodiff.totals import add_to_totals
from lampwork.ir.aten_calls import AtenCall, Expansion, Ref, Unlowerable, storages_in
from lampwork.ir.nodes import SymbolSource
from lampwork.ir.sizes import Symbol
from lampwork.runtime.gradients import Alias, Endpoint, GraphRequest, Route

_NO_DERIVATIVE = re.compile(
    r"derivative for .* is not implemented|no autograd formula was registered|backward through the graph a second time"
    r"|modified by an inplace operation|marked with @once_differentiable"
)


@dataclass
class Part:
    """One node of autograd's graph. `partition.py` says how they are chosen."""

    roots: list[int]
    inputs: list[Endpoint]
    subgraph: Subgraph
    saved: list[Ref] = field(default_factory=list)


@dataclass
class Context:
    """What the tapes of one graph share."""

    recording: Recording
    recomputation: Recomputation = field(init=False)
    symbols: list[Symbol] = field(init=False)
    rereadings: list[AtenCall] = field(default_factory=list)
    """How the backward pass learns the floats that the forward pass read from tensors."""
    leaves: dict[Edge, Ref] = field(default_factory=dict)
    """The exits that lead straight to a leaf, such as a parameter, each with that leaf."""


class _Trace(NamedTuple):
    tangents: list[Ref]
    calls: list[AtenCall]
    grads: list[Ref | None]


@dataclass
class Differentiated:
    forward: Expansion
    """Its outputs are the graph's, the roots, the saved tensors, and then the sizes that backward needs."""
    routes: list[Route | None]
    rewritten: dict[int, int]
    """For each argument that a write has given a new history, the root that holds that history."""
    tape: Tape


class Tape:
    def __init__(self, context: Context, roots: list[Tensor], edges: list[Edge], parts: list[Part]) -> None:
        """Gradients enter by the `roots`, each of which has an edge. A part comes after those that it takes from."""
        self.roots, self.parts, self.saved = roots, parts, list[Ref]()
        self.derivable: list[tuple[int, ...]] = []
        """Sets of roots whose backward pass has been traced, and which between them do all that any set can."""
        self._context, self._recording, self._edges = context, context.recording, edges
        self._made = set(range(context.recording.recorder.storages))
        self._trace = functools.cache(self._trace_once)

    # ---- what is saved

    def reads(self) -> list[set[int]]:
        """The storages that eager saves for each part. It traces them now, while guards can still be added."""
        return [self._read_by(part) & self._made for part in self.parts]

    def save(self, forward: Expansion, reads: Sequence[set[int]]) -> None:
        """Adds to a forward pass's outputs what the backward pass needs."""
        needs = [self._saved_for(read) for read in reads]
        for part, needed in zip(self.parts, needs, strict=True):
            part.saved = list(map(self._recording.whole, sorted(needed)))
        self.saved = list(map(self._recording.whole, sorted(set().union(*needs))))
        seen = storages_in(forward.outputs) if self._recording.device_type == "cpu" else storages_in(self.saved)
        forward.saved = {len(forward.outputs) + n for n, ref in enumerate(self.saved) if ref.storage not in seen}
        forward.outputs += (*self.saved, *(symbol.expr for symbol in self._context.symbols))
        forward.whole_outputs = set(range(len(forward.outputs)))

    def _saved_for(self, read: set[int]) -> set[int]:
        return self._context.recomputation.saved_for(read) - self._recording.recorder.constants.keys()

    def _read_by(self, part: Part) -> set[int]:
        traces = self._trace_if_derivable(tuple(part.roots))
        if not traces and len(part.roots) > 1:
            traces = [trace for root in part.roots for trace in self._trace_if_derivable((root,))]
        return storages_in([([(call.arguments, call.keywords) for call in one.calls], one.grads) for one in traces])

    def _trace_if_derivable(self, present: tuple[int, ...]) -> list[_Trace]:
        try:
            trace = self._trace(present)
        except (RuntimeError, AssertionError) as error:
            if _NO_DERIVATIVE.search(str(error)):
                return []  # it is raised again, should this gradient ever be wanted
            raise Unlowerable(f"its backward pass could not be traced: {first_line(error)}") from error
        self.derivable.append(present)
        return [trace]

    # ---- the backward pass

    def backward(self, present: tuple[int, ...], *, is_lean: bool) -> Expansion:
        """For the roots of one part that have a gradient. It takes the part's saved tensors, the sizes, and those.

        One that `is_lean` frees each large saved tensor as soon as it can, and adds gradients to their totals.
        """
        part = self._part_of(present[0])
        expansion = self._expansion(part, self._trace(present))
        if is_lean:
            known, is_large = self._context.leaves, self._context.recomputation.is_large
            lasting = storages_in(list(known.values()))
            saved = (ref.storage for ref in part.saved)
            expansion.consumed = {n for n, storage in enumerate(saved) if is_large(storage) and storage not in lasting}
            leaves = {place: known[edge] for place, edge in enumerate(part.subgraph.exits) if edge in known}
            add_to_totals(expansion, leaves, self._recording)
        return expansion

    def _part_of(self, root: int) -> Part:
        return next(part for part in self.parts if root in part.roots)

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with torch.enable_grad(), self._recording.faking(), torch.autocast(self._recording.device_type, enabled=False):
            yield

    def _tangent(self, root: int) -> Tensor:
        self._recording.recorder.introduce(tangent := torch.empty_like(self.roots[root]))
        return tangent

    def _trace_once(self, present: tuple[int, ...]) -> _Trace:
        with self._faking():
            incoming = {self._edges[root]: self._tangent(root) for root in present}
            with self._recording.recorder:
                grads = run_backward(self._part_of(present[0]).subgraph, incoming)
            return self._describe(list(incoming.values()), grads)

    def _describe(self, tangents: list[Tensor], grads: list[Tensor | None]) -> _Trace:
        recording = self._recording
        trace = _Trace(recording.describe(tangents), recording.take_calls(), recording.describe(grads))
        trace.calls[:0] = self._context.rereadings
        return trace

    def _expansion(self, part: Part, trace: _Trace, spare_arguments: int = 0) -> Expansion:
        context, first_tangent = self._context, len(part.saved) + len(self._context.symbols)
        return Expansion(
            first_tangent + len(trace.tangents) + spare_arguments,
            inputs=dict(enumerate(part.saved)) | dict(enumerate(trace.tangents, first_tangent)),
            constants=self._recording.constants(),
            symbols={symbol: SymbolSource(n, "value") for n, symbol in enumerate(context.symbols, len(part.saved))},
            derived=self._recording.numbers.derived,
            calls=context.recomputation.complete(trace.calls, trace.grads),
            outputs=tuple(trace.grads),
            whole_outputs=set(range(len(trace.grads))),
        )

    # ---- the backward pass with a history

    def differentiated(self, request: GraphRequest) -> Differentiated:
        """It takes what `backward` does, and then a tensor with the history of each of the part's inputs."""
        part, recording = self._part_of(request.present[0]), self._recording
        with self._faking():
            tangents = list(map(self._tangent, request.present))
            with recording.recorder:
                tracked = zip(tangents, request.tracked, strict=True)
                tangents = [Alias.of(one.requires_grad_()) if is_tracked else one for one, is_tracked in tracked]
                incoming = {self._edges[root]: one for root, one in zip(request.present, tangents, strict=True)}
                found = run_backward(part.subgraph, incoming, request.wanted)
                grads = [None if grad is None else grad.clone() for grad in found]  # so that no two share anything
            trace = self._describe(tangents, grads)
        forward = self._expansion(part, trace, len(part.inputs))

        first_input = forward.arguments - len(part.inputs)
        ends = {edge_of(one): first_input - len(tangents) + n for n, one in enumerate(tangents) if one.requires_grad}
        ends |= {edge: first_input + n for n, edge in enumerate(part.subgraph.exits)}
        places = [place for place, grad in enumerate(grads) if grad is not None and grad.requires_grad]
        roots = [grad for grad in grads if grad is not None and grad.requires_grad]
        edges = list(map(edge_of, roots))
        subgraph = reachable(edges, ends)
        inputs = [Endpoint("argument", ends[edge]) for edge in subgraph.exits]
        tape = Tape(self._context, roots, edges, [Part(list(range(len(roots))), inputs, subgraph)] if roots else [])

        # It saves all that it was given, which a derivative of the next order may need.
        given = storages_in(list(forward.inputs.values()))
        reads = [read | given for read in tape.reads()]
        needed = self._saved_for(set().union(*reads, *(call.read for call in forward.calls)))
        if not needed <= given | storages_in([call.result for call in forward.calls]):
            raise Unlowerable("its second derivative reads a tensor that its first does not")
        forward.outputs += tuple(trace.grads[place] for place in places)
        tape.save(forward, reads)
        routes = [Route("root", places.index(place)) if place in places else None for place in range(len(grads))]
        return Differentiated(forward, routes, {}, tape)
