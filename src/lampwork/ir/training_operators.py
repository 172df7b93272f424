"""Operators that only the tracing of gradients calls. Each has a lowering, and no kernel in torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.support.pytorch.aten import Operator

BITS = 8
LOGITS_AT_ONCE = 1 << 23

LIBRARY = torch.library.Library("lampwork", "FRAGMENT")
LIBRARY.define("pack_bits(Tensor mask) -> Tensor")
LIBRARY.define("unpack_bits(Tensor bits) -> Tensor")
LIBRARY.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignored, bool[3] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
LIBRARY.define("accumulate_(Tensor(a!) total, Tensor term, Tensor holds) -> ()")
LIBRARY.define("accumulate_rows_(Tensor(a!) total, Tensor term, Tensor ids, SymInt rows, SymInt padding) -> ()")
ACCUMULATE: Operator = torch.ops.lampwork.accumulate_.default
"""Adds to a total that `holds` anything, and else overwrites it."""
ACCUMULATE_ROWS: Operator = torch.ops.lampwork.accumulate_rows_.default
"""Adds an embedding's gradient to a total."""
PACK_BITS: Operator = torch.ops.lampwork.pack_bits.default
UNPACK_BITS: Operator = torch.ops.lampwork.unpack_bits.default
LINEAR_CROSS_ENTROPY: Operator = torch.ops.lampwork.linear_cross_entropy.default
"""Gives in float32 each row's loss, and the gradients of their sum. One that is not wanted is empty."""


def _describe_loss(x: Tensor, weight: Tensor, bias: Any, target: Any, ignored: Any, wanted: Sequence[bool]) -> Any:
    shapes = zip((x.shape[:1], x.shape, weight.shape, weight.shape[:1]), (True, *wanted), strict=True)
    return tuple(x.new_empty(shape if is_wanted else 0, dtype=torch.float32) for shape, is_wanted in shapes)


LIBRARY.impl(LINEAR_CROSS_ENTROPY, _describe_loss, "Meta")
