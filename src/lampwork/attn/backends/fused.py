"""Makes a backend of a GPU library's kernel, by supplying what all those libraries leave out.

They take no empty tensor, leave padding unwritten, and ignore the gradient of the log-sum-exp. Nothing here reads a
device's tensor on the host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.attn.backends.base import AttentionBackend, Support
from lampwork.attn.backends.optional import OptionalLibrary
from lampwork.attn.problem import Problem, Upstream
from lampwork.support.pytorch import aten

LibraryKernel: TypeAlias = Callable[[Problem], tuple[Tensor, Tensor | None]]
"""Takes a `_prepared` problem, and returns the output and log-sum-exp in our layout.

If the operands require gradients then the output has them, and the log-sum-exp may be None.
"""

_ALIGNMENT = 16
"""The kernels load this many bytes at a time, and do not check alignment."""


def fused_backend(support: Support, kernel: LibraryKernel, library: OptionalLibrary) -> AttentionBackend:
    return AttentionBackend(
        support, functools.partial(_forward, kernel), functools.partial(_backward, kernel), library.obstacle
    )


def _forward(kernel: LibraryKernel, problem: Problem) -> tuple[Tensor, Tensor]:
    if _is_empty(problem):
        output, total = problem.empty_results()
        return output.zero_(), total.fill_(-math.inf)
    output, lse = kernel(_prepared(_detached(problem, requires_grad=False)))
    assert lse is not None
    lse = lse.masked_fill(lse == math.inf, -math.inf)  # flash-attn's mark of a query that sees no key
    if problem.query_offsets is None:
        return output, lse
    alone = _unpaired(problem.query, problem.query_offsets, _key_counts(problem))
    return output.masked_fill(alone, 0), lse.masked_fill(alone[..., 0], -math.inf)


def _backward(kernel: LibraryKernel, upstream: Upstream, problem: Problem) -> list[Tensor]:
    if problem.key_lengths is not None:
        raise ValueError(f"the attention backend {problem.backend!r} has no gradient with key_lengths")
    if _is_empty(problem):
        return [torch.zeros_like(operand) for operand in problem[:3]]
    _, grads = _differentiate(kernel, problem, upstream.grad_output)
    if upstream.grad_lse is not None:
        grad_lse = upstream.grad_lse.masked_fill(upstream.lse == -math.inf, 0)
        to_query, to_key = _through_lse(kernel, problem, grad_lse)
        grads = [grads[0] + to_query, grads[1] + to_key, grads[2]]
    if problem.query_offsets is None or problem.key_offsets is None:
        return grads
    queries = _unpaired(problem.query, problem.query_offsets, _key_counts(problem))
    keys = _unpaired(problem.key, problem.key_offsets, problem.query_offsets.diff())
    return [grad.masked_fill(alone, 0) for grad, alone in zip(grads, (queries, keys, keys), strict=True)]


def _through_lse(kernel: LibraryKernel, problem: Problem, grad_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of query and key.

    The log-sum-exp's derivative by the scores is the weights, P. So the query needs `P @ key`, which is attention with
    the keys as its values, and the key needs `P.T @ (grad_lse * query)`, which is the gradient of those values.
    """
    if problem.softcap is not None:
        raise ValueError(f"the attention backend {problem.backend!r} has no gradient of a soft-capped log-sum-exp")
    grad_lse = grad_lse[..., None]
    to_mean = (grad_lse * problem.query).to(problem.query.dtype)
    mean_key, grads = _differentiate(kernel, problem._replace(value=problem.key), to_mean)
    return problem.factor * grad_lse * mean_key, problem.factor * grads[2].float()


def _differentiate(kernel: LibraryKernel, problem: Problem, grad_output: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Runs the forward again, since no library has a public backward that takes a saved output."""
    with aten.with_autograd():
        problem = _detached(problem, requires_grad=True)
        output, _ = kernel(_prepared(problem))
        grads = torch.autograd.grad(output, problem[:3], _aligned(grad_output), materialize_grads=True)
    return output.detach(), list(grads)


def _detached(problem: Problem, requires_grad: bool) -> Problem:
    query, key, value = (operand.detach().requires_grad_(requires_grad) for operand in problem[:3])
    return problem._replace(query=query, key=key, value=value)


def _is_empty(problem: Problem) -> bool:
    if problem.query.numel() == 0 or problem.key.numel() == 0 or problem.keys == 0:
        return True
    return problem.query_offsets is not None and (len(problem.query_offsets) == 1 or 0 in longest(problem))


def longest(problem: Problem) -> tuple[int, int]:
    """Bounds on the queries and the keys of one sequence, which are never more than the tensors hold."""
    queries, keys = problem.query.shape[1], problem.keys
    if problem.maxima is None:
        return queries, keys
    max_query, max_key = problem.maxima.tolist()
    return min(max_query, queries), keys if problem.key_offsets is None else min(max_key, keys)


def _prepared(problem: Problem) -> Problem:
    """The same problem with aligned operands, contiguous int32 indices, and a scale above zero."""
    query, scale = problem.query, problem.factor
    if scale <= 0:  # the kernels mask before they scale, and NATTEN takes zero to mean its default
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    indices: dict[str, Any] = {
        name: tensor.int().contiguous() for name, tensor in problem.sequences._asdict().items() if tensor is not None
    }
    if problem.block_table is not None:  # entries past a sequence's end may hold anything
        indices["block_table"] = indices["block_table"].clamp(0, len(problem.key) - 1)
    query, key, value = map(_aligned, (query, problem.key, problem.value))
    return problem._replace(query=query, key=key, value=value, scale=scale, **indices)


def _aligned(tensor: Tensor) -> Tensor:
    *outer, inner = tensor.stride()
    steps_fit = inner == 1 and all(step > 0 and step * tensor.itemsize % _ALIGNMENT == 0 for step in outer)
    if steps_fit and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _key_counts(problem: Problem) -> Tensor:
    if problem.key_offsets is not None:
        return problem.key_offsets.diff()
    assert problem.key_lengths is not None
    return problem.key_lengths


def _unpaired(packed: Tensor, offsets: Tensor, partners: Tensor) -> Tensor:
    """Marks padding, and the tokens of each sequence that has no `partners` on the other side."""
    tokens = torch.arange(packed.shape[1], dtype=offsets.dtype, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:].contiguous(), tokens, right=True)
    return (F.pad(partners, (0, 1)) == 0)[sequence][None, :, None, None]
