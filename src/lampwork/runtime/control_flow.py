"""`cond` and `while_loop`, as a running program calls them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lampwork.support.pytorch.aten import memory_of


@dataclass(frozen=True)
class Cond:
    if_true: Callable[..., Sequence[Any]]
    if_false: Callable[..., Sequence[Any]]

    def __call__(self, predicate: Tensor | bool, *operands: Any) -> Sequence[Any]:
        return _owned((self.if_true if predicate else self.if_false)(*operands), operands)


@dataclass(frozen=True)
class WhileLoop:
    condition: Callable[..., Sequence[Any]]
    body: Callable[..., Sequence[Any]]
    carried: int

    def __call__(self, *operands: Any) -> Sequence[Any]:
        state, constant = list(operands[: self.carried]), operands[self.carried :]
        while self.condition(*state, *constant)[0]:
            state = list(self.body(*state, *constant))
        return _owned(state, operands)


def _owned(results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The program takes each result for new memory, and may write to it."""
    taken = {memory_of(operand) for operand in operands if isinstance(operand, Tensor)}
    return [
        result.clone() if isinstance(result, Tensor) and memory_of(result) in taken else result for result in results
    ]
