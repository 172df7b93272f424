"""FlashAttention 2 and 3. Both line the last query up with the last key, and put heads first in the log-sum-exp."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.attn.backends.base import NEWEST, Feature, Support
from lampwork.attn.backends.fused import fused_backend, longest
from lampwork.attn.backends.optional import OptionalLibrary, version_fault
from lampwork.attn.problem import Problem
from lampwork.ir.attention import UNLIMITED


def _options(problem: Problem) -> dict[str, Any]:
    everything = problem.query.shape[1] + problem.keys  # a wider window might not fit in an int32
    left, right = (reach if reach < everything else UNLIMITED for reach in problem.window)
    is_causal = problem.causal != "none"
    return {
        "softmax_scale": problem.scale,
        "causal": is_causal,
        "window_size": (left, UNLIMITED if is_causal else right),
        "softcap": problem.softcap or 0.0,
    }


def _from_batch(output: Tensor, lse: Tensor | None, *_: Any) -> tuple[Tensor, Tensor | None]:
    return output, None if lse is None else lse.transpose(1, 2)


def _from_packed(problem: Problem, output: Tensor, lse: Tensor | None, *_: Any) -> tuple[Tensor, Tensor | None]:
    rows = problem.query.shape[:2]
    return output.unflatten(0, rows), None if lse is None else lse.T.unflatten(0, rows)


# FlashAttention 2


def _flash2(problem: Problem) -> tuple[Tensor, Tensor | None]:
    options = _options(problem)
    # It cuts a window's right side down to the number of keys, which hides keys from queries that outnumber them.
    shortfall = 0 if options["window_size"] == (UNLIMITED, UNLIMITED) else max(problem.query.shape[1] - problem.keys, 0)
    if problem.query_offsets is None and problem.key_lengths is not None:
        return _flash2_cached(problem, shortfall, options)
    options |= {"deterministic": torch.are_deterministic_algorithms_enabled(), "return_attn_probs": True}
    if problem.query_offsets is not None or shortfall:
        return _flash2_packed(problem, options)
    return _from_batch(*LIBRARY2.module.flash_attn_func(*problem[:3], **options))


def _flash2_cached(problem: Problem, shortfall: int, options: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    query, key, value, table = *problem[:3], problem.block_table
    if shortfall and table is not None:
        table = F.pad(table, (0, shortfall // key.shape[1] + 1))
    elif shortfall:
        key, value = (F.pad(cache, (0, 0, 0, 0, 0, shortfall)) for cache in (key, value))
    results = LIBRARY2.module.flash_attn_with_kvcache(
        query, key, value, cache_seqlens=problem.key_lengths, block_table=table, return_softmax_lse=True, **options
    )
    return _from_batch(*results)


def _flash2_packed(problem: Problem, options: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    query, key, value = problem[:3]
    query_offsets, key_offsets, table, key_lengths = problem.sequences
    max_query, max_key = longest(problem)
    if query_offsets is None:
        rows = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
        query_offsets, key_offsets = rows * max_query, rows * max_key
    if key_lengths is None:
        key, value = key.flatten(0, 1), value.flatten(0, 1)
    else:
        key_offsets = F.pad(key_lengths.cumsum(0, dtype=torch.int32), (1, 0))
    results = LIBRARY2.module.flash_attn_varlen_func(
        query.flatten(0, 1),
        key,
        value,
        cu_seqlens_q=query_offsets,
        cu_seqlens_k=key_offsets,
        max_seqlen_q=max(max_query, 2),  # at 1 it takes every sequence to have exactly one query
        max_seqlen_k=max(max_key, max_query),  # leaves room for the window
        block_table=table,
        **options,
    )
    return _from_packed(problem, *results)


# FlashAttention 3


def _flash3(problem: Problem) -> tuple[Tensor, Tensor | None]:
    library, options = LIBRARY3.module, _options(problem)
    is_packed = problem.query_offsets is not None
    query, key, value = problem[:3]
    max_query, max_key = longest(problem)
    if is_packed:
        query = query[0]
        options |= {"cu_seqlens_q": problem.query_offsets, "max_seqlen_q": max_query}
    if problem.key_lengths is not None:
        options |= {"cache_seqlens": problem.key_lengths, "page_table": problem.block_table}
        results = library.flash_attn_with_kvcache(query, key, value, return_softmax_lse=True, **options)
    elif is_packed:
        options |= {"cu_seqlens_k": problem.key_offsets, "max_seqlen_k": max_key, "seqused_q": None, "seqused_k": None}
        results = _call_flash3(library.flash_attn_varlen_func, q=query, k=key[0], v=value[0], **options)
    else:
        results = _call_flash3(library.flash_attn_func, q=query, k=key, v=value, **options)
    return _from_packed(problem, *results) if is_packed else _from_batch(*results)


def _call_flash3(function: Callable[..., Any], **arguments: Any) -> Any:
    """Early builds always return the log-sum-exp, later ones never, and recent ones if asked."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    if "return_attn_probs" in _parameters(function):
        return function(**arguments, deterministic=is_deterministic, return_attn_probs=True)
    if arguments["q"].requires_grad:
        results = function(**arguments, deterministic=is_deterministic)
        return (results, None) if isinstance(results, Tensor) else results
    forward = LIBRARY3.module._flash_attn_forward
    unused = {name: None for name, parameter in _parameters(forward).items() if parameter.default is parameter.empty}
    return forward(**(unused | arguments))


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _flash3_fault(module: ModuleType) -> str | None:
    """Builds of all ages have one version number, so it goes by their signatures."""
    if "return_attn_probs" in _parameters(module.flash_attn_func):
        return None
    forward = getattr(module, "_flash_attn_forward", None)
    if forward is not None and {"page_table", "softcap", "window_size"} <= _parameters(forward).keys():
        return None
    return "is too old; a build with paged keys and a soft cap is needed"


LIBRARY2 = OptionalLibrary("flash-attn", ("flash_attn",), lambda module: version_fault(module, "2.7.0"))
LIBRARY3 = OptionalLibrary(
    "FlashAttention 3", ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), _flash3_fault
)

_SUPPORT = Support(
    features=frozenset(Feature) - {Feature.TOP_LEFT, Feature.MASK, Feature.VALUE_DIM, Feature.NEIGHBORHOOD},
    conflicts=((Feature.KEY_LENGTHS, Feature.GRADIENTS), (Feature.SOFTCAP, Feature.LSE, Feature.GRADIENTS)),
    device_type="cuda",
    dtypes=(torch.float16, torch.bfloat16),
    smallest_dim=1,
    largest_dim=256,
)
FLASH2 = fused_backend(
    dataclasses.replace(_SUPPORT, capabilities=range(80, NEWEST), page_multiple=256), _flash2, LIBRARY2
)
FLASH3 = fused_backend(
    # It rounds a dim above 192 up to 256, and that kernel has no deterministic backward.
    dataclasses.replace(
        _SUPPORT, capabilities=range(90, 91), dim_multiple=8, largest_dim_with={Feature.DETERMINISM: 192}
    ),
    _flash3,
    LIBRARY3,
)
