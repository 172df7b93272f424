"""Attention and its gradients. The scores stay in registers, a tile at a time, under a running softmax."""

from __future__ import annotations

import math

import torch

from lampwork.ir import kernel
from lampwork.ir.indexing import dense_strides
from lampwork.ir.kernel import Strided
from lampwork.ir.sizes import Shape, Size, estimate
from lampwork.targets.triton import tiles
from lampwork.targets.triton.attention_launches import MOST_PARTS, AttentionMerge, AttentionPart, Shapes
from lampwork.targets.triton.emitter import syntax
from lampwork.targets.triton.emitter.loops import Body
from lampwork.targets.triton.emitter.products import multiply
from lampwork.targets.triton.emitter.syntax import ACROSS, DOWN, TYPES, Code, all_of, full
from lampwork.targets.triton.emitter.tokens import InLine, OnGrid, Side, Tokens, int32
from lampwork.targets.triton.hardware import Hardware
from lampwork.targets.triton.tiles import Tile

_LOG2_E = math.log2(math.e)
_NOTHING = 'float("-inf")'


def write_attention(code: Code, body: kernel.Attention, expected_rows: int, hardware: Hardware) -> Body:
    if isinstance(body, AttentionMerge):
        return _merge(code, body)
    named, shapes = dict(body.operands), Shapes.of(body)
    dim, itemsize = max(_padded(named[role].shape[3]) for role in ("key", "value")), named["query"].dtype.itemsize
    keys = tiles.expected(shapes.keys)
    if not isinstance(body, kernel.AttentionBackward):
        batch = estimate(shapes.batch * shapes.key_heads)
        tile = tiles.for_attention(batch, expected_rows, keys, dim, itemsize, hardware)
        if body.pattern.grid:
            tile = tile._replace(rows=min(tile.rows, 64))
        elif "key_offsets" in named and tile.rows * dim > 8192 and hardware.capability < 90:
            tile = tile._replace(columns=min(tile.columns, 32))  # the bounds of a sequence take the last registers
        return _Attention(code, body, "q", tile).forward()
    if "grad_query" in dict(body.results):
        return _Attention(
            code, body, "q", tiles.for_attention_gradients(expected_rows, keys, dim, itemsize)
        ).to_queries()
    return _Attention(code, body, "k", tiles.for_attention_gradients(keys, expected_rows, dim, itemsize)).to_keys()


def _padded(dim: Size) -> int:
    assert isinstance(dim, int)
    return max(tiles.power_of_two(dim), 16)


