"""Lampwork compiles PyTorch models: `lw.compile(model)` gives eager's answers, sooner.

Importing this package does not import torch; the names that need it are loaded when they are first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lampwork.integrations.registration import diffusers_processor, register_attention
from lampwork.integrations.registration import register_on_import as _register_on_import
from lampwork.support.config import options
from lampwork.support.counters import counters
from lampwork.support.errors import (
    BusyError,
    FakeKernelError,
    GenerationError,
    LampworkError,
    OffloadError,
    PackageError,
    PerformanceWarning,
    RecompileError,
    ToolchainError,
    UnsupportedError,
)
from lampwork.support.version import VERSION

if TYPE_CHECKING:
    from lampwork.attn.api import attention, merge_attention, neighborhood_attention
    from lampwork.attn.choice import attention_backends
    from lampwork.attn.varlen import Varlen
    from lampwork.dispatch.api import compile
    from lampwork.dispatch.blocks import compile_repeated_blocks
    from lampwork.dispatch.dispatcher import reset
    from lampwork.dispatch.profiles.keeper import profile
    from lampwork.dispatch.profiles.profile import Profile
    from lampwork.dispatch.recompiles import no_recompile
    from lampwork.generation.building.api import generator
    from lampwork.generation.generator import Generator
    from lampwork.generation.request import Reply
    from lampwork.loading import load
    from lampwork.offloading.api import offload, onload
    from lampwork.packaging.exporter import export
    from lampwork.packaging.loaded import Package, Session
    from lampwork.quantization.api import quantize
    from lampwork.runtime.replay.context import ForwardContext, forward_context, get_forward_context
    from lampwork.serving.decorators import ignore_compile, support_compile
    from lampwork.serving.sizes import padded_size
    from lampwork.serving.warming import warmup
    from lampwork.tools.diagnosis.bisection import Finding, bisect
    from lampwork.tools.report.summary import Report, explain
    from lampwork.tools.report.timing import KernelTimes, time_kernels

__version__ = VERSION

__all__ = [
    "BusyError",
    "FakeKernelError",
    "Finding",
    "ForwardContext",
    "GenerationError",
    "Generator",
    "KernelTimes",
    "LampworkError",
    "OffloadError",
    "Package",
    "PackageError",
    "PerformanceWarning",
    "Profile",
    "RecompileError",
    "Reply",
    "Report",
    "Session",
    "ToolchainError",
    "UnsupportedError",
    "Varlen",
    "attention",
    "attention_backends",
    "bisect",
    "compile",
    "compile_repeated_blocks",
    "counters",
    "diffusers_processor",
    "explain",
    "export",
    "forward_context",
    "generator",
    "get_forward_context",
    "ignore_compile",
    "load",
    "merge_attention",
    "neighborhood_attention",
    "no_recompile",
    "offload",
    "onload",
    "options",
    "padded_size",
    "profile",
    "quantize",
    "register_attention",
    "reset",
    "support_compile",
    "time_kernels",
    "warmup",
]

_MODULES = {
    "dispatch.api": "compile",
    "dispatch.blocks": "compile_repeated_blocks",
    "dispatch.dispatcher": "reset",
    "dispatch.recompiles": "no_recompile",
    "dispatch.profiles.profile": "Profile",
    "dispatch.profiles.keeper": "profile",
    "tools.diagnosis.bisection": "bisect Finding",
    "tools.report.summary": "explain Report",
    "tools.report.timing": "time_kernels KernelTimes",
    "attn.api": "attention merge_attention neighborhood_attention",
    "attn.choice": "attention_backends",
    "attn.varlen": "Varlen",
    "offloading.api": "offload onload",
    "packaging.exporter": "export",
    "generation.building.api": "generator",
    "generation.generator": "Generator",
    "generation.request": "Reply",
    "loading": "load",
    "packaging.loaded": "Package Session",
    "quantization.api": "quantize",
    "runtime.replay.context": "ForwardContext forward_context get_forward_context",
    "serving.decorators": "support_compile ignore_compile",
    "serving.sizes": "padded_size",
    "serving.warming": "warmup",
}
_LAZY = {name: f"lampwork.{module}" for module, names in _MODULES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lampwork' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_register_on_import()
