"""A program's C, as it is shown and as it is compiled."""

from __future__ import annotations

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

HEADERS = "".join(
    f'#include "{name}.h"\n'
    for name in ("fourier", "kernels", "pages", "plain_matmul", "program", "quantized", "scalar", "sort", "vector_math")
)
_CHARACTERS_WORTH_A_PROCESS = 6000


class Function(NamedTuple):
    name: str
    comment: str
    """The user's line."""
    text: str


def signature(name: str) -> str:
    return f"void {name}(lw_thread *thread, const lw_call *call)"


@dataclass(frozen=True)
class CSource:
    functions: tuple[Function, ...]
    tables: str
    support: tuple[Path, ...]

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(one.comment + one.text for one in self.functions)

    @property
    def text(self) -> str:
        return "\n".join((HEADERS, *self.kernels, self.tables))

    def units(self, most: int) -> list[str]:
        """The same program, in parts that can be compiled at once."""
        batches = in_batches(self.anonymous_kernels, most)
        return [*("\n".join((HEADERS, *batch.values())) for batch in batches), self.anonymous_tables]

    @functools.cached_property
    def anonymous_kernels(self) -> dict[str, str]:
        """Each kernel with no comment, and named by a hash of its text, so that it is the same in every program.

        It is a weak symbol, since a program may link two batches that both have it.
        """
        return {
            self._hashed[one.name]: _renamed(one, self._hashed[one.name]).replace(
                f"void {self._hashed[one.name]}(", f"__attribute__((weak)) void {self._hashed[one.name]}("
            )
            for one in self.functions
        }

    @functools.cached_property
    def anonymous_tables(self) -> str:
        prototypes = "".join(f"{signature(name)};\n" for name in self.anonymous_kernels)
        tables = re.sub(r"(?<=\{)\w+", lambda name: self._hashed.get(name[0], name[0]), self.tables)
        return f'#include "program.h"\n#include "scalar.h"\n{prototypes}{tables}'

    @functools.cached_property
    def _hashed(self) -> dict[str, str]:
        return {
            one.name: "kernel_" + hashlib.sha256(_renamed(one, "").encode()).hexdigest()[:32] for one in self.functions
        }


def _renamed(function: Function, name: str) -> str:
    return re.sub(rf"\b{function.name}(?=(_tile\d*)?\b)", name, function.text)


def in_batches(kernels: dict[str, str], most: int) -> list[dict[str, str]]:
    """Of about the same length."""
    count = min(most, len(kernels), 1 + sum(map(len, kernels.values())) // _CHARACTERS_WORTH_A_PROCESS)
    batches: list[dict[str, str]] = [{} for _ in range(count)]
    for name in sorted(kernels, key=lambda name: -len(kernels[name])):
        min(batches, key=lambda batch: sum(map(len, batch.values())))[name] = kernels[name]
    return batches