class _Attention:
    def __init__(self, code: Code, body: kernel.Attention, own: Side, tile: Tile) -> None:
        self.code, self.body, self.own, self.tile = code, body, own, tile
        self.named, self.results, self.shapes = dict(body.operands), dict(body.results), Shapes.of(body)
        self.dtype, self.parts = self.named["query"].dtype, body.parts if isinstance(body, AttentionPart) else 1
        self.dim, self.value_dim = self.named["key"].shape[3], self.named["value"].shape[3]
        self.tokens: Tokens = (
            OnGrid(code, body, own, tile) if body.pattern.grid else InLine(code, body, own, tile, self.parts)
        )
        self.q, self.k = (DOWN, ACROSS) if own == "q" else (ACROSS, DOWN)
        # Scores are kept in base 2, which spares a product for each. That could overflow what a mask adds.
        self.unit = 1.0 if "mask" in self.named and self.named["mask"].dtype != torch.bool else _LOG2_E

        count, heads, parts = (int32(code, size) for size in (self.tokens.tiles(), self.shapes.key_heads, self.parts))
        code.line("program = tl.program_id(0)", f"part = program % {parts}", f"tile = program // {parts} % {count}")
        if own == "q":  # under a causal mask the last queries take longest, so they start first
            code.line(f"tile = {count} - 1 - tile")
        code.line(
            f"key_head = program // {parts} // {count} % {heads}", f"batch = program // {parts} // {count} // {heads}"
        )
        code.line(f"scale = tl.load(p{self.named['scale'].buffer})")
        self.tokens.write_own()

    def done(self) -> Body:
        return Body(self.code, self.shapes.batch * self.shapes.key_heads * self.tokens.tiles() * self.parts, self.tile)

    # ---- memory

    def address(self, buffer: int, offset: Size, strides: Shape, *index: str) -> str:
        code = self.code
        terms = [f"{code.index(at)} * {code.size(step)}" for at, step in zip(index, strides, strict=True) if step != 0]
        return " + ".join([f"p{buffer}", *[code.size(offset)] * (offset != 0), *terms])

    def vectors(self, operand: Strided, side: Side, valid: str | None) -> tuple[str, str | None]:
        """The pointers and mask for a row of each of a side's tokens. The operand is (batch, head, token, dim)."""
        code, dim, row, token = self.code, operand.shape[3], "batch", f"{side}_token{DOWN}"
        if side == "k" and (table := self.named.get("block_table")):
            pages, page_size = (int32(code, self.named["key"].shape[n]) for n in (0, 2))
            entry = self.address(table.buffer, 0, (table.shape[1], 1), "sequence", f"k_token // {page_size}")
            page = code.let(syntax.load(entry, valid), "page")
            valid = code.let(f"{all_of(valid, f'({page} >= 0) & ({page} < {pages})')}", "mask")
            row, token = f"{page}{DOWN}", f"(k_token % {page_size}){DOWN}"
        lanes = f"tl.arange(0, {_padded(dim)}){ACROSS}"
        head = f"q_head{DOWN}" if side == "q" else "key_head"
        pointer = self.address(operand.buffer, operand.offset, operand.strides, row, head, token, lanes)
        shape = [self.tile.rows if side == self.own else self.tile.columns, _padded(dim)]
        mask = all_of(valid and f"{valid}{DOWN}", None if dim == _padded(dim) else f"({lanes} < {dim})")
        return f"tl.broadcast_to({pointer}, {shape})", mask

    def load(self, role: str, is_edge: bool = True) -> None:
        side: Side = "k" if role in ("key", "value") else "q"
        operand = self.named[role]
        operand = self.dense(operand.buffer, "q", self.value_dim) if role == "output" else operand
        loaded = syntax.load(*self.vectors(operand, side, f"{side}_valid" if is_edge else None))
        self.code.line(f"{role} = {loaded}")

    def dense(self, buffer: int, side: Side, dim: Size) -> Strided:
        """A result, which is (batch, token, head, dim) in memory. A part of the keys has its own after the others."""
        batch, heads, key_heads, queries, keys = self.shapes
        shape = (batch, heads, queries, dim) if side == "q" else (batch, key_heads, keys, dim)
        return Strided(buffer, self.dtype, shape, dense_strides(shape, (0, 2, 1, 3)), 0)

    def store(self, role: str, value: str, side: Side, dim: Size) -> None:
        pointer, mask = self.vectors(self.dense(self.results[role], side, dim), side, f"{side}_stored")
        self.code.line(syntax.store(pointer + self.of_this_part(dim), value, mask))

    def of_this_part(self, dim: Size) -> str:
        rows = self.shapes.batch * self.shapes.queries * self.shapes.heads
        return f" + {self.code.index('part')} * {self.code.size(rows * dim)}" * isinstance(self.body, AttentionPart)

    def for_each_query(self, buffer: int) -> str:
        return self.address(buffer, 0, self.dense(buffer, "q", 1).strides[:3], "batch", "q_head", "q_token")

    def load_statistic(self, role: str, is_edge: bool = True) -> None:
        self.code.line(
            f"{role} = {syntax.load(self.for_each_query(self.named[role].buffer), 'q_valid' if is_edge else None)}"
        )

    def for_each_pair(self, buffer: int, offset: Size, strides: Shape) -> tuple[str, str | None]:
        """In an operand that is (batch, head, query, key)."""
        pointer = self.address(
            buffer, offset, strides, "batch", f"q_head{self.q}", f"q_token{self.q}", f"k_token{self.k}"
        )
        if strides[1] == strides[2] == 0 and strides[3] != 0:
            return pointer, f"k_valid{self.k}"
        return f"tl.broadcast_to({pointer}, {list(self.tile[:2])})", f"q_valid{self.q} & k_valid{self.k}"

    # ---- arithmetic

    def pairs(self, of_queries: str, of_keys: str) -> str:
        own, other = (of_queries, of_keys) if self.own == "q" else (of_keys, of_queries)
        return multiply(own, f"tl.trans({other})", self.dtype)

    def accumulate(self, total: str, weights: str, vectors: str) -> None:
        self.code.line(f"{total} = {multiply(f'{weights}.to({TYPES[self.dtype]})', vectors, self.dtype, total)}")

    def write_scores(self, is_edge: bool) -> None:
        code, cap = self.code, self.body.softcap
        if cap:
            code.line(f"squashed = libdevice.tanh({self.pairs('query', 'key')} * (scale / {cap!r}))")
            code.line(f"scores = squashed * {cap * self.unit!r}")
        else:
            code.line(f"scores = {self.pairs('query', 'key')} * (scale * {self.unit!r})")
        if mask := self.named.get("mask"):
            added = syntax.load(*self.for_each_pair(mask.buffer, mask.offset, mask.strides))
            code.line(
                "scores += "
                + (
                    f"tl.where({added} != 0, 0.0, {_NOTHING})"
                    if mask.dtype == torch.bool
                    else f"{added}.to(tl.float32)"
                )
            )
        if is_edge:
            code.line(f"scores = tl.where({self.tokens.seen(self.q, self.k)}, scores, {_NOTHING})")

    def exp(self, difference: str) -> str:
        return f"tl.exp2({difference})" if self.unit != 1 else f"tl.exp2(({difference}) * {_LOG2_E!r})"

    def zeros(self, dim: Size) -> str:
        return full(0, torch.float32, (self.tile.rows, _padded(dim)))

    # ---- the kernels

    def forward(self) -> Body:
        code, rows = self.code, (self.tile.rows,)
        self.load("query")
        code.line(f"largest = {full(-math.inf, torch.float32, rows)}", f"total = {full(0, torch.float32, rows)}")
        code.line(f"mixed = {self.zeros(self.value_dim)}")
        for is_edge in self.tokens.write_loops():
            self.load("key", is_edge)
            self.write_scores(is_edge)
            code.line(
                "larger = greater(largest, tl.reduce(scores, 1, greater))",
                f"base = tl.where(larger == {_NOTHING}, 0.0, larger)",
                f"weights = {self.exp(f'scores - base{DOWN}')}",
                f"decay = {self.exp('largest - base')}",
                "total = total * decay + tl.reduce(weights, 1, add)",
                f"mixed *= decay{DOWN}",
                "largest = larger",
            )
            self.load("value", is_edge)
            self.accumulate("mixed", "weights", "value")
        self.store("output", f"tl.where(total{DOWN} == 0, 0.0, mixed * (1.0 / total){DOWN})", "q", self.value_dim)
        if (buffer := self.results.get("log_sum_exp")) is not None:
            pointer = self.for_each_query(buffer) + self.of_this_part(1)
            code.line(syntax.store(pointer, f"largest / {self.unit!r} + tl.log(total)", "q_stored"))
        return self.done()

    def write_gradient_of_scores(self, is_edge: bool) -> None:
        """Leaves the weights, and in `to_products` the gradient of the products before the scale."""
        code = self.code
        self.write_scores(is_edge)
        code.line(f"base = tl.where(log_sum_exp == {_NOTHING}, 0.0, log_sum_exp * {self.unit!r})")
        code.line(f"weights = {self.exp(f'scores - base{self.q}')}")
        code.line(f"to_scores = weights * ({self.pairs('grad_output', 'value')} - delta{self.q})")
        code.line("to_products = to_scores" + " * (1.0 - squashed * squashed)" * bool(self.body.softcap))

    def to_queries(self) -> Body:
        code, (batch, heads, _, queries, keys) = self.code, self.shapes
        for role in ("query", "output", "grad_output"):
            self.load(role)
        self.load_statistic("log_sum_exp")
        code.line("delta = tl.reduce(output.to(tl.float32) * grad_output.to(tl.float32), 1, add)")
        if "grad_log_sum_exp" in self.named:
            self.load_statistic("grad_log_sum_exp")
            code.line("delta -= grad_log_sum_exp")
        code.line(
            syntax.store(self.for_each_query(self.results["delta"]), "delta", "q_stored"),
            f"total = {self.zeros(self.dim)}",
        )

        to_mask, strides = self.results.get("grad_scores"), dense_strides((batch, heads, queries, keys))
        if to_mask is not None:  # for the blocks that are skipped
            with code.block(f"for first in range(0, {int32(code, keys)}, {self.tile.columns})"):
                code.line(
                    f"k_token = first + tl.arange(0, {self.tile.columns})", f"k_valid = k_token < {int32(code, keys)}"
                )
                pointer, mask = self.for_each_pair(to_mask, 0, strides)
                code.line(syntax.store(pointer, "0.0", mask))
            code.line("tl.debug_barrier()")
        for is_edge in self.tokens.write_loops():
            self.load("key", is_edge)
            self.load("value", is_edge)
            self.write_gradient_of_scores(is_edge)
            if to_mask is not None:
                pointer, mask = self.for_each_pair(to_mask, 0, strides)
                code.line(syntax.store(pointer, "to_scores", mask))
            self.accumulate("total", "to_products", "key")
        self.store("grad_query", "total * scale", "q", self.dim)
        return self.done()

    def to_keys(self) -> Body:
        self.load("key")
        self.load("value")
        self.code.line(f"to_key = {self.zeros(self.dim)}", f"to_value = {self.zeros(self.value_dim)}")
        for is_edge in self.tokens.write_loops():
            self.load("query", is_edge)
            self.load("grad_output", is_edge)
            self.load_statistic("log_sum_exp", is_edge)
            self.load_statistic("delta", is_edge)
            self.write_gradient_of_scores(is_edge)
            self.accumulate("to_value", "weights", "grad_output")
            self.accumulate("to_key", "to_products", "query")
        self.store("grad_key", f"tl.where(k_valid{DOWN}, to_key * scale, 0.0)", "k", self.dim)
        self.store("grad_value", f"tl.where(k_valid{DOWN}, to_value, 0.0)", "k", self.value_dim)
        return self.done()


