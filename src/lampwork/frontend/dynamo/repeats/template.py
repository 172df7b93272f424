"""The trace of one call to a block, and what must hold for it to be that of another call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._guards import Source

from lampwork.frontend.aten.examples import depends_on_data
from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.dynamo.fixes.effects import HAS_EFFECTS
from lampwork.frontend.dynamo.repeats.arguments import Arguments, is_constant, is_tensor, parts, within
from lampwork.frontend.dynamo.repeats.journal import (
    Changed,
    Event,
    Identified,
    Inspected,
    Journal,
    MethodCall,
    Node,
    Read,
    Used,
)
from lampwork.frontend.dynamo.repeats.siblings import Original, Sibling, Unlike
from lampwork.frontend.dynamo.repeats.tensors import can_imitate, settings
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves

_SWITCHES = (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)
_STATEFUL = (variables.IteratorVariable, variables.LocalGeneratorObjectVariable)


class Template:
    """Most blocks have no sibling, so a template is only a slice of the journal until `prepare` is called."""

    def __init__(self, journal: Journal, start: int, root: Source, arguments: Arguments, result: Any) -> None:
        self.journal, self.start, self.end = journal, start, journal.now
        self.root, self.arguments, self.result = root, arguments, result
        self._settings = settings()
        self.steps: list[Node | MethodCall] = []
        """What a replay does. The methods of the objects that the block is given are traced again each time."""
        self.reads: list[Read | Inspected | Identified] = []
        """What it read from outside, other than through the block itself."""
        self.restored: set[Inspected] = set()
        """The attributes that it assigns and then puts back, as with a context variable. A replay leaves them alone."""
        self._handed_on: list[tuple[Any, int]] = []
        """The containers that it returns or shares with a method, each with the time at which it did."""
        self._is_prepared = False

    def prepare(self, output: Any) -> None:
        """Raises `Unlike` if no other call can use it."""
        if self._is_prepared:
            return
        self._is_prepared = True
        journal, events = self.journal, list(self._events())
        calls = [one for one in events if isinstance(one, MethodCall)]
        passed = Counter(one.source for call in calls for one in (*call.args, *call.keywords.values()))
        uses = Counter(one.source for one in events if isinstance(one, Used))
        self.original = Original(output, self.root, {source for source in uses if uses[source] == passed[source]})
        self._given = {id(one) for one in self.arguments.variables}
        self._assigned = output.side_effects.has_pending_mutation
        owns = self.original.owns
        for event in events:
            match event:
                case Changed(variable, name) if journal.is_older(variable, self.start):
                    if name is None or journal.differs(variable, name, self.start, self.end):
                        raise Unlike("it changes something outside itself")
                    self.restored.add(Inspected(variable, name))
                    self.reads.append(Inspected(variable, name))
                case Identified(variable):
                    if not variable.source or id(variable.unwrap()) in self._given:
                        raise Unlike("it takes the id of what it is given")
                    self.reads += event, Read(variable.source, variable)
                case Read(source, variable) if not (owns(source) and owns(variable.unwrap().source)):
                    self.reads.append(event)
                case Inspected(variable) if journal.is_older(variable, self.start) and not owns(variable.source):
                    if variable.mutation_type and not (id(variable) in self._given and is_tensor(variable)):
                        self.reads.append(event)
                case Node(node) if not node._erased:
                    self.steps.append(event)
                case MethodCall():
                    self._require_repeatable(event)
                    self.steps.append(event)
        self.reads = list({(type(one), id(one.variable), getattr(one, "name", "")): one for one in self.reads}.values())
        self._require_rebuildable(self.result, self.end)
        for call in calls:
            self.require_apart(journal.events[call.start : call.end])
        self._private = self._private_storages()
        for step in self.steps:
            if isinstance(step, Node):
                self._require_replayable(step, output)

    def require_apart(self, events: Iterable[Event]) -> None:
        """These are a method's. It must not change what the block reads, nor see what the block assigns."""
        inspected = [read for read in self.reads if isinstance(read, Inspected)]
        for event in events:
            if isinstance(event, Changed | Inspected):
                for variable, name in inspected if isinstance(event, Changed) else self.restored:
                    if event.variable is variable and (event.name == name or None in (event.name, name)):
                        raise Unlike("a method and the block use the same attribute")

    def is_private(self, example: Any) -> bool:
        """Whether a value lives and dies inside the block. Its example then serves every replay, as memory would."""
        return all(aten.has_memory(x) and aten.memory_of(x) in self._private for x in _tensors(example))

    def must_run(self, node: fx.Node) -> bool:
        """Whether its copy must run on fake tensors, for its result or for its effects."""
        example = example_of(node)
        return node.meta.get(HAS_EFFECTS, False) or not (self.is_private(example) or can_imitate(example))

    def _private_storages(self) -> set[int]:
        nodes = dict.fromkeys(step.node for step in self.steps if isinstance(step, Node))
        passed = [
            one for step in self.steps if isinstance(step, MethodCall) for one in (*step.args, *step.keywords.values())
        ]
        seen = [one.proxy.node for one in within([self.result, *passed]) if isinstance(one, TensorVariable)]
        for node in nodes:
            has_effects = node.meta.get(HAS_EFFECTS, False)
            seen += (one for one in node.all_input_nodes if has_effects or one not in nodes)
            seen += [node] * has_effects
        return _storages(nodes) - _storages(seen)

    def check(self, sibling: Sibling) -> list[Any]:
        """Raises `Unlike` unless all around the block is as it was. Returns the variables that it reads from there."""
        journal, effects = self.journal, self.original.output.side_effects
        if self.start < journal.horizon:
            raise Unlike("the trace has since changed something that any code may read")
        if any(journal.was_mutated(*each) for each in self._handed_on):
            raise Unlike("a container that it handed on has been changed")
        roots = [*self.arguments.opaque]
        for read in self.reads:
            roots.append(read.variable)
            if isinstance(read, Inspected):
                if journal.differs(read.variable, read.name, self.start, journal.now):
                    raise Unlike("an attribute that it reads has been assigned")
                assigned: dict[str, Any] = dict.get(effects.store_attr_mutations, read.variable, {})
                roots += (value for name, value in assigned.items() if read.name in (name, None))
        outside = list(within(roots))
        for one in (*outside, *self.arguments.variables):
            if isinstance(one, _STATEFUL) or journal.was_mutated(one, self.start):
                raise Unlike("a container that it reads has been changed")
        reached = set(map(id, outside))
        for pair in sibling.objects.values():
            for variable in (effects[one] for one in pair if one in effects):
                if variable.mutation_type and effects.is_modified(variable):
                    raise Unlike("the trace has changed a part of the block")
                if pair[0] is not pair[1] and id(variable) in reached:
                    raise Unlike("it reaches a part of itself from outside")
        return outside

    def _events(self) -> Iterator[Any]:
        time, opaque = self.start, self.arguments.opaque
        while time < self.end:
            event, time = self.journal.events[time], time + 1
            if not isinstance(event, MethodCall):
                yield event
            elif event.end and any(event.callee.obj.unwrap() is one for one in opaque):
                time = event.end
                yield event

    def _require_replayable(self, event: Node, output: Any) -> None:
        node, example = event.node, example_of(event.node)
        if node.op not in ("call_function", "call_method") or node.graph is not output.graph:
            raise Unlike("it has a constant or a graph of its own")
        if any(map(depends_on_data, leaves(example))):
            raise Unlike("it has a size or a number that depends on data")
        if example is None and HAS_EFFECTS not in node.meta and node.target not in _SWITCHES:
            raise Unlike(f"it calls {node.target}")
        if self.must_run(node) and event.settings != self._settings:
            raise Unlike("it changes torch's settings around an operator that has to be traced")

    def _require_repeatable(self, call: MethodCall) -> None:
        if call.settings != self._settings:
            raise Unlike("it changes torch's settings around a method")
        for one in (*call.args, *call.keywords.values()):
            self._require_rebuildable(one, call.start)
        returned = Arguments([call.result], self._assigned)
        self._handed_on += ((one, call.end) for one in returned.variables)
        if returned.opaque:
            raise Unlike("a method returns an object")

    def _require_rebuildable(self, variable: Any, time: int) -> None:
        if self.original.owns(variable.source) or id(variable := variable.unwrap()) in self._given:
            return
        is_own = variable.mutation_type is None or not self.journal.is_older(variable, self.start)
        if (items := parts(variable)) is not None and is_own:
            self._handed_on.append((variable, time))
            for item in items.values():
                self._require_rebuildable(item, time)
        elif not (is_tensor(variable) or is_constant(variable) or type(variable) is SymNodeVariable):
            raise Unlike(f"it makes a {type(variable).__name__}")


def _tensors(example: Any) -> list[Tensor]:
    return [x for x in leaves(example) if isinstance(x, Tensor)]


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    return {aten.memory_of(x) for node in nodes for x in _tensors(example_of(node)) if aten.has_memory(x)}
