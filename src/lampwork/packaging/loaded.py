"""`load`, and the model that it gives."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lampwork.packaging import arrays, container, trees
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
    @property
    def library(self) -> Library | None:
        """The native program, which has the quantizer if any weight is stored quantized."""

    def bind(self, weights: Weights) -> Any:
        """The weights as its calls take them."""

    def __call__(self, weights: Any, inputs: list[Any], library: Arrays, threads: int) -> Sequence[Any]: ...


def load(path: str | os.PathLike[str], threads: int | None = None, *, verify: bool = True) -> Package:
    """Opens what `export` wrote. A package holds native code, so it deserves the trust of a program.

    threads: by default as many as torch uses, or without torch, every core that this process may.
    verify: with False the weights are not checked, which spares reading them. Everything else still is.
    """
    path = container.checked_path(path)
    if not (threads is None or (type(threads) is int and 0 < threads < 2**15)):
        raise ValueError(f"threads must be a whole number, at least 1, not {threads!r}")
    wanted_target = config.in_force("cpu_target") or "auto"
    with Container.open(path) as package:
        package.require_this_architecture()
        members, manifest = package.verify(), package.manifest
        if verify:
            package.verify_weights(usable_cores())
        target = _choose_target(manifest["targets"], wanted_target)
        names = (container.library_name(manifest["platform"][1], target, n) for n in range(manifest["libraries"]))
        libraries, mapped = [members[name] for name in names], package.map_weights()
        engine: Engine
        if manifest["torch"] is None:
            engine = InC(manifest, libraries[0])
        else:
            engine = _engine_in_torch(manifest, libraries, members)
        return Package(path, manifest, target, engine, mapped, package.watch(path), threads)


def _choose_target(offered: Sequence[str], wanted: str) -> str:
    runnable = [target.name for target in runnable_instruction_sets() if wanted in ("auto", target.name)]
    if (target := next((name for name in runnable if name in offered), None)) is None:
        limit = "this CPU runs" if wanted == "auto" else f"cpu_target={wanted!r} leaves"
        raise PackageError(f"it has code for {', '.join(offered)}, and {limit} {', '.join(runnable) or 'nothing'}")
    return target


def _engine_in_torch(manifest: dict[str, Any], libraries: list[bytes], members: Mapping[str, bytes]) -> Engine:
    needs = manifest["torch"]
    try:
        __import__("torch")
    except ImportError:
        code = [f"code that Inductor built for torch {needs['version']}"] if "inductor" in needs else needs["operators"]
        code = ["its kernels on a GPU"] if "triton" in needs else code
        raise PackageError(f"it needs torch, which is not installed, to run {', '.join(code)}") from None
    if "inductor" in needs:
        from lampwork.packaging.in_inductor import InInductor

        return InInductor(manifest, members)
    if "triton" in needs:
        from lampwork.packaging.in_triton import InTriton

        return InTriton(manifest, members)
    from lampwork.packaging.in_torch import InTorch

    return InTorch(manifest, libraries, members)


class Package:
    """Callable like the model that was exported, with torch tensors or NumPy arrays. It gives what it is given."""

    def __init__(
        self,
        path: Path,
        manifest: dict[str, Any],
        target: str,
        engine: Engine,
        mapped: memoryview,
        watch: FileWatch,
        threads: int | None,
    ) -> None:
        self.path, self.target, self.threads = path, target, threads
        self._manifest, self._engine, self._watch = manifest, engine, watch
        self._quantized: dict[str, Any] = manifest.get("quantized", {})
        self._weights = map_weights(manifest, mapped)
        self._bound = engine.bind(self._weights)
        self._changing = threading.Lock()
        self._turn = self._changing if manifest["writes_weights"] else contextlib.nullcontext()
        self._cores = usable_cores()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.call_flat(trees.flatten_call(self._manifest, args, kwargs))
        return trees.rebuild(self._manifest["results"], outputs)

    @property
    def input_names(self) -> list[str]:
        return [port["name"] for port in self._manifest["inputs"]]

    @property
    def output_names(self) -> list[str]:
        return [port["name"] for port in self._manifest["outputs"]]

    @property
    def needs_torch(self) -> bool:
        return self._manifest["torch"] is not None

    def call_flat(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Takes a value for each of `input_names` and returns an array for each of `output_names`, as the C does."""
        inputs, torch = list(inputs), sys.modules.get("torch")
        if len(inputs) != len(self._manifest["inputs"]):
            raise ValueError(f"the model's inputs are {', '.join(self.input_names)}, and {len(inputs)} were given")
        has_arrays = any(hasattr(one, "__array_interface__") for one in inputs)
        is_torchs = torch and (not has_arrays or any(isinstance(one, torch.Tensor) for one in inputs))
        library = arrays.torch_arrays() if is_torchs else arrays.numpy_arrays()
        threads = self.threads or (torch.get_num_threads() if torch else self._cores)
        with self._turn:
            self._watch.require_unchanged()
            outputs = self._engine(self._bound, inputs, library, threads)
            self._watch.require_unchanged()
        return outputs

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces some weights by copies of these, by their names in the `state_dict`. A running call has the old."""
        if not isinstance(weights, Mapping):
            raise TypeError(f"load_weights takes a mapping from names to tensors, not a {type(weights).__name__}")
        replacements: Weights = {}
        for name in sorted(weights, key=lambda name: self._stored_name(name) in self._quantized):  # scalings first
            stored, new = self._stored_name(name), copy_of(name, weights[name])
            place = self._weights[stored][0]
            if how := self._quantized.get(stored):
                assert self._engine.library is not None
                new = quantized(name, new, place, how, self._weights | replacements, self._engine.library)
            if new[0][:2] != place[:2]:
                raise ValueError(
                    f"weight {name} must be {place.dtype.name} {place.shape}, not {new[0].dtype.name} {new[0].shape}"
                )
            if stored in replacements and not have_same_bytes(new, replacements[stored]):
                raise ValueError(f"weight {name} is tied to another that was given other values")
            replacements[stored] = new
        with self._changing:
            self._watch.require_unchanged()
            updated = self._weights | replacements
            self._bound, self._weights = self._engine.bind(updated), updated

    def _stored_name(self, name: str) -> str:
        names: dict[str, str] = self._manifest["weight_names"]
        if name not in names:
            nearest = difflib.get_close_matches(str(name), names, n=1)
            raise ValueError(
                f"the package has no weight {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
            )
        return names[name]

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r}, target={self.target!r})"
