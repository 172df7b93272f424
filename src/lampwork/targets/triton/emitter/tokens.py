"""Which tokens a program of attention has, and which it must visit.

A program has a tile of queries and steps through keys, or the reverse. Each side is some variables of the kernel, whose
names begin with `q` or `k`: the vectors `_token` and `_valid`, and for queries `_head`. The heads that share a key's
head are neighbouring rows, so that they read each key once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Protocol, TypeAlias

from lampwork.ir import kernel
from lampwork.ir.attention import UNLIMITED, Neighborhood
from lampwork.ir.indexing import dense_strides
from lampwork.ir.sizes import Size, estimate, product
from lampwork.targets.triton.attention_launches import Shapes
from lampwork.targets.triton.emitter.syntax import Code, all_of
from lampwork.targets.triton.tiles import Tile, ceiling, expected

Side: TypeAlias = Literal["q", "k"]
_FARTHEST = 1 << 29


class Tokens(Protocol):
    def tiles(self) -> Size:
        """How many there are for each row of the batch and head of the keys."""

    def write_own(self) -> None:
        """From the variable `tile`. It also sets `_stored`, the tokens that have results."""

    def write_loops(self) -> Iterator[bool]:
        """Yields inside each loop over the other side: whether that may meet pairs that do not see each other."""

    def seen(self, q: str, k: str) -> str | None:
        """The mask of those that do. `q` and `k` turn each side's vectors the right way."""


def int32(code: Code, size: Size) -> str:
    return str(size) if isinstance(size, int) else code.let(f"{code.size(size)}.to(tl.int32)", "n")


