"""Entries for the frames of a call that breaks the graph. They are checked and stored as those of whole calls are."""

from __future__ import annotations

import hashlib
import linecache
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lampwork.dispatch.archive import Archive, Definition
from lampwork.dispatch.backends.eager import graph_to_json, run_from_json
from lampwork.dispatch.entries.entry import ALWAYS
from lampwork.dispatch.entries.fingerprints import fingerprint
from lampwork.dispatch.entries.guard_failures import nearest_failure
from lampwork.dispatch.entries.interpreter import MISS
from lampwork.dispatch.entries.linker import LinkedEntry, Mismatch, link
from lampwork.dispatch.entries.writing import write_guards_alone
from lampwork.frontend.dynamo.records import Call, Cause, StoredFrame
from lampwork.runtime.restart import falling_back
from lampwork.support.pytorch.literals import Inexpressible

if TYPE_CHECKING:
    from lampwork.dispatch.profiles.keeper import ProfileKeeper
    from lampwork.dispatch.recompiles import CompileLog
    from lampwork.frontend.dynamo.traces import Trace

OpenArchive = Callable[[Definition], Archive | None]


class FrameGuards:
    def __init__(self, linked: LinkedEntry) -> None:
        self.linked = linked

    def accepts(self, variables: dict[str, Any]) -> bool:
        return self.linked.interpreter.run(None, (), variables) is not MISS

    def failure(self, variables: dict[str, Any]) -> Cause | None:
        return nearest_failure([self.linked], Call(None, (), variables), ())


class FrameEntries:
    def __init__(self, owner: Definition, open_archive: OpenArchive, log: CompileLog, profile: ProfileKeeper) -> None:
        self._owner, self._open, self._log, self._profile = owner, open_archive, log, profile
        self._why_missed: Cause | None = None

    def guards(self, traced: Trace) -> FrameGuards:
        try:
            return FrameGuards(link(write_guards_alone(traced), traced.call, traced.scope, lambda: None))
        except Mismatch as obstacle:
            raise Inexpressible(str(obstacle)) from None

    def load(self, code: types.CodeType, variables: dict[str, Any], scope: dict[str, Any]) -> StoredFrame | None:
        archive = self._archive(code)
        if not (loaded := archive and archive.load(Call(None, (), variables), scope, (), _breaks_are_unchanged)):
            self._why_missed = archive.why_missed if archive else None
            return None
        notes, run = loaded.notes, None
        self._profile.record_loaded(notes["sizes"], code)
        if loaded.executable:
            self._log.adopt(loaded.executable)
            run = falling_back(loaded.executable.run, run_from_json(notes["graph"]))
        return StoredFrame(FrameGuards(loaded.linked), notes["code"], run, _causes(notes))

    def store(self, code: types.CodeType, guards: Any, bytecode: Callable[[], Any], breaks: Sequence[Cause]) -> None:
        """With no guards and no bytecode, it says that the frame runs in Python."""
        if not (archive := self._archive(code)):
            return
        executable, graph = (self._log.compiled, self._log.frame_graph) if guards else (None, None)
        if executable and self._why_missed and self._why_missed not in self._log.cache_misses:
            self._log.cache_misses.append(self._why_missed)
        obstacle: str | None
        try:
            notes = {"code": bytecode(), "graph": executable and graph and graph_to_json(graph)}
            notes |= {"sizes": self._profile.for_archive(), "breaks": _describe(breaks)}
            obstacle = archive.store(guards.linked.entry if guards else ALWAYS, executable, notes)
        except Inexpressible as error:
            obstacle = str(error)
        if obstacle:
            line = f"{code.co_filename}:{code.co_firstlineno}"
            self._log.cache_misses.append(Cause(f"a piece of {code.co_name} was not stored, because {obstacle}", line))

    def _archive(self, code: types.CodeType) -> Archive | None:
        """The place is in the name, since stored bytecode keeps its line numbers for tracebacks."""
        place = code.co_filename, [*code.co_lines()]
        digest = hashlib.sha256(repr((place, fingerprint(code))).encode()).hexdigest()[:16]
        return self._open(Definition(self._owner.module, f"{self._owner.name}, {code.co_name} {digest}", code))


class KnownBreak:
    """Says that calls of some form break the graph, so that a later process does not trace them whole to find out."""

    def __init__(self, owner: Definition, open_archive: OpenArchive, call: Call) -> None:
        given = (*enumerate(call.args), *call.kwargs.items())
        form = [(key, value if type(value) in (bool, str) else type(value).__qualname__) for key, value in given]
        digest = hashlib.sha256(repr(form).encode()).hexdigest()[:16]
        self._archive, self._call = open_archive(owner._replace(name=f"{owner.name}, break {digest}")), call

    def load(self) -> Cause | None:
        loaded = self._archive and self._archive.load(self._call, {}, (), _breaks_are_unchanged)
        return _causes(loaded.notes)[0] if loaded else None

    def store(self, cause: Cause) -> None:
        if self._archive and cause.line:
            self._archive.store(ALWAYS, None, {"breaks": _describe([cause])})


def _describe(breaks: Sequence[Cause]) -> list[tuple[str, str, str]]:
    return [(one.reason, one.line, _digest_of_file(one.line)) for one in breaks]


def _causes(notes: dict[str, Any]) -> list[Cause]:
    return [Cause(reason, line) for reason, line, _ in notes["breaks"]]


def _breaks_are_unchanged(notes: dict[str, Any]) -> bool:
    """No guard covers the code that broke the graph. A piece is still right once that is mended, but slower."""
    return all(_digest_of_file(line) == digest for _, line, digest in notes["breaks"])


def _digest_of_file(line: str) -> str:
    return hashlib.sha256(repr(linecache.getlines(line.rpartition(":")[0])).encode()).hexdigest()[:16]
