"""Running a call so that it can be compared, and comparing it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lampwork.frontend.dynamo.records import Call

TOLERANCE = 1e-4
HALF_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Comparison(NamedTuple):
    error: float
    """The largest difference in any tensor, over that tensor's largest finite magnitude."""
    difference: str | None = None
    """The first that is more than rounding."""


def observe(call: Call, function: Callable[..., Any] | None = None) -> dict[str, Any]:
    """What a call returns and what it does to its arguments, with `function` in place of its target.

    It runs on copies of the arguments, without gradients, and with the same random numbers each time.
    """
    args, kwargs = copied((call.args, call.kwargs))
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.no_grad(), torch.random.fork_rng(devices):
        torch.manual_seed(0)
        return {"result": (function or call.target)(*args, **kwargs), "args": args, "kwargs": kwargs}


def observe_with_buffers(call: Call, function: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Does what `observe` does, and also notes the changes to the model's buffers, which it then undoes."""
    buffers = dict(owner_of(call.target).named_buffers())
    before = copied(buffers)
    try:
        return dict(copied(observe(call, function) | {"buffers": buffers}))
    finally:
        with torch.no_grad():
            for name, buffer in buffers.items():
                if not torch.equal(buffer, before[name]):
                    buffer.copy_(before[name])


def copied(tree: Any) -> Any:
    """Tensors that shared memory still do."""
    with_history = (leaf for _, leaf in named_leaves(tree) if isinstance(leaf, Tensor) and leaf.grad_fn)
    return copy.deepcopy(tree, {id(leaf): leaf.detach().clone() for leaf in with_history})


def owner_of(target: Any) -> nn.Module:
    """The module whose weights a call uses; an empty one for a function."""
    owner = getattr(target, "__self__", target)
    return owner if isinstance(owner, nn.Module) else nn.Module()


def tolerance_for(call: Call, chosen: float | None = None) -> float:
    """Unless one was chosen, that of the coarsest dtype among the weights and arguments."""
    if chosen is not None:
        return chosen
    given = (leaf for _, leaf in named_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor))
    dtypes = {tensor.dtype for tensor in (*given, *owner_of(call.target).parameters())}
    if torch.is_autocast_enabled("cpu"):
        dtypes.add(torch.get_autocast_dtype("cpu"))
    return max((HALF_TOLERANCES.get(dtype, TOLERANCE) for dtype in dtypes), default=TOLERANCE)


def compare(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> Comparison:
    ours, eagers = dict(named_leaves(actual)), dict(named_leaves(expected))
    if odd := next((name for name in (*eagers, *ours) if (name in ours) != (name in eagers)), None):
        return Comparison(math.inf, f"{odd} is " + ("missing" if odd in eagers else "there, and is not in eager"))
    each = [_compare_leaves(name or "the result", ours[name], eagers[name], tolerance) for name in eagers]
    first = next((one.difference for one in each if one.difference), None)
    return Comparison(max((one.error for one in each), default=0.0), first)


def assert_close(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    """Raises `AssertionError` unless two results, of any structure, differ by rounding alone."""
    if difference := compare(actual, expected, tolerance).difference:
        raise AssertionError(difference)


def named_leaves(tree: Any, name: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Tensors and plain values, also inside objects such as a cache of keys."""
    children: Any = ()
    if isinstance(tree, Tensor | int | float | complex | str):
        yield name.removeprefix("."), tree
    elif isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, tuple | list):
        children = enumerate(tree)
    elif hasattr(tree, "__dict__") and not callable(tree):
        children = vars(tree).items()
    for key, child in () if id(tree) in outer else children:
        yield from named_leaves(
            child, f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", (*outer, id(tree))
        )


def _compare_leaves(name: str, ours: Any, eagers: Any, tolerance: float) -> Comparison:
    if isinstance(ours, float) and isinstance(eagers, float):
        ours, eagers = torch.tensor([ours, eagers], dtype=torch.float64)
    if (found := _kind(ours)) != (wanted := _kind(eagers)):
        return Comparison(math.inf, f"{name} is {found}, and in eager {wanted}")
    if not isinstance(eagers, Tensor) or not eagers.numel():
        return Comparison(0.0)

    ours, eagers = (tensor.detach().to_dense().cpu() for tensor in (ours, eagers))
    if eagers.is_floating_point() or eagers.is_complex():
        tolerance = max(tolerance, HALF_TOLERANCES.get(eagers.dtype, 0))
        ours, eagers = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (ours, eagers))
        scale = eagers.abs().nan_to_num(0, 0).max().clamp(min=torch.finfo(eagers.dtype).tiny)
        errors = ((ours - eagers).abs() / scale).nan_to_num(math.inf, math.inf)
        errors = errors.masked_fill((ours == eagers) | (ours.isnan() & eagers.isnan()), 0)
    else:
        errors = torch.where(ours == eagers, 0, math.inf)
    if (error := float(errors.max())) <= tolerance:
        return Comparison(error)
    place = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    values = f"{name}{list(place) or ''} is {ours[place].item():.7g}, and in eager {eagers[place].item():.7g}"
    size = f", by up to {error:.1e} of the largest" if math.isfinite(error) else ""
    return Comparison(error, f"{values}; {int((errors > tolerance).sum())} of {errors.numel()} elements differ{size}")


def _kind(leaf: Any) -> str:
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
