"""From what a calibration saw to each weight's format, scaling and bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lampwork.ir.formats import INT4, INT8, INT8_FIXED, INT8_IN_RUNS, INT8_WIDE, Format, Layout
from lampwork.ir.quantization import rotation
from lampwork.quantization import kernels
from lampwork.quantization.statistics import Observed, Statistics, span_of
from lampwork.schedule.weight_formats import Use, choose_formats

_MARGIN, _SHARING = 1.5, 0.85
"""A fixed range is wider than what was seen, and is drawn toward the widest channel's. Rare channels would clip."""
_BUDGET = 0.03
"""The relative error of a model's result, of whose square each convolution may cause an equal share."""
_MOST_LAYER_ERROR = 0.02
"""What any other layer may do to its own result, before its activations get 16 bits."""
_NOISE = {"int8": 0.0084, "int16": 0.0, 0: 0.0065, 2: 0.0114}
"""The relative error of a block of normal values: of activations by their rounding, and of weights by their run."""
_UNCOMPENSATED = 0.5
"""The share of a weight's squared error that is left when later weights have made up for it."""
_CLIPPING = 10
"""Later calls clip more than the calibration's own do: at more pixels of a sample, and for being unlike them."""
_FEWEST_PIXELS = 32
"""Of a sample. Fewer gain little from fixed scales, and are summaries that a new sample may take out of any range."""
_SMALL_SHARE = 0.005
"""Of all the weights, for a layer that may stay float."""
_DAMPING = 0.05
"""Added to the diagonal of the moments, over its mean. It keeps the compensation from trusting a few calls too far."""


class Calibrated(NamedTuple):
    observed: Observed
    layout: Layout | None
    """None keeps a small, sensitive layer float. That is as fast as 16 bits, and costs little room."""
    scaling: Tensor | None

    def pack(self) -> Tensor:
        statistics = self.observed.statistics
        assert self.layout is not None
        feedback = _feedback(statistics, self.layout, span_of(self.observed.use), self.scaling) if statistics else None
        return kernels.pack(self.observed.filters, self.layout, self.scaling, feedback)


@torch.no_grad()
def calibrate(seen: Sequence[Observed], quantize: str) -> Iterator[Calibrated]:
    usable = [one for one in seen if not (one.is_ambiguous or one.use.obstacle)]
    siblings: defaultdict[Statistics, dict[Observed, Tensor]] = defaultdict(dict)
    for one in usable:
        if one.statistics and one.statistics.rows:
            siblings[one.statistics][one] = _importance(one, one.statistics)
    estimates: dict[Observed, _Estimate] = {}
    for statistics, layers in siblings.items():
        scalings = _smoothing(statistics, list(layers.values())), _fixed_scaling(statistics)
        estimates |= {one: _Estimate(statistics, importance, *scalings) for one, importance in layers.items()}

    harm = {one: estimates[one].harm(INT8) if one in estimates else 0.0 for one in usable}
    formats = choose_formats({one: one.use for one in usable}, quantize, harm)
    measured, all_weights = (
        sum(one.sensitivity is not None for one in usable),
        sum(one.weight.numel() for one in usable),
    )
    for one in usable:
        if one.use.kind == "embedding":
            yield Calibrated(one, one.use.layout(formats[one]), None)
        elif estimate := estimates.get(one):
            allowed = _MOST_LAYER_ERROR**2 if one.sensitivity is None else _BUDGET**2 / measured
            chosen = INT4 if formats[one] == INT4 else estimate.fastest_within(allowed, one.use)
            if chosen == INT8_WIDE and one.sensitivity is not None and one.weight.numel() <= _SMALL_SHARE * all_weights:
                yield Calibrated(one, None, None)
            else:
                yield Calibrated(one, one.use.layout(chosen), estimate.scaling(chosen))


