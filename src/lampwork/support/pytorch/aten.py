"""What torch's operators say about themselves, and the tensors that a running program hands to them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

Operator: TypeAlias = OpOverload

_BUILT_IN_NAMESPACES = ("aten", "prims", "prim")


def find(name: str) -> Operator:
    """An operator, as in `add.Tensor` or `lampwork::attention`. A bare name is ATen's default overload."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    operator: Operator = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
    return operator


def name_of_target(target: Any) -> str:
    """`namespace::name` for what an FX node calls. Torch's functions and methods count as ATen's of the same name."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str((target.overloadpacket if isinstance(target, OpOverload) else target)._qualified_op_name)
    if isinstance(target, str):
        return f"aten::{target}"
    is_torchs = (getattr(target, "__module__", None) or "").partition(".")[0] == "torch"
    return f"aten::{getattr(target, '__name__', '')}" if is_torchs else ""


@functools.cache
def reshapes_in_place(name: str) -> bool:
    namespace, _, name = name.partition("::")
    packet = getattr(torch.ops.aten, name, None) if namespace == "aten" and name.endswith("_") else None
    return isinstance(packet, OpOverloadPacket) and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def is_built_in(operator: Operator) -> bool:
    return operator.namespace in _BUILT_IN_NAMESPACES


def is_random(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@functools.cache
def _parameters(operator: Operator) -> list[tuple[str, Any, bool]]:
    return [
        (parameter.name, parameter.default_value, bool(parameter.alias_info and parameter.alias_info.is_write))
        for parameter in operator._schema.arguments
    ]


def bind(operator: Operator, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """A value for each parameter, in the schema's order."""
    rest = _parameters(operator)[len(arguments) :]
    return [*arguments, *(keywords.get(name, default) for name, default, _ in rest)]


