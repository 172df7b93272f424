"""Lets a library from AOTInductor call any custom operator.

AOTInductor passes few kinds of argument and result, and drops an operator's exception. So a library calls only the
roots defined here, which take tensors, integers and the number of a `Site`. The site has the rest.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.simple_registry import singleton
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from lampwork.support.errors import PackageError
from lampwork.support.pytorch import aten

_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_LEFT_TO_INDUCTOR = ("_c10d_functional",)
_LIBRARY, _defining = torch.library.Library("lampwork_aoti", "FRAGMENT"), threading.Lock()


@dataclass(frozen=True)
class Parameter:
    """An argument that arrives at run time, among the root's `read`, `written` or `sizes`, or as an `item`."""

    kind: str
    index: int


class ResultLayout(NamedTuple):
    leaf: int
    dtype: torch.dtype
    shape: Sequence[int | None]
    order: list[int]
    is_number: bool


class Site(NamedTuple):
    operator: OpOverload
    args: list[Any]
    keywords: dict[str, Any]
    autocast: Sequence[tuple[str, torch.dtype]]
    writes: int
    """How many tensors it writes to."""
    results: Sequence[ResultLayout] = ()

    def call(self, read: Sequence[Tensor], written: Sequence[Tensor], sizes: Sequence[Any]) -> Any:
        given = {"read": read, "written": written, "sizes": sizes}

        def fill(one: Any) -> Any:
            if isinstance(one, Parameter):
                return read[one.index].item() if one.kind == "item" else given[one.kind][one.index]
            return list(map(fill, one)) if isinstance(one, list) else one

        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            return self.operator(*fill(self.args), **{name: fill(one) for name, one in self.keywords.items()})


@dataclass
class Host:
    """What the roots consult, during one build or one call."""

    sites: list[Site] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)
    """The number of each call site so far. A graph is traced more than once, and they must not change."""
    error: BaseException | None = None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        token = _host.set(self)
        try:
            yield
        finally:
            _host.reset(token)


_host: ContextVar[Host] = ContextVar("host")


def order_of(tensor: Tensor) -> list[int]:
    """A tensor's dimensions, from the outermost in memory. It adds no guard."""
    from lampwork.support.pytorch.differences import size_hint

    strides = [size_hint(stride, fallback=64) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dimension: -strides[dimension])


def dense(tensor: Tensor, order: list[int]) -> Tensor:
    """The tensor, or a copy if its memory is not simply its values in this order."""
    return tensor if tensor.permute(order).is_contiguous() and not aten.is_lazy(tensor) else dense_copy(tensor, order)


