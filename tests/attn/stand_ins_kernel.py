"""What the stand-ins for the GPU libraries have in common: a fused kernel's habits, computed on the CPU."""

import itertools
import math

import torch

from tests.attn import oracle


def require(condition, message, error=RuntimeError):
    if not condition:
        raise error(message)


def require_indices(**tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == torch.int32 and tensor.is_contiguous(), f"{name} must be contiguous int32")


def spans(offsets, maximum, tokens):
    found = [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]
    require(found, "there must be a sequence")
    require(all(0 <= span.start <= span.stop <= tokens for span in found), "illegal memory access")
    require(isinstance(maximum, int) and maximum < 2**31, "a maximum must be an int32")
    require(all(span.stop - span.start <= maximum for span in found), "the launch would miss tokens")
    return found


def launch(query, key, value, pieces, scale, *, softcap=None, blind=-math.inf, unwritten=math.nan):
    """Each piece is (an index of the query, an index of key and value, which pairs count).

    Returns the output and a log-sum-exp that has the query's axes. Whatever no piece covers is left as `unwritten`.
    """
    require(scale > 0, "scores are masked before they are scaled, so this would give NaN")
    return _Fused.apply(query, key, value, pieces, scale, softcap, blind, unwritten)


def _require_aligned(tensor):
    """The libraries copy a tensor whose last axis has gaps, and trust any other."""
    if tensor.stride(-1) == 1 and tensor.shape[-1] % 8 == 0:
        places = [tensor.data_ptr(), *(step * tensor.itemsize for step in tensor.stride()[:-1])]
        require(all(place % 16 == 0 for place in places), "misaligned address")


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, pieces, scale, softcap, blind, unwritten):
        for operand in (query, key, value):
            _require_aligned(operand)
        ctx.save_for_backward(query, key, value)
        ctx.rest = pieces, scale, softcap, unwritten
        output = query.new_full((*query.shape[:-1], value.shape[-1]), unwritten)
        lse = torch.full(query.shape[:-1], unwritten)
        for rows, keys, seen in pieces:
            part, total = oracle.weigh(
                query[rows][None], key[keys][None], value[keys][None], seen, scale, None, softcap
            )
            output[rows], lse[rows] = part[0], total[0].masked_fill(total[0] == -math.inf, blind)
        return output, lse

    @staticmethod
    def backward(ctx, grad_output, ignored_grad_lse):
        _require_aligned(grad_output)
        pieces, scale, softcap, unwritten = ctx.rest
        operands = ctx.saved_tensors
        grads = [torch.full_like(operand, unwritten) for operand in operands]
        for rows, keys, seen in pieces:
            places = rows, keys, keys
            with torch.enable_grad():
                own = [x[place][None].detach().requires_grad_() for x, place in zip(operands, places, strict=True)]
                output, _ = oracle.weigh(*own, seen, scale, None, softcap)
                parts = torch.autograd.grad(output, own, grad_output[rows][None].double())
            for grad, place, part in zip(grads, places, parts, strict=True):
                grad[place] = part[0]
        return *grads, *[None] * 5
