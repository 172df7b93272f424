"""Records the ATen operators that a piece of Python calls on fake tensors, broken down until each has a lowering."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from lampwork.frontend.aten.repairs import as_eager_lays_out, has_unfaithful_fake, repaired_fake
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.ir.aten_calls import AtenCall, Unlowerable
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.aten import Operator, memory_of
from lampwork.support.trees import leaves, map_leaves

_aten = torch.ops.aten
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_REALLOCATING = (_aten.resize_, _aten.resize_as_, _aten.set_, _aten._resize_output_)
_FRESH_CONSTANTS = (_aten.lift_fresh.default, _aten.lift_fresh_copy.default)
_QUESTIONS = (
    *(_aten.sym_size, _aten.sym_stride, _aten.sym_numel, _aten.sym_storage_offset, _aten.sym_is_contiguous),
    *(_aten.size, _aten.stride, _aten.numel, _aten.dim, _aten.storage_offset, _aten.is_contiguous, _aten.is_same_size),
    *(_aten.is_strides_like_format, _aten.is_non_overlapping_and_dense, torch.ops.prim.device, torch.ops.prim.layout),
    *(_aten.sym_constrain_range, _aten.sym_constrain_range_for_size, _aten._assert_tensor_metadata),
    *(_aten._fused_sdp_choice, _aten._has_same_storage_numel),
)
"""Operators whose answer the guards have fixed."""


class Rules(Protocol):
    def has_lowering(self, operator: Operator) -> bool: ...

    def decomposition(self, operator: Operator) -> Callable[..., Any] | None: ...


@dataclass(frozen=True)
class Snapshot:
    """A fake tensor as it was at one moment. Its sizes stay torch's until those from data have their names."""

    storage: int
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    conjugate: bool
    negative: bool
    device: torch.device


