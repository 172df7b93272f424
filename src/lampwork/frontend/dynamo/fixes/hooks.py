"""The few places at which we step into a trace, chosen because every supported version of Dynamo has them."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from torch._dynamo import source as sources
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._guards import Source

from lampwork.support.pytorch.patches import patched

Translator: Any = symbolic_convert.InstructionTranslatorBase
_TRANSLATORS: tuple[Any, ...] = (
    symbolic_convert.InstructionTranslator,
    symbolic_convert.InliningInstructionTranslator,
    symbolic_convert.InliningGeneratorInstructionTranslator,
)
_EXISTING = ValueMutationExisting, AttributeMutationExisting
_ATTRIBUTES = sources.AttrSource, sources.UnspecializedParamBufferSource
_State = TypeVar("_State")


def break_graph(reason: str) -> NoReturn:
    """`reason` is what `explain` shows, and what `fullgraph=True` raises."""
    raise Unsupported(reason)


def skip_frame(reason: str) -> NoReturn:
    """Runs the whole frame in Python. Use it where even the code before a break must not be traced."""
    refusal = Unsupported(reason)
    refusal.skip_frame = True
    raise refusal


def state_of(output: Any, kind: type[_State]) -> _State:
    """The one instance of a class that belongs to a trace. Dynamo has a new `output` each time that it starts over."""
    states = vars(output).setdefault("_lampwork", {})
    if kind not in states:
        states[kind] = kind()
    return states[kind]  # type: ignore[no-any-return]


class Replays:
    """The part of a trace's state that says whether any repeated block has been replayed."""

    switch_off: Callable[[], None] | None = None


def around(owner: Any, name: str, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Has `hook` called in place of a function or method, with the original as its first argument."""
    original = vars(owner).get(name)

    def hooked(*args: Any, **keywords: Any) -> Any:
        return hook(original, *args, **keywords)

    return patched(owner, **{name: hooked})


@contextlib.contextmanager
def intercepting(name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """As `around`, for a method of the translator. A hook that returns NotImplemented leaves the call to the next.

    These methods recurse once for each call that is traced, and so their hooks share one frame of Python's stack.
    """
    current = vars(Translator).get(name)
    original, hooks = getattr(current, "hooks", (current, ()))
    hooks = (*hooks, hook)

    def intercepted(*args: Any, **keywords: Any) -> Any:
        for one in hooks:
            if (result := one(original, *args, **keywords)) is not NotImplemented:
                return result
        return original(*args, **keywords)

    intercepted.hooks = original, hooks  # type: ignore[attr-defined]
    with patched(Translator, **{name: intercepted}):
        yield


@contextlib.contextmanager
def around_instructions(names: Iterable[str], hook: Callable[..., None]) -> Iterator[None]:
    """The same for the instructions that this Python has. `hook` also gets the translator and the instruction."""
    opcodes = {dis.opmap[name] for name in names if name in dis.opmap}
    with contextlib.ExitStack() as stack:
        for translator in _TRANSLATORS:
            table = [
                functools.partial(hook, handler) if opcode in opcodes else handler
                for opcode, handler in enumerate(translator.dispatch_table)
            ]
            stack.enter_context(patched(translator, dispatch_table=table))
        yield


def current_frame() -> Any:
    return symbolic_convert.InstructionTranslator.current_tx().output.current_tx


def frames(translator: Any) -> Iterator[Any]:
    """Yields the translators of a call stack, from the innermost."""
    while translator is not None:
        yield translator
        translator = getattr(translator, "parent", None)


def is_in_try(frame: Any) -> bool:
    """Whether a translator stands inside a `try` block."""
    if sys.version_info < (3, 11):
        return any(block.with_context is None for block in frame.block_stack)
    entry, seen = frame.current_instruction.exn_tab_entry, set()
    while entry is not None and id(entry.target) not in seen:
        seen.add(id(entry.target))
        handler = [one.opname for one in frame.instructions[frame.indexof[entry.target] :][:2]]
        if handler[0] == "PUSH_EXC_INFO" and handler[1] != "WITH_EXCEPT_START":
            return True
        entry = entry.target.exn_tab_entry
    return False


def changed_objects(output: Any) -> int:
    """How many objects from outside the call have changes that wait for the graph to end."""
    effects = output.side_effects
    tracked = (one for one in effects.id_to_variable.values() if isinstance(one.mutation_type, _EXISTING))
    return sum(map(effects.is_modified, tracked)) + len(effects.tensor_hooks)


def object_of(variable: Any) -> Any:
    """The function, class, module or other object that a variable stands for, or None. It adds no guard."""
    fields = vars(variable := variable.realize())
    held = (fields[name] for name in ("fn", "wrapper_obj", "fn_cls", "value") if name in fields)
    return next(held, getattr(type(variable), "_fn", None))


def value_at(output: Any, source: Any, known: dict[Source, Any] | None = None) -> Any:
    """The real object at a source. `known` keeps those on the way to it, for the next call."""
    known = {} if known is None else known
    if source not in known:
        if type(source) in _ATTRIBUTES:  # the commonest kinds, for which Dynamo would compile an expression
            known[source] = getattr(value_at(output, source.base, known), source.member)
        elif type(source) is sources.DictGetItemSource and type(source.index) is str:
            known[source] = value_at(output, source.base, known)[source.index]
        elif isinstance(source, sources.NNModuleSource):
            known[source] = value_at(output, source.base, known)
        else:
            known[source] = source.get_value(
                {"L": output.local_scope, "G": output.global_scope}, _get_closure_vars(), known
            )
    return known[source]
