"""The passes, in order."""

from __future__ import annotations

from collections.abc import Iterator

from lampwork.ir.nodes import Graph
from lampwork.ir.verifier import verify
from lampwork.passes.channels import put_channels_last
from lampwork.passes.density import copy_dense_operands
from lampwork.passes.freezing import Freezing, find_constants
from lampwork.passes.fusion import fuse
from lampwork.passes.heads import share_repeated_heads
from lampwork.passes.orientation import orient_factors
from lampwork.passes.packing import pack_weights
from lampwork.passes.padding import absorb_padding
from lampwork.passes.planning import Plan, plan
from lampwork.passes.simplify import remove_dead_nodes, simplify
from lampwork.passes.splitting import split_reductions

REWRITES = (
    remove_dead_nodes,
    simplify,
    share_repeated_heads,
    absorb_padding,
    remove_dead_nodes,
    put_channels_last,
    orient_factors,
    copy_dense_operands,
    split_reductions,
)


def optimise(graph: Graph, freezing: Freezing | None = None) -> Plan:
    """Rewrites a graph in place, groups its nodes into kernels, and gives them memory."""
    for name in rewrite(graph, freezing):
        verify(graph, name)
    return plan(graph, fuse(graph))


def rewrite(graph: Graph, freezing: Freezing | None = None) -> Iterator[str]:
    """Yields the name of what made the graph, and then that of each pass when it has run."""
    yield "lowering"
    for one_pass in REWRITES:
        one_pass(graph)
        yield one_pass.__name__
    if freezing and not graph.inputs_overlap:
        graph.constants = find_constants(graph, freezing.weights)
        pack_weights(graph, freezing.quantize)
        remove_dead_nodes(graph)
        yield pack_weights.__name__
