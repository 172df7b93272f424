"""What a CUDA graph must know of the code that it captures: cuBLAS's state, unversioned writes and collectives."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves

_COLLECTIVE_NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")

# The norms update running statistics, which their schemas do not say, and `x.data` has a version counter of its own.
_UNDECLARED_WRITERS = ("aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm", "aten::_get_data_attr")


def clear_cublas_workspaces() -> None:
    """Frees cuBLAS's workspace on every stream. The next matmul on each allocates another."""
    torch._C._cuda_clearCublasWorkspaces()


def unversioned_writes(node: fx.Node) -> list[fx.Node]:
    """The arguments that a node may write to without bumping their versions.

    Torch's own operators bump the version of what they declare. One from `Library.define` need not, and neither does a
    Triton kernel, which has no schema and so may write to any argument.
    """
    if node.op != "call_function":
        return []
    is_triton = isinstance(node.target, HigherOrderOperator) and node.target.name() == "triton_kernel_wrapper_mutation"
    is_undeclared = is_triton or aten.name_of_target(node.target) in _UNDECLARED_WRITERS
    if is_undeclared or any(map(unversioned_writes, _nested(node))):
        return node.all_input_nodes
    declared = [
        node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
        for overload in _overloads(node.target)
        if not aten.is_built_in(overload)
        for position, parameter in enumerate(overload._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return [leaf for leaf in leaves(declared) if isinstance(leaf, fx.Node)]


def is_collective(node: fx.Node) -> bool:
    """Waiting for one counts too."""
    return aten.name_of_target(node.target).partition("::")[0] in _COLLECTIVE_NAMESPACES


def communicates(node: fx.Node) -> bool:
    return is_collective(node) or any(map(communicates, _nested(node)))


def collectives_so_far() -> int:
    """It grows with each collective of this process, also one inside a custom operator or a `DTensor`."""
    count = 0
    if distributed.is_available():
        groups: list[Any] = list(distributed.distributed_c10d._world.pg_map)
        for group in groups:
            with contextlib.suppress(RuntimeError):  # NCCL and gloo keep count, but not every backend does
                count += group._get_sequence_number_for_group()
    return count


def _overloads(target: Any) -> list[OpOverload]:
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def _nested(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes of the graphs that it takes, as `cond` takes its branches."""
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            held = operator.attrgetter(str(argument.target))(node.graph.owning_module)
            if isinstance(held, fx.GraphModule):
                yield from held.graph.nodes
