"""The public functions. Dynamo traces them, so they read shapes and never data."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from lampwork.attn import checks, operators
from lampwork.attn.choice import BACKENDS, verdict
from lampwork.attn.problem import Problem
from lampwork.attn.varlen import Varlen
from lampwork.ir.attention import UNLIMITED

Causal: TypeAlias = bool | Literal["top_left", "bottom_right"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    varlen: Varlen | None = None,
    block_table: Tensor | None = None,
    key_lengths: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`softmax(scale * query . key) . value`, on tensors that are `[batch, tokens, heads, dim]`.

    causal: "top_left" lines the first query up with the first key, and "bottom_right" the last with the last. True is
        either, and an error where they differ.
    mask: it broadcasts to `[batch, heads, queries, keys]`. True keeps a key; a float is added to the score.
    window: how many keys a query sees to the left and to the right of its own place. None or -1 is no limit.
    softcap: scores become `softcap * tanh(score / softcap)`, before the mask.
    varlen: where packed sequences lie, in a batch of 1.
    block_table: each sequence's pages, of a key and value that are `[pages, page_size, heads, dim]`.
    key_lengths: how many keys each sequence has.
    return_lse: also return the log-sum-exp of the scores, `[batch, tokens, heads]`.
    backend: one of `attention_backends()`. By default, the best that can take the call.
    """
    query, key, value = _autocast(query, key, value)
    checks.check_operands(query, key, value, 4, "[batch, tokens, heads, dim]")
    if not (varlen is None or isinstance(varlen, Varlen)):
        raise TypeError(f"varlen must be a lampwork.Varlen, not a {type(varlen).__name__}")
    if not (mask is None or isinstance(mask, Tensor)):
        raise TypeError(f"mask must be a tensor, not a {type(mask).__name__}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    problem = Problem(
        query,
        key,
        value,
        mask[(None,) * (4 - mask.dim())] if mask is not None and mask.dim() < 4 else mask,
        None if varlen is None else varlen.query_offsets,
        None if varlen is None or block_table is not None else varlen.key_offsets,
        block_table,
        key_lengths,
        None if varlen is None else varlen.maxima,
        None if scale is None else float(scale),
        None if softcap is None else float(softcap),
        _alignment(causal),
        _reach(window),
    )
    checks.check_shapes(problem)
    if causal is True and not problem.is_ragged and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"causal=True is ambiguous for {query.shape[1]} queries and {key.shape[1]} keys; "
            'say "top_left" or "bottom_right"'
        )
    results = _solve(problem, return_lse, backend)
    return results if return_lse else results[0]


def neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    window: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each query sees a window of keys around it, on tensors that are `[batch, *grid, heads, dim]`.

    The grid has one to three axes, and each option is one value or one for each axis. A window shifts inward at the
    edges, `stride` neighbouring queries share one, and its keys are `dilation` apart.
    """
    query, key, value = _autocast(query, key, value)
    rank = min(max(query.dim(), 4), 6) if isinstance(query, Tensor) else 4
    checks.check_operands(query, key, value, rank, "[batch, *grid, heads, dim], on one grid of one to three axes")
    if query.shape[:-2] != key.shape[:-2]:
        raise ValueError(f"query {tuple(query.shape)} and key {tuple(key.shape)} must have one batch and one grid")
    sizes = query.shape[1:-2]
    options = {"window": window, "stride": stride, "dilation": dilation, "causal": causal}
    windows, strides, dilations, causals = (_each_axis(name, option, len(sizes)) for name, option in options.items())
    grid: list[int] = []
    for axis, (size, width, step, gap) in enumerate(zip(sizes, windows, strides, dilations, strict=True)):
        if width < 1 or gap < 1 or not 1 <= step <= width:
            raise ValueError(
                f"axis {axis} has window {width}, stride {step} and dilation {gap}; "
                "each must be at least 1, and the stride at most the window"
            )
        if width * gap > size:
            raise ValueError(f"window {width} with dilation {gap} is larger than axis {axis}, which has {size} tokens")
        grid += [size, width, step, gap, 1 if causals[axis] else 0]
    query, key, value = (x.flatten(1, -3) for x in (query, key, value))
    problem = Problem(query, key, value, scale=None if scale is None else float(scale), grid=grid)
    return torch.unflatten(_solve(problem, False, backend)[0], 1, sizes)


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of the same queries over all the keys, from those over each part of them."""
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(f"there must be one log-sum-exp for each output, not {len(lses)} for {len(outputs)}")
    first = outputs[0]
    for output, lse in zip(outputs, lses, strict=True):
        if output.shape != first.shape or output.dtype != first.dtype or lse.shape != first.shape[:-1]:
            raise ValueError(
                f"outputs must all be {first.dtype} {tuple(first.shape)}, with log-sum-exps {tuple(first.shape[:-1])}, "
                f"but one is {output.dtype} {tuple(output.shape)}, with {tuple(lse.shape)}"
            )
    wide = [lse.to(torch.promote_types(lse.dtype, torch.float32)) for lse in lses]
    largest = wide[0].detach()
    for lse in wide[1:]:
        largest = torch.maximum(largest, lse.detach())
    blind = largest == -math.inf
    largest = largest.masked_fill(blind, 0)
    weights = [(lse - largest).exp() for lse in wide]
    total = sum(weights[1:], weights[0]).masked_fill(blind, 1)
    parts = [output * (weight / total)[..., None] for output, weight in zip(outputs, weights, strict=True)]
    return sum(parts[1:], parts[0]).to(first.dtype), (largest + total.log()).masked_fill(blind, -math.inf)


