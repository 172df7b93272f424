"""Gives the functions of a package one set of weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lampwork.frontend.export.flattening import Flattened, identity_of
from lampwork.packaging.building import Planned
from lampwork.packaging.tracing import weight_name


def unify_names(flats: Mapping[str, Flattened]) -> None:
    """Afterwards a tensor has one stored name in all functions. A name that two tensors have gets its function's."""
    firsts: dict[Any, str] = {}
    owners: dict[str, Any] = {}
    for function, flat in flats.items():
        names, stored = {}, {}
        for name, first in flat.names.items():
            identity, new = identity_of(flat.weights[first], weight_name(first)), weight_name(name)
            while owners.setdefault(new, identity) != identity:
                new = f"{function}.{new}"
            names[new] = stored[first] = firsts.setdefault(identity, new)
        flat.names, flat.weights = names, {stored[name]: weight for name, weight in flat.weights.items()}


@dataclass
class SharedWeights:
    """What to store. A weight is stored once for each format that any function reads it in."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    quantized: dict[str, Any] = field(default_factory=dict)
    forms: dict[str, list[str]] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)

    def add(self, function: str, flat: Flattened, planned: Planned) -> list[str]:
        """Returns the stored name of each weight that the function takes."""
        taken = []
        for given, weight in flat.weights.items():
            name, is_read = weight_name(given), given not in planned.unread
            how = planned.quantized.described.get(name)
            if name in self.tensors and name not in self.unread:
                forms = (one for one in (name, *self.forms.get(name, ())) if self.quantized.get(one) == how)
                if (form := next(forms, None) if is_read else name) is not None:
                    taken.append(form)
                    continue
                self.forms.setdefault(name, []).append(name := f"{name} in {function}")
            self.tensors[name] = planned.quantized.packed.get(given, weight)
            self.quantized |= {name: how} if how else {}
            (self.unread.discard if is_read else self.unread.add)(name)
            taken.append(name)
        for name, constant in planned.constants.items():
            self.tensors[name := f"{name} of {function}" if name in self.tensors else name] = constant
            taken.append(name)
        return taken
