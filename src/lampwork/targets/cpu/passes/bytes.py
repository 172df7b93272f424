"""Lets a matmul read an int8 factor as it is. Its kernel widens each byte exactly, and reads a quarter of the memory.

matmul(x, view(cast(w)))   ->   matmul(x, view(w))
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import compose, coordinates
from lampwork.ir.primitives import TUNED
from lampwork.schedule.rewriter import Rewriter, rewrites


@rewrites(nodes.Matmul, moves_reads=True)
def read_bytes_in_place(node: nodes.Matmul, rewriter: Rewriter) -> None:
    left, factor = node.operands
    value, index = factor, coordinates(factor.shape)
    while value not in rewriter.stale:
        if isinstance(value.node, nodes.View):
            index = compose(value.node.index, index)
        elif value.dtype not in TUNED or getattr(value.node, "primitive", None) not in ("cast", "copy"):
            break
        value = value.node.operands[0]
    if value.dtype == torch.int8 and value not in rewriter.stale:
        node.operands = left, rewriter.view(value, factor.shape, index)
