"""An entry: everything about one trace except its program, as data.

It is a straight line of steps, and value `n` is the result of step `n`. For `def f(x): return {"y": x * scale}`:

     guards   0  target                       recipe  12  graph     8
              1  args                                 13  item      12 [0]
              2  kwargs                               14  literal      ["y"]
              3  settings     [grad mode, ...]        15  dict      14 13
              4  length    1  [1]
              8  item      1  [0]             result  15
              9  tensor    8  [float32, ...]
              ...

Guards only read. If one fails or raises, the entry does not apply and nothing has happened. The recipe then calls the
graph, replays the function's side effects and builds its result.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from lampwork.capture.fingerprints import is_lasting
from lampwork.capture.literals import Literal

FORMAT = 1


class Step(NamedTuple):
    operation: str
    inputs: tuple[int, ...] = ()
    """The earlier steps whose values it takes."""
    literals: tuple[Literal, ...] = ()
    """Further operands, which follow the inputs."""
    line: str = ""
    """For a check, the `file:line` that relies on it."""


@dataclass(frozen=True)
class Entry:
    guards: tuple[Step, ...]
    recipe: tuple[Step, ...]
    result: int

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.guards + self.recipe

    @property
    def portable(self) -> bool:
        """False if it depends on an object that has no name outside this process."""
        return all(is_lasting(step.literals[0]) for step in self.guards if step.operation == "is")

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "guards": self.guards, "recipe": self.recipe, "result": self.result}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Entry:
        if data.get("format") != FORMAT:
            raise ValueError(f"this entry has format {data.get('format')!r}, and only {FORMAT} can be read")
        guards, recipe = (tuple(Step(*_frozen(step)) for step in data[part]) for part in ("guards", "recipe"))
        return cls(guards, recipe, data["result"])


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
