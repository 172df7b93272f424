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

from lampwork.dispatch.entries.fingerprints import is_lasting
from lampwork.frontend.dynamo.records import is_part_of_dynamo
from lampwork.support.pytorch.literals import Literal, from_json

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
        """Whether another process can tell that the entry applies, given the same Python, torch and Lampwork."""
        return self.tie is None

    @property
    def tie(self) -> str | None:
        """What keeps it from being portable."""
        for operation, _, literals, _ in self.steps:
            if operation == "process":
                return str(literals[1])
            if operation == "is" and not is_lasting(literals[0]):
                return f"it depends on one {literals[0].partition(' at 0x')[0]}"
            if operation == "module" and is_part_of_dynamo(literals[0]):
                return f"it uses {literals[0]}"
        return None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "guards": self.guards, "recipe": self.recipe, "result": self.result}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Entry:
        if data.get("format") != FORMAT:
            raise ValueError(f"this entry has format {data.get('format')!r}, and only {FORMAT} can be read")
        guards, recipe = (
            tuple([Step(name, tuple(inputs), *map(from_json, rest)) for name, inputs, *rest in data[part]])
            for part in ("guards", "recipe")
        )
        return cls(guards, recipe, data["result"])


ALWAYS = Entry((Step("target"), Step("args"), Step("kwargs")), (), 0)
"""It applies to every call."""
