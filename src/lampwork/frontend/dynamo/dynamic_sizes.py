"""Which sizes Dynamo makes symbolic. Each compiled function has a history of its own, apart from torch's."""

from __future__ import annotations

import contextlib
import re
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import pgo
from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from lampwork.frontend.dynamo.fixes.hooks import around, current_frame, value_at
from lampwork.frontend.dynamo.guided_trace import GuidedTrace, entry_of
from lampwork.frontend.dynamo.size_records import Guidance, SizeKeeper
from lampwork.support.pytorch.patches import patched

BUDGET = 100_000
"""The work that even the shortest trace may spend on symbolic sizes. It is about two seconds' worth."""
_PATIENCE_WHEN_ASKED = 10

# Dynamo's name for an argument of a whole call, or for a variable of a frame; then what is reached from it.
_SOURCE = re.compile(r"L\[(?:'args'\]\[(?P<position>\d+)|(?:'kwargs'\]\[)?'(?P<name>\w+)')\](?P<rest>.*)")
_ARGUMENTS = ("L['args']", "L['kwargs']")
_LEARNING_RATE = re.compile(r"param_groups\[\d+\]\['lr'\]$")
_INNER_INDEX = re.compile(r"\[\d+\](?=.)")


class SizeHistory:
    """The sizes and numbers that a function has seen. What has changed, or was asked for, is dynamic."""

    _trace: GuidedTrace
    """The latest."""

    def __init__(
        self, dynamic: bool | Mapping[str, Sequence[int]] | None, parameters: Sequence[str], keeper: SizeKeeper
    ) -> None:
        self.dynamic = dynamic
        self._parameters, self._keeper = parameters, keeper
        self._frames: defaultdict[pgo.CodeId, pgo.CodeState] = defaultdict(lambda: pgo.CodeState(_Sources(self)))
        self._arguments: dict[str, _Argument] = {}
        self._arguments_by_users_name: dict[str, _Argument] = {}
        self._earlier_arguments: list[_Argument] = []
        self.too_intricate: set[types.CodeType | None] = set()
        """The frames whose symbolic sizes outran their budget, and that are static from then on. None is the call."""

    @property
    def budget(self) -> int:
        """Whoever has asked for one graph will wait longer for it."""
        return BUDGET * (_PATIENCE_WHEN_ASKED if self.was_asked else 1)

    @property
    def was_asked(self) -> bool:
        """Whether the user has asked for anything to be dynamic from the start."""
        return bool(self.dynamic) or self._trace.guidance.user_asked

    @property
    def expects_ones(self) -> bool:
        return self._trace.guidance.expects_ones

    @contextlib.contextmanager
    def in_force(self, frame: types.CodeType | None) -> Iterator[None]:
        """Has a trace use this history in place of torch's global one. The caller must hold Dynamo's lock."""
        guidance = self._keeper.guidance(frame)
        self._trace = trace = GuidedTrace(guidance, generalises=self.dynamic is not False)
        self._recall_arguments(guidance)
        self._earlier_arguments = list(self._arguments_by_users_name.values())
        with (
            patched(pgo, _CODE_STATE=self._frames),
            torch.compiler.config.patch(job_id=None),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(automatic_dynamic_shapes=self.dynamic is not False),
            self._sharing_among_siblings(),
            trace.in_force(),
        ):
            yield
        self._keeper.record(frame, trace.seen())

    @contextlib.contextmanager
    def all_static(self, frame: types.CodeType | None) -> Iterator[None]:
        """Has a trace use no history at all."""
        with (
            patched(pgo, _CODE_STATE=defaultdict(pgo.CodeState)),
            torch.compiler.config.patch(job_id=None),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(automatic_dynamic_shapes=False),
        ):
            yield
        self._keeper.record(frame, {})

    def _recall_arguments(self, guidance: Guidance) -> None:
        """New arguments take after those of a graph that was loaded, as after those of one that was traced."""
        for name, sizes in guidance.known.items():
            if name not in self._arguments_by_users_name and guidance.names.is_argument(name):
                self._arguments_by_users_name[name] = _Argument(()).__ior__(entry_of(sizes))

    def first_record(self, source: str) -> pgo.FrameStateSizeEntry:
        match = _SOURCE.fullmatch(source)
        if _LEARNING_RATE.search(source):
            return pgo.FrameStateSizeEntry(pgo.auto_dynamic)
        if self.dynamic is True:
            # Numbers that are passed in are dynamic too. An attribute such as `eps` is not, until it changes.
            passed = match is not None and not match["rest"]
            return pgo.FrameStateSizeEntry(pgo.auto_dynamic if passed else pgo.auto_unset, size=pgo.auto_dynamic)
        if self.dynamic and match:
            name = match["name"] or dict(enumerate(self._parameters)).get(int(match["position"]), "")
            return _PartlyDynamic(self.dynamic.get(name, ()))
        if self.dynamic is None and source.startswith(_ARGUMENTS) and (users := self._trace.source(source)):
            argument = self._arguments_by_users_name.setdefault(users.name, _Argument(self._earlier_arguments))
            return self._arguments.setdefault(source, argument)
        return pgo.FrameStateSizeEntry()

    def _sharing_among_siblings(self) -> contextlib.AbstractContextManager[None]:
        """Gives `layers[i].length` one symbol for all `i` while they vary alike, so that layers share their kernels."""
        firsts: dict[tuple[Any, ...], Any] = {}

        def create(
            original: Callable[..., Any], shape_env: ShapeEnv, val: Any, source: Any, *rest: Any, **options: Any
        ) -> Any:
            is_size = isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE
            owner, dim = (source.base, source.idx) if is_size else (source, None)
            dynamism, constraint = (
                (*rest, None, None)[:2] if rest else map(options.get, ("dynamic_dim", "constraint_dim"))
            )
            is_free = dynamism in (DimDynamic.DYNAMIC, DimDynamic.DUCK) and not hasattr(constraint, "vr")
            match = owner.name in self._arguments and _SOURCE.fullmatch(owner.name)
            if not match or type(val) is not int or not is_free:
                return original(shape_env, val, source, *rest, **options)
            family = match["position"], match["name"], _INNER_INDEX.sub("[]", match["rest"])
            # Layers of another class, such as those with a sliding window, are alike only by chance.
            kind = type(value_at(current_frame().output, owner.base)) if isinstance(owner, AttrSource) else None
            key = shape_env, family, kind, dim, val, self._arguments[owner.name].history()
            if key not in firsts:
                firsts[key] = original(shape_env, val, source, *rest, **options)
            elif firsts[key] in shape_env.var_to_sources:  # Dynamo then guards the two to be equal
                shape_env.var_to_sources[firsts[key]].append(source)
                shape_env.source_to_var[source.name] = firsts[key]
            return firsts[key]

        return around(ShapeEnv, "create_symbol", create)


