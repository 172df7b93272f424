"""Torch 2.14 makes a set of a dict's keys with no guard on them, so that a later dict gets the first one's answer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.variables import BuiltinVariable, ConstDictVariable, SetVariable

from lampwork.compat.differences import UNGUARDED_KEY_READERS
from lampwork.compat.patches import patched


@contextlib.contextmanager
def guarding_keys_of_sets() -> Iterator[None]:
    with (
        patched(SetVariable, **{name: _guarding(getattr(SetVariable, name)) for name in UNGUARDED_KEY_READERS}),
        patched(BuiltinVariable, call_frozenset=_guarding(BuiltinVariable.call_frozenset)),
    ):
        yield


def _guarding(take: Callable[..., Any]) -> Callable[..., Any]:
    def guard_and_take(variable: Any, tx: Any, *operands: Any, **keywords: Any) -> Any:
        for operand in operands:
            if isinstance(operand, ConstDictVariable) and operand.source:
                operand.install_dict_keys_match_guard()
        return take(variable, tx, *operands, **keywords)

    return guard_and_take
