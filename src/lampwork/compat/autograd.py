"""Gradients, by way of AOTAutograd: it gives a forward and a backward graph, and ties them into torch's autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._guards import TracingContext

from lampwork.compat import aten
from lampwork.compat.aten_calls import Unlowerable
from lampwork.compat.aten_control import Compile
from lampwork.compat.aten_expansion import check_function, example_of
from lampwork.compat.aten_recorder import require_plain
from lampwork.ir.nodes import leaves

_SETTINGS = {
    "donated_buffer": False,  # it would forbid `retain_graph`
    "enable_autograd_cache": False,
    "backward_pass_autocast": "off",
}
_RESIZES = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
}


def needs_gradients(graph: fx.GraphModule) -> bool:
    """Whether anything that the graph computes is part of an autograd graph."""
    computed = (leaf for node in graph.graph.nodes if node.op.startswith("call_") for leaf in leaves(example_of(node)))
    if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in computed):
        return True
    # An input that is written gains a history, though the write may return nothing.
    inputs = map(example_of, graph.graph.find_nodes(op="placeholder"))
    return (
        any(isinstance(x, Tensor) and x.grad_fn is not None and x._version > 0 for x in inputs)
        and torch.is_grad_enabled()
    )


def differentiable(
    graph: fx.GraphModule, example_inputs: Sequence[Any], compile_graph: Compile
) -> tuple[Callable[..., Sequence[Any]], set[int]]:
    """A function whose outputs have gradients, and the positions of the arguments that it writes to.

    The backward graph is compiled when it is first needed.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    for node in graph.graph.nodes:
        check_function(node)
        for leaf in leaves(example_of(node)):
            if isinstance(leaf, Tensor):
                require_plain(leaf)
    written: set[int] = set()

    def compile_backward(part: fx.GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Sequence[Any]]:
        run = compile_graph(part)

        def call(arguments: list[Any]) -> Sequence[Any]:
            return run(*arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    def compile_forward(part: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Sequence[Any]]:
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        if len(facts.input_info) != len(example_inputs):
            raise Unlowerable("arguments that overlap are written to, and need gradients")
        written.update(position for position, one in enumerate(facts.input_info) if one.mutates_data)
        return compile_backward(part, inputs)

    backend = aot_autograd(
        fw_compiler=compile_forward, bw_compiler=compile_backward, keep_inference_input_mutations=True
    )
    with config.patch(_SETTINGS), _resizes_kept_whole():
        return backend(graph, list(example_inputs)), written


@contextlib.contextmanager
def _resizes_kept_whole() -> Iterator[None]:
    """While tracing, torch would spell them as indexing, and wrongly where one side keeps its length."""
    kept = {}
    for name, rank in _RESIZES.items():
        plain, by_scales = aten.find(name), aten.find(f"{name}.vec")
        for operator in (plain, by_scales):
            kept[operator] = dict(operator.py_kernels)
            for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
                operator.py_kernels.pop(key, None)
            operator._dispatch_cache.clear()
        by_scales.py_kernels[DispatchKey.CompositeImplicitAutograd] = functools.partial(_resize, plain, rank)
    try:
        yield
    finally:
        for operator, kernels in kept.items():
            operator.py_kernels.clear()
            operator.py_kernels.update(kernels)
            operator._dispatch_cache.clear()


def _resize(plain: aten.Operator, rank: int, image: Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    from torch._decomp.decompositions import upsample_compute_output_size

    *flags, scales = options
    return plain(image, upsample_compute_output_size(image.shape, size, scales), *flags, *(scales or [None] * rank))
