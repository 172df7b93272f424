"""Torch's `scaled_dot_product_attention`, a sequence at a time. What it has no option for becomes a mask."""

from __future__ import annotations

import math
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.attn.backends.base import AttentionBackend, Feature, Support, by_recomputing, capability
from lampwork.attn.problem import Problem
from lampwork.ir.attention import UNLIMITED, by_sequence, visible
from lampwork.support.pytorch.differences import EFFICIENT_KERNEL_TAKES_GROUPED_HEADS
from lampwork.support.pytorch.state import constant_to_dynamo


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    pattern = problem.pattern

    def dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        queries, keys = query.shape[1], key.shape[1]
        is_top_left = problem.causal in ("top_left", "either")
        is_positive = problem.scale is None or problem.scale > 0  # or torch's causal kernel gives NaN
        is_causal = is_top_left and pattern.left == UNLIMITED and mask is None and is_positive
        if mask is not None and mask.dtype != torch.bool:
            mask = mask.to(query.dtype)
        if not is_causal and (seen := visible(pattern, queries, keys, query.device)) is not None:
            hidden = False if mask is None or mask.dtype == torch.bool else -math.inf
            mask = seen if mask is None else mask.masked_fill(~seen, hidden)
        blind = None
        if mask is not None:  # some of torch's kernels give NaN for a query that sees nothing
            blind = (~mask if mask.dtype == torch.bool else mask == -math.inf).all(-1, keepdim=True)
            mask = mask.masked_fill(blind, 1)
        output = torch_attention(query, key, value, mask, is_causal, problem.factor)
        output = output if blind is None else output.masked_fill(blind, 0)
        return output.transpose(1, 2), query.new_zeros(query.shape[:3], dtype=problem.lse_dtype)

    mask = problem.mask.expand(problem.scores_shape) if problem.mask is not None and problem.is_ragged else problem.mask
    return by_sequence(dense, problem.query, problem.key, problem.value, mask, problem.sequences)


def torch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dropout: float = 0.0,
) -> Tensor:
    """Takes `[batch, tokens, heads, dim]` operands, and returns `[batch, heads, tokens, dim]`."""
    group = query.shape[2] // key.shape[2]
    if group > 1 and _needs_equal_heads(query, value, mask, is_causal):
        key, value = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)
    return F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=bool(query.shape[2] != key.shape[2]),
    )


def _needs_equal_heads(query: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """On a GPU, torch's flash kernel takes grouped heads, and in older versions its memory-efficient kernel does not.

    A grouped call that the first refuses would be left to the math kernel, which holds every score in memory.
    """
    if EFFICIENT_KERNEL_TAKES_GROUPED_HEADS or not query.is_cuda:
        return False
    if mask is not None or (is_causal and query.shape[1] != value.shape[1]):
        return True
    return not _fits_flash(query.device, query.dtype, operator.index(query.shape[3]), operator.index(value.shape[3]))


@constant_to_dynamo
def _fits_flash(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    # It goes up to 256, but above 192 some GPUs cannot train with it.
    return dtype in (torch.float16, torch.bfloat16) and dim == value_dim <= 192 and capability(device) >= 80


BACKEND = AttentionBackend(
    Support(features=frozenset(Feature) - {Feature.SOFTCAP, Feature.LSE}),
    forward,
    by_recomputing(forward),
    is_plain_torch=True,
)
