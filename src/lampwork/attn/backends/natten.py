"""NATTEN. Its layouts are ours, and it lines the first query up with the first key."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lampwork.attn.backends.base import NEWEST, Feature, Needs, Support, capability
from lampwork.attn.backends.fused import fused_backend, longest
from lampwork.attn.backends.optional import OptionalLibrary, is_older, version_fault
from lampwork.attn.problem import Problem


def _kernel(problem: Problem) -> tuple[Tensor, Tensor]:
    if problem.grid:
        return _neighborhood(problem)
    options: dict[str, Any] = {"is_causal": problem.causal != "none", "scale": problem.scale}
    if problem.query_offsets is not None:
        options |= {"cumulative_seqlen_Q": problem.query_offsets, "cumulative_seqlen_KV": problem.key_offsets}
        options["max_seqlen_Q"], options["max_seqlen_KV"] = longest(problem)
    output, lse = LIBRARY.module.attention(*problem[:3], return_lse=True, **options)
    return output, lse


def _neighborhood(problem: Problem) -> tuple[Tensor, Tensor]:
    """It takes no window of 1. Tokens along such an axis never meet, so the axis joins the batch."""
    grid = problem.pattern.grid
    wide = [axis for axis in grid if axis.window != 1]
    if not wide:
        return _own_token(problem)
    sizes: list[Any] = [axis.size for axis in grid]
    narrow = tuple(place for place, axis in enumerate(grid, 1) if axis.window == 1)
    front = tuple(range(1, len(narrow) + 1))
    query, key, value = (operand.unflatten(1, sizes).movedim(narrow, front) for operand in problem[:3])
    _, window, stride, dilation, causal = zip(*wide, strict=True)
    results = getattr(LIBRARY.module, f"na{len(wide)}d")(
        *(operand.flatten(0, len(narrow)) for operand in (query, key, value)),
        kernel_size=window,
        stride=stride,
        dilation=dilation,
        is_causal=causal,
        scale=problem.scale,
        return_lse=True,
    )
    batch = query.shape[: len(narrow) + 1]
    output, lse = (result.unflatten(0, batch).movedim(front, narrow).flatten(1, len(grid)) for result in results)
    return output, lse


def _own_token(problem: Problem) -> tuple[Tensor, Tensor]:
    query, key, value = problem[:3]
    key, value = (operand.repeat_interleave(query.shape[2] // key.shape[2], 2) for operand in (key, value))
    return value, (query.float() * key).sum(-1) * problem.factor


def has_tuned_kernel(needs: Needs) -> bool:
    """Whether it has a Hopper or Blackwell kernel for a call. Otherwise it takes a generic one, slower than flash2."""
    found, features = capability(needs.device), set(needs.features)
    if found not in (90, 100, 103) or needs.dtype == torch.float32 or needs.dim != needs.value_dim:
        return False
    if _SUPPORT.refusal(needs) or LIBRARY.obstacle():
        return False
    is_early = is_older(LIBRARY.module.__version__, "0.21.6")
    if found == 90:
        dims = (32, 64, 128) if Feature.GRADIENTS in features else (32, 64, 128, 256)
        lacking = {Feature.DETERMINISM, Feature.CAUSAL, Feature.PACKED} if is_early else {Feature.DETERMINISM}
        return needs.dim in dims and features.isdisjoint(lacking)
    return (needs.dim in (32, 64, 128) and Feature.DETERMINISM not in features) if is_early else needs.dim <= 128


def _fault(module: ModuleType) -> str | None:
    # Without them it falls back on torch's uncompiled flex attention, which holds every score in memory.
    return version_fault(module, "0.21.5") or (None if module.HAS_LIBNATTEN else "was built without its CUDA kernels")


LIBRARY = OptionalLibrary("NATTEN", ("natten",), _fault)

_SUPPORT = Support(
    features=frozenset(Feature)
    - {Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.MASK, Feature.SOFTCAP, Feature.PAGED, Feature.KEY_LENGTHS},
    device_type="cuda",
    capabilities=range(60, NEWEST),
    dtypes=(torch.float32, torch.float16, torch.bfloat16),
    bfloat16_capability=80,
    smallest_dim=8,
    largest_dim=2**16,
    dim_multiple=8,
)
BACKEND = fused_backend(_SUPPORT, _kernel, LIBRARY)
