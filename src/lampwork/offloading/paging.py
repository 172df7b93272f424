"""Offload to disk, for a model that runs on the CPU.

Each weight stays a view of its file, so it is valid wherever and whenever it is read. Arriving at a group only says
which pages should be in memory. So it can be one more operator in a compiled graph, and nothing can leave it half done.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from lampwork.offloading.files import Pages, WeightFile
from lampwork.offloading.order import Order
from lampwork.support.pytorch.state import opaque_to_dynamo

_START = -1
"""Stands in place of a group's number when the whole model is called."""

_pagers: weakref.WeakValueDictionary[int, Pager] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Pager:
    def __init__(self, groups: Sequence[Sequence[Pages]], files: Collection[WeightFile], prefetch: bool) -> None:
        self.number, self._groups, self._prefetch = next(_numbers), groups, prefetch
        self._files = {_START: files} | {n: {pages.file for pages in group} for n, group in enumerate(groups)}
        self._order = Order(len(groups), wraps=True)
        self.forget_threads()
        _pagers[self.number] = self

    def forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None
        self._present: set[int] = set()

    def arrive(self, group: int) -> None:
        for file in self._files[group]:
            file.require_unchanged()
        with self._lock:
            if group == _START or not self._order.arrive(group):
                return
            if self._worker:
                self._worker.join()
            following = self._order.following if self._prefetch else None
            wanted = {group} if following is None else {group, following}
            # Before the first arrival, and as a call begins, anyone may have read any weight.
            leaving = (set(range(len(self._groups))) if self._order.has_begun_again else self._present) - wanted
            coming, self._present = wanted - self._present - {group}, wanted
            # Not on the worker, which outlasts the call: it could drop a page that the caller had just written.
            for pages in self._pages_of(leaving):
                pages.release()
            if not self._prefetch:
                self._bring({group})
            elif coming:
                self._worker = threading.Thread(target=self._bring, args=(coming,), name="lampwork-prefetch")
                self._worker.start()

    def _bring(self, groups: set[int]) -> None:
        for pages in self._pages_of(groups):
            pages.bring()

    def _pages_of(self, groups: set[int]) -> list[Pages]:
        return [pages for group in groups for pages in self._groups[group]]


class Arrival:
    """A forward pre-hook. In a copy of the model, whose weights are in memory, it does nothing."""

    def __init__(self, pager: int = -1, group: int = _START) -> None:
        self.pager, self.group = pager, group

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            _arrive(self.pager, self.group)
        elif not torch.compiler.is_exporting():
            # A tensor keeps it after the work that came before. Inductor miscompiles around an operator that has none.
            tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
            torch.ops.lampwork.arrive(tensors[0] if tensors else torch.empty(0), self.pager, self.group)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrival, ()


@opaque_to_dynamo
def _arrive(pager: int, group: int) -> None:
    if found := _pagers.get(pager):
        found.arrive(group)


@opaque_to_dynamo
def _arrive_after(_: torch.Tensor, pager: int, group: int) -> None:
    _arrive(pager, group)


def _forget_threads() -> None:
    for pager in list(_pagers.values()):
        pager.forget_threads()


os.register_at_fork(after_in_child=_forget_threads)

_LIBRARY = torch.library.Library("lampwork", "FRAGMENT")
_LIBRARY.define("arrive(Tensor after, SymInt pager, SymInt group) -> ()")
_LIBRARY.impl("arrive", _arrive_after, "CompositeExplicitAutograd")
torch.library.register_fake("lampwork::arrive", lambda after, pager, group: None, lib=_LIBRARY)
torch.fx.has_side_effect(torch.ops.lampwork.arrive.default)
