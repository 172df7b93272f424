"""Chooses what the forward pass saves. The backward pass computes the rest again, just before it reads it.

    saved by eager:  h = linear(x);  a = gelu(h);  m = dropout's mask, as floats;  d = a * m
    saved here:      h, and m as bits

A tensor is computed again if a few elementwise calls give it from what is saved anyway, and from little else.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lampwork.frontend.autodiff.recording import Recording
from lampwork.ir.aten_calls import AtenCall, Ref, storages_in
from lampwork.ir.indexing import dense_order, dense_strides, span
from lampwork.ir.sizes import estimate, product
from lampwork.ir.training_operators import BITS, PACK_BITS, UNPACK_BITS
from lampwork.support.pytorch import aten

FEWEST_BYTES = 1 << 16
"""Saving a smaller tensor costs less than a kernel to compute it."""
_MOST_CALLS = 12
"""For one tensor, with those for the recomputed tensors that it needs. A residual stream would have no end."""
_MUCH_SMALLER = 4

_BERNOULLI, _CAST, _CLONE, _EMPTY, _EMPTY_LIKE, _MUL, _SUB, _ADD = map(
    aten.find,
    (
        *("bernoulli_.float", "_to_copy", "clone", "empty.memory_format", "empty_like"),
        *("mul.Tensor", "sub.Tensor", "add.Tensor"),
    ),
)
_BATCH_NORMS = tuple(map(aten.find, ("native_batch_norm", "_native_batch_norm_legit")))
_NORMS = ("native_layer_norm", "native_group_norm", "_native_batch_norm_legit_no_training")
_ALSO_CHEAP = {_CAST, _CLONE, *map(aten.find, ("copy_", *_NORMS))}


@dataclass
class _Recipe:
    calls: list[AtenCall]
    sources: set[int]
    """The storages that the calls read. Each is saved, or has a recipe too."""
    cost: int = 1


@dataclass
class _Slice:
    """Some calls of the forward pass, by number, and the storages that they start from."""

    numbers: set[int] = field(default_factory=set)
    sources: set[int] = field(default_factory=set)


class Recomputation:
    def __init__(
        self, recording: Recording, calls: Sequence[AtenCall], wanted: Collection[int], visible: Collection[int]
    ) -> None:
        """Eager saves what is `wanted`. The caller may write to what is `visible`, so that is saved as it is."""
        self._recording, self._wanted, self._visible = recording, wanted, visible
        self._forward = list(self._with_boolean_masks(calls))
        self._restated: set[int] = set()
        """The storages of steps that the forward pass does not take."""
        self._steps = [(step, place) for place, call in enumerate(self._forward) for step in self._steps_of(call)]
        self._writers: defaultdict[int, list[int]] = defaultdict(list)
        arguments = {ref.storage for ref in recording.expansion.inputs.values()}
        self._given = arguments | recording.recorder.constants.keys()
        for number, (call, _) in enumerate(self._steps):
            for storage in call.written | (storages_in(call.result) - call.read):
                self._writers[storage].append(number)
        self._recipes: dict[int, _Recipe] = {}
        self._kept, self._copies = set(wanted), dict[int, int]()
        self._additions: defaultdict[int, list[AtenCall]] = defaultdict(list)

    def choose(self, fixed: Collection[int]) -> list[AtenCall]:
        """Returns the forward pass. What is `fixed` stays saved, since the user has chosen it."""
        for storage in sorted(self._wanted, key=lambda one: (self._writers[one][-1:], one)):
            if self._can_replace(storage) and storage not in fixed:
                self._try_recomputing(storage)
        for storage in sorted(self._kept):
            if self._can_replace(storage) and self._writers[storage]:
                self._try_packing(storage)
        return [one for place, call in enumerate(self._forward) for one in (call, *self._additions[place])]

    def saved_for(self, read: Iterable[int]) -> set[int]:
        recipes = {storage: self._recipes.get(storage) for storage in read}
        return set().union(*(self.saved_for(one.sources) if one else {storage} for storage, one in recipes.items()))

    def is_large(self, storage: int) -> bool:
        return self._bytes(storage) >= FEWEST_BYTES

    def complete(self, calls: Sequence[AtenCall], results: Any) -> list[AtenCall]:
        """Puts each recipe before the first of these calls that needs it."""
        completed: list[AtenCall] = []
        waiting = dict(self._recipes)

        def provide(storages: set[int]) -> None:
            for storage in sorted(storages):
                if recipe := waiting.pop(storage, None):
                    provide(recipe.sources)
                    completed.extend(recipe.calls)

        for call in calls:
            provide(call.read)
            completed.append(call)
        provide(storages_in(results))
        return completed

    # ---- the forward pass, in calls that can be repeated

    def _with_boolean_masks(self, calls: Sequence[AtenCall]) -> Iterator[AtenCall]:
        """Dropout draws its mask as floats. Booleans take the same draws."""
        drawn = {
            call.result
            for call, following in itertools.pairwise(calls)
            if (call.operator, following.operator) == (_EMPTY_LIKE, _BERNOULLI) and call.result == following.result
            if call.result.dtype != torch.bool and call.result.device.type == "cpu"
        }
        masks: dict[Ref, Ref] = {}
        for call in calls:
            if call.operator is _EMPTY_LIKE and call.result in drawn:
                masks[call.result] = mask = self._new(call.result, torch.bool)
                yield AtenCall(_EMPTY, (list(mask.shape),), {"dtype": torch.bool}, mask, call.origin)
            elif call.operator is _BERNOULLI and call.result in masks:
                mask = masks.pop(call.result)
                yield call._replace(arguments=(mask, *call.arguments[1:]), result=mask)
                yield AtenCall(_CAST, (mask,), {"dtype": call.result.dtype}, call.result, call.origin)
            else:
                yield call

    def _steps_of(self, call: AtenCall) -> list[AtenCall]:
        """A batch norm must not update its statistics twice, so its result is restated in terms of the batch's."""
        if call.operator not in _BATCH_NORMS:
            return [call]
        x, weight, bias, _, _, is_training, *_ = call.arguments
        result, centre, scale = call.result
        if not is_training or scale.dtype.itemsize < torch.float32.itemsize:
            return [call]
        steps = [call._replace(result=(centre, scale))]

        def apply(operator: aten.Operator, first: Ref, second: Ref | None) -> Ref:
            if second is None:
                return first
            if len(first.shape) > 1:
                ones = (1,) * (len(x.shape) - 2)
                second = dataclasses.replace(second, shape=second.shape + ones, strides=second.strides + ones)
            new = self._new(result if len(first.shape) > 1 else scale, scale.dtype)
            self._restated.add(new.storage)
            steps.append(AtenCall(operator, (first, second), {}, new, call.origin))
            return new

        normalised = apply(_ADD, apply(_MUL, apply(_SUB, x, centre), apply(_MUL, scale, weight)), bias)
        return [*steps, AtenCall(_CAST, (normalised,), {"dtype": result.dtype}, result, call.origin)]

    def _is_cheap(self, number: int) -> bool:
        operator = (call := self._steps[number][0]).operator
        if operator in _BATCH_NORMS:
            return not call.arguments[5]
        if not isinstance(operator, aten.Operator) or not self._recording.rules.has_lowering(operator):
            return False
        is_pointwise = torch.Tag.pointwise in operator.tags and not aten.is_random(operator)
        return is_pointwise or operator in _ALSO_CHEAP or _dequantizes(call)

    # ---- the choice

    def _can_replace(self, storage: int) -> bool:
        return storage not in self._visible and storage not in self._given and self.is_large(storage)

    def _try_recomputing(self, target: int) -> None:
        if not self._extend(found := _Slice(), target, len(self._steps), target):
            return
        calls = [self._steps[number][0] for number in sorted(found.numbers)]
        cost = len(calls) + sum(self._recipes[one].cost for one in found.sources & self._recipes.keys())
        # Eager lets the caller change what it has not saved. A quantized weight is as good as saved, as its floats are.
        # A norm's weights are copied even so, since a write through `data` would pass unnoticed.
        exempt = {one for one in found.sources if one in self._wanted and not self._is_much_smaller(one, target)}
        exempt.update(self._recording.recorder.constants)
        exempt.update(*(call.read for call in calls if _dequantizes(call)))
        copied = {one for one in found.sources - exempt if one in self._visible or one in self._given}
        added = (found.sources - self._kept - self._given - self._recipes.keys()) | (copied - self._copies.keys())
        if cost > _MOST_CALLS or sum(map(self._bytes, added)) * 2 > self._bytes(target):
            return
        if not all(_is_dense(self._recording.whole(one)) for one in copied):
            return

        names = {source: self._copy_of(source) for source in sorted(copied)}
        for storage in sorted(storages_in([call.result for call in calls]) - {target}):
            names[storage] = self._recording.new_like(self._recording.whole(storage)).storage

        def rename(leaf: Any) -> Any:
            return leaf.on(names[leaf.storage]) if isinstance(leaf, Ref) and leaf.storage in names else leaf

        sources = {names[one] if one in copied else one for one in found.sources}
        self._recipes[target] = _Recipe([call.with_leaves(rename, call.origin, None) for call in calls], sources, cost)
        self._kept |= sources - self._recipes.keys()
        self._kept.remove(target)

    def _extend(self, found: _Slice, storage: int, before: int, target: int) -> bool:
        """Adds what gives a storage the contents that it had before some step. Returns whether that can be done."""
        writers = [number for number in self._writers[storage] if number < before]
        is_cheap = storage not in self._given and all(map(self._is_cheap, writers))
        if storage != target and storage not in self._restated and writers == self._writers[storage]:
            is_at_hand = storage in self._wanted or storage in self._kept
            if is_at_hand or not is_cheap or self._is_much_smaller(storage, target):
                found.sources.add(storage)
                return True
        if not is_cheap:
            return False
        new = [number for number in writers if number not in found.numbers]
        found.numbers.update(new)
        return len(found.numbers) <= _MOST_CALLS and all(
            self._extend(found, read, number, target) for number in new for read in self._steps[number][0].read
        )

    def _try_packing(self, storage: int) -> None:
        mask = self._recording.whole(storage)
        if mask.dtype == torch.bool and _is_dense(mask):
            flat = dataclasses.replace(mask, shape=(product(mask.shape),), strides=(1,))
            bits = self._new(dataclasses.replace(flat, shape=((flat.shape[0] + BITS - 1) // BITS,)), torch.uint8)
            last_write = self._steps[self._writers[storage][-1]]
            self._additions[last_write[1]].append(AtenCall(PACK_BITS, (flat,), {}, bits, last_write[0].origin))
            self._recipes[storage] = _Recipe([AtenCall(UNPACK_BITS, (bits,), {}, flat)], {bits.storage})

    def _copy_of(self, storage: int) -> int:
        if storage not in self._copies:
            original = self._recording.whole(storage)
            copy = self._recording.new_like(original)
            self._additions[len(self._forward) - 1].append(AtenCall(_CLONE, (original,), {}, copy))
            self._copies[storage] = copy.storage
        return self._copies[storage]

    def _new(self, like: Ref, dtype: torch.dtype) -> Ref:
        strides = like.strides if _is_dense(like) else dense_strides(like.shape)
        return self._recording.new_like(Ref(0, dtype, like.shape, strides, 0, device=like.device))

    def _is_much_smaller(self, storage: int, other: int) -> bool:
        return self._bytes(storage) * _MUCH_SMALLER <= self._bytes(other)

    def _bytes(self, storage: int) -> int:
        ref = self._recording.whole(storage)
        return estimate(span(ref.shape, ref.strides)) * ref.dtype.itemsize


def _is_dense(ref: Ref) -> bool:
    return ref.offset == 0 and dense_order(ref.shape, ref.strides) is not None


def _dequantizes(call: AtenCall) -> bool:
    return isinstance(call.operator, aten.Operator) and call.operator.name() == "lampwork::dequantize"
