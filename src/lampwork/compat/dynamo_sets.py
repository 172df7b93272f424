"""Torch 2.14 makes a set of a dict's keys with no guard on them, so that a later dict gets the first one's answer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.variables import BuiltinVariable, ConstDictVariable, SetVariable

_TAKERS_OF_KEYS = (
    (SetVariable, "_iter_operand_keys"),
    (SetVariable, "_operand_keys"),
    (BuiltinVariable, "call_frozenset"),
)


@contextlib.contextmanager
def guarding_keys_of_sets() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name in _TAKERS_OF_KEYS:
            if take := vars(owner).get(name):
                stack.enter_context(mock.patch.object(owner, name, _guarding(take)))
        yield


def _guarding(take: Callable[..., Any]) -> Callable[..., Any]:
    def guard_and_take(variable: Any, tx: Any, *operands: Any, **keywords: Any) -> Any:
        for operand in operands:
            if isinstance(operand, ConstDictVariable) and operand.source:
                operand.install_dict_keys_match_guard()
        return take(variable, tx, *operands, **keywords)

    return guard_and_take
