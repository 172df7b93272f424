"""Which format each weight gets. These choices go by shapes alone, so a stored graph serves any values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor

from lampwork.ir.formats import INT4, INT8, Format, Layout

_Key = TypeVar("_Key", bound=Hashable)

_NARROWEST_MATRIX, _NARROWEST_CONVOLUTION, _DEEPEST = 64, 16, 1 << 16
INT4_BITS = 4.8
"""What the linear layers of an int4 model may take for each weight, on average."""

NOT_A_LAYER = "it is not the weight of a linear layer, a convolution or an embedding"
KEPT = "keep_float names it"
SENSITIVE = "calibration found it too sensitive"
FOLDED = "its layer has a constant input, so the result is worked out once"
LEFT = "lw.quantize left it (for keep_float, sensitivity or an unknown kind of layer), or the model writes to it"


class Use(NamedTuple):
    """A weight as a layer reads it."""

    kind: Literal["linear", "convolution", "embedding", "experts"]
    groups: int
    columns: int
    channels: int
    taps: int = 1

    def layout(self, format: Format) -> Layout:
        return Layout(format, *self[1:])

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be quantized, or would gain nothing."""
        if max(self.taps, 1 if self.kind == "experts" else self.groups) * self.layout(INT8).pitch > _DEEPEST:
            return f"it is more than {_DEEPEST:,} deep"
        if self.kind != "convolution":
            is_small = min(self.columns, self.channels) < _NARROWEST_MATRIX
            return f"it is smaller than {_NARROWEST_MATRIX} by {_NARROWEST_MATRIX}" if is_small else None
        if self.channels == 1 and self.groups > 1:
            return "a depthwise convolution is faster in float"
        is_narrow = min(self.columns, self.channels) < _NARROWEST_CONVOLUTION
        return f"it has fewer than {_NARROWEST_CONVOLUTION} channels in a group" if is_narrow else None

    @property
    def obstacle_without_calibration(self) -> str | None:
        is_thin = self.kind == "convolution" and (
            self.columns * self.taps < _NARROWEST_MATRIX or self.channels * self.taps < 32
        )
        return self.obstacle or (
            "it is so narrow that only calibrated scales would make it faster" if is_thin else None
        )


@dataclass(frozen=True, eq=False)
class Choice:
    """What `keep_float` or a calibration has settled for one weight."""

    layout: Layout | None = None
    """None keeps it float."""
    reason: str = ""
    scaling: Tensor | None = None
    """A multiplier for each input channel, and then a zero point for each. Layers with one input share it."""
    is_transposed: bool = False
    """Whether the weight's memory runs along its columns, as in GPT-2."""
    tag: str = ""
    """Names the calibrated bytes."""


def choose_formats(
    uses: Mapping[_Key, Use], quantize: str, harm: Mapping[_Key, float] | None = None
) -> dict[_Key, Format]:
    """With int4, embeddings, heads and convolutions keep 8 bits, and so do the layers that gain most for their size.

    `harm` is what int4 would do to each layer. Without it all are taken to suffer alike, so the smallest go first.
    """
    formats = dict.fromkeys(uses, INT8)
    if quantize == "int8":
        return formats
    vocabularies = {use.columns for use in uses.values() if use.kind == "embedding" and use.columns > 2 * use.channels}
    linear = {
        key: use for key, use in uses.items() if use.kind in ("linear", "experts") and use.columns not in vocabularies
    }
    formats |= dict.fromkeys(linear, INT4)

    peers: defaultdict[float, list[_Key]] = defaultdict(list)
    for key, use in linear.items():
        peers[(harm[key] if harm else 1) / use.layout(INT4).weights].append(key)
    spare = sum(use.layout(INT4).weights * INT4_BITS / 8 - use.layout(INT4).bytes for use in linear.values())
    for gain in sorted(peers, reverse=True):
        if (cost := sum(uses[key].layout(INT8).bytes - uses[key].layout(INT4).bytes for key in peers[gain])) <= spare:
            formats |= dict.fromkeys(peers[gain], INT8)
            spare -= cost
    return formats
