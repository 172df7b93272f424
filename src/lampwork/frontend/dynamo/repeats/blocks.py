"""Steps in where Dynamo calls a module: replays a sibling's trace if one holds, and otherwise keeps this one."""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch._dynamo import exc, variables

from lampwork.frontend.dynamo.fixes.hooks import Replays, around, frames, state_of
from lampwork.frontend.dynamo.fixes.sources import is_guardable
from lampwork.frontend.dynamo.records import is_fixed
from lampwork.frontend.dynamo.repeats.arguments import Arguments
from lampwork.frontend.dynamo.repeats.journal import Journal
from lampwork.frontend.dynamo.repeats.replay import Replay
from lampwork.frontend.dynamo.repeats.siblings import Unlike
from lampwork.frontend.dynamo.repeats.template import Template
from lampwork.frontend.dynamo.repeats.tensors import settings

_MOST_TEMPLATES = 4
"""For one class and kind of arguments. Layers may alternate, but if all differ then each would try all before it."""

_log = logging.getLogger("lampwork.tracing")


@contextlib.contextmanager
def replaying_repeated_blocks() -> Iterator[None]:
    blocks = _Blocks()
    with blocks.journal.listening(), around(variables.UnspecializedNNModuleVariable, "call_function", blocks.call):
        yield


class _Templates(defaultdict[Hashable, deque[Template]]):
    def __init__(self) -> None:
        super().__init__(lambda: deque(maxlen=_MOST_TEMPLATES))


class _Blocks:
    def __init__(self) -> None:
        self.journal, self.is_off = Journal(), False
        self._irregular: set[type] = set()
        """The classes for which a replay went wrong half way. This outlasts the restart that it causes."""

    def call(self, original: Callable[..., Any], block: Any, tx: Any, args: Any, keywords: Any) -> Any:
        output, journal, kind = tx.output, self.journal, type(block.value)
        if self.is_off or kind in self._irregular or not is_guardable(block.source) or not _is_in_plain_code(tx):
            return original(block, tx, args, keywords)

        # An operator is blamed on the innermost line that is not torch's own.
        caller = next((one for one in frames(tx) if not is_fixed(one.f_code)), tx)
        line = (caller.f_code, caller.lineno) if kind.__module__.startswith("torch.") else None

        def describe() -> tuple[Any, Arguments]:
            arguments = Arguments([*args, *keywords.values()], output.side_effects.has_pending_mutation)
            return (kind, line, tuple(keywords), arguments.key, settings()), arguments

        templates, (key, arguments) = state_of(output, _Templates), describe()
        if replay := self._find(tx, templates[key], block, arguments):
            state_of(output, Replays).switch_off = self._switch_off
            try:
                return replay.run()
            except Unlike as reason:
                _log.debug("tracing again without replaying %s, because %s", kind.__name__, reason)
                self._irregular.add(kind)
                tx.speculation_log.clear()
                raise exc.RestartAnalysis from None

        (start, before), known = journal.mark(output), len(journal.receivers)
        journal.receivers += arguments.opaque
        try:
            result = original(block, tx, args, keywords)
        finally:
            del journal.receivers[known:]
        if not (changes := journal.mark(output)[1] - before):
            key, arguments = describe()  # again, since the trace has now read what it needs of them
            templates[key].appendleft(Template(journal, start, block.source, arguments, result))
        else:
            _log.debug("%s cannot be replayed, because it changes %s", block.source.name, changes)
        return result

    def _switch_off(self) -> None:
        self.is_off = True

    def _find(self, tx: Any, templates: deque[Template], block: Any, arguments: Arguments) -> Replay | None:
        for template in list(templates):
            try:
                template.prepare(tx.output)
            except Unlike as reason:
                _log.debug("%s cannot be replayed, because %s", template.root.name, reason)
                templates.remove(template)
                continue
            try:
                return Replay(tx, template, block.source, arguments)
            except Unlike as reason:
                _log.debug("%s is unlike %s, because %s", block.source.name, template.root.name, reason)
        return None


def _is_in_plain_code(tx: Any) -> bool:
    """Whether nothing but the arguments and torch's settings can bear on what a call does."""
    modes, output = tx.symbolic_torch_function_state, tx.output
    return output.current_tracer is output.root_tracer and not (modes.mode_stack or len(tx.exn_vt_stack))
