"""Offload from an accelerator: against the stand-in, and on a GPU where there is one."""

import copy
import os
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.offloading.transfers import Transfers, _SideStream
from tests.diffusion import dit
from tests.offloading import stand_in as stand_ins
from tests.offloading.models import BLOCK_KB, DEPTH, WAYS, WIDTH, Tower, X, combined
from tests.offloading.quantized import Quantized, quantized

REAL = [pytest.param("gpu", marks=pytest.mark.cuda)] if torch.cuda.is_available() else []


@pytest.fixture
def stand_in(monkeypatch):
    return stand_ins.StandIn(monkeypatch)


@pytest.fixture(params=["stand-in", *REAL])
def gpu(request):
    if request.param == "gpu":
        yield
    else:
        stand_in = request.getfixturevalue("stand_in")
        yield
        assert stand_in.finish() == []


def twins(model):
    """The model, and a copy of it that is wholly on the device."""
    return model, copy.deepcopy(model).to("cuda")


def quantized_twins():
    model, resident = twins(Tower())
    for own, other in zip(quantized(model).blocks, resident.blocks, strict=True):
        other.linear.weight = nn.Parameter(own.linear.weight.to("cuda"), requires_grad=False)
    return model, resident


def offloaded(model, **options):
    return lw.offload(model, onload_device="cuda", **options)


def agree(model, resident):
    x = X.to("cuda")
    assert_close(model(x), resident(x))


def same_weights(model, resident):
    assert_close(*({name: x.to("cpu") for name, x in one.state_dict().items()} for one in (model, resident)))


def is_at_rest(model, stand_in):
    weights = [block.linear.weight for block in model.blocks]
    return all(type(weight) is nn.Parameter and not stand_in.holds(weight) for weight in weights)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, 2),
        ({"prefetch": False}, 1),
        ({"non_blocking": False}, 2),
        ({"blocks_per_group": 3}, 6),
        ({"level": "leaf"}, 1),
    ],
)
def test_the_rules_are_kept_and_two_groups_are_on_the_device(options, blocks, on_disk, stand_in, tmp_path):
    model, resident = twins(Tower())
    offloaded(model, directory=tmp_path if on_disk else None, **options)
    for _ in range(2):
        agree(model, resident)
        assert is_at_rest(model, stand_in)
        for one in (model, resident):
            one.blocks[-1].linear.weight.data *= 2
    assert stand_in.peak_bytes // 1024 // BLOCK_KB == blocks
    assert stand_in.finish() == []


def test_each_copy_starts_before_the_previous_block_runs(stand_in, monkeypatch):
    def start(self, weights, start=_SideStream.start):
        stand_in.note("start")
        return start(self, weights)

    model = offloaded(Tower())
    monkeypatch.setattr(_SideStream, "start", start)
    for block in model.blocks:
        block.norm.register_forward_hook(lambda *_: stand_in.note("run"))
    stand_in.log.clear()  # of pinning, which is done once
    model(X.to("cuda"))
    assert stand_in.log == ["start", *["wait", "start", "run"] * (DEPTH - 1), "wait", "run"]


@pytest.mark.parametrize(
    ("owner", "omitted", "breach"),
    [
        (torch.Tensor, "record_stream", "freed while the compute stream"),
        (_SideStream, "settle", "written while a copy"),
    ],
)
def test_the_stand_in_notices_a_broken_rule(owner, omitted, breach, stand_in, monkeypatch):
    monkeypatch.setattr(owner, omitted, lambda self, *_: self)
    model = offloaded(Tower())
    model(X.to("cuda"))
    model.blocks[-1].linear.weight.zero_()
    (found,) = stand_in.finish()
    assert breach in found


