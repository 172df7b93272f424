"""Real cubins, through the real launcher, to a stand-in for the driver."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lampwork as lw
from benchmarks import cubins
from lampwork.runtime.gpu import devices, faults
from lampwork.targets.triton import staging, toolchain
from lampwork.targets.triton.target import TritonTarget
from tests.targets.triton.driver import STREAM, Driver

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Tensors on the CPU pass for an H100's."""
    driver, build_kernels = Driver(tmp_path), toolchain.build_kernels

    def noting_sources(sources, hardware, options):
        kernels = build_kernels(sources, hardware, options)
        for source, kernel in zip(sources, kernels, strict=True):
            driver.sources[kernel.name] = dataclasses.replace(kernel, image=source.module.encode())
        return kernels

    @functools.cache
    def open_device(device, capability, launcher):
        return devices.CudaDevice(driver.library, 0, capability, launcher, lambda: STREAM)

    monkeypatch.setattr(toolchain, "build_kernels", noting_sources)
    monkeypatch.setattr(devices, "open_device", open_device)
    monkeypatch.setattr(faults.Faults, "all", [])
    monkeypatch.setattr(TritonTarget, "on", lambda device, options: TritonTarget(options, device, cubins.H100))
    with lw.options(backend="triton"):
        yield driver
    assert driver.errors == []


def branches(table, ids, weight):
    x = F.embedding(ids, table)
    for _ in range(4):
        x = (x @ weight).softmax(-1) + (x @ weight.T).cumsum(0) @ weight
    return x


def inputs(*ids):
    torch.manual_seed(0)
    return torch.randn(5, 16), torch.tensor(ids), torch.randn(16, 16) / 4


@pytest.fixture
def steady_addresses(monkeypatch):
    """A GPU's allocator gives the same block again, where the CPU's need not."""
    arena, allocate = torch.empty(1 << 20, dtype=torch.uint8), devices.aten.allocate
    monkeypatch.setattr(
        devices.aten, "allocate", lambda *layout: arena if layout[2] == torch.uint8 else allocate(*layout)
    )


@pytest.mark.usefixtures("steady_addresses")
def test_a_repeated_call_is_a_graph_that_follows_its_arguments(driver):
    compiled, (table, _, weight) = lw.compile(branches, fullgraph=True), inputs()
    calls = [(table, torch.tensor([n, 4 - n]), weight) for n in range(4)]
    assert_close([compiled(*call) for call in calls], [branches(*call) for call in calls])
    kernels = lw.explain(compiled).kernels
    assert (driver.calls["launch"], driver.calls["new_graph"], driver.calls["launch_graph"]) == (kernels, 1, 3)
    assert 0 < driver.calls["update_node"] < kernels
    assert driver.calls["finish"] == 0

    driver.is_capturing = True
    assert_close(compiled(*calls[0]), branches(*calls[0]))
    assert driver.calls["launch"] == 2 * kernels

    lw.reset()
    with lw.counters.expect(traces=0):
        assert_close(lw.compile(branches, fullgraph=True)(*calls[1]), branches(*calls[1]))


@pytest.mark.usefixtures("steady_addresses")
def test_a_missing_dependence_would_be_seen(driver, monkeypatch):
    monkeypatch.setattr(staging, "_dependences", lambda plan, launches: ([] for _ in launches))
    compiled, (table, ids, weight) = lw.compile(branches, fullgraph=True), inputs(1, 2)
    assert_close(compiled(table, ids, weight), branches(table, ids, weight))
    assert not torch.allclose(compiled(table, ids + 1, weight), branches(table, ids + 1, weight))


def test_a_bad_index_is_never_handed_to_eager(driver):
    compiled = lw.compile(branches, fullgraph=True)
    with pytest.raises(IndexError, match=r"index out of range in self.*earlier call"):
        compiled(*inputs(1, 5))
    assert_close(compiled(*inputs(1, 4)), branches(*inputs(1, 4)))


def test_sizes_from_data_and_empty_tensors(driver):
    compiled = lw.compile(lambda x: x[x > 0] * 2, fullgraph=True)
    for x in (torch.arange(-3.0, 4), -torch.ones(7)):
        assert_close(compiled(x), x[x > 0] * 2)
    assert driver.calls["copy"] == driver.calls["finish"] > 0


def test_attention_and_matmul_use_tensor_cores_and_spill_nothing():
    def block(x, weight):
        heads = (x @ weight).unflatten(-1, (8, 64))
        return lw.attention(heads, heads, heads, causal=True)

    example = block, (torch.empty(1, 2048, 512, dtype=torch.bfloat16), torch.empty(512, 512, dtype=torch.bfloat16))
    for hardware, kernels in cubins.kernels_of(example, (cubins.A100, cubins.H100)).items():
        found = list(cubins.resources(kernels, hardware))
        assert all(one.is_sound(hardware) for one in found)
        assert [one.loads_vectors for one in found if one.uses_tensor_cores] == [True, True]
