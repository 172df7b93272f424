"""Ragged attention inside a CUDA graph: on the stand-in for `torch.cuda`, and on a GPU where there is one."""

import copy
import functools
import inspect
import math

import pytest
import torch

import lampwork as lw
from lampwork.attn import capture
from lampwork.attn.backends import flash, natten, triton
from lampwork.runtime.replay import by_size, cuda_recorder
from lampwork.runtime.replay.cuda_device import Gpu
from tests.attn import oracle
from tests.attn.conftest import PLACES
from tests.attn.test_attention_backends import (
    CASES,
    LENGTHS,
    LIBRARIES,
    Case,
    assert_agrees,
    check_case,
    operands_of,
    options_of,
    packed,
    paged,
    refusal,
)
from tests.runtime.replay.stand_in import Cuda

RAGGED = {name: case for name, case in CASES.items() if {"varlen", "key_lengths"} & case.options.keys()} | {
    "packed, mask": packed([5, 0, 4], [3, 2, 8], LIBRARIES, mask=torch.arange(9 * 13).view(9, 13) % 3 > 0),
    "packed, bias for each head": packed([5, 4], [3, 10], LIBRARIES, mask=torch.linspace(-1, 1, 26).view(2, 1, 13)),
    "key lengths, bias": Case({"key_lengths": LENGTHS, "mask": torch.linspace(-1, 1, 13)}, LIBRARIES),
    "key lengths, top left": Case({"key_lengths": LENGTHS, "causal": "top_left", "scale": 0.3}, LIBRARIES),
    "key lengths, no room": Case({"key_lengths": LENGTHS * 0}, ("natten",), keys=0, learns=False),
    "pages, soft cap": paged(256, ("natten", "sdpa"), softcap=1.5),
}
OWN_LIBRARIES = {"flash2": flash.LIBRARY2, "flash3": flash.LIBRARY3, "natten": natten.LIBRARY}

in_a_graph = pytest.mark.parametrize(
    "backend", [place for place in PLACES if place.values[0].name != "native"], ids=str, indirect=True
)


@pytest.mark.parametrize("case", RAGGED.values(), ids=RAGGED)
def test_what_a_graph_would_hold_has_the_same_answers_and_gradients(backend, monkeypatch, case):
    monkeypatch.setattr(capture, "is_capturing", lambda tensor: True)
    with refusal(backend.name, backend.name in case.refused_by):
        check_case(case, *backend, with_lse=backend.name != "sdpa")


@pytest.fixture
def gpu(backend, monkeypatch):
    if backend.device == "cuda":
        return Gpu.shared(torch.device("cuda", torch.cuda.current_device()))
    cuda = Cuda().install(monkeypatch)
    if backend.name in OWN_LIBRARIES:
        module = OWN_LIBRARIES[backend.name].module
        for name, function in inspect.getmembers(module, inspect.isfunction):
            monkeypatch.setattr(module, name, cuda.kernel(function))
    if backend.name == "triton":  # the stand-in does not see what Triton's interpreter does
        program = triton._program
        monkeypatch.setattr(triton, "_program", lambda *described: cuda.kernel(program(*described).__call__))
    return Gpu(torch.device("cpu"), cuda)


def ints(*numbers):
    return torch.tensor(numbers)


def indices_of(options):
    varlen = options.get("varlen")
    return options | ({} if varlen is None else vars(varlen))


def replayed(gpu, backend, case, changes, operands=None):
    """Captures a case, writes `changes` over its indices and replays. Returns the output, operands and options."""
    if backend.name in case.refused_by:
        pytest.skip(f"{backend.name} does not take this call")
    operands = operands or operands_of(case._replace(learns=False), backend.device)
    options = options_of(case._replace(options=copy.deepcopy(case.options)), backend.device)

    def run():
        return [lw.attention(*operands, **options, backend=backend.name)]

    gpu.warm_up(run, ())
    gpu.synchronize()
    with gpu.capturing() as graph:
        (output,) = run()
    for name, values in changes.items():
        indices_of(options)[name].copy_(values)
    graph.replay()
    return output, operands, options_of(case._replace(options=options), "cpu")


