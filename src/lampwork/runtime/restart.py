"""What happens when a graph fails: it is undone, and eager has the last word.

Eager raises the same error with the user's handlers and side effects in place, or gets past what only a program
refuses, such as an integer beyond 64 bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lampwork.runtime.executable import NeedsTracing, Run
from lampwork.runtime.gpu import faults
from lampwork.runtime.overlap import OverlappingOperands, overlaps
from lampwork.runtime.wrappers import Wrapper
from lampwork.support.errors import UNEQUAL_KEYS_AND_VALUES, FakeKernelError, LampworkError
from lampwork.support.pytorch import aten


class GraphFailed(Exception):
    """A graph has raised `error`, and the call can be made again as if it had not run."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(eq=False)
class Undoing:
    """A write to what the graph has not read needs no undoing, since the next attempt makes the same write."""

    run: Run
    is_possible: bool
    overwritten: tuple[int, ...]
    """The arguments that it writes to after reading them."""
    draws: bool
    written: tuple[int, ...]
    only_after_checks: bool = False
    """Whether it keeps no copy of what it writes after its last check, so that a lack of memory cannot be undone."""

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        copies = (
            [(x := arguments[n], x.grad_fn, x.detach().clone()) for n in self.overwritten] if self.overwritten else ()
        )
        random_state = torch.default_generator.get_state() if self.draws else None
        try:
            return self.run(*arguments)
        except Exception as error:
            if isinstance(error, OverlappingOperands) and isinstance(self.run, Wrapper):  # nothing has run yet
                raise GraphFailed(error) from None
            if (
                not self.is_possible
                or _is_final(error)
                or (self.only_after_checks and _is_lack_of_memory(error))
                or any(x.grad_fn is not history for x, history, _ in copies)
                or self._writes_aliases(arguments)
            ):
                raise
            for tensor, _, copy in copies:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(copy)
            if random_state is not None:
                torch.default_generator.set_state(random_state)
            raise GraphFailed(error) from None

    def _writes_aliases(self, arguments: Sequence[Any]) -> bool:
        """Whether a write that was not undone may have changed another argument."""
        plain = [
            n for n, x in enumerate(arguments) if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
        ]
        return overlaps(arguments, plain, set(self.written).difference(self.overwritten))


def _is_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _is_final(error: Exception) -> bool:
    is_ours = isinstance(error, NeedsTracing | aten.NoMemory | LampworkError) and not isinstance(error, FakeKernelError)
    is_ours = is_ours or faults.is_late(error)  # on a GPU, eager would answer a bad index by ending the CUDA context
    return is_ours or aten.ends_recomputation(error) or error.args == (UNEQUAL_KEYS_AND_VALUES,)


def falling_back(run: Run, in_torch: Run) -> Run:
    """Runs a failed graph again in torch. Under Dynamo's dispatch, the whole call cannot be made again."""

    def run_or_fall_back(*arguments: Any) -> Sequence[Any]:
        with contextlib.suppress(GraphFailed, NeedsTracing):
            return run(*arguments)
        return in_torch(*arguments)

    return run_or_fall_back
