"""The fake tensors of a trace: what Python can tell about them, and new ones of the same kind."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import GlobalStateGuard
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.support.pytorch import aten


def settings() -> str:
    """Grad mode, autocast and all else of torch's global state that an operator depends on."""
    return GlobalStateGuard().__getstate__()  # type: ignore[return-value]


def expression(number: Any) -> Hashable:
    return number.node.expr if isinstance(number, SYMBOLIC) else number  # type: ignore[no-any-return]


def is_plain(tensor: Any) -> bool:
    """Whether `describe_tensors` tells all about it. Dynamo folds a fake tensor whose values it knows."""
    return type(tensor) is FakeTensor and aten.has_memory(tensor) and tensor.constant is None


def facts(x: Any) -> tuple[Any, ...]:
    flags = x.requires_grad, x.is_leaf, x._is_view(), x.is_inference(), x.is_conj(), x.is_neg()
    return x.dtype, x.fake_device, *flags, *x.shape, *x.stride(), x.storage_offset()


def resolved(parts: Iterable[Any]) -> tuple[Hashable, ...]:
    """With each symbolic size as the expression that it is now known to equal."""
    return tuple(map(expression, parts))


def describe_tensors(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Their types and layouts, and which are the same or share memory. One that is not plain equals only itself."""
    objects: dict[int, int] = {}
    storages: dict[int, int] = {}

    def describe(x: Tensor) -> Hashable:
        if not is_plain(x):
            return id(x)
        sharing = objects.setdefault(id(x), len(objects)), storages.setdefault(aten.memory_of(x), len(storages))
        return sharing, resolved(facts(x)), isinstance(x, torch.nn.Parameter)

    return tuple(describe(x) for x in values if isinstance(x, Tensor))


def can_imitate(result: Any) -> bool:
    """Autograd keeps a history that only running the operator can make."""
    return is_plain(result) and not (result.requires_grad or result.is_conj() or result.is_neg())


def imitate(result: Any, operands: Mapping[Tensor, Tensor]) -> Any:
    """What an operator that gave `result` gives for other operands of the same kind, or None if it must be run to tell.

    `operands` has the new tensor for each of the old.
    """
    if result in operands:
        return operands[result]
    mode, memory = result.fake_mode, aten.memory_of(result)
    assert mode.shape_env is not None
    base = next((new for old, new in operands.items() if aten.has_memory(old) and aten.memory_of(old) == memory), None)
    with mode.shape_env.suppress_guards():
        if base is not None:
            if base.dtype != result.dtype or not can_imitate(base) or not result._is_view():
                return None
            with mode:
                return base.as_strided(result.shape, result.stride(), result.storage_offset())
        if result._is_view():  # of a tensor that the operator made, and that a later view could reach
            whole = imitate(result._base, {})
            return None if whole is None else imitate(result, {result._base: whole})
        if expression(result.storage_offset()) != 0:
            return None
        with in_kernel_invocation_manager(mode):
            new = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
        return FakeTensor(mode, new, result.fake_device)