class InLine:
    """Sequences, in which a query sees a range of keys."""

    def __init__(self, code: Code, body: kernel.Attention, own: Side, tile: Tile, parts: Size = 1) -> None:
        self.code, self.pattern, self.own, self.tile, self.parts = code, body.pattern, own, tile, parts
        self.named, self.shapes = dict(body.operands), Shapes.of(body)
        self.other: Side = "k" if own == "q" else "q"
        self.tokens = {"q": self.shapes.queries, "k": self.shapes.keys}
        self.rows_each: dict[Side, Size] = {"q": self.shapes.group, "k": 1}
        self.offsets = {"q": self.named.get("query_offsets"), "k": self.named.get("key_offsets")}
        self.sequences = None if self.offsets["q"] is None else self.offsets["q"].shape[0] - 1

    def tiles(self) -> Size:
        """Packed sequence s starts at the tile `its first row // height + s`, so no length need be known here."""
        rows = self.tokens[self.own] * self.rows_each[self.own]
        return ceiling(rows, self.tile.rows) if self.sequences is None else rows // self.tile.rows + self.sequences + 1

    def write_own(self) -> None:
        code, own = self.code, self.own
        if self.sequences is None:
            code.line("sequence = batch")
        else:
            self._find_sequence()
        self._write_extent("q")
        self._write_extent("k")
        code.line(f"first_row = tile * {self.tile.rows}")
        self._write_tokens(own, "first_row", self.tile.rows)
        code.line(
            f"{own}_stored = "
            + (f"{own}_valid" if self.sequences is not None else f"{own}_place < {self._tokens(own)}")
        )

    def _tokens(self, side: Side) -> str:
        return int32(self.code, self.tokens[side])

    def _offset(self, side: Side, number: str) -> str:
        offsets = self.offsets[side]
        assert offsets is not None and self.sequences is not None
        return f"offset_at(p{offsets.buffer}, {number}, {int32(self.code, self.sequences)}, {self._tokens(side)})"

    def _find_sequence(self) -> None:
        def first_tile(number: str) -> str:
            return f"({self._offset(self.own, number)} * {each} // {self.tile.rows} + {number})"

        assert self.sequences is not None
        code, each = self.code, int32(self.code, self.rows_each[self.own])
        first_tile("sequence")  # so that its sizes are defined before the loop
        code.line("sequence = tile * 0", f"beyond = sequence + {int32(code, self.sequences)} + 1")
        with code.block("while beyond - sequence > 1"):
            code.line("middle = (sequence + beyond) // 2", f"has_begun = {first_tile('middle')} <= tile")
            code.line(
                "sequence = tl.where(has_begun, middle, sequence)", "beyond = tl.where(has_begun, beyond, middle)"
            )
        code.line(f"tile -= {first_tile('sequence')}", f"is_real = sequence < {int32(code, self.sequences)}")

    def _write_extent(self, side: Side) -> None:
        """The tokens after the last packed sequence are one more, which sees nothing."""
        code, first, count = self.code, "0", self._tokens(side)
        if self.offsets[side]:
            first, count = (
                self._offset(side, "sequence"),
                f"tl.maximum({self._offset(side, 'sequence + 1')} - {side}_first, 0)",
            )
            count = count if side == self.own else f"tl.where(is_real, {count}, 0)"
        elif side == "k" and (lengths := self.named.get("key_lengths")):
            length = f"tl.load(p{lengths.buffer} + sequence{', is_real, other=0' * (self.sequences is not None)})"
            count = f"tl.minimum(tl.maximum({length}, 0), {count}).to(tl.int32)"
        code.line(f"{side}_first = {first}", f"{side}_count = {count}")

    def _write_tokens(self, side: Side, first_row: str, count: int) -> None:
        code, each = self.code, int32(self.code, self.rows_each[side])
        code.line(f"{side}_row = {first_row} + tl.arange(0, {count})", f"{side}_place = {side}_row // {each}")
        code.line(f"{side}_token = {side}_first + {side}_place", f"{side}_valid = {side}_place < {side}_count")
        code.line(*[f"q_head = key_head * {each} + q_row % {each}"] * (side == "q"))

    def _reach(self, size: Size) -> str | None:
        if isinstance(size, int):
            return None if size == UNLIMITED else str(min(size, _FARTHEST))
        text = self.code.size(size)
        return self.code.let(f"tl.where(({text} < 0) | ({text} > {_FARTHEST}), {_FARTHEST}, {text}).to(tl.int32)", "n")

    def write_loops(self) -> Iterator[bool]:
        code, own, other, width = self.code, self.own, self.other, self.tile.columns
        before, after = map(self._reach, self.pattern[:2] if own == "q" else self.pattern[1::-1])
        own_each, each = (int32(code, self.rows_each[side]) for side in (own, other))
        shift = f" + {other}_count - {own}_count" * self.pattern.from_end
        code.line(
            f"earliest = first_row // {own_each}{shift}",
            f"latest = tl.minimum((first_row + {self.tile.rows - 1}) // {own_each}, {own}_count - 1){shift}",
            f"reachable = tl.where(first_row < {own}_count * {own_each}, {other}_count, 0)",
        )

        def row(place: str) -> str:
            return f"tl.minimum(tl.maximum({place}, 0), reachable) * {each}"

        code.line(
            "start = " + (f"{row(f'earliest - {before}')} // {width}" if before else "reachable * 0"),
            f"stop = ({row(f'latest + {after} + 1' if after else 'reachable')} + {width - 1}) // {width}",
        )
        if self.parts != 1:
            parts = int32(code, self.parts)
            code.line(f"share = (tl.maximum(stop - start, 0) + {parts} - 1) // {parts}", "start += part * share")
            code.line("stop = tl.minimum(stop, start + share)")
        if expected(self.tokens[other] * self.rows_each[other]) <= 4 * width or self.tile.rows < 64:
            with code.block("for block in range(start, stop)"):
                self._write_tokens(other, f"block * {width}", width)
                yield True
            return

        # Every token of the tile sees all of the inner blocks, so those need no mask.
        inner_start = f"({row(f'latest - {before}')} + {width - 1}) // {width}" if before else "start"
        inner_stop = f"{row(f'earliest + {after} + 1' if after else 'reachable')} // {width}"
        code.line(f"inner_start = tl.minimum(tl.maximum({inner_start}, start), stop)")
        code.line(f"inner = tl.maximum(tl.minimum({inner_stop}, stop) - inner_start, 0)")
        with code.block("for block in range(inner_start, inner_start + inner)"):
            self._write_tokens(other, f"block * {width}", width)
            yield False
        with code.block("for edge in range(start, stop - inner)"):
            self._write_tokens(other, f"tl.where(edge < inner_start, edge, edge + inner) * {width}", width)
            yield True

    def seen(self, q: str, k: str) -> str | None:
        left, right = map(self._reach, self.pattern[:2])
        place = f"q_place{q}" + " + k_count - q_count" * self.pattern.from_end
        within = left and f"(k_place{k} >= {place} - {left})", right and f"(k_place{k} <= {place} + {right})"
        return all_of(f"{self.other}_valid{k if self.own == 'q' else q}", *within)


