"""Writes the recipe of an entry, by rehearsing Dynamo's bytecode.

That bytecode gathers the graph's arguments, calls it, replays side effects and builds the result. Here it runs with a
proxy for every object from outside, which writes down what is done to it and has no effect. Lists, dicts and loops
are left to Python, so no version's instructions have to be understood, and what a proxy cannot do is inexpressible.
"""

from __future__ import annotations

import collections
import dis
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from lampwork.dispatch.entries import operations
from lampwork.dispatch.entries.entry_builder import EntryBuilder
from lampwork.frontend.dynamo.records import Path
from lampwork.support.pytorch.literals import Inexpressible, is_immutable, is_literal

if TYPE_CHECKING:
    from lampwork.frontend.dynamo.whole_call import TracedCall

# What these instructions do to a proxy would go unnoticed.
_UNSEEN = ("IS_OP", "JUMP_IF", "MAKE_FUNCTION", "DELETE_GLOBAL", "IMPORT_NAME")
_UNSEEN_OPCODES = {code for name, code in dis.opmap.items() if any(part in name for part in _UNSEEN)}
_BUILDS: tuple[type, ...] = (tuple, list, set, dict, collections.OrderedDict)


def write_recipe(builder: EntryBuilder, traced: TracedCall) -> int:
    """Returns the step that is the call's result."""
    if unseen := _UNSEEN_OPCODES.intersection(traced.bytecode.co_code[::2]):
        raise Inexpressible(f"its result is built with {dis.opname[min(unseen)]}")
    try:
        return _SymbolicRun(builder, traced).run()
    except (TypeError, AttributeError, RecursionError) as error:
        raise Inexpressible(f"its result cannot be built from data: {error}") from error


class _SymbolicRun:
    def __init__(self, builder: EntryBuilder, traced: TracedCall) -> None:
        self._builder, self._traced = builder, traced
        self._built: dict[int, tuple[Any, list[Any], int]] = {}

    def run(self) -> int:
        code = self._traced.bytecode
        constants = tuple(one if is_literal(one) else _Proxy(self, self._step_of(one)) for one in code.co_consts)
        scope = _Globals(self._global)
        function = types.FunctionType(code.replace(co_consts=constants), scope)
        result = self._step_of(function(*(_Proxy(self, self._follow(Path(name))) for name in operations.ARGUMENTS)))
        for name, value in scope.items():
            self.record("set_item", _Proxy(self, self._follow(Path("globals"))), name, value)
        for container, items, _ in self._built.values():
            if list(map(id, _items(container))) != list(map(id, items)):
                raise Inexpressible("a container in its result changes after it is built")
        return result

    def record(self, operation: str, *operands: Any, literals: tuple[Any, ...] = ()) -> Any:
        return _Proxy(self, self._builder.write(operation, tuple(map(self._step_of, operands)), *literals))

    def attribute(self, owner: _Proxy, name: str) -> Any:
        module = _state(owner).module
        if module and (operation := self._traced.helper(module, name)):
            return functools.partial(self.apply, operation)
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict  # the bytecode loops over the one that it builds
        return self.record("attr", owner, literals=(name,))

    def apply(self, operation: str, *operands: Any) -> Any:
        """A last operand that is a constant is written as a literal, as the guards write it, so reads are shared."""
        if type(operands[-1]) in (int, str):
            return self.record(operation, *operands[:-1], literals=operands[-1:])
        return self.record(operation, *operands)

    def _follow(self, path: Path) -> int:
        if path.operation in (*operations.ARGUMENTS, "globals"):
            return self._builder.follow(path)
        return self._builder.write(path.operation, tuple(map(self._follow, path.inputs)), *path.literals)

    def _global(self, name: str) -> Any:
        path = self._traced.global_path(name)
        if path.operation == "graph":
            return self._graph
        value = self._traced.scope.get(name)
        return _Proxy(self, self._follow(path), value.__name__ if isinstance(value, types.ModuleType) else None)

    def _graph(self, *arguments: Any) -> tuple[Any, ...]:
        outputs = self.record("graph", *arguments)
        return tuple(outputs[position] for position in range(self._traced.graph_outputs))

    def _step_of(self, value: Any) -> int:
        kind = type(value)
        if kind is _Proxy:
            return _state(value).step
        if is_immutable(value) and is_literal(value):
            return self._builder.write("literal", (), value)
        if kind is slice:
            return self._builder.write("slice", tuple(map(self._step_of, (value.start, value.stop, value.step))))
        if kind not in _BUILDS:
            return self._builder.named(value)
        if id(value) not in self._built:  # a container that appears twice is one object
            items = _items(value)
            self._built[id(value)] = value, items, self._builder.write(kind.__name__, tuple(map(self._step_of, items)))
        return self._built[id(value)][2]


def _items(container: Any) -> list[Any]:
    return [item for pair in container.items() for item in pair] if isinstance(container, dict) else list(container)


class _Globals(dict[str, Any]):
    """Holds only what the bytecode assigns."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class _State(NamedTuple):
    rehearsal: _SymbolicRun
    step: int
    module: str | None


class _Proxy:
    def __init__(self, rehearsal: _SymbolicRun, step: int, module: str | None = None) -> None:
        object.__setattr__(self, "state", _State(rehearsal, step, module))

    def __getattribute__(self, name: str) -> Any:
        return _state(self).rehearsal.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _state(self).rehearsal.record("set_attr", self, name, value)

    def __delattr__(self, name: str) -> None:
        _state(self).rehearsal.record("del_attr", self, name)

    def __getitem__(self, key: Any) -> Any:
        return _state(self).rehearsal.apply("item", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _state(self).rehearsal.record("set_item", self, key, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _state(self).rehearsal.record("call", self, *args, *kwargs.values(), literals=(tuple(kwargs),))

    def _unknown(self, *_: Any) -> NoReturn:
        raise Inexpressible("building its result depends on a value that is not known until it runs")

    __iter__ = __bool__ = __eq__ = __ne__ = __repr__ = __format__ = _unknown
    __hash__ = object.__hash__


def _state(stand_in: _Proxy) -> _State:
    state: _State = object.__getattribute__(stand_in, "state")
    return state
