"""The formula in plain torch. It does everything, in memory that grows with queries times keys."""

from __future__ import annotations

import torch
from torch import Tensor

from lampwork.attn.backends.base import AttentionBackend, Support, by_recomputing
from lampwork.attn.problem import Problem
from lampwork.ir.attention import by_sequence, formula


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    mask = None if problem.mask is None else problem.mask.expand(problem.scores_shape)
    dense = formula(problem.pattern, problem.factor, problem.softcap)
    with torch.autocast(problem.query.device.type, enabled=False):
        return by_sequence(dense, problem.query, problem.key, problem.value, mask, problem.sequences)


BACKEND = AttentionBackend(Support(), forward, by_recomputing(forward), is_plain_torch=True)
