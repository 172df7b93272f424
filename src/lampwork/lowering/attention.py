"""Attention and its gradient, as torch has them and as Lampwork does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.attention import UNLIMITED, Pattern, Sequences
from lampwork.ir.builder import Array, Builder, Operand, broadcast_shapes
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import Size, at_most, product
from lampwork.lowering.attention_checks import check_indices
from lampwork.lowering.attention_operators import LARGEST_DIM_WITH_GRADIENTS, pattern_of
from lampwork.lowering.linear import matmul
from lampwork.lowering.norms import safe_softmax
from lampwork.lowering.promotion import equals
from lampwork.lowering.reductions import fold
from lampwork.lowering.table import Declined, decomposes, lowers
from lampwork.support.errors import UNEQUAL_KEYS_AND_VALUES
from lampwork.support.pytorch import aten

_ATTENTION = aten.find("scaled_dot_product_attention")
_MASK_OF_PADDING = 1


def _scale(query: Array, scale: Operand | None) -> Array:
    b = query.builder
    factor = 1 / b.cast(query.shape[-1], torch.float64).apply("sqrt") if scale is None else scale
    return b.cast(factor, query.widen().dtype)


def _for_each_head(x: Array, heads: Size) -> Array:
    group = heads // x.shape[1]
    return x.builder.view(
        x, (x.shape[0], heads, *x.shape[2:]), lambda batch, head, *rest: (batch, head // group, *rest)
    )


def _scores(query: Array, key: Array, mask: Array | None, causal: bool, scale: Array) -> Array:
    b = query.builder
    scores = matmul(query, b.transpose(_for_each_head(key, query.shape[1]))) * scale
    if mask is not None:
        scores = scores + (
            mask.select(b.cast(0, scores.dtype), -math.inf) if mask.dtype == torch.bool else mask.to(scores.dtype)
        )
    return (b.iota(scores.shape[-2:], lambda i, j: i - j) >= 0).select(scores, -math.inf) if causal else scores


def _named(
    query: Array, key: Array, value: Array, scale: Array, mask: Array | None, **others: Array | None
) -> dict[str, Array]:
    """The operands of a node. The first three are (batch, head, token, dim)."""
    b, table = query.builder, others.get("block_table")
    if mask is not None:
        keys = key.shape[2] if table is None else key.shape[2] * table.shape[1]
        mask = mask if mask.dtype in (*TUNED, torch.bool) else mask.to(torch.float32)
        mask = b.broadcast(mask, (*query.shape[:3], keys))
    named = {"query": query, "key": key, "value": value, "scale": scale, "mask": mask, **others}
    return {role: operand for role, operand in named.items() if operand is not None}


def _run_forward(named: dict[str, Array], pattern: Pattern, softcap: float = 0.0) -> tuple[Array, ...]:
    """Returns the output as (batch, token, head, dim), and the log-sum-exp as (batch, token, head)."""
    query, (batch, heads, queries, _) = named["query"], named["query"].shape
    output = Array(query.dtype, (batch, queries, heads, named["value"].shape[3]))
    node = nodes.Attention(tuple(named), pattern, softcap)
    return query.builder.append(node, list(named.values()), output, Array(torch.float32, output.shape[:3]))


def _run_backward(
    named: dict[str, Array], pattern: Pattern, softcap: float = 0.0, to_mask: bool = False
) -> tuple[Array, ...]:
    """Returns three gradients as (batch, token, head, dim), and that of the scores if it is wanted."""
    shapes = [
        (x.shape[0], x.shape[2], x.shape[1], x.shape[3]) for x in map(named.__getitem__, ("query", "key", "value"))
    ]
    grads = [Array(torch.float32, shape) for shape in (*shapes, *([named["mask"].shape] if to_mask else []))]
    node = nodes.AttentionBackward(tuple(named), pattern, softcap)
    return named["query"].builder.append(node, list(named.values()), *grads)


def _swapped(x: Array) -> Array:
    """Between heads first, which is torch's order and the kernels', and tokens first."""
    return x.builder.transpose(x, 1, 2)


def _top_left(causal: bool) -> Pattern:
    return Pattern(right=0 if causal else UNLIMITED)


# ---- torch's operators


def attend(
    query: Array, key: Array, value: Array, mask: Array | None, causal: bool, scale: Array
) -> tuple[Array, Array]:
    """Attends over (batch, head, token, dim). As in torch, the log-sum-exp is 0 for a query that sees no key."""
    b = query.builder
    if value.shape[2] != key.shape[2]:
        b.check(b.cast(value.shape[2], torch.int64).eq(key.shape[2]), RuntimeError, UNEQUAL_KEYS_AND_VALUES)
    if query.dtype in TUNED:
        output, total = map(_swapped, _run_forward(_named(query, key, value, scale, mask), _top_left(causal)))
        return output, total.eq(-math.inf).select(0, total)
    scores = _scores(query, key, mask, causal, scale)
    largest = fold("maximum", scores, -1)
    total = largest + fold("sum", (scores - largest).apply("exp"), -1).apply("log")
    log_sum_exp = b.reshape(largest.eq(-math.inf).select(0, total), query.shape[:3])
    return matmul(safe_softmax(scores, -1), _for_each_head(value, query.shape[1])), log_sum_exp


@lowers("scaled_dot_product_attention")
def attention(b: Builder, out: Ref, query: Array, key: Array, value: Array, mask: Array | None, *options: Any) -> Array:
    dropout, causal, scale, grouped = options
    if not equals(dropout, 0) or not query.dtype.is_floating_point or query.shape[-1] == 0:
        raise Declined
    *batch, heads = out.shape[:-2] or (1,)

    def with_four_axes(x: Array, heads: Size) -> Array:
        return b.reshape(b.broadcast(x, (*batch, heads, *x.shape[-2:])), (product(batch), heads, *x.shape[-2:]))

    key_heads = broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2], (1,))[0]
    if grouped and key.shape[-3:-2] != value.shape[-3:-2]:
        raise Declined
    if mask is not None:
        mask = with_four_axes(b.broadcast(mask, (*mask.shape[:-2], query.shape[-2], key.shape[-2])), heads)
    operands = with_four_axes(query, heads), with_four_axes(key, key_heads), with_four_axes(value, key_heads)
    return b.reshape(attend(*operands, mask, causal, _scale(query, scale))[0], out.shape)


@decomposes("scaled_dot_product_attention")
def attention_with_dropout(*arguments: Any, **keywords: Any) -> Any:
    """Spelled out as eager does, so that it draws the same numbers."""
    dropout = aten.bind(_ATTENTION, arguments, keywords)[4]
    return NotImplemented if equals(dropout, 0) else _ATTENTION.decompose(*arguments, **keywords)


@decomposes("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (uses_gelu, norm_first, eps), norms, feed = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend_to_itself(x: Tensor) -> Tensor:
        query, key, value = F.linear(x, *projections[:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if mask is None:
            mixed = F.scaled_dot_product_attention(query, key, value)
        else:
            hidden = mask.bool()[:, None, None] if mask_type == _MASK_OF_PADDING else mask.bool()
            mixed = F.scaled_dot_product_attention(query, key, value, ~hidden)
            mixed = mixed.masked_fill(hidden.all(-1, keepdim=True), math.nan)  # eager has a plain softmax here
        return F.linear(mixed.transpose(1, 2).flatten(2), *projections[2:])

    def feed_forward(x: Tensor) -> Tensor:
        inner = F.linear(x, *feed[:2])
        return F.linear(F.gelu(inner) if uses_gelu else inner.relu(), *feed[2:])

    for block, (weight, bias) in ((attend_to_itself, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def fused_attention(b: Builder, out: Any, query: Array, key: Array, value: Array, *options: Any) -> tuple[Array, Array]:
    dropout, causal, mask, scale = options
    if not equals(dropout, 0):
        raise Declined
    return attend(query, key, value, mask, causal, _scale(query, scale))


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def fused_attention_backward(b: Builder, out: Sequence[Ref], *arguments: Any) -> tuple[Array, ...]:
    grad, query, key, value, output, log_sum_exp, _, causal, mask, scale = arguments
    heads, scale = query.shape[1], _scale(query, scale)
    dims = query.shape[3], value.shape[3]
    if query.dtype in TUNED and all(isinstance(dim, int) and dim <= LARGEST_DIM_WITH_GRADIENTS for dim in dims):
        forward = {"output": _swapped(output), "log_sum_exp": _swapped(log_sum_exp), "grad_output": grad}
        return tuple(map(_swapped, _run_backward(_named(query, key, value, scale, mask, **forward), _top_left(causal))))

    weights = safe_softmax(_scores(query, key, mask, causal, scale), -1)
    to_weights = matmul(grad, b.transpose(_for_each_head(value, heads)))
    to_scores = weights * (to_weights - fold("sum", weights * to_weights, -1)) * scale

    def over_groups(x: Array) -> Array:
        return (
            x
            if heads == key.shape[1]
            else b.reduce("sum", b.reshape(x, (*key.shape[:2], heads // key.shape[1], *x.shape[2:])), [2])
        )

    return (
        matmul(to_scores, _for_each_head(key, heads)),
        over_groups(matmul(b.transpose(to_scores), query)),
        over_groups(matmul(b.transpose(weights), grad)),
    )


# ---- Lampwork's operators


def _own_problem(arguments: Sequence[Any], **forward: Array | None) -> tuple[dict[str, Array], Pattern, float]:
    query, key, value, mask, *ragged, maxima, scale, softcap, causal, window, grid, backend = arguments
    if backend not in ("native", "triton"):
        raise Declined
    indices = {role: x.to(torch.int64) for role, x in zip(Sequences._fields, ragged, strict=True) if x is not None}
    if indices:
        check_indices(query, key, maxima, causal == "either", **indices)
    factor = _scale(query, 1.0 if scale is None and query.shape[3] == 0 else scale)
    named = _named(_swapped(query), _swapped(key), _swapped(value), factor, mask, **indices, **forward)
    return named, pattern_of(causal, window, grid), float(softcap or 0)


@lowers("lampwork::attention")
def own_attention(b: Builder, out: Sequence[Ref], *arguments: Any) -> tuple[Array, ...]:
    return _run_forward(*_own_problem(arguments))


@lowers("lampwork::attention_backward")
def own_attention_backward(b: Builder, out: Sequence[Ref], *arguments: Any) -> tuple[Array, ...]:
    output, log_sum_exp, grad, grad_log_sum_exp, to_mask, *problem = arguments
    if not all(at_most(ref.shape[3], LARGEST_DIM_WITH_GRADIENTS) for ref in out[:3]):
        raise Declined
    forward = {"output": output, "log_sum_exp": log_sum_exp, "grad_log_sum_exp": grad_log_sum_exp}
    grads = _run_backward(*_own_problem(problem, **forward, grad_output=_swapped(grad)), to_mask)
    if not to_mask:
        return *grads, b.empty(out[3].dtype, out[3].shape)
    broadcast = [axis for axis, size in enumerate(out[3].shape) if size == 1]
    return *grads[:3], b.reduce("sum", grads[3], broadcast, keep=True)
