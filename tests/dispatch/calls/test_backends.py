"""Choosing a backend, and being one."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.arange(6.0).reshape(2, 3)


def function(x):
    return (x * 2).sin() + 1


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_the_cpu_gets_native_code(backend):
    fast = lw.compile(function, backend=backend)
    assert_close(fast(X), function(X))
    assert lw.explain(fast).kernels > 0


def test_other_devices_do_not():
    assert lw.compile(function, backend="auto")(X.to("meta")).is_meta
    with pytest.raises(lw.UnsupportedError, match="runs on the CPU.*meta"):
        lw.compile(function, backend="native")(X.to("meta"))


def test_inductor_by_name():
    fast = lw.compile(lambda x, y: x @ y, backend="inductor")  # a product alone needs no C++ compiler
    with lw.counters.expect(graphs=1, cc_runs=0):
        assert_close(fast(X, X.t()), X @ X.t())
        assert_close(fast(X + 1, X.t()), (X + 1) @ X.t())


def test_a_backend_function_gets_the_graph_and_its_result_is_what_runs():
    def negating(graph, example_inputs):
        assert_close(example_inputs, [X])
        return lambda *inputs: [-output for output in graph(*inputs)]

    assert_close(lw.compile(function, backend=negating)(X), -function(X))


def test_each_node_knows_its_line():
    def backend(graph, example_inputs):
        traces.extend(node.stack_trace for node in graph.graph.find_nodes(op="call_method"))
        return graph

    traces, line = [], function.__code__.co_firstlineno + 1
    lw.compile(function, backend=backend)(X)
    assert traces[0].endswith(f'File "{__file__}", line {line}, in function\n    return (x * 2).sin() + 1\n')


def test_as_a_backend_of_torch_compile():
    class Model(nn.Module):
        def forward(self, x):
            return function(x)

    model = Model()
    expected = model(X)
    model.compile(backend="lampwork")
    with lw.counters.expect(graphs=1, traces=1):
        assert_close(model(X), expected)


def test_torch_compile_passes_on_options():
    with pytest.raises(Exception, match="did you mean 'strict'"):
        torch.compile(function, backend="lampwork", options={"strikt": True})(X)
    with lw.counters.expect(graphs=0):
        assert_close(torch.compile(function, backend="lampwork", options={"enabled": False})(X), function(X))


def test_torch_finds_the_backend_without_an_import():
    code = "import torch; assert torch.compile(lambda x: x + 1, backend='lampwork')(torch.ones(1)) == 2"
    subprocess.run([sys.executable, "-c", code], check=True)
