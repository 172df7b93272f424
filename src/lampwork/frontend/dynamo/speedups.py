"""Quicker stand-ins for the parts of Dynamo that are slow for no gain. They change no graph."""

from __future__ import annotations

import contextlib
import functools
import linecache
import traceback
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import graph_region_tracker, output_graph, variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes

from lampwork.frontend.dynamo.fixes.hooks import around, around_instructions, object_of
from lampwork.frontend.dynamo.repeats.tensors import expression
from lampwork.support.pytorch.differences import without_report_of_side_effects
from lampwork.support.pytorch.patches import patched
from lampwork.support.trees import leaves

_CALLS_BEFORE_CACHING = 8


@contextlib.contextmanager
def trimmed() -> Iterator[None]:
    """Call this under Dynamo's lock, so that no other trace sees it."""
    try:
        with (
            # For a log line, the original tokenizes each file that is traced.
            patched(InstructionTranslatorBase, get_line_of_code_header=_log_header),
            # The original matches a regular expression, for each frame of each node's stack.
            patched(InstructionTranslatorBase, is_co_filename_from_nn_modules=_is_in_torch_nn),
            # The original imports all of torch's backends. Under a transform we do not trace at all.
            patched(InstructionTranslator, _throw_if_in_functorch=lambda self: None),
            patched(output_graph, traceback=_traceback),
            # The originals import torch.export and Inductor, to list their files and to hash nodes.
            patched(output_graph, uninteresting_files=_TorchsFiles),
            patched(symbolic_shapes, uninteresting_files=_TorchsFiles),
            patched(graph_region_tracker, InputPickler=lambda: None),
            torch._dynamo.config.patch(use_graph_deduplication=False, track_nodes_for_deduplication=False),
            patched(SideEffects, _format_side_effect_message=lambda *_: ""),
            around_instructions(("BINARY_SUBSCR", "BINARY_OP"), _slice_for_a_loop),
            _caching_only_what_repeats(),
            without_report_of_side_effects(),
        ):
            yield
    finally:
        _format_frame.cache_clear()


def _caching_only_what_repeats() -> contextlib.AbstractContextManager[None]:
    """With symbolic sizes, to cache a fake operator's result costs more than to compute it. Most are needed twice."""
    seen: Counter[Any] = Counter()

    def key(original: Callable[..., Any], mode: Any, state: Any, operator: Any, args: Any, keywords: Any) -> Any:
        symbolic = [x for x in leaves(args) if isinstance(x, torch.Tensor) and x._has_symbolic_sizes_strides]
        if symbolic and not symbolic[0].is_nested:
            seen[call := (operator, *map(expression, symbolic[0].shape))] += 1
            if seen[call] <= _CALLS_BEFORE_CACHING:
                raise fake_tensor._BypassDispatchCache("it has not yet repeated")
        return original(mode, state, operator, args, keywords)

    return around(fake_tensor.FakeTensorMode, "_cache_key", key)


def _slice_for_a_loop(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    """A slice of a `ModuleList` is a new one, which takes as long to trace as a layer. A loop needs only its items."""
    if type(tx.stack[-1]) is variables.SliceVariable and type(object_of(tx.stack[-2])) is torch.nn.ModuleList:
        following = next(one for one in tx.instructions[tx.instruction_pointer :] if one.opname != "PRECALL")
        callee = [one for one in tx.stack[-4:-2] if type(one) is not variables.misc.NullVariable][-1:]
        is_argument = following.opname in ("CALL", "CALL_FUNCTION") and following.arg == 1
        if following.opname == "GET_ITER" or (is_argument and object_of(callee[0]) is enumerate):
            tx.call_function(variables.VariableTracker.build(tx, _items_of_slice), tx.popn(2), {})
            return
    original(tx, instruction)


def _items_of_slice(modules: Any, part: slice) -> list[Any]:
    return list(modules._modules.values())[part]


def _log_header(translator: InstructionTranslatorBase, lineno: int | None = None) -> str:
    return f"{translator.f_code.co_filename}:{lineno or translator.lineno} in {translator.f_code.co_name}"


def _is_in_torch_nn(translator: InstructionTranslatorBase) -> bool:
    return "torch/nn/modules" in translator.f_code.co_filename


class _TorchsFiles:
    """The files that are left out where a trace says which line did something."""

    _FOLDERS = ("<string>", *(str(Path(torch.__file__).parent / name) for name in ("_", "fx", "utils")))

    def __contains__(self, file: str) -> bool:
        return file.startswith(self._FOLDERS)


class _Stack(traceback.StackSummary):
    """Every node's whole stack is formatted, and most of its frames were in the last node's too."""

    @classmethod
    def from_list(cls, a_list: Any) -> _Stack:
        return cls(a_list)

    def format(self, **_: Any) -> list[str]:
        frames: Sequence[traceback.FrameSummary] = self
        return [_format_frame(frame.filename, frame.lineno or 0, frame.name) for frame in frames]


@functools.cache
def _format_frame(file: str, line: int, function: str) -> str:
    text = linecache.getline(file, line).strip()
    return f'  File "{file}", line {line}, in {function}\n' + (f"    {text}\n" if text else "")


_traceback = types.SimpleNamespace(**{**vars(traceback), "StackSummary": _Stack})
