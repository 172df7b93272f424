"""Traces recurrent layers, packed sequences and `istft` with no regard to a sequence's length."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch._dynamo import trace_rules, utils
from torch.nn.utils import rnn

from lampwork.frontend.aten import recurrent
from lampwork.frontend.aten.replacements import REPLACEMENTS
from lampwork.frontend.dynamo.fixes.hooks import around, break_graph
from lampwork.support.pytorch.differences import SKIPPED_SEQUENCE_FUNCTIONS
from lampwork.support.pytorch.patches import patched_entry

may_unroll = ContextVar("lampwork_may_unroll", default=False)
"""Unrolling is better than an error, and worse than a break."""

_FUNCTIONS = {getattr(torch, name): name for name in recurrent.NAMES}


@contextlib.contextmanager
def any_lengths() -> Iterator[None]:
    with (
        torch._dynamo.config.patch(allow_rnn=True),
        around(utils, "run_node", _run_node),
        around(trace_rules, "check_file", _check_file),
        contextlib.ExitStack() as stack,
    ):
        for name in SKIPPED_SEQUENCE_FUNCTIONS:
            stack.enter_context(patched_entry(trace_rules.get_torch_obj_rule_map(), getattr(rnn, name), None))
        yield


def _check_file(original: Callable[..., Any], file: str | None, *rest: Any) -> Any:
    return trace_rules.SkipResult(False, "Lampwork traces it") if file == rnn.__file__ else original(file, *rest)


def _run_node(original: Callable[..., Any], tracer: Any, node: fx.Node, args: Any, keywords: Any, *rest: Any) -> Any:
    name = _FUNCTIONS.get(node.target)
    if replacement := REPLACEMENTS.get(node.target):
        node.op, node.target = "call_function", replacement
    if name:
        if recurrent.is_one_call(args) and not keywords:
            return recurrent.fake_results(name, *args)
        if not (may_unroll.get() and name in recurrent.LAYERS):
            break_graph("A recurrent layer runs in torch if it needs gradients or autocast, or is not on the CPU")
    return original(tracer, node, args, keywords, *rest)
