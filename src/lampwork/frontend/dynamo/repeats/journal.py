"""What Dynamo reads, changes and adds to the graph, in order. The trace of a block is a slice of this journal."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx
from torch._dynamo import utils, variables
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import base, builder, functions, lazy
from torch._guards import Source

from lampwork.frontend.dynamo.fixes.hooks import Translator, around, current_frame, intercepting, object_of
from lampwork.frontend.dynamo.repeats.arguments import is_constant
from lampwork.frontend.dynamo.repeats.tensors import facts, is_plain, resolved, settings
from lampwork.support.pytorch.literals import encode, is_literal
from lampwork.support.pytorch.patches import patched
from lampwork.support.trees import leaves

# What tracing any block may add to. Growth in any other of Dynamo's tables is an effect that a replay would lose.
_BOOKKEEPING = {
    *("variable_tracker_cache", "input_source_to_var", "input_source_to_sizes_strides", "tracked_fakes"),
    *("tracked_fakes_id_to_source", "guard_on_key_order", "import_sources", "installed_globals", "global_scope"),
    *("cleanups", "signature_cache", "mro_source_cache", "used_inlined_inbuilt_modules_names", "_lampwork"),
    *("id_to_variable", "keepalive", "store_attr_mutations", "attr_mutation_kinds", "mutation_user_stacks"),
    *("traced_code", "param_name_to_source", "attr_source_cache", "guarded_mro_absent_keys"),
    *("mutated_sources", "compliant_custom_ops", "non_compliant_ops", "leaf_var_creation_order"),
}


_HOLDERS = (variables.UserDefinedObjectVariable, variables.CellVariable, variables.NestedUserFunctionVariable)


class Read(NamedTuple):
    """A value was reached along a path from the call."""

    source: Source
    variable: Any


class Inspected(NamedTuple):
    """Dynamo asked what the trace has assigned to an attribute of an object, or to any of them if `name` is None."""

    variable: Any
    name: str | None


class Changed(NamedTuple):
    """An attribute was assigned, or a container's items changed if `name` is None."""

    variable: Any
    name: str | None


class Identified(NamedTuple):
    """The `id` of an object was taken."""

    variable: Any


class Used(NamedTuple):
    """An integer from outside the trace was put on the stack, or handled in some other way."""

    source: Source


@dataclass
class MethodCall:
    """A call to a method of an object that was passed to a block, such as the `update` of a key-value cache."""

    callee: Any
    args: list[Any]
    keywords: dict[str, Any]
    settings: str
    start: int
    result: Any = None
    end: int = 0
    """Where its events end in the journal. It stays 0 if the method raises."""


class Node(NamedTuple):
    node: fx.Node
    settings: str


Event = Read | Inspected | Changed | Identified | Used | MethodCall | Node | None


