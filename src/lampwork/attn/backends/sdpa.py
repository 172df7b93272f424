"""Torch's `scaled_dot_product_attention`, a sequence at a time. What it has no option for becomes a mask."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.attn.backends.base import Backend, Feature, Support, by_recomputing
from lampwork.attn.problem import Problem
from lampwork.ir.attention import UNLIMITED, by_sequence, visible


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
        output = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=mask,
            is_causal=is_causal,
            scale=problem.factor,
            enable_gqa=bool(query.shape[2] != key.shape[2]),
        )
        output = output if blind is None else output.masked_fill(blind, 0)
        return output.transpose(1, 2), query.new_zeros(query.shape[:3], dtype=problem.lse_dtype)

    mask = problem.mask.expand(problem.scores_shape) if problem.mask is not None and problem.is_ragged else problem.mask
    return by_sequence(dense, problem.query, problem.key, problem.value, mask, problem.sequences)


BACKEND = Backend(
    Support(features=frozenset(Feature) - {Feature.SOFTCAP, Feature.LSE}),
    forward,
    by_recomputing(forward),
    is_plain_torch=True,
)
