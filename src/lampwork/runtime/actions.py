"""Does what a script says: its allocations, its calls of torch and its outputs, each prepared once as a closure."""

from __future__ import annotations

import itertools
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lampwork.ir.nodes import SymbolSource
from lampwork.ir.sizes import Atom, evaluate
from lampwork.runtime import heap, library, script
from lampwork.runtime.blocks import prefer_huge_pages_at
from lampwork.support.errors import FakeKernelError
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves

_data_ptr = Tensor.data_ptr
_ALWAYS_MAPPED = 32 << 20
"""From this size on, glibc maps each allocation afresh."""


class Frame:
    """The state of one call."""

    __slots__ = ("arguments", "error", "requests", "slots", "tensors")
    device = torch.device("cpu")
    alignment = 1
    """In bytes: what the kernels assume of the address of a tensor that torch returns."""

    def __init__(self, arguments: Sequence[Any], slots: array[int], requests: list[list[Handler]]) -> None:
        self.arguments, self.slots, self.requests = arguments, slots, requests
        self.tensors: dict[int, Tensor] = {}
        self.error: BaseException | None = None

    def serve(self, request: int) -> None:
        for handler in self.requests[request]:
            handler(self)
        self.slots[0] = library.DONE

    def allocate(self, slot: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
        self.tensors[slot] = tensor = aten.allocate_quickly(shape, strides, dtype)
        self.slots[slot] = _data_ptr(tensor)
        if tensor.nbytes >= _ALWAYS_MAPPED:
            prefer_huge_pages_at(_data_ptr(tensor), tensor.nbytes)

    def hold(self, slot: int, tensor: Tensor) -> None:
        self.tensors[slot] = tensor
        self.slots[slot] = _data_ptr(tensor)


Handler: TypeAlias = Callable[[Frame], None]
Getter: TypeAlias = Callable[[Frame], Any]


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    if 0 in (addresses := [*map(_data_ptr, tensors)]):
        for tensor in tensors:
            aten.require_memory(tensor)
    return addresses


def gatherer(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes some items of a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def symbol_reader(source: SymbolSource) -> Callable[[Sequence[Any]], int]:
    position, attribute, dimension = source
    if attribute == "value":
        return operator.itemgetter(position)
    method = getattr(Tensor, attribute)
    return lambda arguments: method(arguments[position], dimension)


def getter(tree: Any) -> Getter:
    """Builds the arguments of a host call, or the outputs."""
    match tree:
        case script.Slot(number):
            return lambda frame: frame.slots[number]
        case script.Argument(position):
            return lambda frame: frame.arguments[position]
        case script.SlotTensor(slot):
            return lambda frame: frame.tensors[slot]
        case script.TensorItem(base):
            tensor = getter(base)
            return lambda frame: tensor(frame).item()
        case script.TensorView():
            return _view(tree)
        case tuple() | list() | dict() if is_fixed(tree):
            return (lambda _: list(tree)) if isinstance(tree, list) else (lambda _: tree)
        case list([script.SlotTensor(slot)]):
            return lambda frame: [frame.tensors[slot]]
        case list():
            items = list(map(getter, tree))
            return lambda frame: [item(frame) for item in items]
        case tuple():
            as_list = getter(list(tree))
            return lambda frame: tuple(as_list(frame))
        case dict():
            entries = {name: getter(item) for name, item in tree.items()}
            return lambda frame: {name: entry(frame) for name, entry in entries.items()}
    return lambda _: tree


def is_fixed(tree: Any) -> bool:
    varying = script.Slot, script.Argument, script.SlotTensor, script.TensorItem, script.TensorView
    return not any(isinstance(leaf, varying) for leaf in leaves(tree))


def _view(view: script.TensorView) -> Getter:
    base, shape, strides, offset = map(getter, (view.base, view.shape, view.strides, view.offset))
    dtype, flags = view.dtype, (view.conjugate, view.negative)
    return lambda frame: aten.window(base(frame), dtype, shape(frame), strides(frame), offset(frame), *flags)


def handlers(actions: Sequence[script.Action]) -> list[Handler]:
    """Neighbours with one layout, such as the layers' keys and values, work it out once."""

    def layout(action: script.Action) -> object:
        return (action.dtype, action.shape, action.strides) if type(action) is script.Allocate else object()

    return [_handler(*group) for _, group in itertools.groupby(actions, layout)]


def _handler(action: script.Action, *alike: Any) -> Handler:
    if isinstance(action, script.TorchCall):
        return _call(action)
    if isinstance(action, script.EmptyArgument):
        position = action.position
        return lambda frame: aten.let_go(frame.arguments[position])
    slot = action.slot
    if isinstance(action, script.Release):
        return lambda frame: frame.tensors.__delitem__(slot)
    slots, dtype = [slot, *(other.slot for other in alike)], action.dtype
    get_layout = getter((tuple(action.shape), tuple(action.strides)))

    def allocate_saved(frame: Frame) -> None:
        shape, strides = get_layout(frame)
        frame.hold(slot, heap.allocate(shape, strides, dtype))

    def allocate(frame: Frame) -> None:
        shape, strides = get_layout(frame)
        for one in slots:
            frame.allocate(one, shape, strides, dtype)

    return allocate_saved if isinstance(action, script.AllocateSaved) else allocate


def _call(call: script.TorchCall) -> Handler:
    function, arguments, keywords = call.function, getter(call.arguments), getter(call.keywords)

    def handler(frame: Frame) -> None:
        returned = leaves(function(*arguments(frame), **keywords(frame)))
        for result in call.results:
            frame.hold(result.slot, _received(frame, returned[result.place], result, function))

    return handler


def _received(frame: Frame, leaf: Any, result: script.Result, function: object) -> Tensor:
    """One result of a host call, with the layout that the program was compiled for."""
    tensor = leaf if isinstance(leaf, Tensor) else torch.full((), leaf or 0, dtype=result.dtype, device=frame.device)
    for dimension, slot in result.learned:
        frame.slots[slot] = tensor.shape[dimension]
    values: dict[Atom, int] = {symbol: frame.slots[slot] for symbol, slot in result.symbols}
    shape, strides = ([evaluate(size, values) for size in sizes] for sizes in (result.shape, result.strides))
    if isinstance(leaf, Tensor) and not result.is_relied_on:
        if not (isinstance(function, aten.Operator) and aten.is_built_in(function)):  # Python may have used its sizes
            require_as_traced(tensor, result.dtype, shape, function)
        return tensor
    if leaf is not None:
        require_as_traced(tensor, result.dtype, shape, function)
    if leaf is None or aten.is_lazy(tensor) or list(tensor.stride()) != strides or _data_ptr(tensor) % frame.alignment:
        return aten.allocate(shape, strides, result.dtype, tensor.device).copy_(tensor)
    return tensor


def require_as_traced(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int], maker: object) -> None:
    if tensor.dtype != dtype or tensor.shape != tuple(shape):
        raise FakeKernelError(
            f"{maker} returned {tensor.dtype}{list(tensor.shape)}, but its fake kernel says {dtype}{list(shape)}"
        )
