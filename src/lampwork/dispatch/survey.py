"""Watches a compiled function's first calls, to learn what ran in torch and how much of the time was ours."""

from __future__ import annotations

import contextlib
import linecache
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from lampwork.dispatch.recompiles import CompileLog
from lampwork.frontend.dynamo.records import Cause, is_users_file
from lampwork.ir.sizes import evaluate
from lampwork.runtime.program import TimedRun, is_being_timed, stopwatch
from lampwork.support.pytorch import operator_log
from lampwork.support.pytorch.operator_log import Frame, OperatorCall
from lampwork.support.version import PACKAGE

_OPERATIONS_WORTH_A_WARNING = 20_000


def can_survey() -> bool:
    """The user's own measurements come first."""
    return operator_log.can_record() and not is_being_timed()


@contextlib.contextmanager
def timing(log: CompileLog) -> Iterator[list[TimedRun]]:
    compiling, start = sum(log.seconds.values()), time.perf_counter()
    with stopwatch() as runs:
        yield runs
    seconds = time.perf_counter() - start - (sum(log.seconds.values()) - compiling)
    log.share = min(sum(one.nanoseconds for run in runs for one in run.launches) / 1e9 / max(seconds, 1e-9), 1.0)


@contextlib.contextmanager
def listing_operators(log: CompileLog, target: Any) -> Iterator[None]:
    with operator_log.recording() as calls, timing(log) as runs:
        yield
    eager: defaultdict[Frame, list[OperatorCall]] = defaultdict(list)
    for call in calls:
        if frames := _eager_frames(call.stack):
            eager[frames[0]].append(call)
    for frame, some in eager.items():
        counts = Counter(call.name.removeprefix("aten::") for call in some)
        names = ", ".join(name if count == 1 else f"{name} ({count} calls)" for name, count in counts.most_common())
        code = linecache.getline(frame.file, frame.line).strip()
        subject = _name_of(_eager_frames(some[0].stack), getattr(target, "__self__", target))
        log.ran_eagerly(
            Cause(f"{subject} ran {names} eagerly" + f", in `{code}`" * bool(code), f"{frame.file}:{frame.line}")
        )
    theirs, ours = sum(call.operations for call in calls), sum(map(_operations, runs))
    if theirs > max(ours, _OPERATIONS_WORTH_A_WARNING):
        log.warn_of_torch(f"about {theirs / (theirs + ours):.0%} of the arithmetic")


def _eager_frames(stack: Sequence[Frame]) -> list[Frame]:
    """The frames between the compiled call and an operator, the user's first. None are if a graph of ours called it."""
    inside: list[Frame] = []
    for frame in stack:
        if frame.file.startswith(str(PACKAGE)):
            is_entry = frame.function in ("_enter", "run_eagerly")
            return sorted(inside, key=lambda one: not is_users_file(one.file)) if is_entry else []
        if frame.file.endswith("_tensor_str.py"):  # it is only being printed
            return []
        inside += [frame] * (not frame.file.endswith(("module.py", "eval_frame.py")) or is_users_file(frame.file))
    return []


def _name_of(frames: Sequence[Frame], model: Any) -> str:
    """The submodule whose `forward` a frame is, if only one has that code. Otherwise it is the function."""
    modules = list(model.named_modules()) if isinstance(model, nn.Module) else []
    for frame in frames[:1]:
        owners = [(name, module) for name, module in modules if _is_in(frame, type(module).forward)]
        if owners:
            name, module = owners[0]
            return f"{name} ({type(module).__name__})" if name and len(owners) == 1 else type(module).__name__
    return frames[0].function.removeprefix("torch_dynamo_resume_in_").partition("_at_")[0]


def _is_in(frame: Frame, function: Any) -> bool:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return (
        code is not None and code.co_filename == frame.file and any(line == frame.line for *_, line in code.co_lines())
    )


def _operations(run: TimedRun) -> int:
    values: Any = {symbol: run.slots[slot] for symbol, slot in run.workload.symbols}
    return sum(evaluate(run.workload.jobs[one.job].operations, values) * one.repeats for one in run.launches)
