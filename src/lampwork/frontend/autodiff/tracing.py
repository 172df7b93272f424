"""The forward calls of a graph that needs gradients, and the autograd graph that they leave.

The graph runs on fake tensors that require gradients, with a recorder listening below autograd. Views and writes need
no rewriting, since the lowering takes them as they are. A call of `torch.autograd.grad` or a transform of `torch.func`
runs there like any other, and the recorder sees only the plain operators that it comes to.
"""

from __future__ import annotations

import contextlib
import graphlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import _functorch
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lampwork.frontend.aten import control
from lampwork.frontend.aten.fake_run import as_number, example_of, is_transform, source_line
from lampwork.frontend.aten.recorder import Rules
from lampwork.frontend.autodiff.checkpoints import run_checkpointed
from lampwork.frontend.autodiff.cross_entropy import LossFusion
from lampwork.frontend.autodiff.partition import Edge, edge_of, partition, placeholder_for
from lampwork.frontend.autodiff.recomputation import Recomputation
from lampwork.frontend.autodiff.recording import Recording
from lampwork.frontend.autodiff.tape import Context, Differentiated, Part, Tape
from lampwork.ir.aten_calls import AtenCall, Unlowerable, storages_in
from lampwork.ir.sizes import symbols_of
from lampwork.runtime.gradients import Alias, Endpoint, Route
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves


def needs_autograd(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> bool:
    if any(map(is_transform, graph.graph.nodes)):
        return True
    if not (torch.is_grad_enabled() or graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)):
        return False
    computed = (leaf for node in graph.graph.nodes for leaf in leaves(example_of(node)))
    return any(isinstance(x, Tensor) and x.requires_grad for x in (*example_inputs, *computed))


def differentiate(
    graph: fx.GraphModule, example_inputs: Sequence[Any], rules: Rules, compile_branch: control.Compile
) -> Differentiated:
    return _Differentiator(graph, rules, compile_branch).trace(graph, example_inputs)