def dense_copy(tensor: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


# ---- the roots


def root_of(site: Site) -> OpOverload:
    """There is one for each count of writes and of results, since torch mishandles lists of either."""
    with _defining:
        return _define(site.writes, len(site.results))


@functools.cache
def _define(writes: int, results: int) -> OpOverload:
    name, written = f"carry_{writes}_{results}", "".join(f", Tensor(w{n}!) written_{n}" for n in range(writes))
    schema = f"{name}(Tensor[] read, SymInt[] sizes, int site{written}) -> ({', '.join(['Tensor'] * results)})"
    _LIBRARY.define(schema, tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, _carry, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", _carry_fakes, lib=_LIBRARY)
    return aten.find(f"{_LIBRARY.ns}::{name}")


def _as_returned(tensors: list[Tensor]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)


def _carry(read: list[Tensor], sizes: list[int] | None, number: int, *written: Tensor) -> Any:
    host, sizes = _host.get(), sizes or []  # an empty list arrives as None
    site, tensors = host.sites[number], []
    try:
        leaves, taken = tree_leaves(site.call(read, written, sizes)), set(map(aten.memory_of, (*read, *written)))
        for result in site.results:
            tensor = leaves[result.leaf]
            tensor = torch.tensor(tensor, dtype=result.dtype, device="cpu") if result.is_number else tensor
            _require_as_traced(site.operator, tensor, result)
            is_shared = aten.memory_of(tensor) in taken or tensor.data_ptr() % 16  # the library will write over it
            tensors.append((dense_copy if is_shared else dense)(tensor, result.order))
            taken.add(aten.memory_of(tensor))
    except BaseException as error:  # the library would replace it by its own, so the caller raises it again
        host.error = error
        raise
    return _as_returned(tensors)


def _require_as_traced(operator: OpOverload, tensor: Tensor, result: ResultLayout) -> None:
    fits = (wanted in (None, size) for wanted, size in zip(result.shape, tensor.shape, strict=True))
    if tensor.dtype != result.dtype or tensor.dim() != len(result.shape) or not all(fits):
        raise RuntimeError(
            f"{operator.name()} gave {tensor.dtype} {list(tensor.shape)}, "
            f"but its fake kernel gave {result.dtype} {list(result.shape)}"
        )


def _carry_fakes(read: list[Any], sizes: list[Any], number: int, *written: Tensor) -> Any:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    site = _host.get().sites[number]
    pending = read[0].fake_mode.shape_env.pending_fresh_unbacked_symbols
    before, leaves = len(pending), tree_leaves(site.call(read, written, sizes))
    tensors = [
        torch.empty((), dtype=one.dtype, device="cpu")
        if one.is_number
        else torch.empty_permuted(leaves[one.leaf].shape, one.order, dtype=one.dtype, device=leaves[one.leaf].device)
        for one in site.results
    ]
    shown = free_unbacked_symbols(
        tensors
    )  # a number gets its symbol from `item`, and torch insists on finding the rest
    pending[before:] = [symbol for symbol in pending[before:] if symbol in shown]
    return _as_returned(tensors)


# ---- tracing


def is_custom(function: Any) -> bool:
    if isinstance(function, OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    is_operator = isinstance(function, OpOverload)
    return is_operator and not aten.is_built_in(function) and function.namespace not in _LEFT_TO_INDUCTOR


def hosted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls a function so that each custom operator that it reaches is traced as a call of a root."""

    def call_hosted(*args: Any, **keywords: Any) -> Any:
        with _Hosting():
            return function(*args, **keywords)

    return call_hosted


class _Hosting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from lampwork.support.pytorch.differences import redispatch

        keywords = kwargs or {}
        if not is_custom(function):
            return function(*args, **keywords)
        if isinstance(function, OpOverloadPacket):
            name = torch._C._jit_resolve_packet(function._qualified_op_name, *args, **keywords)
            function = getattr(function, name)
        if function._can_decompose():
            with self:
                return redispatch(function, types, args, keywords)
        return _trace(function, args, keywords)


def _trace(operator: OpOverload, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if any(one.alias_info for one in operator._schema.returns):
        raise PackageError(
            f"{operator.name()} returns one of its arguments or a view of one, which Inductor cannot take"
        )
    site, (read, written, sizes) = _take_apart(operator, args, keywords)
    if singleton.find(operator.name()).effect.effect is not None or not (written or operator._schema.returns):
        raise PackageError(f"{operator.name()} is called for its effects, whose order AOTInductor does not keep")
    leaves, structure = tree_flatten(_example_result(operator, args, keywords))
    results = []
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            shape = [size if isinstance(size, int) else None for size in leaf.shape]
            results.append(ResultLayout(number, leaf.dtype, shape, order_of(leaf), is_number=False))
        elif type(leaf) in _NUMBERS and free_unbacked_symbols(leaf):
            results.append(ResultLayout(number, _NUMBERS[type(leaf)], [], [], is_number=True))
    site, host = site._replace(results=results), _host.get()
    if (number := host.numbers.setdefault(repr(site), len(host.sites))) == len(host.sites):
        host.sites.append(site)
    with torch._C._DisableAutocast():
        returned = root_of(site)(read, sizes, number, *written)
    for result, tensor in zip(results, tree_leaves(returned) if results else (), strict=True):
        leaves[result.leaf] = tensor.item() if result.is_number else tensor
    return tree_unflatten(leaves, structure)


def _take_apart(operator: OpOverload, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Site, list[list[Any]]]:
    given: dict[str, list[Any]] = {"read": [], "written": [], "sizes": []}
    writes = set(map(id, tree_leaves(aten.declared_writes(operator, args, keywords))))

    def slot(kind: str, value: Any) -> Parameter:
        if not any(one is value for one in given[kind]):
            given[kind].append(value)
        return Parameter(kind, next(number for number, one in enumerate(given[kind]) if one is value))

    def template(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(template, value))
        if isinstance(value, Tensor):
            return slot("written" if id(value) in writes else "read", value)
        if isinstance(value, torch.SymInt):
            return slot("sizes", value)
        if type(value) in _NUMBERS:
            return Parameter(
                "item", slot("read", torch.scalar_tensor(value, dtype=_NUMBERS[type(value)], device="cpu")).index
            )
        return value

    templates = template(args), {name: template(one) for name, one in keywords.items()}
    given["read"] = given["read"] or [torch.empty(0, device="cpu")]  # Inductor places a call by its first tensor
    autocast = [(one, torch.get_autocast_dtype(one)) for one in ("cpu", "cuda") if torch.is_autocast_enabled(one)]
    return Site(operator, *templates, autocast, len(given["written"])), list(given.values())


def _example_result(operator: OpOverload, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What its fake kernel gives, unseen by the trace."""
    from torch._guards import detect_fake_mode
    from torch.utils._python_dispatch import _disable_current_modes

    def blank(one: Any) -> Any:
        is_tensor = isinstance(one, Tensor)
        return torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=one.device) if is_tensor else one

    fake_mode: Any = detect_fake_mode()
    with _disable_current_modes(), fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        return operator(*tree_map(blank, args), **tree_map(blank, keywords))
