import copy
import errno
import gc
import os
import re
import sys
import threading

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.offloading import files
from lampwork.offloading.groups import find_groups
from tests.diffusion import dit

WIDTH, DEPTH = 512, 8
BLOCK_KB = WIDTH * WIDTH * 4 // 1024
X = torch.randn(3, WIDTH)
STRICTLY = {"fullgraph": True, "strict": True, "recompile_limit": 1, "on_limit": "error"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.linear(x))


class Tower(nn.Module):
    """Its head is tied to one block, and it uses a weight of another from outside."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH)
        self.head.weight = self.blocks[1].norm.weight

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x) + self.blocks[0].linear.weight[0]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def resident_kb(folder):
    for thread in threading.enumerate():
        if thread.name == "lampwork-prefetch":
            thread.join()
    with open("/proc/self/smaps") as maps:  # noqa: PTH123
        return sum(map(int, re.findall(rf"{re.escape(str(folder))}.*\n(?:.*\n){{3}}Rss: +(\d+)", maps.read())))


WAYS = {
    "eager": lambda model, offload: offload(model),
    "whole, after": lambda model, offload: lw.compile(offload(model), **STRICTLY),
    "whole, before": lambda model, offload: offload(lw.compile(model, **STRICTLY)),
    "blocks, after": lambda model, offload: lw.compile_repeated_blocks(offload(model), **STRICTLY),
    "blocks, before": lambda model, offload: offload(lw.compile_repeated_blocks(model, **STRICTLY)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_diffusion_transformer(way, tmp_path):
    model, inputs = dit()
    expected, weights = model(*inputs), copy.deepcopy(model.state_dict())
    fast = WAYS[way](model, lambda one: lw.offload(one, directory=tmp_path))
    with lw.counters.expect(graphs=int(way != "eager")):
        assert_close(fast(*inputs), expected)
    with lw.no_recompile():
        assert_close(fast(*inputs), expected)
    assert_close(fast.state_dict(), weights)
    assert len(list(tmp_path.glob("*/*.safetensors"))) == len(model.transformer_blocks)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages have been written")
@pytest.mark.parametrize(
    ("way", "options", "groups"),
    [
        ("eager", {}, 2),
        ("eager", {"prefetch": False}, 1),
        ("eager", {"blocks_per_group": 2}, 4),
        ("eager", {"level": "leaf"}, 1),
        ("whole, after", {}, 2),
        ("blocks, before", {}, 2),
    ],
)
def test_only_the_running_group_and_the_next_are_in_memory(way, options, groups, tmp_path):
    model = Tower()
    expected = model(X)
    fast = WAYS[way](model, lambda one: lw.offload(one, directory=tmp_path, **options))
    for _ in range(2):
        assert_close(fast(X), expected)
        assert BLOCK_KB / 2 < resident_kb(tmp_path) < (groups + 1) * BLOCK_KB


@pytest.mark.parametrize("way", ["eager", "whole, after", "blocks, after"])
def test_swapped_weights_show_and_are_kept(way, tmp_path):
    model = Tower()
    eager, fast = copy.deepcopy(model), WAYS[way](model, lambda one: lw.offload(one, directory=tmp_path))
    fast(X)
    stored = [path.read_bytes() for path in tmp_path.glob("*/*")]
    adapter, replacement = torch.randn(WIDTH, 2) @ torch.randn(2, WIDTH), torch.randn(WIDTH, WIDTH)
    for one in (model, eager):
        one.blocks[3].linear.weight.data += adapter
        one.load_state_dict({"blocks.5.linear.weight": replacement}, strict=False, assign=True)
    with lw.no_recompile():
        assert_close([fast(X), fast(X), fast(X)], [eager(X)] * 3, atol=1e-4, rtol=1e-4)
    assert stored == [path.read_bytes() for path in tmp_path.glob("*/*")]


def test_training(tmp_path):
    model = Tower()
    models = copy.deepcopy(model), lw.offload(model, directory=tmp_path)
    with torch.enable_grad():
        for one in models:
            optimiser = torch.optim.SGD(one.parameters(), lr=0.01)
            for _ in range(2):
                one(X)[0, 0].backward()
                optimiser.step()
    assert_close(*(one.state_dict() for one in models))


def test_layouts_and_types_are_kept(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.PReLU()).to(torch.bfloat16, memory_format=torch.channels_last)
    weights = copy.deepcopy(model.state_dict())
    assert_close(lw.offload(model, directory=tmp_path).state_dict(), weights, check_stride=True)


def saved_tower(folder):
    model = Tower()
    weights = {name: weight for name, weight in model.state_dict().items() if name != "blocks.1.norm.weight"}
    for number in range(2):
        safetensors.torch.save_file(
            dict(list(weights.items())[number::2]), folder / f"{number}.safetensors", {"a": "b"}
        )
    with torch.device("meta"):
        return model, Tower()


def test_a_model_opens_from_its_own_files_and_never_writes_them(tmp_path):
    model, hollow = saved_tower(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    lw.offload(hollow, directory=tmp_path)
    assert hollow.head.weight is hollow.blocks[1].norm.weight
    for one in (model, hollow):
        one.blocks[2].linear.weight.mul_(2)
    assert_close([hollow(X), hollow(X), lw.onload(hollow)(X)], [model(X)] * 3)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_files_that_do_not_fit_change_nothing(tmp_path):
    _, hollow = saved_tower(tmp_path)
    hollow.blocks[4].norm = nn.LayerNorm(3, device="meta")
    with pytest.raises(
        lw.OffloadError, match=r"blocks.4.norm.weight is \(3,\) in the model, but \(512,\) in .*safetensors"
    ):
        lw.offload(hollow, directory=tmp_path)
    (tmp_path / "0.safetensors").write_text("no weights")
    with pytest.raises(lw.OffloadError, match=r"0.safetensors is not a safetensors file"):
        lw.offload(hollow, directory=tmp_path)
    (tmp_path / "0.safetensors").unlink()
    with pytest.raises(lw.OffloadError, match="blocks.0.linear.weight is on the meta device, and no safetensors file"):
        lw.offload(hollow, directory=tmp_path)
    assert all(weight.is_meta for weight in hollow.parameters())


def test_a_full_disk_leaves_the_model_whole(tmp_path, monkeypatch):
    def write(path, tensors, write=files.write):
        if len(list(path.parent.iterdir())) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        write(path, tensors)

    model = Tower()
    expected, addresses = model(X), [weight.data_ptr() for weight in model.parameters()]
    monkeypatch.setattr(files, "write", write)
    with pytest.raises(OSError, match="No space left"):
        lw.offload(model, directory=tmp_path)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert_close(model(X), expected)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("way", ["eager", "whole, after"])
@pytest.mark.parametrize(("spoil", "fault"), [(os.unlink, "is missing"), (lambda p: os.truncate(p, 9), "has changed")])
def test_a_missing_or_changed_file_is_named(way, spoil, fault, tmp_path):
    fast = WAYS[way](Tower(), lambda one: lw.offload(one, directory=tmp_path))
    fast(X)
    spoil(path := next(tmp_path.glob("*/group-4.safetensors")))
    for use in (lambda: fast(X), fast.state_dict, lambda: lw.onload(fast)):
        with pytest.raises(lw.OffloadError, match=f"{re.escape(str(path))} {fault}"):
            use()


def test_an_exception_inside_a_block_leaves_the_next_call_right(tmp_path):
    model = Tower()
    expected = model(X)
    handle = lw.offload(model, directory=tmp_path).blocks[3].norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(X)
    handle.remove()
    assert_close(model(X), expected)


def test_it_can_be_undone_and_leaves_no_file(tmp_path):
    (own := tmp_path / "group-0.safetensors").write_text("the user's")
    model = Tower()
    expected, duplicate = model(X), copy.deepcopy(lw.offload(model, directory=tmp_path))
    assert_close(lw.onload(model)(X), expected)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert list(tmp_path.iterdir()) == [own]
    assert_close(lw.offload(duplicate, directory=tmp_path)(X), expected)
    del duplicate
    gc.collect()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's"]


def test_groups():
    model = Tower()
    groups = find_groups(model, "block", 3)
    assert [len(group.modules) for group in groups] == [3, 3, 2]
    assert sum(len(group.weights) for group in groups) == 4 * DEPTH - 1
    assert len(find_groups(model, "leaf", 1)) == 2 * DEPTH + 1
    assert len(find_groups(Block(), "block", 1)) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.offload(Block(), level="layer"), "not 'layer'"),
        (lambda: lw.offload(Block(), blocks_per_group=0), "not 0"),
        (lambda: lw.offload(Block(), offload_device="meta"), "offload_device is meta"),
        (lambda: lw.offload(Block().to("meta")), "linear.weight is on the meta device"),
        (lambda: lw.offload(lw.offload(Block())), "offloaded already"),
        (lambda: lw.onload(Block()), "not offloaded"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("method", ["compile", "compile_repeated_blocks"])
def test_diffusers_own_calls(method, grouped, monkeypatch):
    torch.compiler.reset()
    model, inputs = dit()
    expected = model(*inputs)
    monkeypatch.setattr(type(model), "_repeated_blocks", ["BasicTransformerBlock"], raising=False)
    monkeypatch.setattr(type(model), "_supports_group_offloading", True)
    if grouped:
        model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    getattr(model, method)(backend="lampwork")
    graphs = lw.counters.graphs
    assert_close(model(*inputs), expected)
    assert lw.counters.graphs > graphs
    with lw.counters.expect(graphs=0):
        assert_close(model(*inputs), expected)
