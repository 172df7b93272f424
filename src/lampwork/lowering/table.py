"""The one table of what each ATen operator becomes.

A rule takes a builder, the description of the operator's result, and then a value for each parameter in the schema's
order, with `Array`s for tensors. What it returns is cast and broadcast to that description.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lampwork.support.pytorch import aten
from lampwork.support.pytorch.aten import Operator

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Declined(Exception):
    """A rule does not cover these arguments, so the call is left to torch."""


class Table:
    def __init__(self) -> None:
        self.lowerings: dict[Operator, Callable[..., Any]] = {}
        self.updates: dict[Operator, Callable[..., None]] = {}
        self.decompositions: dict[Operator, Callable[..., Any]] = {}
        self.of_complex: dict[Operator, Callable[..., Any]] = {}
        self.awaited: dict[str, Callable[..., Any]] = {}
        """By name, the lowerings for operators that exist only once their library has been imported."""

    def has_lowering(self, operator: Operator) -> bool:
        if operator.name() in self.awaited:
            self.lowerings.setdefault(operator, self.awaited[operator.name()])
        return operator in self.lowerings or operator in self.updates or operator in self.of_complex

    def decomposition(self, operator: Operator) -> Callable[..., Any] | None:
        return self.decompositions.get(operator)


TABLE = Table()


def _register(rules: dict[Operator, Any], names: tuple[str, ...]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for operator in map(aten.find, names):
            assert operator not in rules, f"{operator} has two rules"
            rules[operator] = rule
        return rule

    return register


def lowers(*names: str) -> Callable[[Rule], Rule]:
    return _register(TABLE.lowerings, names)


def lowers_complex(*names: str) -> Callable[[Rule], Rule]:
    """For the calls that have a complex operand or result. Such a tensor is a `Complex`."""
    return _register(TABLE.of_complex, names)


def lowers_if_defined(name: str) -> Callable[[Rule], Rule]:
    """For another library's operator, such as `torchvision::nms`."""

    def register(rule: Rule) -> Rule:
        TABLE.awaited[name] = rule
        return rule

    return register


def updates(*names: str) -> Callable[[Rule], Rule]:
    """For an operator that changes part of its first argument, or of a copy of it. The rule takes a builder, a
    `Target` for that tensor, and the other arguments."""
    return _register(TABLE.updates, names)


def decomposes(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule that is written in other torch operators. It may return `NotImplemented`."""
    return _register(TABLE.decompositions, names)