def require_plain(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unlowerable("it has a sparse, nested or quantised tensor")
    if type(tensor) not in (FakeTensor, Tensor, torch.nn.Parameter):
        raise Unlowerable(f"it has a tensor of the subclass {type(tensor).__name__}")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor._is_zerotensor():
        raise Unlowerable("it uses a transform of torch.func")
    if tensor.device.type not in _AUTOCAST_KEYS:
        raise Unlowerable(f"it has a tensor on {tensor.device}")


def snapshot(tensor: Tensor, storage: int) -> Snapshot:
    geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    return Snapshot(storage, tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg(), tensor.device)


class Recorder(TorchDispatchMode):
    """Storages are numbered from 0: first those of the arguments, then the new ones."""

    def __init__(self, rules: Rules, arguments: Sequence[tuple[Tensor, int]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rules = rules
        self.calls: list[AtenCall] = []
        self.constants: dict[int, Tensor] = {}
        self.storages = len({storage for _, storage in arguments})
        self.dispatched = False
        self.changed_a_view = False
        self.first_seen: dict[int, Snapshot] = {}
        self.first_tensor: dict[int, Tensor] = {}
        self._storage_of = {id(tensor): (storage, tensor) for tensor, storage in arguments}  # the tensor keeps its id
        self._by_memory = {memory_of(tensor): storage for tensor, storage in arguments}
        self._autocasts = [key for name, key in _AUTOCAST_KEYS.items() if torch.is_autocast_enabled(name)]

    def describe(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: snapshot(leaf, self.storage(leaf)) if isinstance(leaf, Tensor) else leaf, tree)

    def storage(self, tensor: Tensor) -> int:
        if id(tensor) in self._storage_of:
            return self._storage_of[id(tensor)][0]
        if memory_of(tensor) in self._by_memory:
            return self._by_memory[memory_of(tensor)]
        if isinstance(tensor, FakeTensor):
            raise Unlowerable("a tensor came from outside the graph")
        self.constants[self.introduce(tensor)] = tensor
        return self.storage(tensor)

    def introduce(self, tensor: Tensor, bases: Sequence[Tensor] = ()) -> int:
        """Numbers a tensor's storage. Fakes of different storages may share memory, so its likely bases go first."""
        if id(tensor) not in self._storage_of:
            require_plain(tensor)
            base = next((other for other in bases if memory_of(other) == memory_of(tensor)), None)
            storage = self.storages if base is None else self.storage(base)
            self._storage_of[id(tensor)] = (storage, tensor)
            if base is None:
                self._by_memory[memory_of(tensor)] = storage
                self.first_seen[storage] = snapshot(tensor, storage)
                self.first_tensor[storage] = tensor
                self.storages += 1
        return self.storage(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, keywords = _aten.zeros.default if func is _aten._efficientzerotensor.default else func, kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the subclass goes first, and its own operators come back here
        if operator.overloadpacket in _QUESTIONS or operator.namespace == "profiler":
            return operator(*args, **keywords)
        if operator.overloadpacket in _REALLOCATING:
            raise Unlowerable(f"{operator} gives a tensor other memory")
        if has_unfaithful_fake(operator, aten.bind(operator, args, keywords)):
            raise Unlowerable(f"torch's fake kernel does not describe what {operator} returns")
        self.dispatched = True
        if operator in _FRESH_CONSTANTS:
            return self.record(_aten.clone.default, args, {}, operator(*args))
        result = NotImplemented
        if decomposition := self.rules.decomposition(operator):
            result = self._decompose(decomposition, operator, args, keywords)
        if result is NotImplemented and not self.rules.has_lowering(operator):
            result = self._break_down(operator, args, keywords)
        if result is not NotImplemented:
            return result
        before = self.describe((args, keywords))
        return self.record(operator, args, keywords, self._run(operator, args, keywords), before)

    def record(self, operator: Any, args: Any, keywords: Any, result: Any, before: Any = None) -> Any:
        before = before or self.describe((args, keywords))
        tensors = [leaf for leaf in leaves((args, keywords)) if isinstance(leaf, FakeTensor)]
        returned = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        known = self.storages
        for place, tensor in enumerate(returned):
            self.introduce(tensor, tensors + returned[:place])
        if isinstance(operator, Operator):
            if torch.Tag.inplace_view in operator.tags:
                self.changed_a_view = True
                return result
            is_view = (returned or operator.is_view) and self.storages == known and not operator._schema.is_mutable
            is_view = is_view and not _from_data(returned) - _from_data(leaves((args, keywords)))
            if is_view and aten.is_built_in(operator) and not aten.is_random(operator):
                return result
            if aten.out_names(operator) and before != self.describe((args, keywords)):
                raise Unlowerable(f"{operator} resizes its result")
        self.calls.append(AtenCall(operator, before[0], before[1], self.describe(result)))
        return result

    def _run(self, operator: Operator, args: Any, keywords: Any) -> Any:
        result = repaired_fake(operator, args)
        if result is NotImplemented and _is_composite(operator):
            result = operator.decompose(*args, **keywords)
        return as_eager_lays_out(operator, args, operator(*args, **keywords) if result is NotImplemented else result)

    def _break_down(self, operator: Operator, args: Any, keywords: Any) -> Any:
        if in_aten := getattr(operator, "impl_aten", None):  # the primitives that torch's decompositions use
            return self._decompose(in_aten, operator, args, keywords)
        if _is_composite(operator):
            # The operators inside meet autocast, unless it has dealt with this one as a whole.
            with self, contextlib.ExitStack() as stack:
                for key in _AUTOCAST_KEYS.values():
                    casts_inside = key in self._autocasts and not operator.has_kernel_for_dispatch_key(key)
                    stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, not casts_inside))
                is_symbolic = any(map(_is_symbolic, leaves((args, keywords))))
                if is_symbolic or not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
                    return operator.decompose(*args, **keywords)
                return operator._op_dk(_COMPOSITE, *args, **keywords)  # what eager runs
        if operator.namespace == "aten" and operator.name().startswith("aten::_foreach_"):
            with self:  # on a CPU, eager too calls an operator for each tensor
                return operator._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **keywords)
        twin = aten.functional_twin(operator)
        if twin and (self.rules.has_lowering(twin) or self.rules.decomposition(twin)):
            return self._compute_and_copy(twin, operator, args, keywords)
        return NotImplemented

    def _decompose(self, decomposition: Callable[..., Any], operator: Operator, args: Any, keywords: Any) -> Any:
        """The results are copied into the operator's own, since a decomposition need not keep its strides."""
        expected = self._run(operator, args, keywords)
        with self:
            computed = decomposition(*args, **keywords)
        if computed is NotImplemented:
            return NotImplemented
        for source, result in zip(leaves(computed), leaves(expected), strict=True):
            if result is not None:
                self.record(_aten.clone.default, (source,), {}, result)
        return expected

    def _compute_and_copy(self, twin: Operator, operator: Operator, args: Any, keywords: Any) -> Any:
        outs = aten.out_names(operator)
        targets = leaves([keywords[name] for name in outs] if outs else args[0])
        inputs = {name: value for name, value in keywords.items() if name not in outs}
        if outs:  # an `out` of another dtype or shape changes what is computed, or is resized
            results = leaves(self._run(twin, args, inputs))
            if any((a.dtype, a.shape) != (b.dtype, b.shape) for a, b in zip(results, targets, strict=True)):
                return NotImplemented
        result = operator(*args, **keywords)
        with self:
            for target, computed in zip(targets, leaves(twin(*args, **inputs)), strict=True):
                _aten.copy_.default(target, computed)
        return result


def _from_data(parts: Sequence[Any]) -> set[Any]:
    """Their symbols that depend on data. A slice by a number of unknown sign gets new ones for its size and offset."""
    return {symbol for part in parts if _is_symbolic(part) for symbol in free_unbacked_symbols(part)}


def _is_composite(operator: Operator) -> bool:
    """Whether eager runs it as other operators."""
    has = operator.has_kernel_for_dispatch_key
    return has(_COMPOSITE) and not (has(DispatchKey.CPU) or has(DispatchKey.CompositeExplicitAutograd))


def _is_symbolic(leaf: Any) -> bool:
    return isinstance(leaf, SYMBOLIC) or (isinstance(leaf, Tensor) and leaf._has_symbolic_sizes_strides)