class _Differentiator(Recording):
    runs_transforms = True

    def __init__(self, graph: fx.GraphModule, rules: Rules, compile_branch: control.Compile) -> None:
        super().__init__(graph, rules, compile_branch)
        self.context, self.losses = Context(self), LossFusion(self)
        self.roots: list[Tensor] = []
        """The tensors that gradients can enter the graph by."""
        self.checkpointed: set[int] = set()
        """The storages that were made inside a checkpoint."""

    def trace(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Differentiated:
        forward, context = self.expansion, self.context
        with self.faking():
            arguments = [self.argument(*each) for each in enumerate(zip(self.examples, example_inputs, strict=True))]
            histories = {position: arguments[position].grad_fn for position in forward.inputs}
            versions = aten.versions(tensors := [arguments[position] for position in forward.inputs])
            with _leaving_transforms(), self.recorder:
                outputs = self.run(graph, arguments)
            _require_unchanged_leaves(outputs, arguments, histories)
            if any(self.describe(arguments[position]) != ref for position, ref in forward.inputs.items()):
                raise Unlowerable("it changes the shape of an argument in place")
            changed = (n for n, history in histories.items() if arguments[n].grad_fn is not history)
            rewritten = {position: self.root(arguments[position]) for position in changed}
            routes = [self.route(output, outputs, arguments) for output in outputs]
            ends = {(history, 0): Endpoint("argument", n) for n, history in histories.items() if history is not None}
            context.leaves = {
                edge: forward.inputs[end.number] for edge, end in ends.items() if example_inputs[end.number].is_leaf
            }
            edges, parts = self.make_parts(outputs, routes, rewritten, ends)
            forward.outputs = tuple(self.describe([*outputs, *self.roots]))
            self.keep_floats()

        calls, forward.constants = self.take_calls(), self.constants()
        now = zip(forward.inputs, versions, aten.versions(tensors), strict=True)
        forward.versioned = {position for position, old, new in now if old != new}
        forward.detached_outputs = {n for n, output in enumerate(outputs) if self.is_detached(output, arguments)}

        tape = Tape(context, self.roots, edges, parts)
        reads = tape.reads()
        context.recomputation = Recomputation(self, calls, set().union(*reads), storages_in(forward.outputs))
        forward.calls = context.recomputation.choose(self.checkpointed)
        # In the order of their first use, which a second trace of the graph repeats under other names.
        used = (symbol for call in calls for size in call.sizes for symbol in sorted(symbols_of(size)))
        context.symbols = list(dict.fromkeys((*forward.symbols, *used)))
        tape.save(forward, reads)
        return Differentiated(forward, routes, rewritten, tape)

    def argument(self, position: int, examples: tuple[Any, Any]) -> Any:
        example, real = examples
        if not isinstance(example, Tensor):
            self.note_argument(position, example, 0)
            return example
        self.note_argument(position, example, self.recorder.storages)
        if (fake := as_number(example)) is None:
            fake = _own_memory(example)
        self.recorder.introduce(fake)
        if not real.requires_grad:
            return fake
        with torch.enable_grad():
            return Alias.of(fake.requires_grad_())

    def call(self, node: fx.Node, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
        match control.name_of(function):
            case "tag_activation_checkpoint":
                first = self.recorder.storages
                result = run_checkpointed(self, args[0], args[1:])
                self.checkpointed.update(range(first, self.recorder.storages))
            case "wrap":
                result = self.run(args[0], args[1:])
            case "invoke_subgraph":
                result = self.run(args[0], args[2:])
            case "autograd_function_apply":
                result = function(*args, **keywords)
            case str(name) if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in leaves(args)):
                raise Unlowerable(f"it needs a gradient through {name}")
            case _:
                if (result := self.losses.loss(node, args, keywords)) is None:
                    result = self.invoke(self.recorder, node, function, args, keywords)
                self.losses.note(node, args, result)
        self.note(source_line(node))
        return result

    def root(self, tensor: Tensor) -> int:
        if not any(tensor is root for root in self.roots):
            self.roots.append(tensor)
        return next(number for number, root in enumerate(self.roots) if root is tensor)

    def route(self, output: Any, outputs: Sequence[Any], arguments: Sequence[Any]) -> Route | None:
        """A view that shares memory with another result is remade from its base, so that autograd knows of that."""
        if not isinstance(output, Tensor):
            return None
        base = _plain_base(output)
        position = next((n for n, argument in enumerate(arguments) if argument is base), None)
        if position is not None and (output is base or output.grad_fn is not None):
            return Route("argument", position, output is not base)
        if output.grad_fn is None:
            return None
        is_shared = sum(other is base or getattr(other, "_base", None) is base for other in outputs) > 1
        return Route("root", self.root(base if is_shared else output), is_shared and output is not base)

    def make_parts(
        self,
        outputs: Sequence[Any],
        routes: Sequence[Route | None],
        rewritten: dict[int, int],
        ends: dict[Edge, Endpoint],
    ) -> tuple[list[Edge], list[Part]]:
        """A view that is remade from its base gets its history from torch, so the graph stops there too."""
        bases: dict[Endpoint, int | None] = {}
        for place, (output, route) in enumerate(zip(outputs, routes, strict=True)):
            if route and route.is_view:
                link = ends.setdefault(edge_of(output), Endpoint("output", place))
                bases[link] = route.number if route.source == "root" else rewritten.get(route.number)
        edges = [edge_of(root) for root in self.roots]
        subgraphs = partition(edges, ends)
        between = [edge for subgraph in subgraphs for edge in subgraph.entries if edge not in edges]
        with self.recorder:
            self.roots += [placeholder_for(edge, self.roots[0].device) for edge in between]
        edges += between

        numbers = {edge: number for number, edge in enumerate(edges)}
        links = {edge: Endpoint("root", number) for edge, number in numbers.items()} | ends
        parts = [
            Part([numbers[edge] for edge in one.entries], [links[edge] for edge in one.exits], one) for one in subgraphs
        ]
        homes = {root: place for place, part in enumerate(parts) for root in part.roots}
        bases |= {Endpoint("root", root): root for root in homes}
        needs = {
            place: [homes[base] for link in part.inputs if (base := bases.get(link)) is not None]
            for place, part in enumerate(parts)
        }
        return edges, [parts[place] for place in graphlib.TopologicalSorter(needs).static_order()]

    def is_detached(self, output: Any, arguments: Sequence[Any]) -> bool:
        if not isinstance(output, Tensor) or output.requires_grad:
            return False
        base = output if output._base is None else output._base
        is_first = base is self.recorder.first_tensor[self.recorder.storage(output)]
        return not (is_first or any(base is argument for argument in arguments))

    def keep_floats(self) -> None:
        """Each goes into a tensor of its own, since the one that it came from may be written before it is needed."""
        numbers = leaves([call.result for call in self.recorder.calls])
        for number in (number for number in numbers if isinstance(number, torch.SymFloat | torch.SymBool)):
            kept = torch.empty((), dtype=torch.float64, device="cpu")
            self.recorder.record(aten.find("scalar_tensor"), (number,), {"dtype": kept.dtype}, kept)
            self.context.rereadings.append(
                AtenCall(aten.find("_local_scalar_dense"), (self.describe(kept),), {}, self.convert(number))
            )


def _require_unchanged_leaves(outputs: Sequence[Any], arguments: Sequence[Any], histories: dict[int, Any]) -> None:
    """A leaf that the graph makes for its own use is no concern of the caller's, as long as it stays inside."""
    given = [arguments[position] for position, history in histories.items() if history is None]
    for x in (*outputs, *given):
        if isinstance(x, Tensor) and x.is_leaf and x.requires_grad and not x._is_view():
            raise Unlowerable("it makes a tensor that requires gradients")


@contextlib.contextmanager
def _leaving_transforms() -> Iterator[None]:
    """A walk may fail in the middle of one."""
    depth, level = _functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    try:
        yield
    except BaseException:
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        torch._C._autograd._saved_tensors_hooks_enable()
        while forward_ad._current_level > level:
            forward_ad.exit_dual_level()
        raise


def _plain_base(tensor: Tensor) -> Tensor:
    """What `as_strided` can remake a view from, history and all, or else the tensor itself."""
    base = tensor._base
    if base is None or base.dtype != tensor.dtype or _get_creation_meta(tensor) == CreationMeta.IN_CUSTOM_FUNCTION:
        return tensor
    is_expanded = any(statically_known_true(step == 0) for step in base.stride())
    return tensor if is_expanded else base  # autograd would share a gradient out among the repeats


def _own_memory(example: Tensor) -> Tensor:
    """Arguments may share a storage while they are traced, but each is memory of its own to the program."""
    end = example.storage_offset() + sum(
        size * stride for size, stride in zip(example.shape, example.stride(), strict=True)
    )
    memory = torch.empty(end + 1, dtype=example.dtype, device=example.device)
    return aten.window(
        memory,
        example.dtype,
        example.shape,
        example.stride(),
        example.storage_offset(),
        example.is_conj(),
        example.is_neg(),
    ).detach()
