"""What `torch.export` traces in place of code that would give another answer, or fix a size."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator

from torch import nn

from lampwork.frontend.aten.recurrent import without_unrolling
from lampwork.frontend.aten.replacements import Replacing
from lampwork.frontend.dynamo.fixes import substitutes
from lampwork.support.pytorch.patches import patched


@contextlib.contextmanager
def substituting(model: nn.Module) -> Iterator[None]:
    scans = importlib.import_module("torch._higher_order_ops.associative_scan")
    with contextlib.ExitStack() as stack:
        for context in (without_unrolling(), Replacing(), warnings.catch_warnings()):
            stack.enter_context(context)
        # A recurrent layer keeps a list of its own weights, which export has replaced.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
        for kind, forward in substitutes.METHODS.items():
            stack.enter_context(patched(kind, forward=forward))
        stack.enter_context(patched(scans, associative_scan=substitutes.scan_in_order))
        # Transformers' state-space layers unroll their scan for an export, since ONNX has none.
        for name in {type(one).__module__ for one in model.modules() if getattr(one, "use_associative_scan", False)}:
            if hasattr(sys.modules[name], "is_torchdynamo_exporting"):
                stack.enter_context(patched(sys.modules[name], is_torchdynamo_exporting=lambda: False))
        yield