class OnGrid:
    """Neighbourhoods. A tile is a box of tokens in one phase of the dilation, and visits only the boxes around it."""

    def __init__(self, code: Code, body: kernel.Attention, own: Side, tile: Tile) -> None:
        self.code, self.grid, self.own, self.tile, self.group = (
            code,
            body.pattern.grid,
            own,
            tile,
            Shapes.of(body).group,
        )
        self.other: Side = "k" if own == "q" else "q"
        self.boxes = {own: self._box(tile.rows), self.other: self._box(tile.columns)}
        sides = zip(self.grid, self.boxes[own], strict=True)
        self.counts = [axis.dilation * ceiling(ceiling(axis.size, axis.dilation), side) for axis, side in sides]

    def _box(self, tokens: int) -> tuple[int, ...]:
        """As near a cube as the grid allows."""
        box = [1] * len(self.grid)
        while product(box) != tokens:
            room = [
                side * estimate(axis.dilation) < expected(axis.size) for axis, side in zip(self.grid, box, strict=True)
            ]
            box[max(range(len(box)), key=lambda n: (room[n], -box[n], n))] *= 2
        return tuple(box)

    def _numbers(self, axis: Neighborhood) -> list[str]:
        return [int32(self.code, size) for size in axis[:4]]

    def tiles(self) -> Size:
        return product(self.counts) * (self.group if self.own == "q" else 1)

    def write_own(self) -> None:
        code = self.code
        for n, axis in reversed(list(enumerate(self.grid))):
            (size, _, _, dilation), count, side = (
                self._numbers(axis),
                int32(code, self.counts[n]),
                self.boxes[self.own][n],
            )
            code.line(f"phase{n} = tile % {count} % {dilation}", f"first{n} = tile % {count} // {dilation} * {side}")
            code.line(f"length{n} = ({size} - phase{n} + {dilation} - 1) // {dilation}", f"tile = tile // {count}")
            code.line(f"last{n} = tl.minimum(first{n} + {side}, length{n}) - 1")
        self._write_tokens(self.own, "first", "tile")
        code.line(f"{self.own}_stored = {self.own}_valid")

    def _write_tokens(self, side: Side, firsts: str, member: str) -> None:
        code, box, terms = self.code, self.boxes[side], []
        strides = dense_strides(tuple(axis.size for axis in self.grid))
        for n, (axis, inner) in enumerate(zip(self.grid, dense_strides(box), strict=True)):
            code.line(f"{side}_at{n} = {firsts}{n} + tl.arange(0, {product(box)}) // {inner} % {box[n]}")
            terms.append(f"({side}_at{n} * {self._numbers(axis)[3]} + phase{n}) * {int32(code, strides[n])}")
        valid = all_of(*(f"({side}_at{n} < length{n})" for n in range(len(box))))
        code.line(f"{side}_token = {' + '.join(terms)}", f"{side}_valid = {valid}")
        code.line(*[f"q_head = key_head * {int32(code, self.group)} + {member} + q_token * 0"] * (side == "q"))

    def _window(self, n: int, query: str) -> tuple[str, str]:
        """The first key that a query sees along an axis, and the one after the last."""
        axis, (_, window, stride, _) = self.grid[n], self._numbers(self.grid[n])
        lead = f"{stride} - 1" if axis.causal else f"{stride} // 2"
        leader = f"tl.minimum({query} // {stride} * {stride} + {lead}, length{n} - 1)"
        if axis.causal:
            return self.code.let(f"tl.maximum({leader} - {window} + 1, 0)"), f"{query} + 1"
        first = self.code.let(f"tl.minimum(tl.maximum({leader} - {window} // 2, 0), length{n} - {window})")
        return first, f"{first} + {window}"

    def _watchers(self, n: int) -> tuple[str, str]:
        """A range that has every query which sees one of the tile's keys."""
        _, window, stride, _ = self._numbers(self.grid[n])
        if self.grid[n].causal:
            return f"first{n}", f"tl.minimum(last{n} + {window}, length{n})"
        reach = f"({window} // 2 + {stride} - 1)"
        low = f"tl.where(first{n} < {window}, 0, tl.maximum(first{n} - {reach}, 0))"
        return (
            low,
            f"tl.where(last{n} >= length{n} - {window}, length{n}, tl.minimum(last{n} + {reach} + 1, length{n}))",
        )

    def write_loops(self) -> Iterator[bool]:
        code, box, axes = self.code, self.boxes[self.other], range(len(self.grid))
        for n in axes:
            low, high = (
                (self._window(n, f"first{n}")[0], self._window(n, f"last{n}")[1])
                if self.own == "q"
                else self._watchers(n)
            )
            code.line(f"low{n} = {low}", f"steps{n} = (tl.maximum({high} - low{n}, 0) + {box[n] - 1}) // {box[n]}")
        members = int32(code, 1 if self.own == "q" else self.group)
        with code.block(f"for step in range(0, {members} * {' * '.join(f'steps{n}' for n in axes)})"):
            rest = "step"
            for n in reversed(axes):
                code.line(f"corner{n} = low{n} + {rest} % steps{n} * {box[n]}")
                rest = code.let(f"{rest} // steps{n}")
            self._write_tokens(self.other, "corner", rest)
            yield True

    def seen(self, q: str, k: str) -> str | None:
        windows = (self._window(n, f"q_at{n}{q}") for n in range(len(self.grid)))
        within = (f"(k_at{n}{k} >= {first}) & (k_at{n}{k} < {end})" for n, (first, end) in enumerate(windows))
        return all_of(f"{self.other}_valid{k if self.own == 'q' else q}", *within)
