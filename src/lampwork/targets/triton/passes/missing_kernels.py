"""Replaces the nodes that only the CPU has hand-written kernels for."""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import coordinates
from lampwork.schedule.rewriter import Rewriter, rewrites
from lampwork.support.pytorch import aten

_ARGSORT = aten.find("argsort.stable")


@rewrites(nodes.PlainMatmul)
def sum_products(node: nodes.PlainMatmul, rewriter: Rewriter) -> None:
    (left, right), dtype = node.operands, node.result.dtype
    batch, row, column, step = coordinates(shape := (*node.result.shape, left.shape[2]))
    factors = rewriter.view(left, shape, (batch, row, step)), rewriter.view(right, shape, (batch, step, column))
    widened = [
        one if one.dtype == dtype else rewriter.add(nodes.Elementwise("cast"), [one], dtype, shape) for one in factors
    ]
    products = rewriter.add(nodes.Elementwise("mul"), widened, dtype, shape)
    rewriter.replace(rewriter.add(nodes.Reduce("sum"), [products], dtype, node.result.shape))


@rewrites(nodes.Sort)
def sort_in_torch(node: nodes.Sort, rewriter: Rewriter) -> None:
    keys = rewriter.copy(node.operands[0])
    window = nodes.Window(0, keys.dtype, keys.shape, keys.strides, 0, is_whole=True)
    call = nodes.HostCall(_ARGSORT, (window,), {"stable": True, "dim": -1, "descending": node.descending}, kept=(0,))
    order = rewriter.add(call, [keys], torch.int64, keys.shape)
    keys.pinned = order.pinned = keys.strides
    rewriter.replace(order)
