"""Lets a model use a weight while the weight's group is away from the device, by a copy for that one operator."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lampwork.support.errors import UnsupportedError
from lampwork.support.pytorch.subclasses import copy_parts, get_data, is_wrapper
from lampwork.support.trees import map_leaves

_ANSWERED_AT_REST = {
    *("__set__", "data", "data_ptr", "grad", "grad_fn", "_base", "_version", "is_leaf", "is_inference"),
    *("requires_grad", "dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "nbytes", "layout"),
    *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "storage_offset", "is_contiguous"),
    *("is_nested", "is_sparse", "is_quantized", "is_mkldnn", "is_meta", "is_conj", "is_neg", "untyped_storage"),
}


class _Absent(Tensor):
    """While a weight is away, its class is made of this one and the one that it had."""

    usual: ClassVar[type[Tensor]]
    running: ClassVar[torch.device]

    @classmethod
    @torch.compiler.disable(reason="an offloaded weight is used outside its block")  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if name == "device":
            return cls.running
        if name in _ANSWERED_AT_REST:
            answer = super().__torch_function__(function, types, args, kwargs or {})  # type: ignore[no-untyped-call]
            if name == "data":  # a wrapper makes it of the class that it has now
                unmark([answer])
                torch.autograd.graph.increment_version(
                    args[0]
                )  # a write may follow, which a prefetched copy would miss
            return answer

        copies: dict[Tensor, Tensor] = {}

        def fetch(argument: Any) -> Any:
            if not isinstance(argument, _Absent):
                return argument
            require_no_gradient([argument], cls.running)
            if argument not in copies:
                with torch.inference_mode(False):  # so that it counts writes
                    copies[argument] = get_data(argument).to(argument.running, copy=True)
            return copies[argument]

        fetched = map_leaves(fetch, (args, kwargs or {}))
        versions = {weight: copy._version for weight, copy in copies.items()}
        result = function(*fetched[0], **fetched[1])
        for weight, copy in copies.items():
            if copy._version != versions[weight]:
                copy_parts(resting := get_data(weight), copy.to(resting.device))
                torch.autograd.graph.increment_version(weight)
                result = weight if result is copy else result
        return result


@functools.cache
def _absent_from(device: torch.device, usual: type[Tensor]) -> type[Tensor]:
    return type(usual.__name__, (_Absent, usual), {"usual": usual, "running": device})


def mark(weights: Iterable[Tensor], running: torch.device) -> None:
    for weight in weights:
        if type(weight) is nn.Parameter or (is_wrapper(weight) and not isinstance(weight, _Absent)):
            weight.__class__ = _absent_from(running, type(weight))


def unmark(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if isinstance(weight, _Absent):
            weight.__class__ = weight.usual  # type: ignore[assignment]


def require_no_gradient(weights: Iterable[Tensor], running: torch.device) -> None:
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
        raise UnsupportedError(f"a weight that is offloaded from {running} can have no gradient; use torch.no_grad()")
