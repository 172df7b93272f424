"""Runs a model eagerly on some calls, and notes what reaches each weight."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lampwork.ir.formats import INT8
from lampwork.ir.primitives import TUNED
from lampwork.quantization.sensitivity import sensitivities
from lampwork.schedule.weight_formats import Use
from lampwork.support.calls import Arguments, as_arguments
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.state import watching_operators

_LONGEST_SPAN = 256
"""Channels are related only within a span of this many, or the moments would take as much memory as the model."""
_MOST_ROWS = 2048
"""Of one call. More pixels than this tell little more about how channels are related."""
_PROBED_CALLS = 4

_FACTORS = {"mm": (0, 1), "addmm": (1, 2), "bmm": (0, 1), "baddbmm": (1, 2)}


def span_of(use: Use) -> int:
    block = use.layout(INT8).block
    return min(_LONGEST_SPAN // block * block, use.layout(INT8).pitch)


class Statistics:
    """Of one input, which several layers may read. Each tensor starts with a dimension for the groups."""

    def __init__(self, use: Use) -> None:
        self.groups, self.channels, span = use.groups, use.channels, span_of(use)
        self.extremes = torch.zeros(2, 2, use.groups, use.channels, dtype=torch.float32, device="cpu")
        """How far above and below zero each channel went: in the sample that went furthest, and in the next."""
        self._products = self.extremes.new_zeros(use.groups, -(-use.channels // span), span, span)
        self.samples = 0
        self.rows = self.all_rows = 0
        """Those that the moments have, and all."""

    def add(self, rows: Tensor, samples: int) -> None:
        rows = rows.detach().to(self.extremes).unflatten(1, (self.groups, self.channels))
        if not rows.sum().isfinite():
            rows = rows[rows.isfinite().flatten(1).all(1)]
        if not len(rows):
            return
        reached = torch.stack([torch.stack([one.amax(0), -one.amin(0)]) for one in rows.chunk(samples)], 1)
        self.extremes = torch.cat([self.extremes, reached], 1).topk(2, 1).values
        self.samples += samples
        self.all_rows += len(rows)
        rows, span = rows[:: len(rows) // _MOST_ROWS | 1], self._products.shape[-1]
        spans = torch.constant_pad_nd(rows, (0, -self.channels % span)).view(len(rows), -1, span).transpose(0, 1)
        self._products.view(-1, span, span).baddbmm_(spans.mT, spans)
        self.rows += len(rows)

    @property
    def moments(self) -> Tensor:
        """The mean product of each two channels of a span, as `[group, span, channel, channel]`."""
        return self._products / max(self.rows, 1)

    @property
    def mean_squares(self) -> Tensor:
        return self._products.diagonal(0, -2, -1).flatten(1)[:, : self.channels] / max(self.rows, 1)


@dataclass(eq=False)
class Observed:
    weight: Tensor
    use: Use
    is_transposed: bool = False
    """Whether its layer reads it as `[channels, columns]`."""
    statistics: Statistics | None = None
    """An embedding has none."""
    is_ambiguous: bool = False
    """Whether layers have read it in ways that do not agree."""
    sensitivity: Tensor | None = None
    """Of each output channel, if it has been measured."""

    @property
    def filters(self) -> Tensor:
        """The weight as `[outputs, channels, ...]`."""
        return self.weight.detach().T if self.is_transposed else self.weight.detach()


@dataclass
class _Observer:
    weights: dict[int, Tensor]
    """By address."""
    found: dict[int, Observed] = field(default_factory=dict)
    inputs: weakref.WeakKeyDictionary[Any, dict[Any, Statistics]] = field(default_factory=weakref.WeakKeyDictionary)
    """For the storage of each input that is still alive, the statistics that its views have been added to."""

    def see(self, operator: aten.Operator, arguments: Sequence[Any]) -> None:
        name = aten.name_of_target(operator).removeprefix("aten::")
        if name in _FACTORS:
            x, right = (arguments[place] for place in _FACTORS[name])
            if (
                weight := self.whole(right[0] if right.dim() == 3 and len(right) and not right.stride(0) else right)
            ) is not None:
                is_transposed = weight.shape == right.shape[-2:] and weight.stride() == right.stride()[-2:]
                self.note(weight, Use("linear", 1, right.shape[-1], right.shape[-2]), is_transposed, x, -1)
        elif name == "convolution" and not arguments[6] and (weight := self.whole(arguments[1])) is not None:
            groups, (outputs, channels, *_) = arguments[8], weight.shape
            self.note(
                weight,
                Use("convolution", groups, outputs // groups, channels, weight[0, 0].numel()),
                False,
                arguments[0],
                1,
            )
        elif name == "embedding" and (weight := self.whole(arguments[0])) is not None:
            self.found[id(weight)] = Observed(weight, Use("embedding", 1, *weight.shape))

    def whole(self, view: Tensor) -> Tensor | None:
        """The weight that a tensor is, or is the transpose of."""
        weight = self.weights.get(view.data_ptr()) if aten.has_memory(view) else None
        if weight is None or weight.dtype != view.dtype:
            return None
        layouts = [weight, weight.T] if weight.dim() == 2 else [weight]
        return weight if any((one.shape, one.stride()) == (view.shape, view.stride()) for one in layouts) else None

    def note(self, weight: Tensor, use: Use, is_transposed: bool, x: Tensor, channel_dimension: int) -> None:
        observed = self.found.setdefault(id(weight), Observed(weight, use, is_transposed))
        if observed.use.kind == "embedding" or use.obstacle:
            return
        if (observed.use, observed.is_transposed) != (use, is_transposed):
            observed.is_ambiguous = True
            return
        added = self.inputs.setdefault(x.untyped_storage(), {})
        key = x.data_ptr(), x.shape, x.stride(), aten.version_of(x), use.kind, use.groups
        observed.statistics = observed.statistics or added.get(key) or Statistics(use)
        if added.get(key) is not observed.statistics:
            added[key] = observed.statistics
            observed.statistics.add(
                x.movedim(channel_dimension, -1).reshape(-1, use.groups * use.channels),
                len(x) if use.kind == "convolution" else 1,
            )


def observe(function: Callable[..., Any], model: nn.Module, calls: Iterable[Arguments]) -> list[Observed]:
    """`function` is the model or one of its methods. Calls are taken one at a time, so they may come from a loader."""
    if isinstance(calls, Tensor | Mapping | str) or not isinstance(calls, Iterable):
        raise TypeError(f"calibration takes a list of calls, such as [(x,)], not a {type(calls).__name__}")
    weights = (one for one in (*model.parameters(), *model.buffers()) if one.dim() > 1 and one.dtype in TUNED)
    observer, count = _Observer({one.data_ptr(): one for one in weights if one.numel() and aten.has_memory(one)}), 0
    probed = []
    with _leaving_no_trace(model), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for count, call in enumerate(calls, start=1):
            args, kwargs = as_arguments(call, count - 1)
            with watching_operators(observer.see):
                function(*args, **kwargs)
            if count <= _PROBED_CALLS and any(
                one.use.kind == "convolution" and one.statistics for one in observer.found.values()
            ):
                probed.append((args, kwargs))
        measured = sensitivities(function, probed)
    if not count:
        raise ValueError("calibration has no calls")
    for one in observer.found.values():
        one.sensitivity = measured.get(one.weight.data_ptr())
    return list(observer.found.values())


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Calibration must not move batch statistics, counters or the random generator."""
    saved = [
        (owner, name, one, one.clone()) for owner in model.modules() for name, one in owner.named_buffers(recurse=False)
    ]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for owner, name, buffer, before in saved:
            if getattr(owner, name, None) is buffer and not (buffer.is_meta or buffer.equal(before)):
                buffer.data.copy_(before)
