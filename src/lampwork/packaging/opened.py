"""An open package: its code and its weights, which all of its sessions share."""

from __future__ import annotations

import difflib
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lampwork.packaging import container
from lampwork.packaging.arrays import Arrays
from lampwork.packaging.container import Container, FileWatch
from lampwork.packaging.invocation import InC, Weights
from lampwork.packaging.weights import copy_of, have_same_bytes, map_weights, quantized
from lampwork.runtime.library import Library
from lampwork.support import config
from lampwork.support.cores import usable_cores
from lampwork.support.errors import PackageError
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets


class Engine(Protocol):
    """Runs one function."""

    @property
    def library(self) -> Library | None:
        """The native program. That of the first function has the quantizer, if any weight is stored quantized."""

    def bind(self, weights: Weights) -> Any:
        """The weights as its calls take them."""

    def __call__(self, weights: Any, inputs: list[Any], library: Arrays, threads: int) -> Sequence[Any]: ...


class Contents(NamedTuple):
    manifest: dict[str, Any]
    members: Mapping[str, bytes]
    weights: memoryview
    watch: FileWatch | None = None
    """None if the weights are in no file."""


def open_package(path: str | os.PathLike[str], verify: bool) -> Opened:
    path, wanted_target = container.checked_path(path), config.in_force("cpu_target") or "auto"
    with Container.open(path) as package:
        package.require_this_architecture()
        members = package.verify()
        if verify:
            package.verify_weights(usable_cores())
        return Opened(
            Contents(package.manifest, members, package.map_weights(), package.watch(path)), wanted_target, path
        )


class Opened:
    def __init__(self, contents: Contents, wanted_target: str, path: Path | None = None) -> None:
        manifest = contents.manifest
        self.contents, self.path, self.target = contents, path, _choose_target(manifest["targets"], wanted_target)
        self.functions = container.functions_of(manifest)
        self.state: Sequence[str] = manifest.get("state") or ()
        self.has_sessions = manifest.get("state") is not None or not manifest["writes_weights"]
        self.engines = {name: self._engine(function) for name, function in self.functions.items()}
        self.weights = map_weights(manifest, contents.weights)
        """Replaced whole when any changes. For the state, these are what a session starts from."""
        self.blank = set(manifest.get("zeros", ()))
        self.lock = threading.Lock()
        """Held while weights are bound or replaced."""

    def _engine(self, function: dict[str, Any]) -> Engine:
        architecture, members, needs = self.contents.manifest["platform"][1], self.contents.members, function["torch"]
        numbers = (function.get("first_library", 0) + n for n in range(function["libraries"]))
        libraries = [members[container.library_name(architecture, self.target, number)] for number in numbers]
        if needs is None:
            return InC(function, libraries[0], self.state)
        _require_torch(needs)
        if "inductor" in needs:
            from lampwork.packaging.in_inductor import InInductor

            return InInductor(function, members)
        if "triton" in needs:
            from lampwork.packaging.in_triton import InTriton

            return InTriton(function, members)
        from lampwork.packaging.in_torch import InTorch

        return InTorch(function, libraries, members)

    def require_unchanged(self) -> None:
        if watch := self.contents.watch:
            watch.require_unchanged()

    def replacements(self, weights: Mapping[str, Any]) -> Weights:
        """Checked copies of new weights, in each form that they are stored in."""
        formats, forms = (self.contents.manifest.get(key, {}) for key in ("quantized", "forms"))
        named = ((name, self._stored_name(name)) for name in weights)
        pairs = [(name, stored) for name, first in named for stored in (first, *forms.get(first, ()))]
        replacements: Weights = {}
        for name, stored in sorted(pairs, key=lambda pair: pair[1] in formats):  # scalings first
            new, place = copy_of(name, weights[name]), self.weights[stored][0]
            if how := formats.get(stored):
                library = next(iter(self.engines.values())).library
                assert library is not None
                new = quantized(name, new, place, how, self.weights | replacements, library)
            if new[0][:2] != place[:2]:
                raise ValueError(
                    f"weight {name} must be {place.dtype.name} {place.shape}, not {new[0].dtype.name} {new[0].shape}"
                )
            if stored in replacements and not have_same_bytes(new, replacements[stored]):
                raise ValueError(f"weight {name} is tied to another that was given other values")
            replacements[stored] = new
        return replacements

    def _stored_name(self, name: str) -> str:
        names: dict[str, str] = self.contents.manifest["weight_names"]
        if name not in names:
            nearest = difflib.get_close_matches(str(name), names, n=1)
            raise ValueError(
                f"the package has no weight {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
            )
        return names[name]


def _choose_target(offered: Sequence[str], wanted: str) -> str:
    runnable = [target.name for target in runnable_instruction_sets() if wanted in ("auto", target.name)]
    if (target := next((name for name in runnable if name in offered), None)) is None:
        limit = "this CPU runs" if wanted == "auto" else f"cpu_target={wanted!r} leaves"
        raise PackageError(f"it has code for {', '.join(offered)}, and {limit} {', '.join(runnable) or 'nothing'}")
    return target


def _require_torch(needs: Mapping[str, Any]) -> None:
    try:
        __import__("torch")
    except ImportError:
        code = [f"code that Inductor built for torch {needs['version']}"] if "inductor" in needs else needs["operators"]
        code = ["its kernels on a GPU"] if "triton" in needs else code
        raise PackageError(f"it needs torch, which is not installed, to run {', '.join(code)}") from None
