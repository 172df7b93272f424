"""Inductor's entry point, and its cache of whole compiled graphs."""

from __future__ import annotations

import copy
import hashlib
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as _autograd_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cudagraph_utils import BoxedDeviceIndex
from torch._inductor.utils import BoxedBool
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.compiler import config as _compiler_config
from torch.compiler._cache import CacheArtifactManager
from torch.fx.experimental import _config as _shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.aten.symbolic import SYMBOLIC

autograd_config: Any = _autograd_config
compiler_config: Any = _compiler_config
shape_config: Any = _shape_config

# Draws must be eager's, and CUDA graphs are ours to record.
_SETTINGS = {"fallback_random": True, "triton.cudagraphs": False}
_WITHOUT_CACHE = {"fx_graph_cache": False, "fx_graph_remote_cache": False}


class Address(NamedTuple):
    """Where a graph lies in Inductor's cache. A key alone is not enough: it may hold builds for different guards."""

    key: str
    checksum: str


class InductorGraph(NamedTuple):
    run: Callable[..., Sequence[Any]]
    written: frozenset[int]
    """Positions of arguments."""
    address: Address | str
    """Or why it has none."""


def compile_with_inductor(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, cache: bool, tag: str
) -> InductorGraph:
    """Compiles for arguments that do not overlap. `graph` is left as it was."""
    context = TracingContext.get()
    own = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    inputs = _prepare_inputs(own, example_inputs, context.fake_mode)
    held = [*own.parameters(), *own.buffers()]
    tag = repr((compiler_config.cache_key_tag, tag, _assumptions(context.fake_mode)))
    context.fw_metadata = None
    with (
        CacheArtifactManager.with_fresh_cache(),
        compiler_config.patch(cache_key_tag=tag),
        autograd_config.patch(
            {} if cache else {"enable_autograd_cache": False, "enable_remote_autograd_cache": False},
        ),
    ):
        run: Any = compile_fx(own, inputs, config_patches=_SETTINGS if cache else _SETTINGS | _WITHOUT_CACHE)
        artifacts = CacheArtifactManager._new_cache_artifacts.get(AOTAutogradCacheArtifact.type(), [])

    metadata: Any = context.fw_metadata
    address: Address | str = "Inductor did not keep it in its own cache"
    if artifacts:
        entry = pickle.loads(artifacts[-1].content)  # Inductor has just written or read these very bytes
        metadata = metadata or entry.runtime_metadata  # on a hit, nothing was traced
        address = Address(artifacts[-1].key, hashlib.sha256(artifacts[-1].content).hexdigest())
    if held:
        address = "it holds tensors that Inductor's cache leaves out"
    elif any(output.requires_grad for output in metadata.output_info) and torch.is_grad_enabled():
        address = "it needs gradients"
    written = frozenset(n for n, one in enumerate(metadata.input_info[len(held) :]) if one.mutates_data)
    return InductorGraph(run, written, address)


def _assumptions(mode: Any) -> list[Any]:
    """Inductor's key leaves these out. A hit would then bring another graph's guards with it, and cause recompiles."""
    return [shape_config.backed_size_oblivious, *sorted({str(guard.expr) for guard in mode.shape_env.guards})]


def _prepare_inputs(graph: fx.GraphModule, given: Sequence[Any], mode: Any) -> list[Any]:
    inputs = list(given)
    placeholders = graph.graph.find_nodes(op="placeholder")
    for position, first in enumerate(examples.sharing([example_of(node) for node in placeholders])):
        node, value = placeholders[position], inputs[position]
        if type(value) in (int, float, bool) and type(example_of(node)) is type(value):
            _inline(node, value)  # AOTAutograd would make a new symbol of it
            inputs[position] = None
        elif (isinstance(value, FakeTensor) or first != position) and _is_plain(example_of(node)):
            inputs[position] = _fresh(example_of(node), mode)
    graph.recompile()
    return inputs


def _inline(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda one: value if one is node else one)


def _is_plain(example: Any) -> bool:
    return type(example) is FakeTensor and example.layout == torch.strided


def _fresh(example: Any, mode: Any) -> Tensor:
    """Like the example, with no history and memory of its own."""
    with mode, torch.inference_mode(False), torch.enable_grad():
        fake: Any = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
        torch._C._set_conj(fake, example.is_conj())
        torch._C._set_neg(fake, example.is_neg())
        fake.requires_grad_(example.requires_grad)
        if not example.is_leaf and examples.dense_order(fake) is not None:
            fake = fake.clone()  # a leaf may not be written to
    if isinstance(number := example.item_memo, SYMBOLIC) and number.node.has_hint():  # a number passed as a tensor
        fake.item_memo = number
    return fake  # type: ignore[no-any-return]


def load_from_inductor(address: Address) -> Callable[..., Sequence[Any]] | str:
    """The graph, or why it cannot be had. Its guards are not checked: they are among those of our entry."""
    if compiler_config.force_disable_caches:
        return "torch's caches are disabled"
    folder = Path(AOTAutogradCache._get_tmp_dir())
    files = (folder / address.key).glob("[!.]*") if address.key.isalnum() else ()
    contents = (path.read_bytes() for path in files)
    content = next((one for one in contents if hashlib.sha256(one).hexdigest() == address.checksum), None)
    missing = f"Inductor's cache in {folder.parent} does not hold its kernels"
    if content is None:
        return missing
    settings = {"cudagraphs": BoxedBool(False), "boxed_forward_device_index": BoxedDeviceIndex(0)}
    try:
        with compile_lock, tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
            entry = pickle.loads(content)
            entry.guards_expr = None
            boxed = entry.wrap_post_compile([], entry.sanitized_aot_config, settings)
    except Exception as error:  # whatever is wrong with a cache, compiling anew is the cure
        return f"{missing} ({type(error).__name__})"
    return lambda *arguments: boxed(list(arguments))
