"""What each operator of a trace reads, writes and draws, and whether it may fail when it runs.

Dynamo applies Python's side effects after the graph, and compiles no handler for an operator's error. So when the graph
of a whole call fails, what it overwrote is put back and the call is made again, eagerly. The graph of a single frame
cannot do that, and there an operator that may fail breaks the graph wherever Python could tell the difference.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo import utils
from torch._ops import HigherOrderOperator
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode

from lampwork.frontend.aten import python_numbers
from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.frontend.dynamo.fixes.hooks import (
    around,
    break_graph,
    changed_objects,
    current_frame,
    frames,
    is_in_try,
    state_of,
)
from lampwork.frontend.dynamo.records import Undo
from lampwork.support.pytorch import aten, cuda_graphs
from lampwork.support.trees import leaves

UNDO = "lampwork_undo"
"""The key of a graph's `meta` under which its `Undo` is kept."""

HAS_EFFECTS = "lampwork_has_effects"
"""The key of a node's `meta` that says whether it writes or may fail. Only a node that was run has it."""

READS = "lampwork_reads"
"""The same for whether it reads the values of a tensor."""

_TAKE_INDICES = re.compile("index|gather|scatter|take|put|embedding|one_hot|loss|bincount|interleave|unpool|attention")
_DIVIDE = re.compile("div|remainder|fmod|pow")
_CHECK_VALUES = re.compile("linalg|cholesky|inverse|solve|assert|multinomial|binary_cross_entropy$|histc|quantile")
_FILL = re.compile("fill|full|scalar_tensor|pad|scatter|clamp")
_READ_NO_VALUES = re.compile("^(sym_|is_|new_|size$|stride$|numel$|dim$|device$|layout$)|_like$")
_OVERWRITE_UNREAD = re.compile(
    "^(copy|fill|zero|masked_fill|index_fill|index_copy|index_put|_index_put_impl|scatter)_$"
)
_SMALL_BYTES = 1 << 16


class _Span(NamedTuple):
    """The bytes of a storage between a tensor's first element and its last. With symbolic sizes, all of them."""

    start: float
    end: float

    @classmethod
    def of(cls, tensor: Tensor) -> _Span:
        if tensor._has_symbolic_sizes_strides or tensor.is_nested:
            return cls(0, float("inf"))
        start = int(tensor.storage_offset())
        return cls(start * tensor.itemsize, (start + _extent(tensor.shape, tensor.stride())) * tensor.itemsize)

    def meets(self, other: _Span) -> bool:
        return self.start < other.end and other.start < self.end