def declared_writes(operator: Operator, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """The arguments that its schema says an operator writes to. Autograd hears of these only."""
    bound = bind(operator, arguments, keywords)
    return [value for value, (_, _, is_write) in zip(bound, _parameters(operator), strict=True) if is_write]


def written(operator: Operator, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """The arguments that an operator writes to."""
    found = declared_writes(operator, arguments, keywords)
    if operator is torch.ops.aten.native_batch_norm.default and (bound := bind(operator, arguments, keywords))[5]:
        found += bound[3:5]  # the running statistics, which its schema is silent about
    return found


@functools.cache
def functional_twin(operator: Operator) -> Operator | None:
    """For `add_` or `add.out`, the `add` that takes the same arguments and returns its result."""

    def signature(candidate: Operator) -> list[tuple[str, str]]:
        return [(one.name, str(one.type)) for one in candidate._schema.arguments if not one.is_out]

    name = operator.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    if operator.namespace != "aten" or not operator._schema.is_mutable or not hasattr(torch.ops.aten, name):
        return None
    packet = getattr(torch.ops.aten, name)
    twins = (getattr(packet, overload) for overload in packet.overloads())
    return next(
        (twin for twin in twins if not twin._schema.is_mutable and signature(twin) == signature(operator)), None
    )


def out_names(operator: Operator) -> list[str]:
    return [parameter.name for parameter in operator._schema.arguments if parameter.is_out]


def torch_decomposition(operator: Operator) -> Callable[..., Any]:
    """Torch's own statement of an operator in simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table[operator]


# ---- while a program runs


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


allocate_quickly: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
allocate_quickly = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""Does what `allocate` does on the CPU in half the time, by bypassing torch's dispatcher. It takes only tuples."""


def restride(flat: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """The same memory, as a tensor that is no view. It too bypasses the dispatcher."""
    found: Tensor = torch._C._dynamo.guards._reinterpret_tensor(flat, shape, strides, 0)  # type: ignore[attr-defined]
    return found


def address_reader() -> tuple[int, int] | None:
    """For C: the function of torch's stable interface that does `data_ptr`, and its operand's offset in a tensor."""
    function = ctypes.cast(ctypes.CDLL(torch._C.__file__).aoti_torch_get_data_ptr, ctypes.c_void_p).value
    sample, word = torch.Tensor(), ctypes.sizeof(ctypes.c_void_p)
    for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__, word):
        if function and ctypes.c_void_p.from_address(id(sample) + offset).value == sample._cdata:
            return function, offset
    return None


def allocate_on_gpu(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if torch._C._cuda_getDevice() != device.index:
        return allocate(shape, strides, dtype, device)
    return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined, no-any-return]


def current_stream(device: torch.device) -> int:
    """As the driver knows it."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its values are not simply what its memory holds."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def has_memory(tensor: Tensor) -> bool:
    """A sparse tensor has none of its own, and neither has one that `vmap` has batched."""
    return torch._C._has_storage(tensor)


def memory_of(tensor: Tensor) -> int:
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its values lie in other tensors, as those of a distributed or jagged one do."""
    return hasattr(tensor, "__tensor_flatten__")


def version_of(tensor: Tensor) -> int:
    return tensor._version


def let_go(tensor: Tensor) -> None:
    """Empties an alias. Unlike `set_`, this does not count as a write to the tensors that share its memory."""
    tensor.data = tensor.new_empty(0)


def without_ownership(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, which the allocator may give to another once `storage` is gone."""
    found: Any = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return found  # type: ignore[no-any-return]


@contextlib.contextmanager
def new_memory_unfilled() -> Iterator[None]:
    """Stops torch from filling new memory with NaN, as it does under deterministic algorithms."""
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


class NoMemory(RuntimeError):
    """Eager may crash on such a tensor, so the call is not handed to it."""


def require_memory(tensor: Tensor) -> None:
    if not tensor.data_ptr() and tensor.numel():
        shape = tuple(tensor.shape)
        raise NoMemory(f"a tensor of shape {shape} has no memory: its storage was freed or resized to zero")


def window(
    base: Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | torch.SymInt,
    conjugate: bool,
    negative: bool,
) -> Tensor:
    """A tensor on the memory of another. The offset counts from that one's first element."""
    if dtype == base.dtype:
        view = base.as_strided(shape, strides, base.storage_offset() + offset)
    else:
        start = base.storage_offset() * base.itemsize // dtype.itemsize + offset
        view = torch.empty(0, dtype=dtype, device=base.device).set_(base.untyped_storage(), start, shape, strides)
    if conjugate != view.is_conj():
        view = view.conj()
    return view._neg_view() if negative != view.is_neg() else view


@contextlib.contextmanager
def as_expanded() -> Iterator[None]:
    """Runs operators as they stand: autocast has been applied already, and no gradient is wanted."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Inside an operator's kernel, where the dispatcher has switched it off."""
    keys, include = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with torch.enable_grad(), include(keys.AutogradFunctionality, False), include(keys.ADInplaceOrView, False):
        yield


@dataclass(frozen=True)
class UnderAutocast:
    function: Callable[..., Any]
    dtype: torch.dtype
    device_type: str = "cpu"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.autocast(self.device_type, self.dtype):
            return self.function(*arguments, **keywords)


def note_writes(tensors: Sequence[Tensor]) -> None:
    """Tells autograd that these have changed, so that it refuses a backward pass that saved them."""
    torch._C._increment_version([tensor for tensor in tensors if not tensor.is_inference()])


_version_of = attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often torch has seen each written. It does not count for one that was made in inference mode."""
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else _version_of(tensor) for tensor in tensors]


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """What packs and unpacks each tensor that autograd saves, if anything does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def ends_recomputation(error: Exception) -> bool:
    """Whether it is how a checkpoint stops running its region again, once it has all that was saved."""
    return type(error).__name__ == "_StopRecomputationError"


@functools.cache
def parallel_entry() -> int | None:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch has loaded."""
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(str(path)).GOMP_parallel, ctypes.c_void_p).value
    return None
