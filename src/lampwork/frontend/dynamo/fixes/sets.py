"""Mends what Dynamo does with sets: their order, and a missing guard.

Dynamo goes through a set in the order in which it was filled. Python's order follows from the members' hashes and from
how the set was built, so it is worked out for a set that was built member by member, and any other runs in Python.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.variables import (
    BuiltinVariable,
    ConstDictVariable,
    SetVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
)

from lampwork.frontend.dynamo.fixes.hooks import around_instructions, intercepting, object_of, skip_frame, state_of
from lampwork.frontend.dynamo.fixes.reads import Reads
from lampwork.frontend.dynamo.observations import is_constant, order_of_set
from lampwork.support.pytorch.differences import UNGUARDED_KEY_READERS
from lampwork.support.pytorch.patches import patched

_ITERATING = (
    *("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "CALL_FUNCTION_EX"),
    *("FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE"),
)
_SEE_THE_ORDER = {
    *("list", "tuple", "iter", "enumerate", "zip", "map", "filter", "sum", "str", "repr", "format", "join", "extend"),
    *("dict", "fromkeys", "deque", "chain", "from_iterable", "islice", "product", "combinations", "permutations"),
    *("accumulate", "cycle", "zip_longest", "reduce", "pop"),
}
_SEE_THE_ORDER_OF_TIES = {"sorted", "min", "max"}
_SMALLEST_TABLE = 8


@contextlib.contextmanager
def faithful_sets() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in UNGUARDED_KEY_READERS:
            stack.enter_context(patched(SetVariable, **{name: _guarding(getattr(SetVariable, name))}))
        stack.enter_context(patched(BuiltinVariable, call_frozenset=_guarding(BuiltinVariable.call_frozenset)))
        stack.enter_context(intercepting("call_function", _call))
        stack.enter_context(around_instructions(_ITERATING, _iterate))
        stack.enter_context(around_instructions(("BUILD_SET", "SET_ADD"), _build))
        yield


def _guarding(take: Callable[..., Any]) -> Callable[..., Any]:
    """Torch 2.14 makes a set of a dict's keys with no guard on them, so a later dict gets the first's answer."""

    def guard_and_take(variable: Any, tx: Any, *operands: Any, **keywords: Any) -> Any:
        for operand in operands:
            if isinstance(operand, ConstDictVariable) and operand.source:
                operand.install_dict_keys_match_guard()
        return take(variable, tx, *operands, **keywords)

    return guard_and_take


def _is_set(variable: Any) -> bool:
    kind = variable.peek_type() if not variable.is_realized() else None
    return kind in (set, frozenset) or (kind is None and isinstance(variable, SetVariable) and _is_unordered(variable))


def _is_unordered(variable: Any) -> bool:
    return variable.python_type() in (set, frozenset)


class _Fillings(dict[Any, list[Any]]):
    """For each set that was filled member by member, its keys in that order."""


def _note_filling(tx: Any, variable: Any) -> None:
    if _is_set(variable):
        state_of(tx.output, _Fillings)[variable] = list(variable.items)


def _build(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    original(tx, instruction)
    _note_filling(tx, tx.stack[-instruction.arg if instruction.opname == "SET_ADD" else -1])


def _iterate(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    for variable in tx.stack[-2 if instruction.opname == "CALL_FUNCTION_EX" else -1 :]:
        _put_in_order(tx, variable)
    original(tx, instruction)


def _call(original: Callable[..., None], tx: Any, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    function, name = object_of(callee), _name_of_built_in(callee.realize())
    if name in _SEE_THE_ORDER or (name in _SEE_THE_ORDER_OF_TIES and "key" in keywords):
        for variable in (*args, *filter(None, [vars(callee.realize()).get("obj")])):
            _put_in_order(tx, variable)
            if name == "pop" and _is_set(variable) and len(variable.items) > 1:
                skip_frame("set.pop runs in Python")
    if not ((function is set or function is frozenset) and args and not _has_a_table(args[0])):
        return NotImplemented
    original(tx, callee, args, keywords)
    _note_filling(tx, tx.stack[-1])
    return None


def _name_of_built_in(callee: Any) -> str | None:
    """The name of a built-in function, class or method. Python code gives None, since it is traced instead."""
    if isinstance(callee, UserFunctionVariable | UserDefinedObjectVariable):
        return None
    fields = vars(callee)
    name = fields.get("name") or fields.get("method_name")
    return name or getattr(fields.get("descriptor", object_of(callee)), "__name__", None)


def _has_a_table(variable: Any) -> bool:
    """Python sizes a set that it fills from a dict or a set in advance, which changes the order."""
    return isinstance(variable, SetVariable | ConstDictVariable)


def _put_in_order(tx: Any, variable: Any) -> None:
    if not _is_set(variable) or len((variable := variable.realize()).items) < 2:
        return
    filling = state_of(tx.output, _Fillings).get(variable, [])
    is_known = len(filling) == len(variable.items) and all(key in variable.items for key in filling)
    keys = filling if is_known else list(variable.items)
    members = [key.vt.as_python_constant() for key in keys if key.vt.is_python_constant()]
    if len(members) == len(keys) and all(type(one) is int and 0 <= one < _SMALLEST_TABLE for one in members):
        order = sorted(members)
    elif len(members) == len(keys) and is_known and all(map(is_constant, members)):
        order = Reads.of(tx).observations.ask(order_of_set, *members)  # a string's hash differs between processes
    else:
        skip_frame("The order of this set is known only to Python; sort it")
    by_member = dict(zip(members, keys, strict=True))
    for member in order:
        variable.items[by_member[member]] = variable.items.pop(by_member[member])
