"""From what the user typed to a model and a call of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from lampwork.cli import hub
from lampwork.cli.scripts import import_function
from lampwork.cli.terminal import BadInput, quiet, refusing
from lampwork.frontend.dynamo.records import Call
from lampwork.support.pytorch.pytrees import map_leaves
from lampwork.tools.diagnosis.checks import Arguments
from lampwork.tools.diagnosis.comparison import named_leaves, observe_with_buffers

_KINDS = "a Hugging Face id or folder, a .pt2 file, or file.py:function"


@dataclass(frozen=True)
class Model:
    stem: str
    """The start of the names of files that are written for this model."""
    build: Callable[[], Call]
    call: Call
    eager: dict[str, Any]
    """What the call does."""
    program: ExportedProgram | None = None
    varying: Mapping[str, tuple[int, ...]] | None = None
    """The dimensions of each keyword that a package should leave open."""

    def repeated(self, times: int) -> Arguments:
        """The call's arguments with a larger batch, which is taken to be the first dimension of the first tensor."""
        arguments = self.call.args, self.call.kwargs
        batches = [x.shape[0] for _, x in named_leaves(arguments) if isinstance(x, torch.Tensor) and x.ndim]

        def repeat(x: Any) -> Any:
            return torch.cat([x] * times) if isinstance(x, torch.Tensor) and x.ndim and len(x) == batches[0] else x

        repeated: Arguments = map_leaves(repeat, arguments)
        return repeated


def open_model(name: str, threads: int | None = None) -> Model:
    """It is run eagerly first, so that a fault of its own is not taken for one of the compiler's."""
    if threads:
        torch.set_num_threads(threads)
    file, _, function = name.rpartition(":")
    path, program, varying = Path(name), None, None
    if file.endswith(".py"):
        stem, build = function, _from_script(Path(file), function)
    elif path.suffix == ".py":
        raise BadInput(f"name the function in {name} that returns (model, args), as in {name}:build")
    elif path.suffix == ".pt2":
        program = _read_program(path)
        stem, build = path.stem, lambda: _call_of(_read_program(path))
    elif path.is_file():
        hint = "a package, for `lampwork run` and `lampwork inspect`" if path.suffix == ".lwp" else f"not {_KINDS}"
        raise BadInput(f"{name} is {hint}")
    else:
        stem, build, varying = path.absolute().name, hub.builder(name), hub.VARYING

    torch.manual_seed(0)
    call = _call_of(program) if program else build()
    with refusing(f"{name} fails on its example input before it is compiled"):
        return Model(stem, build, call, observe_with_buffers(call), program, varying)


def _read_program(path: Path) -> ExportedProgram:
    with path.open("rb") as file, quiet(), refusing(f"{path} is not a program that this torch.export can read"):
        program = torch.export.load(file)
    if program.example_inputs is None:
        raise BadInput(f"{path} was saved without example inputs")
    return program


def _call_of(program: ExportedProgram) -> Call:
    return Call(program.module(), *program.example_inputs)


def _from_script(path: Path, name: str) -> Callable[[], Call]:
    function = import_function(f"{path}:{name}")

    def build() -> Call:
        with refusing(f"{path}:{name} failed"):
            made = function()
        match made:
            case (model, torch.Tensor() as only) if callable(model):
                return Call(model, (only,), {})
            case (model, Mapping() as kwargs) if callable(model):
                return Call(model, (), dict(kwargs))
            case (model, [*args]) if callable(model):
                return Call(model, tuple(args), {})
            case (model, [*args], Mapping() as kwargs) if callable(model):
                return Call(model, tuple(args), dict(kwargs))
        raise BadInput(f"{path}:{name} must return (model, args) or (model, args, kwargs), and args is a tuple")

    return build
