import copy
import errno
import gc
import os
import re
import shutil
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
from lampwork.offloading.paging import Pager
from tests.diffusion import dit
from tests.engines import slow_with_inductor
from tests.offloading.models import BLOCK_KB, DEPTH, WAYS, WIDTH, Block, Tower, X, combined
from tests.offloading.quantized import quantized


def resident_kb(folder):
    for thread in threading.enumerate():
        if thread.name == "lampwork-prefetch":
            thread.join()
    with open("/proc/self/smaps") as maps:  # noqa: PTH123
        return sum(map(int, re.findall(rf"{re.escape(str(folder))}.*\n(?:.*\n){{3}}Rss: +(\d+)", maps.read())))


def on_disk(model, way, engine, folder, **options):
    return combined(model, way, engine.backend, onload_device=engine.device, directory=folder, **options)


def agrees_and_shares_its_graph(model, inputs, way, engine, folder):
    inputs, weights = [x.to(engine.device) for x in inputs], copy.deepcopy(model.state_dict())
    expected, fast = copy.deepcopy(model).to(engine.device)(*inputs), on_disk(model, way, engine, folder)
    graphs = lw.counters.graphs
    assert_close(fast(*inputs), expected)
    if engine.device == "cpu" or way.startswith("blocks"):  # from a GPU, a whole model is cut at its blocks
        assert lw.counters.graphs - graphs == (way != "eager")
    with lw.no_recompile():
        assert_close(fast(*inputs), expected)
    assert_close(fast.state_dict(), weights, check_device=False)


@pytest.mark.parametrize("way", WAYS)
def test_tied_weights_and_one_that_is_used_outside_its_block(way, engine, tmp_path):
    agrees_and_shares_its_graph(Tower(), [X], way, engine, tmp_path)


@slow_with_inductor
@pytest.mark.parametrize("way", WAYS)
def test_a_diffusion_transformer(way, engine, tmp_path):
    model, inputs = dit()
    agrees_and_shares_its_graph(model, inputs, way, engine, tmp_path)
    assert len(list(tmp_path.glob("*/*.safetensors"))) == len(model.transformer_blocks)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages have been written")
@pytest.mark.parametrize(
    ("way", "backend", "options", "groups"),
    [
        ("eager", None, {}, 2),
        ("eager", None, {"prefetch": False}, 1),
        ("eager", None, {"blocks_per_group": 2}, 4),
        ("eager", None, {"level": "leaf"}, 1),
        *((way, backend, {}, 2) for way in ("whole, after", "blocks, before") for backend in ("native", "inductor")),
    ],
)
def test_only_the_running_group_and_the_next_are_in_memory(way, backend, options, groups, tmp_path, monkeypatch):
    def arrive(pager, group, arrive=Pager.arrive):
        seen.append(resident_kb(tmp_path))
        arrive(pager, group)

    model, seen = Tower(), []
    expected, fast = model(X), combined(model, way, backend, directory=tmp_path, **options)
    fast(X)
    monkeypatch.setattr(Pager, "arrive", arrive)
    assert_close(fast(X), expected)
    seen.append(resident_kb(tmp_path))
    assert len(seen) > DEPTH
    assert BLOCK_KB / 2 < max(seen) < (groups + 1) * BLOCK_KB


@slow_with_inductor
@pytest.mark.parametrize("way", ["eager", "whole, after", "blocks, after"])
def test_swapped_weights_show_and_are_kept(way, engine, tmp_path):
    model, x = Tower(), X.to(engine.device)
    eager, fast = copy.deepcopy(model), on_disk(model, way, engine, tmp_path)
    fast(x)
    stored = [path.read_bytes() for path in tmp_path.glob("*/*")]
    adapter, replacement = torch.randn(WIDTH, 2) @ torch.randn(2, WIDTH), torch.randn(WIDTH, WIDTH)
    for one in (model, eager):
        one.blocks[3].linear.weight.data += adapter
        one.load_state_dict({"blocks.5.linear.weight": replacement}, strict=False, assign=True)
    with lw.no_recompile():
        assert_close([fast(x), fast(x), fast(x)], [eager.to(engine.device)(x)] * 3, atol=1e-4, rtol=1e-4)
    assert stored == [path.read_bytes() for path in tmp_path.glob("*/*")]