def test_the_stand_in_notices_memory_that_is_not_pinned(stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    offloaded(Tower(), directory=tmp_path)(X.to("cuda"))
    (found,) = stand_in.finish()
    assert "not pinned" in found


def test_the_stand_in_rounds_pinned_memory_up(stand_in):
    kept = torch.empty(1025, dtype=torch.uint8).pin_memory()
    assert (kept[1000:].is_pinned(), stand_in.pinned_bytes) == (True, 2048)


@pytest.fixture
def pinned_bytes(gpu, request):
    if request.node.callspec.params["gpu"] == "gpu":
        return lambda: torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    return lambda: request.getfixturevalue("stand_in").pinned_bytes


@pytest.mark.parametrize("depth", [7, 33, 100])
def test_pinned_memory_is_little_more_than_the_weights(depth, pinned_bytes):
    model, resident = twins(nn.Sequential(*(nn.Linear(WIDTH + 1, WIDTH + 1) for _ in range(depth))))
    before, size = pinned_bytes(), sum(weight.nbytes for weight in model.parameters())
    x = torch.randn(3, WIDTH + 1).to("cuda")
    assert_close(offloaded(model)(x), resident(x))
    assert all(weight.is_pinned() for weight in model.parameters())
    assert pinned_bytes() - before < 1.2 * size


def test_a_pinned_weight_keeps_its_layout_and_a_storage_of_its_own(gpu):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.PReLU(), nn.Conv2d(4, 4, 3).double())
    weights = copy.deepcopy(model.to(memory_format=torch.channels_last).state_dict())
    assert_close(offloaded(model).state_dict(), weights, check_stride=True)
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in model.parameters())


def test_the_stand_in_notices_compute_that_does_not_wait(stand_in, monkeypatch):
    monkeypatch.setattr(stand_ins.Stream, "wait_event", lambda *_: None)
    assert offloaded(Tower())(X.to("cuda")).isnan().all()


def test_the_stand_in_notices_copies_that_run_ahead(stand_in, monkeypatch):
    monkeypatch.setattr(stand_ins.Event, "synchronize", lambda _: None)
    offloaded(Tower())(X.to("cuda"))
    assert stand_in.peak_bytes // 1024 // BLOCK_KB == DEPTH


def test_a_device_without_streams(stand_in, monkeypatch):
    monkeypatch.setattr(Transfers, "to", lambda device, pages, _: Transfers(device, pages))
    model, resident = twins(Tower())
    agree(offloaded(model), resident)
    assert stand_in.log == []


@pytest.mark.parametrize("way", WAYS[1:])
def test_compiled_blocks_share_a_graph(way, gpu):
    model, resident = twins(Tower())
    fast = combined(model, way, "auto", onload_device="cuda")
    with lw.counters.expect(graphs=1):
        agree(fast, resident)
    with lw.no_recompile():
        agree(fast, resident)
        agree(copy.deepcopy(fast), resident)
        same_weights(fast, resident)


def test_inference_mode_costs_no_more_graphs(gpu):
    model, resident = twins(Tower())
    with torch.inference_mode(), lw.counters.expect(graphs=1):
        agree(combined(model, "blocks, after", "auto", onload_device="cuda"), resident)


def test_leaves_inside_compiled_blocks(gpu):
    model, resident = twins(Tower())
    agree(lw.compile_repeated_blocks(offloaded(model, level="leaf"), on_limit="error"), resident)


def test_one_graph_for_the_whole_model_is_refused_with_advice(gpu):
    with pytest.raises(lw.UnsupportedError, match="use compile_repeated_blocks"):
        lw.compile(offloaded(Tower()), fullgraph=True)(X.to("cuda"))


@pytest.mark.parametrize("way", ["eager", pytest.param("whole, after", marks=pytest.mark.slow)])
def test_a_diffusion_transformer_uses_part_of_a_block_from_outside(way, gpu):
    model, inputs = dit()
    model, resident = twins(model)
    fast, inputs = offloaded(model), [x.to("cuda") for x in inputs]
    assert_close((fast if way == "eager" else lw.compile(fast, on_limit="error"))(*inputs), resident(*inputs))