class Effects(TorchDispatchMode):
    """The effects of one trace, which it collects while Dynamo runs each node on fake tensors."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads: defaultdict[int, set[_Span]] = defaultdict(set)
        self.written: set[int] = set()
        self.overwritten: dict[int, bool] = {}
        """The storages that were written after they were read, and whether any such write was to all of a tensor."""
        self.overwritten_early: set[int] = set()
        """Those of them that were written before the last operator that may fail, or by it."""
        self.draws: set[torch.device] = set()
        self.may_fail = self.is_observed = self.communicates = False
        self.may_raise = False
        """Whether eager itself may raise at the node in hand."""
        self.accesses = self.writes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it only ever runs inside Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if isinstance(func, aten.Operator) and _touches_values(func):
            self._note(func, args, keywords)
        return func(*args, **keywords)

    def _note(self, function: aten.Operator, args: Any, keywords: Any) -> None:
        name, given = function.overloadpacket.__name__, leaves((args, keywords))
        tensors = [x for x in given if isinstance(x, Tensor)]
        written = [x for x in leaves(aten.written(function, args, keywords)) if x is not None]
        if name in ("batch_norm", "instance_norm") and args[5]:  # whole, as inference mode leaves them
            written += [x for x in args[3:5] if x is not None]
        self.may_raise |= _may_raise(function, name, tensors, given)
        self.communicates |= "c10d" in function.namespace
        if _draws(function, args, keywords):
            self.draws |= {x.device for x in tensors} or {torch.device(keywords.get("device") or "cpu")}
        if aten.is_built_in(function):
            _refuse_overlap(written, tensors)
        is_blind = aten.out_names(function) or (_OVERWRITE_UNREAD.match(name) and not _accumulates(function, args))
        read = [x for x in tensors if not (is_blind and any(x is one for one in written))]
        read += written if is_blind and len(tensors) - len(read) > len(written) else ()
        self.access(read, written, is_whole=torch.Tag.pointwise in function.tags or name == "copy_")

    def access(self, read: Sequence[Tensor], written: Sequence[Tensor], *, is_whole: bool = False) -> None:
        self.accesses += 1
        for tensor in filter(aten.has_memory, read):
            self.reads[aten.memory_of(tensor)].add(_Span.of(tensor))
        for tensor in filter(aten.has_memory, written):
            memory, span = aten.memory_of(tensor), _Span.of(tensor)
            self.written.add(memory)
            self.writes += 1
            if any(map(span.meets, self.reads[memory])):
                covers = is_whole and (tensor._base is None or _is_as_large(tensor, tensor._base))
                self.overwritten[memory] = self.overwritten.get(memory, False) or covers

    def undo(self, graph: fx.GraphModule) -> Undo:
        """A large tensor of which the graph changes only a part, such as a cache, is copied only if it matters."""
        arguments = [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
        memories = {
            n: aten.memory_of(x) for n, x in enumerate(arguments) if isinstance(x, Tensor) and aten.has_memory(x)
        }
        held = [example_of(node) for node in graph.graph.nodes if node.op == "get_attr"]
        loses_held = any(
            isinstance(x, Tensor) and aten.has_memory(x) and aten.memory_of(x) in self.overwritten for x in held
        )
        needed = [n for n, memory in memories.items() if memory in self.overwritten]
        # An optimizer's writes follow all the checks, and copying the weights at each step would take longer than they.
        spares_late = self.may_fail and bool(graph.graph.find_nodes(op="call_function", target=torch.autograd.grad))
        needed = [n for n in needed if not spares_late or memories[n] in self.overwritten_early]

        def is_worth_copying(n: int) -> bool:
            is_small = statically_known_true(arguments[n].numel() * arguments[n].itemsize <= _SMALL_BYTES)
            return self.may_fail and (self.is_observed or is_small or self.overwritten[memories[n]])

        draws_are_kept = not self.draws or (self.may_fail and self.draws == {torch.device("cpu")})
        if self.communicates or loses_held or not draws_are_kept or not all(map(is_worth_copying, needed)):
            return Undo(is_possible=False)
        written = tuple(n for n, memory in memories.items() if memory in self.written)
        return Undo(True, tuple(needed), bool(self.draws), written, spares_late)


@contextlib.contextmanager
def noting_effects(*, is_restartable: bool) -> Iterator[None]:
    """`is_restartable` says that the graph is that of a whole call."""
    with around(utils, "run_node", functools.partial(_run_node, is_restartable)):
        yield


def _run_node(is_restartable: bool, original: Callable[..., Any], tracer: Any, node: fx.Node, *rest: Any) -> Any:
    tx = current_frame()
    effects, shape_env = state_of(tx.output, Effects), tx.output.shape_env
    effects.may_raise, assertions, writes = False, shape_env.num_deferred_runtime_asserts, effects.writes
    node.meta[HAS_EFFECTS] = True
    if isinstance(node.target, HigherOrderOperator):  # the nodes of its graphs have been here already
        result = original(tracer, node, *rest)
        if node.target.name() == "triton_kernel_wrapper_mutation":
            tensors = [x for x in map(example_of, cuda_graphs.unversioned_writes(node)) if isinstance(x, Tensor)]
            effects.access(tensors, tensors)
        return result
    args = rest[0]
    takes_size_from_data = any(isinstance(x, (Tensor, *SYMBOLIC)) and free_unbacked_symbols(x) for x in leaves(args))
    accesses = effects.accesses
    with effects:
        result = original(tracer, node, *rest)
    node.meta[READS] = effects.accesses > accesses

    assumes_a_size = takes_size_from_data and shape_env.num_deferred_runtime_asserts > assertions
    may_raise = effects.may_raise or assumes_a_size or node.target is torch._check
    may_raise = may_raise or python_numbers.may_raise(node.target, args, result)
    if may_raise and node.target is operator.getitem and isinstance(args[0], Tensor):
        node.op, node.target = "call_method", "__getitem__"  # Dynamo drops a `getitem` whose result is not used
    if may_raise or takes_size_from_data or python_numbers.range_condition(node.target, args, result) is not True:
        effects.may_fail, effects.overwritten_early = True, set(effects.overwritten)
        effects.is_observed = effects.is_observed or _has_handler(tx) or bool(changed_objects(tx.output))
    elif effects.writes == writes:
        node.meta[HAS_EFFECTS] = False
    if not is_restartable and not tx.output.root_tx.one_graph:
        if may_raise and _has_handler(tx):
            break_graph("An operator that may fail runs in Python, since it is inside a try or with block")
        if may_raise and changed_objects(tx.output):
            break_graph("An operator that may fail runs in Python, since it comes after a side effect")
        if assumes_a_size and node.target is not torch._check:
            break_graph("An operator runs in Python, since what it does depends on a size that comes from data")
    return result


def _has_handler(tx: Any) -> bool:
    """Whether an error here would run any of the user's code. Torch's context managers only restore its settings."""
    return any(frame.active_generic_context_managers or is_in_try(frame) for frame in frames(tx))


# ---- operators


@functools.cache
def _touches_values(function: aten.Operator) -> bool:
    is_view = function.is_view or torch.Tag.inplace_view in function.tags
    reads_none = _READ_NO_VALUES.search(function.overloadpacket.__name__) and not aten.is_random(function)
    return not aten.is_built_in(function) or not (is_view or reads_none)


def _may_raise(function: aten.Operator, name: str, tensors: Sequence[Tensor], given: Sequence[Any]) -> bool:
    """Whether it can fail on some values and not on others of the same sizes."""
    if not aten.is_built_in(function) and function.namespace not in ("lampwork", "profiler"):
        return "c10d" not in function.namespace
    integers = [x for x in tensors if not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)]
    if integers and (_TAKE_INDICES.search(name) or (_DIVIDE.search(name) and len(integers) == len(tensors))):
        return True
    if _FILL.search(name) and any(map(python_numbers.is_unbounded, given)):
        return True
    return bool(_CHECK_VALUES.search(name)) or (name in ("bernoulli", "normal", "poisson") and bool(tensors))


def _draws(function: aten.Operator, args: Any, keywords: Any) -> bool:
    """A user's operator may, for all that is known of it."""
    if not aten.is_built_in(function):
        return function.namespace not in ("lampwork", "profiler") and "c10d" not in function.namespace
    if not aten.is_random(function):
        return False
    bound = dict(
        zip((one.name for one in function._schema.arguments), aten.bind(function, args, keywords), strict=True)
    )
    return bound.get("train") is not False and not (type(bound.get("dropout_p")) is float and not bound["dropout_p"])


