"""The kernels, fake kernels and gradient of the operators that `lowering/attention_operators.py` declares."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from lampwork.attn import capture
from lampwork.attn.backends.base import AttentionBackend
from lampwork.attn.checks import check_indices
from lampwork.attn.choice import BACKENDS
from lampwork.attn.problem import Problem, Upstream
from lampwork.lowering.attention_operators import ATTENTION, ATTENTION_BACKWARD, LIBRARY
from lampwork.runtime.replay.context import warming_up
from lampwork.support.errors import UnsupportedError
from lampwork.support.pytorch.state import needs_no_dispatch, opaque_to_dynamo

_TENSORS = Problem._fields.index("scale")


def _checked(problem: Problem) -> tuple[AttentionBackend, Problem]:
    """Bad indices are refused, or clamped in a CUDA graph, which can raise nothing."""
    backend = BACKENDS[problem.backend]
    if not problem.is_ragged:
        return backend, problem
    if not capture.is_capturing(problem.query):
        check_indices(problem)
        if not warming_up.get():
            return backend, problem
    return capture.capturable(backend), capture.clamped(problem)


@opaque_to_dynamo
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    backend, problem = _checked(Problem(*arguments))
    output, lse = backend.forward(problem)
    return _fresh(output, problem.query.dtype), _fresh(lse, problem.lse_dtype)


def call(problem: Problem, backend: str) -> tuple[Tensor, Tensor]:
    """The dispatcher takes as long as a step of decoding, so it is passed by when it has nothing to add."""
    way = _forward if needs_no_dispatch(problem[:_TENSORS]) else ATTENTION
    return way(*problem[:-1], backend)


def _split(arguments: tuple[Any, ...]) -> tuple[Upstream, Problem]:
    count = len(Upstream._fields)
    return Upstream(*arguments[:count]), Problem(*arguments[count:])


@opaque_to_dynamo
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    upstream, problem = _split(arguments)
    backend, problem = _checked(problem)  # again, since NumPy or `data` may have changed the indices unseen
    grads = backend.backward(upstream, problem)
    fresh = [_fresh(grad, problem.query.dtype) for grad in grads[:3]]
    if upstream.to_mask and problem.mask is not None:
        return *fresh, _fresh(grads[3], problem.mask.dtype)
    return *fresh, problem.query.new_empty(0)


def _fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Laid out as the fake kernels say."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.storage_offset():
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return Problem(*arguments).empty_results()


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    upstream, problem = _split(arguments)
    mask = problem.mask if upstream.to_mask and problem.mask is not None else problem.query.new_empty(0)
    return tuple(operand.new_empty(operand.shape) for operand in (*problem[:3], mask))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    output, lse, *tensors = ctx.saved_tensors
    problem, to_mask = Problem(*tensors, *ctx.options), bool(ctx.needs_input_grad[3])
    if problem.block_table is not None:
        raise RuntimeError("the derivative for paged attention is not implemented")
    grad_output = torch.zeros_like(output) if grad_output is None else grad_output
    *grads, grad_mask = ATTENTION_BACKWARD(output, lse, grad_output, grad_lse, to_mask, *problem)
    return *grads, grad_mask if to_mask else None, *[None] * len(problem[4:])


def _second_gradient(ctx: Any, *grads: Any) -> NoReturn:
    raise UnsupportedError('attention has a second derivative only with backend="reference", on unpacked sequences')


LIBRARY.impl(ATTENTION, _forward, "CompositeExplicitAutograd")
LIBRARY.impl(ATTENTION_BACKWARD, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(ATTENTION, _fake_forward, lib=LIBRARY)
torch.library.register_fake(ATTENTION_BACKWARD, _fake_backward, lib=LIBRARY)
torch.library.register_autograd(ATTENTION, _gradient, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(ATTENTION_BACKWARD, _second_gradient, lib=LIBRARY)