def test_pages_are_released_before_the_call_returns(tmp_path, monkeypatch):
    """Or a write just after the call could be dropped with its page."""
    threads = set()
    monkeypatch.setattr(files.Pages, "release", lambda _: threads.add(threading.current_thread()))
    lw.offload(Tower(), directory=tmp_path)(X)
    assert threads == {threading.current_thread()}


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


def test_quantized_weights_rest_on_disk(tmp_path):
    model = quantized(Tower())
    expected, weight = model(X), model.blocks[2].linear.weight
    assert_close(lw.offload(model, directory=tmp_path)(X), expected)
    stored = safetensors.torch.load_file(next(tmp_path.glob("*/group-2.safetensors")))
    assert_close(stored["blocks.2.linear.weight.integers"], weight.integers)
    if sys.platform == "linux":  # the integers take a quarter of the floats' room
        assert BLOCK_KB / 4 < resident_kb(tmp_path) < DEPTH * BLOCK_KB / 4
    assert_close(lw.onload(model)(X), expected)
    assert model.blocks[2].linear.weight is weight
    assert list(tmp_path.iterdir()) == []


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
    shutil.copy(tmp_path / "0.safetensors", variant := tmp_path / "0.fp16.safetensors")
    with pytest.raises(lw.OffloadError, match=r"is in both .*0.fp16.safetensors and .*0.safetensors"):
        lw.offload(hollow, directory=tmp_path)
    variant.unlink()
    (tmp_path / "0.safetensors").write_text("no weights")
    with pytest.raises(lw.OffloadError, match=r"0.safetensors is not a safetensors file"):
        lw.offload(hollow, directory=tmp_path)
    (tmp_path / "0.safetensors").unlink()
    with pytest.raises(lw.OffloadError, match="blocks.0.linear.weight is on the meta device, and no safetensors file"):
        lw.offload(hollow, directory=tmp_path)
    assert all(weight.is_meta for weight in hollow.parameters())


def test_a_full_disk_leaves_the_model_whole(tmp_path, monkeypatch):
    def contents(header, tensors, contents=files.safetensors.contents):
        yield from contents(header, tensors)
        if len(list(tmp_path.glob("*/*"))) == 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = Tower()
    expected, addresses = model(X), [weight.data_ptr() for weight in model.parameters()]
    monkeypatch.setattr(files.safetensors, "contents", contents)
    with pytest.raises(OSError, match="No space left.*group-3.safetensors"):
        lw.offload(model, directory=tmp_path)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert_close(model(X), expected)
    assert list(tmp_path.iterdir()) == []


@slow_with_inductor
@pytest.mark.parametrize("way", ["eager", "whole, after"])
@pytest.mark.parametrize(("spoil", "fault"), [(os.unlink, "is missing"), (lambda p: os.truncate(p, 9), "has changed")])
def test_a_missing_or_changed_file_is_named(way, spoil, fault, engine, tmp_path):
    fast, x = on_disk(Tower(), way, engine, tmp_path), X.to(engine.device)
    fast(x)
    spoil(path := next(tmp_path.glob("*/group-4.safetensors")))
    for use in (lambda: fast(x), fast.state_dict, lambda: lw.onload(fast)):
        with pytest.raises(lw.OffloadError, match=f"{re.escape(str(path))} {fault}"):
            use()


def test_a_file_of_weights_outside_the_blocks_is_checked_too(tmp_path):
    weights = Tower().state_dict()
    safetensors.torch.save_file({"head.bias": weights.pop("head.bias")}, head := tmp_path / "head.safetensors")
    safetensors.torch.save_file({name: x.clone() for name, x in weights.items()}, tmp_path / "rest.safetensors")
    with torch.device("meta"):
        hollow = Tower()
    lw.offload(hollow, directory=tmp_path)
    os.truncate(head, 0)
    with pytest.raises(lw.OffloadError, match="head.safetensors has changed"):
        hollow(X)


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
