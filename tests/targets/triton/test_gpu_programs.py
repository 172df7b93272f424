"""What surrounds the kernels: bad indices, alignment, the libraries, the cache, packages and the tools."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.targets.triton import abilities
from lampwork.targets.triton.emitter import operations
from tests.agreement import assert_agrees, assert_native

pytestmark = pytest.mark.usefixtures("without_gradients")


def call_twice(compiled, bad, good, device):
    """The first may return. Nothing waits for the device but the test."""
    compiled(*bad)
    torch.get_device_module(device).synchronize()
    compiled(*good)


@pytest.mark.parametrize("index", [3, -4, 2**32 + 1, -(2**40)])
def test_a_bad_index_writes_nothing_and_raises_by_the_next_call(device, index):
    def put(x, at):
        x[at] = 7.0

    memory, compiled = torch.zeros(64, 4, device=device), lw.compile(put, fullgraph=True)
    bad, good = ((memory[32:35], torch.tensor([at], device=device)) for at in (index, 1))
    with pytest.raises(IndexError, match="out of bounds"):
        call_twice(compiled, bad, good, device)
    assert memory.count_nonzero() == 0
    compiled(*good)
    assert memory.count_nonzero() == memory[33].count_nonzero() == 4


def test_bad_pages_and_lengths_are_named(device):
    def attend(query, pages, table, lengths):
        return lw.attention(query, pages, pages, block_table=table, key_lengths=lengths, backend="triton")

    def call(page, length):
        return query, pages, torch.tensor([[0, 1], [2, page]], device=device), torch.tensor([3, length], device=device)

    query, pages = torch.randn(2, 1, 2, 16, device=device), torch.randn(3, 4, 2, 16, device=device)
    compiled = lw.compile(attend, fullgraph=True, strict=True)
    assert_close(compiled(*call(0, 7)), attend(*call(0, 7)))
    with pytest.raises(ValueError, match=r"block_table\[1, 1\] is 1000000000, but there are 3 pages"):
        call_twice(compiled, call(10**9, 7), call(0, 7), device)
    with pytest.raises(ValueError, match=r"key_lengths\[1\] is 99999, but must be from 0 to 8"):
        call_twice(compiled, call(0, 99999), call(0, 7), device)


def test_packed_attention_compiles_whole(device):
    def attend(x, varlen):
        return lw.attention(x, x, x, varlen=varlen, causal=True, backend="triton") + 1

    x, compiled = torch.randn(1, 9, 2, 16, device=device), lw.compile(attend, fullgraph=True, strict=True)
    for lengths in ([4, 5], [7, 1]):
        varlen = lw.Varlen.from_lengths(lengths).to(device)
        assert_close(compiled(x, varlen), attend(x, varlen))


if torch.cuda.is_available():

    @pytest.mark.cuda
    def test_no_call_waits_for_the_device_and_a_bad_row_is_nan():
        table, ids = torch.randn(5, 8, device="cuda"), torch.tensor([[1, 2], [1, 5]], device="cuda")
        compiled = lw.compile(lambda table, ids: F.embedding(ids, table) * 2, backend="triton")
        for _ in range(3):
            compiled(table, ids[0].clone())
        good, bad = ids[0].clone(), ids[1].clone()
        torch.cuda._sleep(2_000_000_000)
        *_, result = (compiled(table, one) for one in (good, good, bad))
        assert not torch.cuda.current_stream().query()
        assert result.isnan().all(1).tolist() == [False, True]
        with pytest.raises(IndexError, match=r"index out of range in self.*earlier call"):
            compiled(table, good)

    @pytest.mark.cuda
    def test_it_runs_on_the_current_stream_in_any_thread_and_in_a_users_graph():
        from concurrent.futures import ThreadPoolExecutor

        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)), nn.LayerNorm(32)).cuda().requires_grad_(False)
        compiled, x = lw.compile(model, backend="triton"), torch.randn(4, 32, device="cuda")
        assert_close(compiled(x), model(x))
        torch.cuda.synchronize()

        def on_a_stream(number):
            with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
                torch.cuda._sleep(10_000_000)
                inputs = [x + number + n for n in range(20)]
                assert_close([compiled(one) for one in inputs], [model(one) for one in inputs])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(on_a_stream, range(8)))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = compiled(x)
        x.normal_()
        graph.replay()
        assert_close(result, model(x))


def test_arguments_need_not_be_aligned(device):
    def function(x, y):
        x += y
        return x[1:], y * 2

    memory = torch.randn(2, 70, device=device)
    assert_agrees(function, (memory[0, :64], memory[1, 1:65]), (memory[0, 3:67], memory[1, :64]))
    shared, expected = memory[0].clone(), memory[0].clone()
    overlapping = lw.compile(lambda x, y: x.add_(1).sum() + y.sum())
    assert_close(overlapping(shared[1:65], shared[2:66]), expected[1:65].add_(1).sum() + expected[2:66].sum())


def test_large_products_go_to_the_libraries_and_few_rows_do_not(device, monkeypatch):
    def function(x, row, weight, image):
        return F.linear(x, weight).relu(), F.linear(row, weight), F.conv2d(image, weight[..., None, None]).relu()

    monkeypatch.setattr(abilities, "_PRODUCTS_WORTH_A_LIBRARY", 8)
    inputs = tuple(torch.randn(shape, device=device) for shape in ((99, 8), (2, 8), (8, 8), (1, 8, 3, 3)))
    report = lw.explain(assert_native(function, inputs))
    assert (report.library_ops, report.fallback_ops) == (["aten.linear.default", "aten.convolution.default"], [])
    assert "In the GPU's libraries:\n  aten.linear.default (1 use)" in str(report)
    assert report.source.count("def lw_matmul") == 1


def test_the_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(lw.UnsupportedError, match="takes CUDA tensors, or with TRITON_INTERPRET=1"):
        lw.compile(torch.relu, backend="triton")(torch.ones(2))
    with pytest.raises(lw.UnsupportedError, match="can quantize"):
        lw.compile(nn.Linear(64, 64), backend="triton", quantize="int8")(torch.ones(2, 64))


def test_bisect_blames_the_generated_code(device, monkeypatch, tmp_path):
    monkeypatch.setitem(operations._FLOAT32, "tanh", "{} * 1.0")
    finding = lw.bisect(lambda x: (x * 2).tanh() + 1, (torch.randn(9, device=device),), path=tmp_path / "it.py")
    assert (finding.operator, finding.culprit) == ("tanh", "code generation")


LATER_PROCESS = """
import json, sys, torch, lampwork as lw

