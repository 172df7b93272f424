"""From a captured graph to an executable, by way of its pieces."""

from __future__ import annotations

import dataclasses
import logging
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from lampwork.dispatch.backends.eager import run_in_torch
from lampwork.dispatch.backends.weights import note_choices
from lampwork.dispatch.pieces import obstacles, splitting
from lampwork.dispatch.pieces.splitting import Piece, Unsplittable
from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import example_of, source_line
from lampwork.ir.aten_calls import Unlowerable
from lampwork.ir.nodes import SymbolSource
from lampwork.runtime import wrappers
from lampwork.runtime.executable import UNGUARDED, Backend, Executable, Run
from lampwork.runtime.replay.by_size import BySize
from lampwork.runtime.replay.split_graph import PieceCall, PieceInput, SplitCall, SplitGraph
from lampwork.support.errors import UnsupportedError
from lampwork.support.pytorch import aten, cuda_graphs
from lampwork.support.pytorch.custom_operators import needs_no_dispatch
from lampwork.support.trees import map_leaves

if TYPE_CHECKING:
    from lampwork.dispatch.signature import Dynamic
    from lampwork.support.config import Options

_log = logging.getLogger("lampwork.pieces")


def compile_in_pieces(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    backend: Backend,
    parameters: Sequence[str] = (),
    dynamic: Dynamic = None,
) -> Executable:
    """`parameters` and `dynamic` are those of the compiled function. They say which size is a call's."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    note_choices(graph, example_inputs, options)
    backend = around_obstacles(backend)
    replay_sizes = () if options.replay == "none" else options.replay_sizes
    source = _size_source(placeholders, parameters, dynamic) if replay_sizes or options.compile_sizes else None
    pieces = _cut(graph, (*options.split_ops, *(_collectives(graph) if replay_sizes else ())))
    if source is None and not any(piece.is_live for piece in pieces):
        return backend(graph, example_inputs, options)

    builder = _Builder(graph, pieces, options, backend)
    general, executables = builder.build(lambda example: example)
    run: Any = general
    static: dict[int, SplitGraph] = {}
    symbols = tuple(examples.symbol_sources(placeholders).values())
    if source is not None:
        size = example_of(placeholders[source.position]).shape[source.dimension]
        for number in options.compile_sizes:
            if examples.as_symbol(size) is not None and examples.may_be(size, number):
                static[number], _ = builder.build(lambda example, n=number: examples.substituted(example, size, n))  # type: ignore[misc]
        weights = tuple(n for n, node in enumerate(placeholders) if _is_resident(node))
        run = BySize(general, static, source, symbols, frozenset(replay_sizes), options.replay == "full", weights)
    pieces_built = general.capturable * (1 + len(static))
    counts = {"pieces": len(general.steps), "capturable_pieces": general.capturable, "piece_compilations": pieces_built}
    return dataclasses.replace(builder.joined(run, executables), **counts)  # type: ignore[arg-type]


def around_obstacles(backend: Backend) -> Backend:
    """What the backend cannot compile runs in torch, between pieces that it can."""

    def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
        try:
            return backend(graph, example_inputs, options)
        except Unlowerable as found:
            obstacle = found
        live = obstacles.nodes_for_torch(graph, obstacle)
        origin = source_line(live[0]) if live else None
        if options.strict:
            raise UnsupportedError(
                f"strict=True, but part of a graph would run in torch, because {obstacle}"
                + f" ({origin})" * bool(origin)
            )
        try:
            pieces = splitting.split(graph, live, joins_live=True) if live else []
        except Unsplittable:
            pieces = []
        if len(pieces) > 1:
            builder = _Builder(graph, pieces, options, compile_graph)
            compiled, what = builder.joined(*builder.build(lambda example: example)), "part of a graph"
        else:
            live = [node for node in graph.graph.nodes if node.op.startswith("call_")]
            compiled, what = Executable(run_in_torch(graph)), "a whole graph"
        cause = f"{what} runs in torch, because {obstacle}", f"{origin.file}:{origin.line}" if origin else ""
        names = (getattr(node.target, "__name__", str(node.target)) for node in live)
        return dataclasses.replace(
            compiled,
            fallback_ops=(*names, *compiled.fallback_ops),
            obstacles=(cause, *compiled.obstacles),
            is_faithful=False,
        )

    return compile_graph


def _collectives(graph: fx.GraphModule) -> set[str]:
    """They stay out of recordings: NCCL does not let a process group end while a CUDA graph holds one of its calls."""
    return {aten.name_of_target(node.target) for node in graph.graph.nodes if cuda_graphs.is_collective(node)}


def _cut(graph: fx.GraphModule, operators: Sequence[str]) -> list[Piece]:
    """Into one piece, if into no more."""
    if live := {node for node in graph.graph.nodes if operators and aten.name_of_target(node.target) in operators}:
        try:
            return splitting.split(graph, live)
        except Unsplittable as reason:
            _log.warning("a graph is not split, because %s", reason)
    *body, last = (node for node in graph.graph.nodes if node.op != "placeholder")
    return [Piece(False, [], body, graph.graph.find_nodes(op="placeholder"), last.all_input_nodes, is_whole=True)]


def _size_source(placeholders: Sequence[fx.Node], parameters: Sequence[str], dynamic: Dynamic) -> SymbolSource | None:
    """The first dynamic dimension of the first dynamic argument, or failing that the first of the first tensor."""
    candidates = []
    for position, node in enumerate(placeholders):
        example, name = example_of(node), examples.parameter_of(examples.source_of(node), parameters)
        if not isinstance(example, Tensor) or example.dim() == 0:
            continue
        named = dynamic.get(name or "", ()) if isinstance(dynamic, dict) else ()
        varying = [n for n, size in enumerate(example.shape) if examples.symbols_in(size)]
        dimensions = sorted(dimension % example.dim() for dimension in named) or varying
        place = parameters.index(name) if name in parameters else len(parameters)
        rank = examples.is_weight(node), not named, not dimensions, place, position
        candidates.append((rank, SymbolSource(position, "size", next(iter(dimensions), 0))))
    return min(candidates)[1] if candidates else None


def _is_resident(placeholder: fx.Node) -> bool:
    """Whether it is a tensor that can be expected at the same address in the next call."""
    example = example_of(placeholder)
    return isinstance(example, Tensor) and (examples.is_weight(placeholder) or examples.is_marked_static(placeholder))


def _needs_host(piece: Piece) -> bool:
    values = [node.meta.get("example_value") for node in (*piece.inputs, *piece.nodes)]
    devices = {value.device for value in values if isinstance(value, Tensor)}
    is_on_host = len(devices) > 1 or any(map(examples.depends_on_data, values))
    return is_on_host or any(map(cuda_graphs.communicates, piece.nodes))


def _written(piece: Piece, executable: Executable) -> set[int]:
    """The memory, among the examples', that it may write to without bumping a version."""
    if executable.written is not None:
        targets = [piece.inputs[position] for position in executable.written]
    else:
        targets = [target for node in piece.nodes for target in cuda_graphs.unversioned_writes(node)]
    return {memory for target in targets if (memory := _memory_of(target)) is not None}