def _solve(problem: Problem, wants_lse: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    query, key, value = problem[:3]
    # The index of a symbolic size is a number, and a guard that it stays so.
    dims = operator.index(query.shape[3]), operator.index(value.shape[3])
    page_size = 0 if problem.block_table is None else operator.index(key.shape[1])
    if not (backend is None or isinstance(backend, str)):
        raise TypeError(f"backend must be a name, not {backend!r}")
    name = verdict(backend, query.device, query.dtype, *dims, page_size, *_features(problem, wants_lse, *dims))
    if name not in BACKENDS:
        raise ValueError(name)
    if BACKENDS[name].is_plain_torch and not problem.is_ragged:
        output, lse = BACKENDS[name].forward(problem)
        return output.contiguous(), lse.contiguous()
    return operators.call(problem, name)


def _features(problem: Problem, wants_lse: bool, dim: int, value_dim: int) -> list[str]:
    """The features that this call uses, by their names in `Feature`."""
    query, key, value, mask = problem[:4]
    is_causal, is_windowed = problem.causal != "none", problem.window[0] != UNLIMITED or problem.window[1] != UNLIMITED
    # Lengths are compared only where the answer can matter, since a comparison ties the graph to its outcome.
    may_differ = (is_causal or is_windowed) and problem.causal != "either"
    may_differ = may_differ and (problem.is_ragged or query.is_cpu or query.shape[1] != key.shape[1])
    learns = (
        query.requires_grad or key.requires_grad or value.requires_grad or (mask is not None and mask.requires_grad)
    )
    learns = learns and torch.is_grad_enabled() and problem.block_table is None
    present = {
        "CAUSAL": is_causal,
        "TOP_LEFT": may_differ and problem.causal == "top_left",
        "BOTTOM_RIGHT": may_differ and problem.causal != "top_left",
        "WINDOW": is_windowed,
        "MASK": mask is not None,
        "SOFTCAP": problem.softcap is not None,
        "GROUPED_HEADS": query.shape[2] != key.shape[2],
        "VALUE_DIM": dim != value_dim,
        "PACKED": problem.query_offsets is not None,
        "PAGED": problem.block_table is not None,
        "KEY_LENGTHS": problem.key_lengths is not None and problem.block_table is None,
        "LSE": wants_lse,
        "NEIGHBORHOOD": len(problem.grid) > 0,
        "GRADIENTS": learns,
        "DETERMINISM": learns and torch.are_deterministic_algorithms_enabled(),
    }
    return [name for name, is_present in present.items() if is_present]


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts the operands under autocast, as torch's own attention does."""
    device = tensors[0].device.type if isinstance(tensors[0], Tensor) else "meta"
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in castable else x for x in tensors)


def _alignment(causal: Any) -> str:
    if causal is False or causal is True:
        return "either" if causal else "none"
    if not (isinstance(causal, str) and causal in ("top_left", "bottom_right")):
        raise ValueError(f'causal must be False, True, "top_left" or "bottom_right", not {causal!r}')
    return causal


def _reach(window: Any) -> list[int]:
    if window is None:
        return [UNLIMITED, UNLIMITED]
    if isinstance(window, tuple | list) and len(window) == 2:
        sides = [UNLIMITED if side is None else side for side in window]
        if all(isinstance(side, int | torch.SymInt) and side >= UNLIMITED for side in sides):
            return sides
    raise ValueError(f"window must be (keys to the left, keys to the right), each at least 0 or None, not {window!r}")


def _each_axis(name: str, option: Any, axes: int) -> list[Any]:
    values = list(option) if isinstance(option, tuple | list) else [option] * axes
    if len(values) != axes or not all(isinstance(one, int | torch.SymInt) for one in values):
        kind = "a bool" if name == "causal" else "an integer"
        raise ValueError(f"{name} must be {kind}, or one for each of the grid's {axes} axes, not {option!r}")
    return values
