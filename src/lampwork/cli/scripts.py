"""Importing a file of the user's."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lampwork.cli.terminal import BadInput, refusing


def import_script(path: Path) -> ModuleType:
    """Imports a script. It can import the files beside it, as when Python runs it."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    name = re.sub(r"\W", "_", path.stem)
    while name in sys.modules:
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path.absolute()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    with refusing(f"{path} cannot be imported"):
        loader.exec_module(module)
    return module


def import_function(name: str) -> Callable[[], Any]:
    """From `file.py:function`."""
    file, _, short = name.rpartition(":")
    if not file.endswith(".py"):
        raise BadInput(f"{name} must name a function, as in file.py:function")
    function: Callable[[], Any] | None = getattr(import_script(Path(file)), short, None)
    if not callable(function):
        raise BadInput(f"{file} has no function {short!r}")
    return function
