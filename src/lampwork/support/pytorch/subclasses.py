"""Wrapper subclasses of `Tensor`, such as torchao's quantized weights, which keep their values in inner tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def is_wrapper(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def is_opaque(tensor: Tensor) -> bool:
    """Whether it takes over torch's operators, and does not say where it keeps its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_wrapper(tensor)


def _inner(wrapper: Any) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def parts(tensor: Tensor, name: str = "") -> dict[str, Tensor]:
    """The plain tensors that hold its values, by their paths from `name`. A plain tensor is its own only part."""
    if not is_wrapper(tensor):
        return {name: tensor}
    inner = (parts(one, f"{name}.{key}") for key, one in _inner(tensor).items() if isinstance(one, Tensor))
    return {path: part for found in inner for path, part in found.items()}


def map_parts(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """A tensor like this one, with each part replaced in the order of `parts`. It must stay on its device."""
    if not is_wrapper(tensor):
        return function(tensor)
    inner = {key: map_parts(function, one) if isinstance(one, Tensor) else one for key, one in _inner(tensor).items()}
    rebuilt: Tensor = type(tensor).__tensor_unflatten__(
        inner, tensor.__tensor_flatten__()[1], tensor.size(), tensor.stride()
    )
    return rebuilt


def can_wrap_like(example: Any) -> bool:
    """Whether its parts tell a real tensor's sizes: either those are fixed, or it is laid out as its first part is."""
    first = next(iter(parts(example).values()))
    is_fixed = all(isinstance(size, int) for size in (*example.shape, *example.stride()))
    return is_fixed or str((example.shape, example.stride())) == str((first.shape, first.stride()))


def wrapped_like(example: Any, given: Iterator[Tensor]) -> Tensor:
    """A wrapper of the next few tensors. The example may be a fake, whose sizes are symbols."""
    if not is_wrapper(example):
        return next(given)
    inner = {key: wrapped_like(one, given) for key, one in _inner(example).items()}
    is_fixed = all(isinstance(size, int) for size in (*example.shape, *example.stride()))
    like = example if is_fixed else next(iter(inner.values()))
    wrapper: Tensor = type(example).__tensor_unflatten__(
        inner, example.__tensor_flatten__()[1], like.size(), like.stride()
    )
    return wrapper


def copy_parts(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, which not every wrapper has."""
    for into, part in zip(parts(target).values(), parts(source).values(), strict=True):
        into.copy_(part)


def get_data(tensor: Tensor) -> Tensor:
    """`tensor.data`. In inference mode a wrapper would make an inference tensor, which torch refuses as an alias."""
    if not is_wrapper(tensor):
        return tensor.data
    with torch.inference_mode(tensor.is_inference()):
        return tensor.data


def set_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, which by itself would leave a wrapper its old inner tensors.

    `torch.utils.swap_tensors` would not do: it refuses a tensor that has a weak reference, as those under guards have.
    """
    if not is_wrapper(tensor):
        tensor.data = values
        return
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        tensor.data = values
    vars(tensor).update(vars(values))  # some note their device in an attribute
    for name, inner in _inner(values).items():  # which may be in slots
        setattr(tensor, name, inner)
