"""Lampwork's own CPU kernels, called from eager code. Compiled graphs link the same C."""

from __future__ import annotations

import functools
import struct
from array import array

import torch
from torch import Tensor

from lampwork.attn.backends.base import AttentionBackend, Feature, Support
from lampwork.attn.problem import Problem, Upstream
from lampwork.ir.primitives import TUNED
from lampwork.lowering.attention_operators import LARGEST_DIM_WITH_GRADIENTS
from lampwork.runtime.library import FIRST_ARGUMENT_SLOT, Library
from lampwork.support import config
from lampwork.support.errors import ToolchainError
from lampwork.support.pytorch import aten
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.targets.cpu.toolchain import build_library, find_compiler

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3}


# The structs of `kernels.h`, as bytes: ctypes would take as long to fill them as a small call takes.
# `_library` has the C compiler check them.
_OPERAND = "Pi5q"
_FORWARD = struct.Struct(f"7q{_OPERAND * 4}2P2f2q?2q4P{'4q?' * 3}0q8x")
_BACKWARD = struct.Struct(f"{_FORWARD.size}s{_OPERAND}5P")
_HEADERS = '#include <stddef.h>\n#include "kernels.h"\n'
_NO_OPERAND = (0,) * 7
_RESERVED_SLOTS = (0,) * FIRST_ARGUMENT_SLOT
_NO_GRID = (0,) * 15


class Forward(bytes):
    pass


class Backward(bytes):
    pass


def _operand(tensor: Tensor) -> tuple[int, ...]:
    """The fields of an `lw_operand` for a `[batch, tokens, heads, dim]` tensor. The kernels put heads first."""
    batch, tokens, heads, dim = tensor.stride()
    if not (address := tensor.data_ptr()):
        aten.require_memory(tensor)
    return address, _TYPES[tensor.dtype], batch, heads, tokens, dim, 0


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def prepared(problem: Problem) -> Problem:
    """The same problem, with each tensor in a form that the kernels can read."""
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
    query, key, value, mask, offsets = problem[:5]
    (batch, queries, heads, dim), (_, page_size, key_heads, value_dim) = query.shape, value.shape
    left, right, from_end, grid = problem.pattern
    return Forward(
        _FORWARD.pack(
            *(batch, heads, key_heads, queries, problem.keys, dim, value_dim),
            *(_operand(query) + _operand(key) + _operand(value)),
            *(_NO_OPERAND if mask is None else (mask.data_ptr(), _TYPES[mask.dtype], *mask.stride(), 0)),
            *(output.data_ptr(), lse.data_ptr(), problem.factor, problem.softcap or 0, left + 1, right + 1, from_end),
            *(0 if offsets is None else len(offsets) - 1, page_size, *map(_address, problem[4:8])),
            *(sum(grid, (1, 1, 1, 1, False) * (3 - len(grid))) if grid else _NO_GRID),
        )
    )


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    problem, results = prepared(problem), problem.empty_results()
    _launch(describe(problem, *results), problem)
    return results


def describe_backward(upstream: Upstream, problem: Problem, grads: list[Tensor]) -> Backward:
    """The forward pass's results and the gradient of the log-sum-exp must be contiguous."""
    addresses = map(_address, (upstream.grad_lse, *grads, None)[:5])
    return Backward(_BACKWARD.pack(describe(problem, *upstream[:2]), *_operand(upstream.grad_output), *addresses))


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
    """The slots are those of `targets/cpu/kernels/attention/eager.c`."""
    words, work = array("q", described), min(problem.query.numel() * problem.keys, 2**62)
    slots = array("q", (*_RESERVED_SLOTS, words.buffer_info()[0], type(described) is Backward, work))
    if _library().run(None, slots.buffer_info()[0], torch.get_num_threads()):
        raise torch.OutOfMemoryError("not enough memory for the workspace of attention")


@functools.cache
def _library() -> Library:
    """The options are read once for a process, since reading them takes as long as a small call."""
    options = config.resolve()
    layout = {"sizeof(lw_attention_problem)": _FORWARD.size, "sizeof(lw_attention_backward_problem)": _BACKWARD.size}
    layout |= {"offsetof(lw_attention_problem, output)": struct.calcsize(f"7q{_OPERAND * 4}")}
    checks = "".join(f'_Static_assert({what} == {size}, "{what}");\n' for what, size in layout.items())
    support = (*c_files.find("eager.c"), *c_files.RUNTIME, *c_files.ATTENTION_BACKWARD, *c_files.ATTENTION_BFLOAT16)
    return Library(
        build_library(
            [_HEADERS + checks],
            choose_instruction_set(options.cpu_target).flags,
            options,
            support=tuple(dict.fromkeys(support)),
        ),
        aten.parallel_entry(),
    )


def _obstacle() -> str | None:
    try:
        find_compiler(config.resolve())
    except ToolchainError as error:
        return str(error)
    return None


BACKEND = AttentionBackend(
    Support(device_type="cpu", dtypes=tuple(TUNED), largest_dim_with={Feature.GRADIENTS: LARGEST_DIM_WITH_GRADIENTS}),
    forward,
    backward,
    _obstacle,
)
