"""A shape profile: for each function, the sizes and numbers that it has seen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from lampwork.frontend.dynamo.size_records import Sizes, combined
from lampwork.frontend.dynamo.source_names import is_internal


@dataclass(frozen=True)
class FunctionProfile:
    """A function, or what is left of one after a graph break."""

    name: str
    file: str
    """Where it was first seen. It is known by its file's content, wherever that lies."""
    line: int
    content_hash: str
    records: Mapping[str, Sizes] = field(default_factory=dict, repr=False)
    """`sources`, and those that the user's code has no name for."""

    @property
    def key(self) -> tuple[str, int, str]:
        return self.content_hash, self.line, self.name

    @property
    def sources(self) -> dict[str, Sizes]:
        def is_inside_a_tensor(name: str) -> bool:  # as the offsets of a nested tensor are
            outer = self.records.get(name.rpartition("._")[0])
            return outer is not None and outer.is_tensor

        named = [name for name in self.records if not (is_internal(name) or is_inside_a_tensor(name))]
        return {name: self.records[name] for name in sorted(named, key=lambda name: name.startswith("self."))}

    def __str__(self) -> str:
        heading = f"{self.file}:{self.line}: {self.name} (content hash {self.content_hash})"
        return "\n".join([heading, *(f"  {name}: {sizes}" for name, sizes in self.sources.items())])


@dataclass(frozen=True)
class Profile:
    records: Mapping[tuple[str, int, str], FunctionProfile] = field(default_factory=dict)
    """The record of each function, by its key."""

    @property
    def functions(self) -> list[FunctionProfile]:
        return [function for function in self.records.values() if function.sources]

    def dynamic_sources(self) -> str:
        """Every source with a dynamic size or value, for the option of this name."""
        names = (name for function in self.functions for name, sizes in function.sources.items() if sizes.is_dynamic)
        return ",".join(dict.fromkeys(names))

    def updated(self, functions: Iterable[FunctionProfile], *, replacing: bool = False) -> Profile:
        records = dict(self.records)
        for function in functions:
            held = records.get(function.key, function)
            records[function.key] = replace(held, records=combined(held.records, function.records, replacing=replacing))
        return Profile(records)

    def __str__(self) -> str:
        for_a_shell = re.sub(r'["$`\\]', r"\\\g<0>", self.dynamic_sources())
        functions = "\n".join(map(str, self.functions)) or "No sizes have been recorded."
        return f'{functions}\nLAMPWORK_DYNAMIC_SOURCES="{for_a_shell}"'