def _importance(observed: Observed, statistics: Statistics) -> Tensor:
    """The relative squared error that noise of variance 1 in each input channel causes.

    It is that of the model's result if the layer's sensitivity is known, and otherwise that of the layer's own.
    """
    use, moments, sensitivity = observed.use, statistics.moments, observed.sensitivity
    span, squares, signal = moments.shape[-1], moments.new_zeros(use.groups, use.channels), 0.0
    for first in range(0, use.channels, span):
        part = observed.filters[:, first : first + span].to(moments).nan_to_num(0, 0, 0)
        part = part.reshape(len(part), -1, use.taps) * (1 if sensitivity is None else sensitivity.sqrt().view(-1, 1, 1))
        part = part.transpose(1, 2).reshape(use.groups, use.columns * use.taps, -1)
        squares[:, first : first + span], count = part.square().sum(1), part.shape[-1]
        signal += float((part @ moments[:, first // span, :count, :count] * part).sum()) if sensitivity is None else 0
    return squares / max(signal, 1e-30) if sensitivity is None else squares


class _Estimate(NamedTuple):
    statistics: Statistics
    importance: Tensor
    smooth: Tensor
    fixed: Tensor

    def scaling(self, format: Format) -> Tensor:
        return self.fixed if format.rounding == "fixed" else self.smooth

    def fastest_within(self, allowed: float, use: Use) -> Format:
        has_pixels = use.kind == "convolution" and self.statistics.all_rows >= _FEWEST_PIXELS * self.statistics.samples
        fastest_first = [INT8_FIXED, INT8_IN_RUNS, INT8] if has_pixels else [INT8]
        return next((format for format in fastest_first if self.harm(format) <= allowed), INT8_WIDE)

    def harm(self, format: Format) -> float:
        """The relative squared error that a format of 8 bits would cause."""
        statistics, multipliers = self.statistics, self.scaling(format).view(2, *self.importance.shape)[0]
        inputs, weights = statistics.mean_squares * multipliers.square(), self.importance / multipliers.square()
        gain = float((inputs.mean(1) * weights.sum(1)).sum())
        of_weights = gain * _UNCOMPENSATED * _NOISE[format.run] ** 2
        if format.rounding != "fixed":
            return of_weights + gain * _NOISE[format.rounding] ** 2
        # What the furthest sample of each channel would have lost, had the range been found without it.
        clipped = (statistics.extremes[:, 0] - _limits(statistics.extremes[:, 1])).clamp(min=0).square().sum(0)
        return of_weights + float(
            weights.sum() / 12 + (self.importance * clipped).sum() * _CLIPPING / statistics.all_rows
        )


def _smoothing(statistics: Statistics, importances: Sequence[Tensor]) -> Tensor:
    """The multipliers that make each channel as large in the activations as in the weights. That errs least."""
    ratio = _floored(torch.stack(list(importances)).sum(0)) / _floored(statistics.mean_squares)
    return torch.cat([ratio.flatten() ** 0.25, ratio.new_zeros(ratio.numel())])


def _floored(values: Tensor) -> Tensor:
    """Over their mean, and none far below the usual. A channel that was quiet in a few calls need not stay so."""
    values = (values / values.mean()).nan_to_num(1, 1, 1)
    return values + 0.05 * values.median().clamp(min=0.1)


def _limits(reached: Tensor) -> Tensor:
    """How far each channel may go above zero and below it, given how far it has gone."""
    widest = reached.flatten(1).amax(1).clamp(min=1e-20).view(2, 1, 1)
    return _MARGIN * widest * (reached / widest).clamp(min=0.02) ** (1 - _SHARING)


def _fixed_scaling(statistics: Statistics) -> Tensor:
    above, below = _limits(statistics.extremes[:, 0]).flatten(1)
    multipliers = 254 / (above + below)
    return torch.cat([multipliers, 1 + (below * multipliers).round()])


def _feedback(statistics: Statistics, layout: Layout, span: int, scaling: Tensor | None) -> Tensor:
    """How later weights can make up for the error of each, by GPTQ's rule, within spans of the depth."""
    span = max(span // layout.block, 1) * layout.block
    steps = torch.arange(-(-layout.blocks * layout.block // span) * span, device="cpu").view(-1, span)
    taps, channels = steps // layout.pitch, steps % layout.pitch
    is_real, channels = (channels < layout.channels) & (taps < layout.taps), channels.clamp(max=layout.channels - 1)

    moments = statistics.moments
    width = moments.shape[-1]
    hessians = moments[:, (channels // width)[..., None], (channels % width)[..., None], (channels % width)[:, None]]
    # Only the channels of one tap, and of one span of the statistics, are known to be related.
    families = taps * layout.channels + channels // width
    hessians = hessians * (families[..., None] == families[:, None])
    assert scaling is not None
    multipliers = scaling.view(2, layout.groups, -1)[0][:, channels] * is_real
    hessians = hessians * multipliers[..., None] * multipliers[..., None, :]
    if layout.is_rotated:
        rotations = torch.block_diag(*[rotation(layout.block)] * (span // layout.block))
        hessians = rotations @ hessians @ rotations

    hessians = (hessians / hessians.diagonal(0, -2, -1).mean(-1)[..., None, None]).nan_to_num(0, 0, 0)
    hessians.diagonal(0, -2, -1).add_(_DAMPING)
    # The upper factor of the inverse is the inverse of the factor that is taken from the last row up.
    factor = torch.linalg.cholesky(hessians.flip(-2, -1)).flip(-2, -1)
    upper: Tensor = torch.linalg.solve_triangular(factor, torch.eye(span).to(factor), upper=True)
    return (upper / upper.diagonal(0, -2, -1)[..., None]).contiguous()