def _merge(code: Code, body: AttentionMerge) -> Body:
    """Joins the results over the parts of the keys. A program has one head of one query."""
    named, results, shapes = dict(body.operands), dict(body.results), Shapes.of(body)
    rows, dim = shapes.batch * shapes.queries * shapes.heads, named["value"].shape[3]
    code.line(
        f"row = {code.index('tl.program_id(0)')}",
        f"part = tl.arange(0, {MOST_PARTS})",
        f"lanes = tl.arange(0, {_padded(dim)})",
        f"is_part = part < {code.size(body.parts)}",
        f"places = part * {code.size(rows)} + row",
        f"sums = tl.load(p{named['log_sum_exps'].buffer} + places, is_part, other={_NOTHING})",
        f"pointers = p{named['outputs'].buffer} + places{DOWN} * {dim} + lanes{ACROSS}",
        f"outputs = tl.load(pointers, is_part{DOWN} & (lanes{ACROSS} < {dim}), other=0)",
        "largest = tl.reduce(sums, 0, greater)",
        f"weights = tl.exp(sums - tl.where(largest == {_NOTHING}, 0.0, largest))",
        "total = tl.reduce(weights, 0, add)",
        f"mixed = tl.reduce(outputs * weights{DOWN}, 0, add) / tl.where(total == 0, 1.0, total)",
        f"tl.store(p{results['output']} + row * {dim} + lanes, mixed, lanes < {dim})",
    )
    if "log_sum_exp" in results:
        code.line(f"tl.store(p{results['log_sum_exp']} + row, largest + tl.log(total))")
    return Body(code, rows, Tile(1, 1, 2 if _padded(dim) <= 128 else 4))
