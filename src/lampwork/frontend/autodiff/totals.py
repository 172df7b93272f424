"""Has a backward program add each large gradient of a leaf to a total, in the kernel that computes it.

    g = mm(a, b) + embedding_backward(c, ids)   ->   total += mm(a, b);  ...;  total[ids] += c

The host gives the total, as `runtime/accumulation.py` describes. So a leaf that has a gradient already never needs a
second, and an embedding's touches only the rows that were looked up.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import torch

from lampwork.frontend.autodiff.recording import Recording
from lampwork.ir.aten_calls import AtenCall, Control, Expansion, Ref, storages_in
from lampwork.ir.indexing import dense_order, dense_strides
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import estimate, product
from lampwork.ir.training_operators import ACCUMULATE, ACCUMULATE_ROWS
from lampwork.runtime.accumulation import CloseTotal, OpenTotal
from lampwork.support import trees
from lampwork.support.pytorch import aten

FEWEST_ELEMENTS = 1 << 16

_ADD, _EMBEDDING = map(aten.find, ("add.Tensor", "embedding_dense_backward"))
_SUMMED_AS_THEY_ARE = (torch.float32, torch.float64)


def add_to_totals(backward: Expansion, leaves: Mapping[int, Ref], recording: Recording) -> None:
    """`leaves` has the leaf that each of some outputs is the gradient of."""
    calls = backward.calls
    if any(isinstance(call.operator, Control) for call in calls):  # a last write might run many times, or never
        return
    last_writes = {
        storage: number
        for number, call in enumerate(calls)
        for storage in call.written | (storages_in(call.result) - call.read)
    }
    uses = trees.leaves([backward.outputs, [(call.arguments, call.keywords) for call in calls]])
    readers = Counter(use.storage for use in uses if isinstance(use, Ref))
    replaced: dict[int, list[AtenCall]] = {}
    following = defaultdict[int, list[AtenCall]](list)

    def sole_maker(value: Ref) -> AtenCall | None:
        """The call that gives it, if only one thing reads it. In half precision a sum must be rounded as eager's is."""
        call = calls[last_writes[value.storage]]
        is_sole = call.result == value and readers[value.storage] == 1 and not call.written
        return call if is_sole and value.dtype in _SUMMED_AS_THEY_ARE else None

    def terms_of(value: Ref) -> Iterator[Ref]:
        call = sole_maker(value)
        is_sum = call is not None and call.operator is _ADD and len(call.arguments) == 2 and not call.keywords
        if call is not None and is_sum and all(is_like(one, value) for one in call.arguments):
            replaced[last_writes[value.storage]] = []
            for term in call.arguments:
                yield from terms_of(term)
        else:
            yield value

    def is_like(term: object, value: Ref) -> bool:
        is_made_here = isinstance(term, Ref) and last_writes.get(term.storage, len(calls)) <= last_writes[value.storage]
        return is_made_here and isinstance(term, Ref) and (term.shape, term.dtype) == (value.shape, value.dtype)

    outputs = list(backward.outputs)
    for place, leaf in leaves.items():
        grad = outputs[place]
        if grad is None or grad.storage not in last_writes or grad.dtype not in (*TUNED, torch.float64):
            continue
        if estimate(product(grad.shape)) < FEWEST_ELEMENTS or grad.shape != leaf.shape:
            continue
        # Autograd keeps a gradient in its leaf's layout, and would copy one that had another.
        strides = dense_strides(leaf.shape) if dense_order(leaf.shape, leaf.strides) is None else leaf.strides
        outputs[place], layout = None, Ref(0, grad.dtype, grad.shape, strides, 0)
        for term in list(terms_of(grad)):
            number, maker = last_writes[term.storage], sole_maker(term)
            rows = maker.arguments if maker and maker.operator is _EMBEDDING and not maker.arguments[4] else None
            total = recording.new_like(layout)
            holds = recording.new_like(dataclasses.replace(layout, dtype=torch.bool, shape=(), strides=()))
            adding = (ACCUMULATE_ROWS, (total, *rows[:4])) if rows else (ACCUMULATE, (total, term, holds))
            following[number] += [
                AtenCall(OpenTotal(place, grad.dtype, bool(rows)), (grad.shape, strides), {}, (total, holds)),
                AtenCall(*adding, {}, None, calls[number].origin),
                AtenCall(CloseTotal(), (total,), {}, None),
            ]
            if rows:
                replaced[number] = []
    backward.outputs = tuple(outputs)
    backward.calls = [one for n, call in enumerate(calls) for one in (*replaced.get(n, [call]), *following[n])]
