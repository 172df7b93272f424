"""What it means to agree with eager: values, dtypes, strides, shared storage, mutated arguments and exception types."""

import itertools

import torch
from torch import Tensor

import lampwork as lw
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.ir.interpreter import interpret
from lampwork.support import config
from lampwork.support.trees import leaves, map_leaves
from lampwork.targets.cpu.target import CpuTarget


def outcomes(function, calls):
    """The result or exception of each call. Nothing is cloned, so a later call that spoils an earlier result shows."""
    results = []
    for arguments in calls:
        torch.manual_seed(0)
        try:
            results.append(function(*arguments))
        except lw.LampworkError:
            raise
        except Exception as error:
            results.append(error)
    return results


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def sharing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() if tensor.numel() else object() for tensor in tensors]
    return [first == second for first, second in itertools.combinations(addresses, 2)]


def layouts(tree):
    """All about some tensors but their values."""
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
    return [(x.dtype, x.shape, significant_strides(x), x.requires_grad) for x in tensors], sharing(tensors)


def assert_same(actual, expected, **tolerance):
    actual, expected = leaves(actual), leaves(expected)
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, Exception) or isinstance(got, Exception):
            assert type(got) is type(wanted), f"{got!r}, where eager gives {wanted!r}"
        elif isinstance(wanted, Tensor):
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)
        elif isinstance(wanted, float):
            assert isinstance(got, float)
            torch.testing.assert_close(got, wanted, equal_nan=True)
        else:
            assert (type(got), got) == (type(wanted), wanted)
    assert layouts(actual) == layouts(expected)


def assert_builder_agrees(build, *, rtol=None, atol=None, **options):
    """`build` returns a function and its calls. Returns the compiled function."""
    function, eager_calls = build()
    expected = outcomes(function, eager_calls)
    function, calls = build()
    compiled = lw.compile(function, **options)
    assert_same((outcomes(compiled, calls), calls), (expected, eager_calls), rtol=rtol, atol=atol)
    return compiled


def twin(tensor):
    if not isinstance(tensor, Tensor):
        return tensor
    storage = tensor.untyped_storage().clone()
    copy = tensor.detach().new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def assert_agrees(function, *calls, **options):
    """Each call is a tuple of arguments. All must be native and in one graph, unless the options say otherwise."""
    options = {"fullgraph": True, "strict": True} | options
    return assert_builder_agrees(lambda: (function, map_leaves(twin, calls)), **options)


def assert_native(function, *calls, **options):
    """As `assert_agrees`, for calls that raise nothing: one graph takes them all, and none is made again eagerly."""
    compiled = assert_agrees(function, *calls, **{"dynamic": len(calls) > 1, "atol": 1e-4, "rtol": 1e-4} | options)
    report = lw.explain(compiled)
    assert (report.graphs, [note for note in report.notes if "eagerly" in note]) == (1, [])
    return compiled


def interpreted(graph, inputs):
    """A backend that runs the passes, and then the reference interpreter."""
    options = config.resolve(strict=True)

    def finish(lowered):
        graph = lowered.schedule(CpuTarget(options)).schedule.graph
        return lambda *arguments: interpret(graph, arguments)

    return NativeBackend(options, finish).for_graph(graph, inputs).run
