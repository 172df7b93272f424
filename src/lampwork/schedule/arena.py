"""Shares memory between values that are never alive together.

The arena is a row of cells, each as large as the largest value that uses it. Unlike offsets packed for one set of
sizes, that is a good plan for every size that a call may bring.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from lampwork.ir.sizes import Size, Symbol, estimate, symbols_of

_SPARE_FACTOR = 16
"""A value does not tie up a cell this many times its size."""
_SMALL_BYTES = 8 << 20


@dataclass(eq=False)
class Cell:
    known: frozenset[Symbol]
    """The symbols that have values when its memory is taken."""
    sizes: list[Size] = field(default_factory=list)
    """The sizes in bytes of the values that use it."""
    estimate: int = 0


class Arena:
    def __init__(self, resting: int = 0) -> None:
        """Of the cells that were freed last, so many are `resting`: no small value takes them.

        Small kernels can run side by side on a GPU, but not if one writes to a cell that the other still reads.
        """
        self.idle: list[Cell] = []
        self._resting = resting

    def reuse(self, size: Size) -> Cell | None:
        """The idle cell that wastes least. Of equals, the one freed last, which the CPU's caches still hold."""
        wanted, symbols = estimate(size), symbols_of(size)

        def waste(cell: Cell) -> tuple[bool, int]:
            return cell.estimate < wanted, abs(cell.estimate - wanted)

        newest_first = self.idle[::-1][self._resting if wanted <= _SMALL_BYTES and not symbols else 0 :]
        usable = (c for c in newest_first if symbols <= c.known and c.estimate <= wanted * _SPARE_FACTOR)
        cell = min(usable, key=waste, default=None)
        if cell:
            self.idle.remove(cell)
        return cell

    def fill(self, cell: Cell, size: Size) -> None:
        if size not in cell.sizes:
            cell.sizes.append(size)
            cell.estimate = max(cell.estimate, estimate(size))

    def free(self, cell: Cell) -> None:
        self.idle.append(cell)