class _Sources(defaultdict[str, pgo.FrameStateSizeEntry]):
    def __init__(self, history: SizeHistory) -> None:
        super().__init__()
        self._history = history

    def __missing__(self, source: str) -> pgo.FrameStateSizeEntry:
        if source.endswith("._base"):  # were it dynamic, the graph would be guarded to take nothing but views
            return pgo.FrameStateSizeEntry()
        return self.setdefault(source, self._history.first_record(source))


class _PartlyDynamic(pgo.FrameStateSizeEntry):
    """The record of a tensor whose rank is not known yet, and some of whose dimensions are dynamic."""

    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = dims

    def __ior__(self, other: Any) -> Any:
        super().__ior__(other)
        if isinstance(sizes := self.size, tuple):
            self.size = tuple(
                pgo.auto_dynamic if dim in self.dims or dim - len(sizes) in self.dims else size
                for dim, size in enumerate(sizes)
            )
        return self


class _Argument(pgo.FrameStateSizeEntry):
    """The record of a tensor or number among the arguments.

    A tensor that no earlier trace saw, such as a mask or a cache that the last call made, takes after what they did
    see: a size is dynamic from the start if it is one that a dynamic size has had, or a number that was passed in.
    """

    def __init__(self, earlier: Sequence[_Argument]) -> None:
        super().__init__()
        self._earlier = earlier
        self._seen: list[pgo.FrameStateSizeEntry] = []

    def __ior__(self, other: Any) -> Any:
        super().__ior__(other)
        if not self._seen and isinstance(sizes := self.size, tuple):
            self.size = tuple(pgo.auto_dynamic if self._inherits(size) else size for size in sizes)
        self._seen.append(other)
        return self

    def history(self) -> frozenset[Any]:
        return frozenset((seen.scalar, seen.size) for seen in self._seen)

    def _inherits(self, size: Any) -> bool:
        origins = [one for one in self._earlier if size not in (0, 1) and size in one._free_numbers()]
        for origin in origins:
            origin.scalar = pgo.auto_dynamic  # or a number's own guard would fix the size after all
        return bool(origins)

    def _free_numbers(self) -> Iterator[Any]:
        for seen in self._seen:
            yield seen.scalar
            if isinstance(seen.size, tuple):
                yield from (size for dim, size in enumerate(seen.size) if self.is_size_dynamic(dim))
