"""Branches and loops among ATen calls. Each becomes a loop that carries the storages which it writes to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lampwork.ir.aten_calls import AtenCall, Control, Ref
from lampwork.ir.sizes import Size, Symbol
from lampwork.lowering.memory import Storages
from lampwork.lowering.numbers import RuntimeNumbers
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves


class _Block(NamedTuple):
    steps: Size | None
    carried: list[Ref]


class Blocks:
    def __init__(self, memory: Storages, numbers: RuntimeNumbers) -> None:
        self.memory, self.numbers, self.builder = memory, numbers, memory.builder
        self.open: list[_Block] = []

    def add(self, control: Control, arguments: Sequence[Any], later: Sequence[AtenCall]) -> None:
        if control is Control.END:
            self.end()
            return
        if control is Control.ELSE:
            count, carried = self.end()
            assert count is not None
            self.begin(_Block(1 - count, carried))
            return
        written = [*arguments[: control is Control.WHILE], *_written_in_block(later)]
        carried = list({ref.storage: ref for ref in written if ref in self.memory}.values())
        if control is Control.IF:
            self.begin(_Block(self.count_of(arguments[0]), carried))
        elif control is Control.FOR:
            self.begin(_Block(arguments[0], carried), arguments[1])
        else:
            self.begin(_Block(None, carried))

    def count_of(self, predicate: Any) -> Size:
        value = self.memory.read(predicate) if isinstance(predicate, Ref) else self.numbers.value(predicate)
        return self.builder.count(value.to(torch.bool), hint=1)

    def begin(self, block: _Block, counter: Symbol | None = None) -> None:
        self.open.append(block)
        versions = self.builder.begin_loop(block.steps, list(map(self.memory.root, block.carried)), counter)
        for ref, version in zip(block.carried, versions, strict=True):
            self.memory.replace_root(ref, version)
            self.memory.keep_in_place(ref)

    def end(self) -> _Block:
        block = self.open.pop()
        versions = self.builder.end_loop(list(map(self.memory.root, block.carried)))
        for ref, version in zip(block.carried, versions, strict=True):
            self.memory.replace_root(ref, version)
        return block


def _written_in_block(calls: Sequence[AtenCall]) -> Iterator[Ref]:
    depth = 0
    for call in calls:
        depth += (call.operator in (Control.FOR, Control.WHILE, Control.IF)) - (call.operator is Control.END)
        if depth < 0:
            return
        if isinstance(call.operator, aten.Operator):
            yield from filter(None, leaves(aten.written(call.operator, call.arguments, call.keywords)))
