"""The backend for CUDA: Inductor writes the kernels, and keeps them in its own cache.

That cache is made of pickles, which our stores never hold. So what we store is an address in it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from lampwork.runtime import wrappers
from lampwork.runtime.executable import UNGUARDED, Executable, Run
from lampwork.runtime.wrappers import Unstorable
from lampwork.support.config import Options
from lampwork.support.errors import LampworkError, UnsupportedError
from lampwork.support.pytorch import aten, custom_operators
from lampwork.support.version import VERSION


def compile_inductor(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    from lampwork.frontend.aten import examples
    from lampwork.frontend.aten.fake_run import example_of
    from lampwork.targets.inductor import fx_cache  # they take seconds to import, and a native start needs neither

    _ = graph.code  # Dynamo puts off generating `forward` until someone asks for the code
    placeholders = graph.graph.find_nodes(op="placeholder")
    values = [example_of(node) for node in placeholders]
    operators = _custom_operators(graph)
    # Inductor's key does not notice a change to a fake kernel.
    tag = repr((options.cache_tag, VERSION, [custom_operators.identity_of(one) for one in operators]))
    compiled = fx_cache.compile_with_inductor(graph, example_inputs, cache=options.cache, tag=tag)

    sharing = examples.sharing(values)
    if any(sharing.count(sharing[position]) > 1 for position in compiled.written):
        return _leave_to_torch(graph, options)

    run: Run
    if isinstance(compiled.address, str):
        run = Unstorable(compiled.run, compiled.address)
    else:
        found = (node.meta.get("example_value") for node in graph.graph.nodes)
        devices = {str(one.device) for one in found if isinstance(one, Tensor)}
        run = Artifact(*compiled.address, {name: _hardware(name) for name in sorted(devices)}, operators, compiled.run)
    unguarded = (n for n, node in enumerate(placeholders) if node.meta.get(UNGUARDED) and _is_strided(values[n]))
    if orders := {n: order for n in unguarded if (order := examples.dense_order(values[n])) is not None}:
        run = Reordering(run, orders, compiled.written)
    if compiled.written:
        tensors = tuple(n for n, value in enumerate(values) if _is_strided(value))
        symbols = tuple(examples.symbol_sources(placeholders).values())
        run = wrappers.Writing(run, tensors, symbols, compiled.written, (), wrappers.Deferred(lambda: graph.forward))
    return Executable(run, written=compiled.written)


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not aten.is_wrapper(value)


def _custom_operators(graph: fx.GraphModule) -> tuple[aten.Operator, ...]:
    modules = (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    targets = dict.fromkeys(custom_operators.only_overload(node.target) for one in modules for node in one.graph.nodes)
    return tuple(one for one in targets if isinstance(one, aten.Operator) and not aten.is_built_in(one))


def _leave_to_torch(graph: fx.GraphModule, options: Options) -> Executable:
    if options.strict:
        raise UnsupportedError(
            "strict=True, but a graph would run in torch, because it writes to an argument that shares memory with "
            "another, which Inductor cannot compile"
        )
    targets = (node.target for node in graph.graph.nodes if node.op.startswith("call_"))
    names = tuple(getattr(target, "__name__", str(target)) for target in targets)
    return Executable(graph.forward, fallback_ops=names, is_faithful=False)


@functools.cache
def _hardware(name: str) -> str:
    device = torch.device(name)
    if device.type == "cpu":
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    if device.type != "cuda":
        return name
    if (device.index or 0) >= torch.cuda.device_count():
        return "nothing"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"


@dataclass(eq=False)
class Artifact:
    """A graph in Inductor's cache. Without `run`, it is loaded from there."""

    key: str
    checksum: str
    hardware: dict[str, str]
    """What each of its devices was."""
    operators: tuple[aten.Operator, ...]
    """The custom operators that it calls. They are stored so that they are found and checked before it is loaded."""
    run: Run | None = field(default=None, metadata={"stored": False})

    def __post_init__(self) -> None:
        self._run = self.run or self._load()

    def _load(self) -> Run:
        for device, then in self.hardware.items():
            if (now := _hardware(device)) != then:
                raise LampworkError(f"the device {device} changed from {then} to {now}")
        from lampwork.targets.inductor import fx_cache

        if isinstance(loaded := fx_cache.load_from_inductor(fx_cache.Address(self.key, self.checksum)), str):
            raise LampworkError(loaded)
        return loaded

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return self._run(*arguments)


@dataclass(eq=False)
class Reordering(wrappers.Wrapper):
    """Copies each result of a split operator that is not laid out as its fake kernel said."""

    orders: dict[int, tuple[int, ...]]
    """For some arguments, their dimensions from the outermost."""
    written: frozenset[int]

    def __call__(self, *given: Any) -> Sequence[Any]:
        copies = {}
        for position, order in self.orders.items():
            if not (permuted := given[position].permute(order)).is_contiguous():
                copies[position] = permuted.contiguous().movedim(tuple(range(len(order))), order)
        outputs = self.run(*(copies.get(position, argument) for position, argument in enumerate(given)))
        for position in self.written.intersection(copies):
            given[position].copy_(copies[position])
        return outputs
