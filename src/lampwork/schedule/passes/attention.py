"""Fuses attention that is written out, so that its scores are never stored.

matmul(softmax(matmul(q, k) * scale + mask), v)   ->   attention(q, k, v, scale, mask)

It takes only float32, in which eager rounds nothing on the way, and only weights that nothing else reads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from lampwork.ir import nodes
from lampwork.ir.attention import Pattern
from lampwork.ir.indexing import Index, compose, coordinates
from lampwork.ir.nodes import Node, Value
from lampwork.ir.sizes import Shape, Size, axes_of, estimate
from lampwork.schedule.rewriter import Rewriter, rewrites

_FEWEST_KEYS, _LARGEST_DIM = 16, 512


class _NoMatch(Exception):
    pass


class _Element(NamedTuple):
    """The element of a value that each attention weight depends on."""

    value: Value
    at: Index


class _Scores(NamedTuple):
    product: _Element
    scale: float
    mask: _Element | None
    fill: float | None
    hides: bool
    """Whether a boolean mask is true where it hides a score."""


class _Matcher:
    """Walks back from the weights, and remembers the nodes that fusing would make needless."""

    def __init__(self, last: Node) -> None:
        self.nodes = {last}

    def behind_views(self, value: Value, index: Index) -> _Element:
        while isinstance(value.node, nodes.View) or getattr(value.node, "primitive", None) == "copy":
            self.nodes.add(value.node)
            index = compose(value.node.index, index) if isinstance(value.node, nodes.View) else index
            value = value.node.operands[0]
        return _Element(value, index if value.rank else ())

    def operands(self, element: _Element, primitive: str) -> list[_Element]:
        if getattr(element.value.node, "primitive", None) != primitive or element.value.dtype != torch.float32:
            raise _NoMatch
        self.nodes.add(element.value.node)
        return [self.behind_views(one, element.at) for one in element.value.node.operands]

    def require_fold(self, element: _Element, reduction: str, of: _Element, shape: Shape) -> None:
        node = element.value.node
        if not isinstance(node, nodes.Reduce) or node.reduction != reduction:
            raise _NoMatch
        self.nodes.add(node)
        is_over_keys = node.operands[0].shape[len(element.at) :] == shape[-1:] and not _varies(element.at, 3)
        if not is_over_keys or self.behind_views(node.operands[0], (*element.at, coordinates(shape)[-1])) != of:
            raise _NoMatch

    def before_softmax(self, weights: Value) -> _Element:
        powers, reciprocal = self.operands(self.behind_views(weights, coordinates(weights.shape)), "mul")
        one, total = self.operands(reciprocal, "div")
        scores, largest = self.operands(self.operands(powers, "exp")[0], "sub")
        self.require_fold(total, "sum", powers, weights.shape)
        self.require_fold(largest, "maximum", scores, weights.shape)
        if _number(one.value) != 1:
            raise _NoMatch
        return scores

    def scores(self, element: _Element) -> _Scores:
        primitive, mask, fill, hides = getattr(element.value.node, "primitive", None), None, None, False
        if primitive == "add":
            element, mask = sorted(self.operands(element, "add"), key=lambda one: not _leads_to_matmul(one.value))
        elif primitive == "select":
            mask, if_true, if_false = self.operands(element, "select")
            hides = _number(if_true.value) is not None
            element, fill = (if_false, _number(if_true.value)) if hides else (if_true, _number(if_false.value))
            if fill is None or not fill < math.inf:
                raise _NoMatch
        scale = 1.0
        while (primitive := getattr(element.value.node, "primitive", None)) in ("mul", "div"):
            first, second = self.operands(element, primitive)
            element, factor = (second, first) if primitive == "mul" and second.value.rank else (first, second)
            if not (number := _number(factor.value)) or not math.isfinite(number):
                raise _NoMatch
            scale = scale * number if primitive == "mul" else scale / number
        self.nodes.add(element.value.node)
        return _Scores(element, scale, mask, fill, hides)


def _number(value: Value) -> float | None:
    if getattr(value.node, "primitive", None) in ("cast", "copy") and value.dtype == torch.float32:
        return _number(value.node.operands[0])
    return float(value.node.number) if isinstance(value.node, nodes.Constant) else None


def _leads_to_matmul(value: Value) -> bool:
    if isinstance(value.node, nodes.View) or getattr(value.node, "primitive", None) in ("mul", "div", "copy"):
        return any(map(_leads_to_matmul, value.node.operands))
    return isinstance(value.node, nodes.Matmul)


def _varies(index: Index, *numbers: int) -> bool:
    return any(axis.number in numbers for size in index for axis in axes_of(size))


@rewrites(nodes.Matmul, moves_reads=True)
def fuse_attention(node: nodes.Matmul, rewriter: Rewriter) -> None:
    (weights, value), matcher = node.operands, _Matcher(node)
    try:
        scores = matcher.scores(matcher.before_softmax(weights))
    except _NoMatch:
        return
    (product, index), shape = scores.product, weights.shape
    if not isinstance(product.node, nodes.Matmul) or index[2:] != coordinates(shape)[2:] or _varies(index[:2], 2, 3):
        return
    sources = [*product.node.operands, value, *([scores.mask.value] if scores.mask else [])]
    is_read = _is_read_elsewhere(product, matcher.nodes - {node}, node, rewriter)
    dim = product.node.operands[0].shape[3]
    is_worth_it = estimate(shape[3]) >= _FEWEST_KEYS and 0 < estimate(dim) <= _LARGEST_DIM
    is_free = node.result.pinned is None and node.result not in rewriter.written and rewriter.stale.isdisjoint(sources)
    if is_worth_it and is_free and not is_read and all(one.dtype == torch.float32 for one in sources[:3]):
        rewriter.replace(_attend(scores, shape, value, rewriter))


def _is_read_elsewhere(product: Value, between: set[Node], last: Node, rewriter: Rewriter) -> bool:
    reached = [product.node]
    for node in reached:
        if node not in between:
            return True
        reached += (user for user in rewriter.users[node.result] if user is not last and user not in reached)
    return False


def _attend(scores: _Scores, shape: Shape, value: Value, rewriter: Rewriter) -> Value:
    (product, index), (batch, heads, queries, keys) = scores.product, shape
    left, right = product.node.operands

    def tokens(factor: Value, count: Size, is_transposed: bool) -> Value:
        at = coordinates(sizes := (batch, heads, count, left.shape[3]))
        element = (*index[:2], *(at[:1:-1] if is_transposed else at[2:]))
        if isinstance(view := factor.node, nodes.View) and view.operands[0] not in rewriter.stale:
            factor, element = view.operands[0], compose(view.index, element)
        return rewriter.view(factor, sizes, element)

    def constant(number: float) -> Value:
        return rewriter.add(nodes.Constant(number), [], torch.float32, ())

    named = {"query": tokens(left, queries, False), "key": tokens(right, keys, True), "value": value}
    named["scale"] = constant(scores.scale)
    if scores.mask:
        mask = scores.mask.value
        mask = rewriter.add(nodes.Elementwise("not"), [mask], torch.bool, mask.shape) if scores.hides else mask
        named["mask"] = rewriter.view(mask, shape, scores.mask.at)
    attention = nodes.Attention(tuple(named), Pattern(), fill=scores.fill)
    output = rewriter.add(attention, list(named.values()), torch.float32, (batch, queries, heads, value.shape[3]))
    total = Value(torch.float32, output.shape[:3])
    total.node, attention.results = attention, (output, total)

    # Where every score is -inf, the kernel gives zeros and a softmax NaN.
    b, h, t, d = coordinates(result := (batch, heads, queries, value.shape[3]))
    is_blind = rewriter.add(nodes.Elementwise("eq"), [total, constant(-math.inf)], torch.bool, total.shape)
    is_blind = rewriter.view(is_blind, output.shape, coordinates(output.shape)[:3])
    mended = rewriter.add(
        nodes.Elementwise("select"), [is_blind, constant(math.nan), output], torch.float32, output.shape
    )
    return rewriter.view(mended, result, (b, t, h, d))