def _accumulates(function: aten.Operator, args: Any) -> bool:
    return "reduce" in function._overloadname or ("index_put" in function.__name__ and len(args) > 3 and bool(args[3]))


def _refuse_overlap(written: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    """Eager raises for some such writes, and for the rest its result depends on the order of its loop."""
    for target in filter(aten.has_memory, written):
        for other in (x for x in operands if x is not target and aten.has_memory(x)):
            is_apart = aten.memory_of(other) != aten.memory_of(target) or _is_same_view(target, other)
            if not (is_apart or _lies_before(target, other) or _lies_before(other, target)):
                break_graph("A write that may overlap what it reads runs in torch")


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    layouts = [(x.dtype.itemsize, x.storage_offset(), *x.shape, *x.stride()) for x in (one, other)]
    return one.dim() == other.dim() and all(statically_known_true(a == b) for a, b in zip(*layouts, strict=True))


def _lies_before(one: Tensor, other: Tensor) -> bool:
    """Whether it ends before the other starts: in the storage, or in every row of some length."""
    if one.itemsize != other.itemsize:
        return False
    gap = other.storage_offset() - one.storage_offset()
    if statically_known_true(_extent(one.shape, one.stride()) <= gap):
        return True

    def extent_in_a_row(tensor: Tensor, length: Any) -> Any:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        inner = [(size, stride) for size, stride in axes if not statically_known_true(stride % length == 0)]
        return _extent([size for size, _ in inner], [stride for _, stride in inner])

    return any(
        statically_known_true(extent_in_a_row(one, length) <= gap)
        and statically_known_true(gap + extent_in_a_row(other, length) <= length)
        for length in one.stride()
        if statically_known_true(length > 1)
    )


def _extent(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_as_large(view: Tensor, base: Tensor) -> bool:
    return statically_known_true(view.numel() * 4 >= base.numel())