device, path = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(9, 16), torch.nn.Linear(16, 16), torch.nn.Softmax(-1)).to(device)
ids = torch.arange(9, device=device)
with torch.no_grad():
    fast = lw.load(path) if path else lw.compile(model, backend="triton")
    torch.testing.assert_close(fast(ids), model(ids))
print(json.dumps([name for name in ("triton", "torch._dynamo", "torch._inductor") if name in sys.modules]))
"""


def imported_by_a_process(folder, device, package=""):
    (script := folder / "script.py").write_text(textwrap.dedent(LATER_PROCESS))
    ended = subprocess.run([sys.executable, script, str(device), package], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def test_a_warm_start_imports_no_compiler(device, tmp_path):
    assert "torch._dynamo" in imported_by_a_process(tmp_path, device)
    assert imported_by_a_process(tmp_path, device) == ["triton"] * (device.type == "cpu")


def test_a_package(device, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.Softmax(-1)).to(device)
    ids = torch.tensor([1, 2, 3], device=device)
    path = lw.export(model, (ids,), path=tmp_path / "model.lwp", dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert imported_by_a_process(tmp_path, device, path) == ["triton"] * (device.type == "cpu")
    package = lw.load(path)
    model[1].weight.normal_()
    package.load_weights({"1.weight": model[1].weight})
    assert_close(package(ids.repeat(70)[1::2]), model(ids.repeat(70)[1::2]))
    with pytest.raises(ValueError, match="must be int64"):
        package(ids.float())
    with pytest.raises(IndexError, match="out of range"):
        call_twice(package, (ids * 9,), (ids,), device)