class Journal:
    """Times are positions in `events`."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.horizon = 0
        """A trace that started before this time cannot be replayed."""
        self.receivers: list[Any] = []
        """The objects that were passed to the blocks which are being traced."""
        self._made: dict[Any, int] = {}
        self._mutated: dict[Any, int] = {}
        self._assigned: defaultdict[Any, defaultdict[str, list[tuple[int, Any]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._is_nested = False
        self._realizing: Source | None = None

    @property
    def now(self) -> int:
        return len(self.events)

    def is_older(self, variable: Any, time: int) -> bool:
        return self._made.get(variable.mutation_type, -1) < time

    def was_mutated(self, container: Any, since: int) -> bool:
        return self._mutated.get(container.mutation_type, -1) >= since

    def differs(self, variable: Any, name: str | None, one: int, other: int) -> bool:
        """Whether an attribute, or any if `name` is None, has other values at two times."""

        def value(key: str, time: int) -> Hashable:
            for when, held in reversed(histories[key]):
                if when < time:
                    return (encode(held.value),) if is_constant(held.unwrap()) else id(held.unwrap())
            own = getattr(vars(variable).get("value"), "__dict__", {}) if variable.source else {}
            return (encode(own[key]),) if key in own and is_literal(own[key]) else None

        histories: dict[str, list[tuple[int, Any]]] = self._assigned.get(variable.mutation_type, {})
        return any(value(key, one) != value(key, other) for key in histories if name in (key, None))

    def forbid_replays(self) -> None:
        self.horizon = self.now + 1

    def mark(self, output: Any) -> tuple[int, set[Any]]:
        """The time, and all that must be as it was when a block ends. Call this at both ends."""
        effects = output.side_effects
        if type(effects.store_attr_mutations) is dict:  # Dynamo makes a new one around a higher-order operator
            effects.store_attr_mutations = _Assignments(effects.store_attr_mutations, self._inspect)
            self.forbid_replays()
        self.events.append(None)  # so that no two blocks start at the same time
        tables = (*vars(output).items(), *vars(effects).items(), ("prints", output.root_tx.debug_locals))
        sizes = {(name, len(x)) for name, x in tables if name not in _BOOKKEEPING and isinstance(x, Sized)}
        return self.now, {*sizes, settings()}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        create = lazy.LazyVariableTracker.create

        def create_lazily(value: Any, source: Source, **options: Any) -> Any:
            self.events.append(Read(source, variable := create(value, source, **options)))
            return variable

        with (
            patched(lazy.LazyVariableTracker, create=staticmethod(create_lazily)),
            around(lazy.LazyCache, "__init__", self._defer),
            around(lazy.LazyCache, "realize", self._realize),
            around(builder.VariableBuilder, "__call__", self._build),
            around(base.MutationType, "__init__", self._make),
            around(SideEffects, "has_pending_mutation_of_attr", self._look_at_attribute),
            around(SideEffects, "load_attr", self._look_at_attribute),
            around(SideEffects, "store_attr", self._assign),
            around(SideEffects, "mutation", self._mutate),
            around(SubgraphTracer, "create_node", self._create_node),
            around(Translator, "push", self._push),
            around(utils, "run_node", self._run_node),
            around(functions, "invoke_and_store_as_constant", self._run_untraced),
            intercepting("call_function", self._call),
        ):
            yield

    # ---- reads

    def _defer(self, original: Callable[..., None], cache: Any, value: Any, source: Any) -> None:
        self._note_integer(value, source)
        original(cache, value, source)

    def _realize(self, original: Callable[..., None], cache: Any) -> None:
        """This is no new read: the variable was already in hand."""
        self._realizing = cache.source
        original(cache)

    def _build(self, original: Callable[..., Any], owner: Any, value: Any) -> Any:
        is_read, self._realizing = owner.source is not self._realizing, None
        variable = original(owner, value)
        if is_read:
            self._note_integer(value, owner.source)
            self.events.append(Read(owner.source, variable))
        return variable

    def _note_integer(self, value: Any, source: Any) -> None:
        """What an instruction loads by name goes to the stack and nowhere else, and `_push` will see it."""
        is_attribute = type(value) is int and hasattr(source, "member")
        if is_attribute and current_frame().current_instruction.argval != source.member:
            self.events.append(Used(source))

    def _push(self, original: Callable[..., None], tx: Any, variable: Any) -> None:
        if hasattr(getattr(variable, "source", None), "member") and is_integer(variable):
            self.events.append(Used(variable.source))
        original(tx, variable)

    def _look_at_attribute(
        self, original: Callable[..., Any], effects: Any, variable: Any, name: str, *rest: Any, **options: Any
    ) -> Any:
        self.events.append(Inspected(variable, name))
        with self._in_one_attribute():
            return original(effects, variable, name, *rest, **options)

    @contextlib.contextmanager
    def _in_one_attribute(self) -> Iterator[None]:
        """Dynamo consults its table for one attribute, which says nothing about the object's others."""
        was_nested, self._is_nested = self._is_nested, True
        try:
            yield
        finally:
            self._is_nested = was_nested

    def _inspect(self, variable: Any) -> None:
        if not self._is_nested:
            self.events.append(Inspected(variable, None))

    # ---- changes

    def _make(self, original: Callable[..., None], mutation_type: Any, kind: Any) -> None:
        original(mutation_type, kind)
        if kind is base.SourceType.New:
            self._made[mutation_type] = self.now

    def _assign(
        self,
        original: Callable[..., None],
        effects: Any,
        variable: Any,
        name: str,
        value: Any,
        *rest: Any,
        **options: Any,
    ) -> None:
        with self._in_one_attribute():
            original(effects, variable, name, value, *rest, **options)
        self._assigned[variable.mutation_type][name].append((self.now, value))
        self.events.append(Changed(variable, name))
        # Dynamo can read a global, a class or a tensor without asking whether the trace has assigned to it.
        if not isinstance(variable, _HOLDERS):
            self.forbid_replays()

    def _mutate(self, original: Callable[..., None], effects: Any, variable: Any) -> None:
        original(effects, variable)
        self._mutated[variable.mutation_type] = self.now
        self.events.append(Changed(variable, None))

    # ---- operators and calls

    def _create_node(self, original: Callable[..., fx.Node], *args: Any, **keywords: Any) -> fx.Node:
        if (node := original(*args, **keywords)).op != "placeholder":
            self.events.append(Node(node, settings()))
        return node

    def _run_node(
        self, original: Callable[..., Any], tracer: Any, node: fx.Node, args: Any, keywords: Any, *rest: Any
    ) -> Any:
        """A replay takes its examples from the first trace, so none of those may change its shape or its autograd."""
        operands = [x for x in leaves((args, keywords)) if is_plain(x)]
        before = list(map(facts, operands))
        result = original(tracer, node, args, keywords, *rest)
        if any(resolved(facts(x)) != resolved(old) for x, old in zip(operands, before, strict=True)):
            self.forbid_replays()
        return result

    def _run_untraced(self, original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self.forbid_replays()
        return original(*args, **keywords)

    def _call(self, original: Callable[..., None], tx: Any, callee: Any, args: list[Any], keywords: Any) -> Any:
        if object_of(callee) is id:
            self.events += map(Identified, args)
        method = callee.realize()
        if type(method) is not variables.UserMethodVariable or callable(object_of(method.obj)):
            return NotImplemented
        if not any(method.obj.unwrap() is one.unwrap() for one in self.receivers):
            return NotImplemented
        self.events.append(call := MethodCall(method, list(args), dict(keywords), settings(), self.now))
        original(tx, callee, args, keywords)
        call.result, call.end = tx.stack[-1], self.now
        return None


def is_integer(variable: Any) -> bool:
    """It adds no guard."""
    if not variable.is_realized():
        return variable.peek_type() is int
    return type(vars(variable.realize()).get("value")) is int or isinstance(variable, variables.SymNodeVariable)


class _Assignments(dict[Any, Any]):
    """Dynamo's table of what the trace has assigned to each object, which tells when it is consulted."""

    def __init__(self, table: dict[Any, Any], tell: Callable[[Any], None]) -> None:
        super().__init__(table)
        self._tell = tell

    def __contains__(self, variable: Any) -> bool:
        self._tell(variable)
        return super().__contains__(variable)

    def __getitem__(self, variable: Any) -> Any:
        self._tell(variable)
        return super().__getitem__(variable)

    def get(self, variable: Any, default: Any = None) -> Any:
        self._tell(variable)
        return super().get(variable, default)