LATER = {
    "key lengths": {"key_lengths": ints(2, 13)},
    "pages": {"block_table": ints([0, -1], [1, 3], [2, 0]), "key_lengths": ints(9, 512, 257)},
    "small pages": {"block_table": ints([0, -1], [1, 3], [2, 0]), "key_lengths": ints(9, 32, 17)},
    "pages, packed": {"query_offsets": ints(0, 0, 7, 8), "key_lengths": ints(300, 9, 0), "maxima": ints(7, 7)},
    "packed": {"query_offsets": ints(0, 1, 13, 13), "key_offsets": ints(0, 2, 17, 19), "maxima": ints(12, 15)},
}


@in_a_graph
@pytest.mark.parametrize("name", LATER)
def test_a_replay_reads_new_indices_even_beyond_the_maxima_that_it_was_captured_with(gpu, backend, name):
    output, operands, options = replayed(gpu, backend, CASES[name], LATER[name])
    assert_agrees(lambda *_: (output,), lambda *exact: oracle.attention(*exact, **options)[:1], operands)


@in_a_graph
@pytest.mark.parametrize(
    ("name", "bad", "nearest"),
    [
        ("key lengths", {"key_lengths": ints(2**40, -3)}, {"key_lengths": ints(13, 0)}),
        (
            "pages",
            {"block_table": ints([4, -9], [2**33, 0], [1, 1]), "key_lengths": ints(513, 5, -1)},
            {"block_table": ints([3, 0], [3, 0], [1, 1]), "key_lengths": ints(512, 5, 0)},
        ),
        ("pages, packed", {"query_offsets": ints(-4, 99, 3, 7)}, {"query_offsets": ints(0, 8, 8, 8)}),
        (
            "packed",
            {"query_offsets": ints(3, 9, 2, 2**30), "key_offsets": ints(0, -5, 7, 21)},
            {"query_offsets": ints(0, 9, 9, 14), "key_offsets": ints(0, 0, 7, 20)},
        ),
    ],
    ids=["key lengths", "pages", "pages, packed", "packed"],
)
def test_a_replay_clamps_bad_indices(gpu, backend, name, bad, nearest):
    output, operands, options = replayed(gpu, backend, CASES[name], bad)
    for index, values in nearest.items():
        indices_of(options)[index].copy_(values)
    assert_agrees(lambda *_: (output,), lambda *exact: oracle.attention(*exact, **options)[:1], operands)


@in_a_graph
def test_a_replay_reads_no_key_past_the_length(gpu, backend):
    case = CASES["key lengths"]
    clean = operands_of(case, backend.device)
    spoilt = [clean[0], *(x.index_fill(1, torch.arange(7, 13, device=x.device), math.nan) for x in clean[1:])]
    output, _, options = replayed(gpu, backend, case, {}, spoilt)
    assert_agrees(lambda *_: (output,), lambda *exact: oracle.attention(*exact, **options)[:1], clean)


@in_a_graph
@pytest.mark.filterwarnings("error::lampwork.PerformanceWarning")
@pytest.mark.parametrize("mode", ["piecewise", "full"])
def test_a_step_of_decoding_is_recorded_whole(gpu, backend, monkeypatch, mode):
    if backend.name == "natten":
        pytest.skip("natten takes no pages")

    def step(query, key, value, block_table, key_lengths):
        pages = {"block_table": block_table, "key_lengths": key_lengths}
        return lw.attention(query * 2, key, value, causal="bottom_right", backend=backend.name, **pages) + 1

    monkeypatch.setattr(by_size, "recorder_for", lambda _: functools.partial(cuda_recorder.record_on_cuda, gpu))
    compiler = "eager" if backend.device == "cpu" else "inductor"
    split_ops = ["lampwork::attention"] if mode == "full" else []
    fast = lw.compile(step, backend=compiler, fullgraph=True, replay=mode, replay_sizes=[3], split_ops=split_ops)
    operands, table = operands_of(paged(256, (), queries=1), backend.device), ints([0, 1], [2, 3], [3, 0])

    def call(function, *lengths):
        return function(*operands, table.to(backend.device), ints(*lengths).to(backend.device))

    with torch.inference_mode():
        with pytest.raises(ValueError, match=r"key_lengths\[1\] is 513"):
            call(fast, 1, 513, 0)
        call(fast, 1, 2, 3)
        assert_agrees(lambda *_: (call(fast, 300, 7, 0),), lambda *_: (call(step, 300, 7, 0).double().cpu(),), operands)
        assert torch.equal(call(fast, 1, 513, 0), call(fast, 1, 512, 0))  # only a replay would not raise
