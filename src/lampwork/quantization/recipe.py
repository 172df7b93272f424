"""What `calibration` and `keep_float` settle for a compiled or exported model, which keeps its float weights."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lampwork.quantization.names import kept_float, named_weights
from lampwork.runtime import constants
from lampwork.schedule.weight_formats import KEPT, SENSITIVE, Choice
from lampwork.support.calls import Arguments
from lampwork.support.config import Options


@dataclass(eq=False, repr=False)
class Recipe:
    choices: dict[str, Choice]
    """By the names of weights. A weight that has none is quantized by its shape."""
    packed: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """Keeps its entries in `constants.calibrated` alive."""
    model: weakref.ref[nn.Module] | None = None

    def __post_init__(self) -> None:
        for key, packed in self.packed.items():
            self.packed[key] = constants.calibrated.setdefault(key, packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.choices, self.packed)

    def names_of(self, tensors: Sequence[Any]) -> list[str | None] | None:
        """Their names in the model. It is None if none of them is the model's, as for a copy of that."""
        model = self.model() if self.model else None
        names = {id(weight): name for name, weight in named_weights(model)} if model is not None else {}
        return [names.get(id(one)) for one in tensors] if any(id(one) in names for one in tensors) else None

    def __repr__(self) -> str:
        """A stored graph is found by this."""
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        described = sorted((name, choice.tag) for name, choice in self.choices.items())
        return hashlib.sha256(repr(described).encode()).hexdigest()


def with_recipe(
    options: Options,
    target: Callable[..., Any],
    calibration: Iterable[Arguments] | None,
    keep_float: str | Iterable[str],
) -> Options:
    if calibration is None and not keep_float:
        return options
    if options.quantize is None:
        raise ValueError('calibration and keep_float go with quantize="int8" or quantize="int4"')
    model = target if isinstance(target, nn.Module) else getattr(target, "__self__", None)
    if not isinstance(model, nn.Module):
        raise TypeError(
            "calibration and keep_float need a module or one of its methods; "
            "for a function, call lw.quantize on its modules"
        )
    kept = kept_float(model, keep_float)
    choices, packed = dict.fromkeys(kept, Choice(reason=KEPT)), {}
    if calibration is not None and options.enabled:
        from lampwork.quantization.calibration import calibrate  # these need more of torch than a warm start does
        from lampwork.quantization.statistics import observe

        names: dict[int, list[str]] = {}
        for name, weight in named_weights(model):
            if name not in kept:
                names.setdefault(id(weight), []).append(name)
        seen = [one for one in observe(target, model, calibration) if id(one.weight) in names]
        for one in calibrate(seen, options.quantize):
            weight, is_transposed = one.observed.weight, one.observed.filters.stride(0) == 1
            if one.layout is None:
                choices |= dict.fromkeys(names[id(weight)], Choice(reason=SENSITIVE, tag="sensitive"))
                continue
            digest = hashlib.sha256(f"{one.layout} {is_transposed}".encode())
            digest.update(b"" if one.scaling is None else one.scaling.numpy().tobytes())
            choice = Choice(one.layout, scaling=one.scaling, is_transposed=is_transposed, tag=digest.hexdigest()[:32])
            choices |= dict.fromkeys(names[id(weight)], choice)
            packed[choice.tag, constants.checksum(weight)] = one.pack()
    return dataclasses.replace(options, recipe=Recipe(choices, packed, weakref.ref(model)))
