"""The graphs of one function that outlive a process. Loading one needs no Dynamo and no C compiler.

An item is four lines of JSON, which are read only as far as needed, and then its blobs end to end:

    what it was compiled with and for, and the sizes of the blobs
    the entry
    the executable
    notes: the sizes that its trace saw, and for a frame its bytecode
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import os
import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch

from lampwork.dispatch.entries.entry import Entry
from lampwork.dispatch.entries.fingerprints import fingerprint
from lampwork.dispatch.entries.guard_failures import mismatch_cause
from lampwork.dispatch.entries.linker import LinkedEntry, Mismatch, link
from lampwork.frontend.dynamo.records import Call, Cause
from lampwork.runtime import serialization
from lampwork.runtime.executable import Executable
from lampwork.runtime.library import Library
from lampwork.store import make_key, open_bucket
from lampwork.support.config import Options
from lampwork.support.errors import LampworkError
from lampwork.support.pytorch import aten
from lampwork.support.version import PACKAGE, VERSION
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.targets.inductor.backend import Artifact, Reordering

FORMAT = 1

serialization.RECORDS.update(Artifact=Artifact, Reordering=Reordering)

_OPTIONS = (
    *("backend", "strict", "freeze", "quantize", "recipe", "dynamic_sources", "dynamic_parameters"),
    *("split_ops", "replay", "replay_sizes", "compile_sizes"),
)
"""The options that can change what is compiled."""


@dataclass(frozen=True)
class Loaded:
    linked: LinkedEntry
    executable: Executable | None
    notes: Any


class Definition(NamedTuple):
    """What is compiled, in terms that hold no module and do not depend on where its file lies."""

    module: str
    name: str
    """For a method, this is the name of its object's class."""
    code: CodeType | None

    @classmethod
    def of(cls, function: Any) -> Definition:
        while isinstance(function, functools.partial):
            function = function.func
        owner = function
        if inspect.ismethod(function):
            owner = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
        elif not hasattr(function, "__qualname__"):
            owner, function = type(function), type(function).__call__
        code = getattr(inspect.unwrap(function), "__code__", None)
        return cls(str(getattr(owner, "__module__", "")), owner.__qualname__, code)


class Archive:
    """Loads and stores the graphs of one function. It lives for one cache miss."""

    def __init__(self, definition: Definition, arguments: dict[str, Any], options: Options) -> None:
        """`arguments` are those of `compile` that are no options."""
        module, name, code = definition
        self._bucket = open_bucket(options, make_key("entries", module, name, options.cache_tag))
        self._conditions = {
            "the format": FORMAT,
            "Lampwork": _own_version(),
            "torch": f"{torch.__version__}",
            "Python": f"{sys.implementation.name} {platform.python_version()}",
            "the CPU target": f"{platform.machine()} {choose_instruction_set(options.cpu_target).name}",
            **{f"the option {name}": repr(getattr(options, name)) for name in _OPTIONS},
            **{name: repr(value) for name, value in arguments.items()},
            f"the code of {name}": fingerprint(code),
        }
        self._tried: set[int] = set()
        self._nearest: tuple[float, Cause] = -1, Cause("nothing was stored for it")

    @property
    def why_missed(self) -> Cause:
        return self._nearest[1]

    def locked(self) -> contextlib.AbstractContextManager[Any]:
        """Of the processes that miss at once, one traces and the others load what it stores."""
        return self._bucket.locked()

    def load(
        self,
        call: Call,
        scope: dict[str, Any],
        parameters: Sequence[str],
        is_current: Callable[[Any], bool] = lambda notes: True,
    ) -> Loaded | None:
        for item in self._bucket.items():
            if (mark := hash(item.content)) in self._tried:
                continue
            self._tried.add(mark)
            try:
                loaded = self._open(item.content, call, scope, parameters, is_current)
            except (serialization.Unencodable, LampworkError, ImportError, OSError) as obstacle:
                loaded = self._reject(1, Cause(str(obstacle)))
            except (ValueError, LookupError, TypeError, AttributeError):
                loaded = self._reject(0, Cause("what was stored is in another format"))
            if loaded:
                self._bucket.used(item)
                return loaded
        return None

    def _open(
        self,
        content: bytes,
        call: Call,
        scope: dict[str, Any],
        parameters: Sequence[str],
        is_current: Callable[[Any], bool],
    ) -> Loaded | None:
        head, _, rest = content.partition(b"\n")
        header = json.loads(head)
        if changes := [name for name, value in self._conditions.items() if header["conditions"].get(name) != value]:
            name, old, new = changes[0], header["conditions"].get(changes[0]), self._conditions[changes[0]]
            change = f"{name} changed" + ("" if name.startswith("the code") else f" from {old} to {new}")
            return self._reject(0.5 / len(changes), Cause(change))
        entry_text, executable_text, notes_text, rest = rest.split(b"\n", 3)
        if not is_current(notes := json.loads(notes_text)):
            return self._reject(0.5, Cause("the code that broke its graph changed"))
        ends = list(itertools.accumulate(header["blobs"], initial=0))
        blobs = [rest[start:end] for start, end in itertools.pairwise(ends)]

        @functools.cache
        def executable() -> Executable | None:
            def library(number: int) -> Library:
                return Library.from_bytes(blobs[number], aten.parallel_entry())

            return serialization.decode(json.loads(executable_text), library, blobs)

        entry = Entry.from_json(json.loads(entry_text))
        try:
            linked = link(entry, call, scope, lambda: found.run if (found := executable()) else None)
        except Mismatch as mismatch:
            progress = mismatch.number / len(entry.guards)
            return self._reject(0.6 + 0.4 * progress, mismatch_cause(entry, mismatch, call, parameters))
        return Loaded(linked, executable(), notes)

    def _reject(self, nearness: float, cause: Cause) -> Loaded | None:
        if nearness > self._nearest[0]:
            self._nearest = nearness, cause
        return None

    def store(self, entry: Entry, executable: Executable | None, notes: Any) -> str | None:
        """Returns why it could not, if so."""
        if entry.tie:
            return entry.tie
        blobs: list[bytes] = []

        def add_blob(blob: bytes) -> int:
            blobs.append(blob)
            return len(blobs) - 1

        try:
            encoded = serialization.encode(
                executable, lambda one: add_blob(one.library.content) if one.library else None, add_blob
            )
        except serialization.Unencodable as obstacle:
            return str(obstacle)
        header = {"conditions": self._conditions, "blobs": list(map(len, blobs))}
        lines = (json.dumps(part, separators=(",", ":")).encode() for part in (header, entry.to_json(), encoded, notes))
        self._bucket.put(b"\n".join((*lines, b"".join(blobs))))
        return None


@functools.cache
def _own_version() -> str:
    """Lampwork's version with a hash of its source, since a checkout changes while its version stays the same."""
    digest = hashlib.sha256()
    files = (f"{folder}/{name}" for folder, _, names in os.walk(PACKAGE) for name in names)
    for path in sorted(path for path in files if path.endswith((".py", ".c", ".h"))):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123, since pathlib would take twice as long
            digest.update(file.read())
    return f"{VERSION} ({digest.hexdigest()[:8]})"
