"""Builds a flattened graph with AOTInductor, and runs the library that comes of it.

The library takes what the graph does, except that each symbol arrives in the length of a vector.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import operator
import platform
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lampwork.support.errors import PackageError, ToolchainError
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.differences import AOT_INDUCTOR_SETTINGS, inductor_march
from lampwork.support.pytorch.patches import patched
from lampwork.targets.cpu.instruction_sets import InstructionSet, cpu_features
from lampwork.targets.inductor import aoti_hosting
from lampwork.targets.inductor.aoti_hosting import Host, Site

_SETTINGS = {
    "aot_inductor.package": False,
    "aot_inductor.embed_kernel_binary": True,  # so that a GPU's kernels need no files of their own
    **AOT_INDUCTOR_SETTINGS,
    "aot_inductor.precompile_headers": False,  # which takes longer than the one build that it serves
    "triton.autotune_at_compile_time": True,  # otherwise it would run the graph, and we have no real inputs
    "cpp.dynamic_threads": True,
    "fallback_random": True,  # eager's draws
    "freezing": False,
}
_PADDING = 2
"""A vector is this much longer than its symbol, since torch would guard that a length is at least 2."""
_X86 = {"avx512": ("x86-64-v4", 512), "avx2": ("x86-64-v3", 256), "baseline": ("x86-64", 1)}


class AotLibrary(NamedTuple):
    library: bytes
    calls: bytes
    """AOTInductor's JSON for the operators that the library calls through torch's dispatcher."""
    sites: list[Site]
    written: set[int]
    features: list[str]
    """What the CPU must have."""


# ---- building


def compile_ahead(graph: fx.GraphModule, target: InstructionSet, device: torch.device) -> AotLibrary:
    """Builds a graph with AOTInductor, which changes the graph."""
    from torch._inductor import config, exc
    from torch._inductor.compile_fx import compile_fx_aot, compile_fx_inner

    host, written = Host(), set[int]()

    def compile_functional(*args: Any, **keywords: Any) -> Any:
        functional = args[0]
        copies = functional.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        placeholders = functional.graph.find_nodes(op="placeholder")
        written.update(placeholders.index(copy.args[0]) for copy in copies if copy.args[0] in placeholders)
        return compile_fx_inner(*args, **keywords)

    examples = _take_only_tensors(graph, device)
    _host_custom_operators(graph)
    settings: dict[str, Any] = dict(_SETTINGS)
    march = "native"
    if platform.machine() == "x86_64":
        march, settings["cpp.simdlen"] = _X86[target.name]
    with (
        tempfile.TemporaryDirectory() as folder,
        config.patch(settings),
        inductor_march(march),
        host.serving(),
        _sums_of_any_length(),
    ):
        library = Path(folder, "model.so")
        try:
            with torch.no_grad(), torch._export.utils._compiling_state_context():
                compile_fx_aot(graph, examples, compile_functional, {"aot_inductor.output_path": str(library)})
        except PackageError:
            raise
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, exc.InvalidCxxCompiler):
                raise ToolchainError(f"the inductor backend needs a C++ compiler: {cause}") from error
            raise PackageError(f"AOTInductor cannot build the model: {type(cause).__name__}: {cause}") from error
        calls = b"".join(path.read_bytes() for path in Path(folder).glob("*.wrapper.json"))
        return AotLibrary(library.read_bytes(), calls, host.sites, written, _features_used())


def _take_only_tensors(graph: fx.GraphModule, device: torch.device) -> list[Any]:
    from lampwork.frontend.aten.fake_run import fake_mode_of

    placeholders, fake_mode = graph.graph.find_nodes(op="placeholder"), fake_mode_of(graph)
    for node in placeholders:
        if isinstance(symbol := node.meta["val"], torch.SymInt):
            with fake_mode:
                node.meta["val"] = torch.empty_strided((symbol + _PADDING,), (0,), dtype=torch.uint8, device=device)
            if users := list(node.users):
                with graph.graph.inserting_before(placeholders[-1].next):
                    length = graph.graph.call_function(torch.ops.aten.sym_size.int, (node, 0))
                    value = graph.graph.call_function(operator.sub, (length, _PADDING))
                node.replace_all_uses_with(value, users.__contains__)
    return [node.meta["val"] for node in placeholders]


def _host_custom_operators(graph: fx.GraphModule) -> None:
    from lampwork.frontend.export.functional_wrappers import PLAIN_FORMS

    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if aoti_hosting.is_custom(node.target) or node.target in PLAIN_FORMS:
                    node.target = aoti_hosting.hosted(node.target)
            module.recompile()


def _sums_of_any_length() -> Any:
    """Inductor picks a way to sum by the example's length, with a guard that would bind the package to that range."""
    from torch._inductor.codegen.cpp import CppKernel

    usual: Any = CppKernel.need_use_acc_helper

    def sums_in_chunks(kernel: Any, reduction: str, dtype: torch.dtype, *rest: Any) -> Any:
        is_sum = reduction == "sum" and dtype == torch.float32
        varies = is_sum and getattr(math.prod(kernel.call_ranges[kernel.reduction_depth :]), "free_symbols", None)
        return bool(varies) or usual(kernel, reduction, dtype, *rest)

    return patched(CppKernel, need_use_acc_helper=sums_in_chunks)


def _features_used() -> list[str]:
    """Inductor adds to a target those extensions of it that this CPU has, such as AMX."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    flags = {flag.removeprefix("-m").replace("-", "") for flag in pick_vec_isa().build_arch_flags().split()}
    return sorted(feature for feature in cpu_features() if feature.replace("_", "") in flags)


# ---- running


class Runner:
    def __init__(self, library: Path, device: torch.device, sites: list[Site]) -> None:
        """The JSON of its calls lies beside the library, under the same stem."""
        for site in sites:
            aoti_hosting.root_of(site)
        self._library, self._device, self._sites = str(library), device, sites
        self._unit = torch.zeros((), dtype=torch.uint8, device=device)
        self._idle = [self._instance()]

    def _instance(self) -> Any:
        if self._device.type == "cpu":
            return torch._C._aoti.AOTIModelContainerRunnerCpu(self._library, 1)
        with torch.cuda.device(self._device):
            return torch._C._aoti.AOTIModelContainerRunnerCuda(self._library, 1, str(self._device))

    def __call__(self, symbols: Sequence[int], tensors: Sequence[Tensor], threads: int) -> list[Tensor]:
        """A GPU's work goes on the current stream."""
        try:
            instance = self._idle.pop()
        except IndexError:  # one that is busy would wait with the GIL held, and its operator in Python for the GIL
            instance = self._instance()
        host, vectors = Host(self._sites), [self._unit.expand(symbol + _PADDING) for symbol in symbols]
        try:
            with host.serving(), aten.as_expanded(), _using_threads(threads):
                outputs: list[Tensor] = instance.run([*vectors, *tensors])
        except RuntimeError:
            if host.error is None:
                raise
            raise host.error from host.error.__cause__
        finally:
            self._idle.append(instance)
        return outputs


@contextlib.contextmanager
def _using_threads(threads: int) -> Iterator[None]:
    """Sets the number of OpenMP threads for this thread alone, unlike `torch.set_num_threads`."""
    usual = torch.get_num_threads()
    if threads == usual:
        yield
        return
    _torchs_library().omp_set_num_threads(threads)
    try:
        yield
    finally:
        _torchs_library().omp_set_num_threads(usual)


@functools.cache
def _torchs_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))))
