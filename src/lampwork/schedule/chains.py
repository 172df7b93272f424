"""Joins products whose results are too large for the cache, so that they can run a band of rows at a time.

a = expand(x); b = depthwise(a); c = project(b)   ->   one launch, in which a and b never leave the cache
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from lampwork.ir import kernel
from lampwork.ir.kernel import Launch, Loops, ScheduleItem, Strided
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import Shape, axes_of, estimate, product

_Link = kernel.Matmul | kernel.Convolution
_MOST_LINKS = 4
_MOST_PLANES = 4
"""Of a convolution that is neither pointwise nor depthwise. With more, it is arithmetic that takes the time."""


@dataclass
class _Chain:
    launches: list[Launch]
    links: list[_Link]

    @property
    def result(self) -> Value:
        return self.launches[-1].written[0]

    def may_follow(self, step: ScheduleItem) -> bool:
        """Whether it can be put off until after a later step."""
        if not isinstance(step, Launch) or step.check:
            return False
        return not any({*one.written} & {*step.buffers} or {*step.written} & {*one.buffers} for one in self.launches)

    def as_launch(self) -> Launch:
        if len(self.launches) == 1:
            return self.launches[0]
        buffers = tuple(dict.fromkeys(buffer for one in self.launches for buffer in one.buffers))
        links = tuple(
            _renumbered(link, [*map(buffers.index, one.buffers)])
            for link, one in zip(self.links, self.launches, strict=True)
        )
        written = tuple(one.written[0] for one in reversed(self.launches))
        work = sum(one.work for one in self.launches)
        return Launch(kernel.Chain(links), buffers, written, work, self.launches[0].origin)


def chain_products(
    steps: Sequence[ScheduleItem], buffers_of: Callable[[ScheduleItem], Sequence[Value]], cache_bytes: int
) -> list[ScheduleItem]:
    users = Counter(buffer for step in steps for buffer in set(buffers_of(step)))
    done: list[ScheduleItem] = []
    chain: _Chain | None = None
    for step in steps:
        link = _as_link(step.kernel) if isinstance(step, Launch) else None
        if chain and link and isinstance(step, Launch) and _can_join(chain, step, link, cache_bytes):
            chain.launches.append(step)
            chain.links.append(link)
        elif chain and not link and chain.may_follow(step):  # such as what a batch norm works out from its weights
            done.append(step)
            continue
        else:
            done += [chain.as_launch()] if chain else []
            chain = _Chain([step], [link]) if link and isinstance(step, Launch) else None
            done += [] if chain else [step]
        if chain and not (users[chain.result] == 2 and _can_go_on(chain, cache_bytes)):
            done.append(chain.as_launch())
            chain = None
    return done + ([chain.as_launch()] if chain else [])


def _as_link(body: kernel.Kernel) -> _Link | None:
    if isinstance(body, kernel.Matmul):
        return body if body.left.shape[:2] == (1, 1) and body.left.dtype == torch.float32 else None
    if not (isinstance(body, kernel.Convolution) and body.channels_last and body.image.dtype == torch.float32):
        return None
    image, weight = body.image, body.weight
    if (image.shape[2], weight.shape[2], body.out_size[0], body.padding[0]) != (1, 1, 1, 0):
        return None
    if weight.shape[1] == 1 or estimate(image.shape[1]) <= _MOST_PLANES:
        return body
    is_pointwise = weight.shape[2:] == body.stride == (1, 1, 1) and body.padding == (0, 0, 0)
    if not (is_pointwise and body.groups == 1 and body.out_size == image.shape[2:] and _rows_and_columns(body)):
        return None
    left = replace(image, shape=(1, 1, *_rows_and_columns(body)), strides=(0, 0, image.shape[1], 1))
    right = replace(weight, shape=(1, 1, *weight.shape[1::-1]), strides=(0, 0, *weight.strides[1::-1]))
    return kernel.Matmul(left, right, body.epilogue)


def _factors(link: _Link) -> tuple[Strided, Strided]:
    return (link.left, link.right) if isinstance(link, kernel.Matmul) else (link.image, link.weight)


def _rows_and_columns(link: _Link) -> Shape:
    """Of its input, if that is a dense matrix with a row for each token or pixel."""
    source, order = _factors(link)[0], (3, 2) if isinstance(link, kernel.Matmul) else (1, 4, 3, 2, 0)
    sizes = [source.shape[dimension] for dimension in order]
    for place, dimension in enumerate(order):
        if sizes[place] != 1 and source.strides[dimension] != product(sizes[:place]):
            return ()
    return product(sizes[1:]), sizes[0]


def _can_go_on(chain: _Chain, cache_bytes: int) -> bool:
    """Whether the result is large, and its rows could be stored at other rows of its buffer just as well."""
    epilogue, result = chain.links[-1].epilogue, chain.result
    if len(chain.links) == _MOST_LINKS or result.pinned is not None or estimate(result.bytes) <= cache_bytes:
        return False
    if isinstance(last := chain.links[-1], kernel.Matmul) and estimate(last.right.shape[3] - last.right.shape[2]) < 0:
        return False  # a narrowed result is the cheapest place to end
    _, row, column = epilogue.axes
    by_row = [term for term in epilogue.terms if isinstance(term, kernel.Indexed) and row in axes_of(term.at)]
    if epilogue.rounding or len(by_row) != 1 or not isinstance(store := by_row[0], kernel.Store):
        return False
    return store.dtype == torch.float32 and not store.combine and store.at == row.expr * column.extent + column.expr


def _can_join(chain: _Chain, launch: Launch, link: _Link, cache_bytes: int) -> bool:
    (source, weight), (_, rows, columns) = _factors(link), chain.links[-1].epilogue.axes
    others = [term.buffer for term in link.epilogue.terms if isinstance(term, kernel.Load | kernel.Store)]
    if launch.buffers[source.buffer] is not chain.result or source.buffer in (weight.buffer, *others):
        return False
    if source.offset != 0 or _rows_and_columns(link) != (rows.extent, columns.extent) or len(launch.written) > 1:
        return False
    if any(launch.written[0] in one.buffers for one in chain.launches):  # a later band may read what this overwrites
        return False
    sizes = [one.out_size for one in chain.links if isinstance(one, kernel.Convolution)]
    if sizes and isinstance(link, kernel.Convolution) and sizes[-1] != source.shape[2:]:  # reshaped on the way
        return False
    weights = (_factors(one)[1] for one in (*chain.links, link))
    return sum(estimate(product(one.shape)) for one in weights) * torch.float32.itemsize <= cache_bytes


def _renumbered(link: _Link, numbers: Sequence[int]) -> _Link:
    def in_loops(loops: Loops) -> Loops:
        terms = tuple(
            replace(term, buffer=numbers[term.buffer])
            if isinstance(term, kernel.Load | kernel.Store) and term.buffer != kernel.STAGING
            else term
            for term in loops.terms
        )
        if rounding := loops.rounding:
            scaling = None if rounding.scaling is None else numbers[rounding.scaling]
            rounding = replace(rounding, rounded=numbers[rounding.rounded], scaling=scaling)
        return replace(loops, terms=terms, rounding=rounding)

    source, weight = (replace(factor, buffer=numbers[factor.buffer]) for factor in _factors(link))
    if isinstance(link, kernel.Matmul):
        return kernel.Matmul(source, weight, in_loops(link.epilogue))
    return replace(link, image=source, weight=weight, epilogue=in_loops(link.epilogue))