def _positions_on(memories: set[int], nodes: Sequence[fx.Node]) -> frozenset[int]:
    return frozenset(position for position, node in enumerate(nodes) if _memory_of(node) in memories)


def _memory_of(node: fx.Node) -> int | None:
    example = example_of(node)
    return aten.memory_of(example) if isinstance(example, Tensor) and aten.has_memory(example) else None


def _unpacks(node: fx.Node, piece: Piece) -> bool:
    is_item = node.target is operator.getitem and node.args[0] in piece.nodes
    return is_item and isinstance(example_of(node.all_input_nodes[0]), tuple | list)


class _Builder:
    def __init__(self, graph: fx.GraphModule, pieces: list[Piece], options: Options, backend: Backend) -> None:
        self.graph, self.pieces, self.options, self.backend = graph, pieces, options, backend
        self.builds: dict[Hashable, Executable] = {}
        self.names: dict[Hashable, list[str]] = {}

    def build(self, settle: Callable[[Any], Any]) -> tuple[SplitGraph, list[Executable]]:
        """`settle` gives the example that a piece is compiled for."""
        arguments = self.graph.graph.find_nodes(op="placeholder")
        made = [*arguments, *(n for piece in self.pieces for n in piece.outputs)]
        numbers = {node: number for number, node in reversed(list(enumerate(made)))}
        returned: Any = self.graph.graph.output_node().args[0]
        last_users = {node: piece for piece in self.pieces for node in piece.inputs if node not in returned}
        steps, executables = [], []
        unguarded: set[fx.Node] = set()
        all_written: set[int] = set()
        for piece in self.pieces:
            executable = self.live(piece) if piece.is_live else self.compile(piece, unguarded, settle)
            unguarded.update(() if executable.is_faithful else piece.outputs)
            inputs = tuple(numbers[node] for node in piece.inputs)
            last_uses = tuple(numbers[n] for n in piece.inputs if last_users.get(n) is piece and n.op != "placeholder")
            is_fixed = not any(examples.depends_on_data(example_of(node)) for node in piece.inputs)
            all_written |= (written := _written(piece, executable))
            facts = piece.is_live, is_fixed, _needs_host(piece), _positions_on(written, piece.inputs)
            steps.append(PieceCall(executable.run, inputs, len(piece.outputs), last_uses, *facts))
            executables.append(executable)
        outputs = tuple(numbers[node] for node in returned)
        return SplitGraph(tuple(steps), outputs, _positions_on(all_written, arguments)), executables

    def joined(self, run: Run, executables: Sequence[Executable]) -> Executable:
        placeholders = self.graph.graph.find_nodes(op="placeholder")
        if any(wrappers.writes_to_arguments(one.run) for one in executables):
            # A piece that is loaded cannot take overlapping arguments, and would find out when others had run.
            tensors = tuple(n for n, node in enumerate(placeholders) if _memory_of(node) is not None)
            unchecked, symbols = run, tuple(examples.symbol_sources(placeholders).values())
            run = wrappers.Writing(run, tensors, symbols, frozenset(tensors), (), wrappers.Deferred(lambda: unchecked))
        return Executable(
            run,
            kernels=sum(one.kernels for one in executables),
            fallback_ops=tuple(name for one in executables for name in one.fallback_ops),
            source="\n".join(one.source for one in self.builds.values() if one.source),
            arena_bytes=max((one.arena_bytes for one in executables), default=0),
            listings=tuple(listing for one in self.builds.values() for listing in one.listings),
            weights=tuple(dict.fromkeys(weight for one in executables for weight in one.weights)),
            custom_ops=tuple(name for one in executables for name in one.custom_ops),
            library_ops=tuple(name for one in executables for name in one.library_ops),
            obstacles=tuple(dict.fromkeys(obstacle for one in executables for obstacle in one.obstacles)),
        )

    def compile(self, piece: Piece, unguarded: set[fx.Node], settle: Callable[[Any], Any]) -> Executable:
        graph = splitting.as_graph(self.graph, piece)
        placeholders = graph.graph.find_nodes(op="placeholder")
        for placeholder, node in zip(placeholders, piece.inputs, strict=True):
            is_unguarded = node in unguarded or node.meta.get(UNGUARDED, False)
            placeholder.meta.update({"example_value": settle(example_of(node)), UNGUARDED: is_unguarded})
        if (executable := self.builds.get(key := splitting.fingerprint(graph))) is None:
            executable = self.builds[key] = self.backend(graph, list(map(example_of, placeholders)), self.options)
        # A piece that shares a build has weights of its own, in the same formats.
        own = list(map(examples.weight_name, placeholders))
        renamed = dict(zip(self.names.setdefault(key, own), own, strict=True))
        weights = tuple((renamed[name], format, reason) for name, format, reason in executable.weights)
        return dataclasses.replace(executable, weights=weights)

    def live(self, piece: Piece) -> Executable:
        call, *rest = piece.nodes
        is_one_call = callable(call.target) and all(_unpacks(node, piece) for node in rest)
        if piece.modes or not is_one_call or not set(call.all_input_nodes) <= set(piece.inputs):
            return Executable(splitting.as_graph(self.graph, piece).forward, is_faithful=False)

        def path(node: Any) -> tuple[int, ...]:
            return () if node is call else (*path(node.args[0]), node.args[1])

        def as_input(leaf: Any) -> Any:
            return PieceInput(piece.inputs.index(leaf)) if isinstance(leaf, fx.Node) else leaf

        arguments, keywords = map_leaves(as_input, (call.args, call.kwargs))
        assert callable(call.target)
        skips_dispatch = not keywords and needs_no_dispatch(call.target, fx.node.map_arg(call.args, example_of))
        live = SplitCall(call.target, arguments, keywords, tuple(map(path, piece.outputs)), skips_dispatch)
        name = aten.name_of_target(call.target)
        return Executable(live, is_faithful=False, custom_ops=(name,) * (not name.startswith("aten::") and bool(name)))
