"""Adds to a trace what a call to a block would, from the trace of its sibling."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx
from torch._dynamo import exc, utils
from torch._dynamo.variables import SymNodeVariable, TensorVariable, VariableTracker, builder
from torch._guards import Source

from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.dynamo.fixes.effects import READS, Effects
from lampwork.frontend.dynamo.fixes.hooks import state_of
from lampwork.frontend.dynamo.repeats.arguments import (
    Arguments,
    example,
    is_constant,
    is_tensor,
    parts,
    with_parts,
    within,
)
from lampwork.frontend.dynamo.repeats.journal import Changed, MethodCall
from lampwork.frontend.dynamo.repeats.siblings import Sibling, Unlike
from lampwork.frontend.dynamo.repeats.template import Template
from lampwork.frontend.dynamo.repeats.tensors import describe_tensors, imitate, settings
from lampwork.support.trees import leaves

_UNKNOWN = object()


class Replay:
    """Making one raises `Unlike` if the template does not hold. That leaves nothing in the trace but guards."""

    def __init__(self, tx: Any, template: Template, root: Source, arguments: Arguments) -> None:
        self._tx, self._template = tx, template
        self._sibling = sibling = Sibling(template.original, root)
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._variables: dict[int, Any] = {}
        """For each of the template's variables, by id, the one in its place."""
        self._tensors: dict[fx.Node, Any] = {}
        outside = [one for one in template.check(sibling) if isinstance(one, TensorVariable)]
        pairs = [
            *zip(outside, outside, strict=True),
            *zip(template.arguments.variables, arguments.variables, strict=True),
        ]

        # Dynamo's own builder sees each number, so that one which has varied before becomes symbolic as usual.
        for source in template.original.numbers:
            if not all(map(is_constant, self._build_both(source))):
                raise Unlike(f"{source.name} is symbolic")
        for source in sibling.tensors:
            pairs.append(weights := self._build_both(source))
            if not all(map(is_tensor, weights)) or weights[0].class_type is not weights[1].class_type:
                raise Unlike(f"{source.name} is no plain tensor")
        tensors = [pair for pair in pairs if isinstance(pair[0], TensorVariable)]
        if describe_tensors(example(old) for old, _ in tensors) != describe_tensors(example(new) for _, new in tensors):
            raise Unlike("its tensors differ in their layout, or in which share memory")
        for pair in pairs:
            self._bind(*pair)

    def run(self) -> Any:
        """Raises `Unlike` if a method answers otherwise than it did. The trace must then start over."""
        template = self._template
        template.journal.events += (*template.reads, *(Changed(*one) for one in template.restored))
        for source in self._sibling.add_guards():
            self._build(source).realize()
        for step in template.steps:
            if isinstance(step, MethodCall):
                self._call(step)
            else:
                self._copy(step.node)
        return self._variable(template.result)

    def _build_both(self, source: Source) -> tuple[Any, Any]:
        if (old := self._tx.output.variable_tracker_cache.get(source)) is None:
            raise Unlike(f"Dynamo has kept no variable for {source.name}")
        return old.realize(), self._build(source).realize()

    def _build(self, source: Source) -> Any:
        return VariableTracker.build(self._tx, self._sibling.value(source), self._sibling.source(source))

    def _bind(self, old: Any, new: Any) -> None:
        if old.is_realized() and isinstance(old, TensorVariable):
            if example_of(self._nodes.setdefault(old.proxy.node, new.proxy.node)) is not example(new):
                raise Unlike("it was given one tensor in two ways")
            self._tensors[old.proxy.node] = new
        self._variables[id(old)] = new

    def _node(self, node: fx.Node) -> fx.Node:
        """One that the block neither made nor was given is read from outside, or is a size."""
        return self._nodes.get(node, node)

    def _copy(self, node: fx.Node) -> None:
        tx = self._tx
        args, keywords = fx.node.map_arg((node.args, node.kwargs), self._node)
        copy = self._nodes[node] = tx.output.current_tracer.create_node(node.op, node.target, args, keywords)
        copy.meta = {name: value for name, value in node.meta.items() if name != "example_value"} | copy.meta
        result = self._example(node)
        if result is _UNKNOWN:
            with utils._disable_saved_tensors_hooks_during_tracing():
                result = utils.get_fake_value(copy, tx, allow_non_graph_fake=True)
        if "example_value" in node.meta:
            copy.meta["example_value"] = result

    def _example(self, node: fx.Node) -> Any:
        if self._template.must_run(node):
            return _UNKNOWN
        pairs = (
            zip(leaves(example_of(x)), leaves(example_of(self._node(x))), strict=True) for x in node.all_input_nodes
        )
        operands = {old: new for several in pairs for old, new in several if isinstance(old, Tensor)}
        if node.meta.get(READS):
            state_of(self._tx.output, Effects).access(list(operands.values()), ())
        if self._template.is_private(old := example_of(node)):
            return old
        return _UNKNOWN if (new := imitate(old, operands)) is None else new

    def _call(self, call: MethodCall) -> None:
        tx, assigned = self._tx, self._tx.output.side_effects.has_pending_mutation
        args = list(map(self._variable, call.args))
        keywords = {name: self._variable(one) for name, one in call.keywords.items()}
        journal = self._template.journal
        start = journal.now
        try:
            tx.call_function(call.callee, args, keywords)
        except exc.ObservedException as error:
            raise Unlike(f"a method raised {error!r}") from None
        result = tx.pop()
        self._template.require_apart(journal.events[start:])
        self._template.check(self._sibling)
        if settings() != call.settings or any(journal.was_mutated(one, start) for one in within([args, keywords])):
            raise Unlike("a method changes torch's settings, or what it is passed")
        for one in (parts(result) or {0: result}).values():
            one.realize()
        old, new = Arguments([call.result], assigned), Arguments([result], assigned)
        if old.key != new.key:
            raise Unlike("a method returns something else")
        for pair in zip(old.variables, new.variables, strict=True):
            self._bind(*pair)

    def _variable(self, variable: Any) -> Any:
        if id(variable.unwrap()) in self._variables:
            return self._variables[id(variable.unwrap())]
        if self._template.original.owns(variable.source):
            return self._build(variable.source)
        variable = variable.unwrap()
        self._variables[id(variable)] = new = self._rebuild(variable)
        return new

    def _rebuild(self, variable: Any) -> Any:
        if (items := parts(variable)) is not None:
            return with_parts(variable, {key: self._variable(item) for key, item in items.items()})
        if is_constant(variable) or (node := variable.proxy.node) not in self._nodes:
            return variable
        proxy = fx.Proxy(self._nodes[node], self._tx.output.current_tracer)
        if type(variable) is SymNodeVariable:
            return SymNodeVariable.create(self._tx, proxy, variable.sym_num)
        if node not in self._tensors:
            self._tensors[node] = builder.handle_traced_output(
                example_of(proxy.node), self._tx, proxy, {}, None, TensorVariable
            )
        return self._tensors[node]
