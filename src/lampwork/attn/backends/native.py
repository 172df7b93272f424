"""Lampwork's own CPU kernels, called from eager code. Compiled graphs link the same C."""

from __future__ import annotations

import ctypes
import functools
from array import array
from ctypes import Structure, c_bool, c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from lampwork import config
from lampwork.attn.backends.base import Backend, Support
from lampwork.attn.problem import Problem, Upstream
from lampwork.codegen.program import support_files
from lampwork.codegen.targets import choose_target
from lampwork.codegen.toolchain import KERNELS, build_library, find_compiler
from lampwork.compat import aten
from lampwork.errors import ToolchainError
from lampwork.ir.primitives import TUNED
from lampwork.ops.attention_operators import LARGEST_DIM_WITH_GRADIENTS
from lampwork.runtime.library import FIRST_ARGUMENT_SLOT, Library

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3}


def _fields(names: str, kind: Any = c_int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# These follow `codegen/kernels/kernels.h`.


class Operand(Structure):
    _fields_ = (("data", c_void_p), ("type", c_int), ("strides", c_int64 * 5))


class _Axis(Structure):
    _fields_ = (*_fields("size window stride dilation"), ("causal", c_bool))


class Forward(Structure):
    _fields_ = (
        *_fields("batch heads key_heads queries keys dim value_dim"),
        *_fields("query key value mask", Operand),
        *_fields("output log_sum_exp", c_void_p),
        *_fields("scale softcap", c_float),
        *_fields("before after"),
        ("from_end", c_bool),
        *_fields("sequences page_size"),
        *_fields("query_offsets key_offsets block_table key_lengths", c_void_p),
        ("grid", _Axis * 3),
    )


class Backward(Structure):
    _fields_ = (
        ("forward", Forward),
        ("grad_output", Operand),
        *_fields("grad_log_sum_exp grad_query grad_key grad_value grad_scores", c_void_p),
    )


def _operand(tensor: Tensor) -> tuple[Any, ...]:
    """From `[batch, tokens, heads, dim]` to the kernels' order."""
    batch, tokens, heads, dim = tensor.stride()
    return tensor.data_ptr(), _TYPES[tensor.dtype], (batch, heads, tokens, dim)


def prepared(problem: Problem) -> Problem:
    """With each tensor in a form that the kernels read."""
    changes = {}
    if problem.mask is not None:
        changes["mask"] = (problem.mask if problem.mask.dtype in _TYPES else problem.mask.float()).expand(
            problem.scores_shape
        )
    if problem.is_ragged:
        changes |= {name: x.long().contiguous() for name, x in problem.sequences._asdict().items() if x is not None}
    return problem._replace(**changes) if changes else problem  # type: ignore[arg-type]


def describe(problem: Problem, output: Tensor, lse: Tensor) -> Forward:
    """Borrows the tensors, which have been `prepared`."""
    query, key, value, mask = problem[:4]
    (batch, queries, heads, dim), (_, page_size, key_heads, value_dim) = query.shape, value.shape
    left, right, from_end, grid = problem.pattern
    described = Forward(
        *(batch, heads, key_heads, queries, problem.keys, dim, value_dim),
        *(_operand(query), _operand(key), _operand(value)),
        () if mask is None else (mask.data_ptr(), _TYPES[mask.dtype], mask.stride()),
        *(output.data_ptr(), lse.data_ptr(), problem.factor, problem.softcap or 0, left + 1, right + 1, from_end),
    )
    if problem.is_ragged:
        described.sequences = 0 if problem.query_offsets is None else len(problem.query_offsets) - 1
        described.page_size = page_size
        for name, indices in problem.sequences._asdict().items():
            setattr(described, name, None if indices is None else indices.data_ptr())
    if grid:
        described.grid = ((1, 1, 1, 1, False),) * (3 - len(grid)) + grid
    return described


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    problem, results = prepared(problem), problem.empty_results()
    _launch(describe(problem, *results), problem)
    return results


def describe_backward(upstream: Upstream, problem: Problem, grads: list[Tensor]) -> Backward:
    """The forward pass's results and the gradient of the log-sum-exp must be contiguous."""
    return Backward(
        describe(problem, upstream.output, upstream.lse),
        _operand(upstream.grad_output),
        None if upstream.grad_lse is None else upstream.grad_lse.data_ptr(),
        *(grad.data_ptr() for grad in grads),
    )


def backward(upstream: Upstream, problem: Problem) -> list[Tensor]:
    output, lse, grad_output, grad_lse, to_mask = upstream
    if max(problem.query.shape[3], problem.value.shape[3]) > LARGEST_DIM_WITH_GRADIENTS:
        raise ValueError(f"the native backend's largest dim with gradients is {LARGEST_DIM_WITH_GRADIENTS}")
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    upstream = Upstream(output.contiguous(), lse.contiguous(), grad_output, grad_lse, to_mask)
    shapes = [problem.query.shape, problem.key.shape, problem.value.shape, problem.scores_shape]
    grads = [problem.query.new_empty(shape, dtype=torch.float32) for shape in shapes[: 3 + to_mask]]
    ready = prepared(problem)
    _launch(describe_backward(upstream, ready, grads), ready)
    return grads if problem.mask is None or not to_mask else [*grads[:3], grads[3].sum_to_size(problem.mask.shape)]


def _launch(described: Forward | Backward, problem: Problem) -> None:
    """The slots are those of `codegen/kernels/eager_attention.c`."""
    for operand in problem[:3]:
        aten.require_memory(operand)
    work = problem.query.numel() * problem.keys
    arguments = ctypes.addressof(described), isinstance(described, Backward), min(work, 2**62)
    slots = array("q", (0,) * FIRST_ARGUMENT_SLOT + arguments)
    if _library().run(None, slots.buffer_info()[0], torch.get_num_threads()):
        raise torch.OutOfMemoryError("not enough memory for the workspace of attention")


@functools.cache
def _library() -> Library:
    """The options are read once for a process, since reading them takes as long as a small call."""
    options = config.resolve()
    support = (KERNELS / "eager_attention.c", *support_files("attention", "backward", "tile"))
    return Library(
        build_library((), choose_target(options.cpu_target).flags, options, support=support), aten.parallel_entry()
    )


def _obstacle() -> str | None:
    try:
        find_compiler(config.resolve())
    except ToolchainError as error:
        return str(error)
    return None


BACKEND = Backend(
    Support(device_type="cpu", dtypes=tuple(TUNED), largest_dim_with_gradients=LARGEST_DIM_WITH_GRADIENTS),
    forward,
    backward,
    _obstacle,
)