def test_adapters_and_replaced_weights_are_brought_too(gpu):
    model, resident = twins(Tower())
    agree(offloaded(model), resident)
    adapter, replacement = nn.Linear(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
    for one, device in ((model, "cpu"), (resident, "cuda")):
        one.blocks[2].linear = nn.Sequential(one.blocks[2].linear, copy.deepcopy(adapter).to(device))
        one.load_state_dict({"blocks.5.linear.weight": replacement.to(device)}, strict=False, assign=True)
    agree(model, resident)


@pytest.mark.parametrize(
    ("through", "numbers"),
    [(lambda weight: weight, (0, 2, 3)), (lambda weight: weight.data, (2, 3))],
    ids=["itself", "data"],
)
def test_weights_that_a_call_writes_are_kept(through, numbers, gpu):
    def write(model, number):
        through(model.blocks[number].linear.weight).mul_(2)

    model, resident = twins(Tower())
    for one in (offloaded(model), resident):
        for number in numbers:  # block 0 has run, 2 is running, and 3 is on its way
            one.blocks[2].register_forward_pre_hook(lambda *_, one=one, number=number: write(one, number))
    agree(model, resident)
    same_weights(model, resident)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_quantized_weights_move_with_their_inner_tensors(mode, on_disk, gpu, tmp_path):
    model, resident = quantized_twins()
    weight = model.blocks[2].linear.weight
    reference, usual = weakref.ref(weight), weight.scales.clone()
    offloaded(model, directory=tmp_path if on_disk else None)
    for _ in range(2):
        with mode():
            agree(model, resident)
        assert (type(weight), weight.device.type, weight.scales.is_pinned()) == (Quantized, "cpu", not on_disk)
        assert_close(weight.scales, usual)
    agree(lw.onload(model), resident)
    assert model.blocks[2].linear.weight is reference()


def test_quantized_blocks_share_a_graph(gpu):
    model, resident = quantized_twins()
    fast = lw.compile_repeated_blocks(offloaded(model), backend="eager", fullgraph=True, on_limit="error")
    with lw.counters.expect(graphs=1):
        agree(fast, resident)
        agree(fast, resident)


def test_quantized_weights_that_a_call_writes_are_kept(gpu):
    def write(block):
        block.linear.weight.mul_(2)

    model, resident = quantized_twins()
    for one in (offloaded(model), resident):
        for block in (one.blocks[0], one.blocks[2], one.blocks[3]):
            one.blocks[2].register_forward_pre_hook(lambda *_, block=block: write(block))
    agree(model, resident)
    agree(model, resident)


def test_a_subclass_that_hides_its_inner_tensors_is_refused(gpu):
    class Hiding(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    model = Tower()
    model.blocks[1].register_buffer("table", torch.Tensor._make_wrapper_subclass(Hiding, (2,)))
    with pytest.raises(lw.UnsupportedError, match="blocks.1.table is a Hiding"):
        offloaded(model)


def test_a_block_can_be_called_alone(gpu):
    model, resident = twins(Tower())
    agree(offloaded(model).blocks[2], resident.blocks[2])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("then", [agree, same_weights])
def test_an_exception_inside_a_block_leaves_the_next_use_right(error, then, stand_in):
    def fail(*_):
        raise error

    model, resident = twins(Tower())
    with offloaded(model).blocks[3].norm.register_forward_hook(fail), pytest.raises(error):
        model(X.to("cuda"))
    assert is_at_rest(model, stand_in) == (error is ValueError)
    then(model, resident)
    assert is_at_rest(model, stand_in)
    assert stand_in.finish() == []


def test_a_changed_file_is_named(gpu, tmp_path):
    model = offloaded(Tower(), directory=tmp_path)
    os.truncate(path := next(tmp_path.glob("*/group-4.safetensors")), 9)
    with pytest.raises(lw.OffloadError, match=f"{re.escape(str(path))} has changed"):
        model(X.to("cuda"))


def test_threads_take_turns(gpu):
    model, resident = twins(Tower())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(agree), [offloaded(model)] * 6, [resident] * 6))


def test_gradients_are_refused(gpu):
    model, resident = twins(Tower())
    with torch.enable_grad(), pytest.raises(lw.UnsupportedError, match="use torch.no_grad"):
        offloaded(model)(X.to("cuda"))
    agree(model, resident)


def test_a_copy_is_offloaded_by_itself_and_either_can_be_undone(gpu, tmp_path):
    model, resident = twins(Tower())
    other = copy.deepcopy(offloaded(model, directory=tmp_path))
    agree(pickle.loads(pickle.dumps(model)), resident)
    for one in (model, other):
        agree(one, resident)
        agree(lw.onload(one), resident)
        assert not any(module._forward_pre_hooks or module._forward_hooks for module in one.modules())
    assert list(tmp_path.iterdir()) == []
