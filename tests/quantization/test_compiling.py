"""`quantize=`, `calibration=` and `keep_float=` on a model that keeps its floats."""

import copy
import gc
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.ir.interpreter import interpret
from lampwork.runtime import constants
from lampwork.support import config
from lampwork.targets.cpu.target import CpuTarget
from tests.quantization.models import Decoder, Pictures, calls, error

STRICT = {"fullgraph": True, "strict": True}
MOST_ERROR = {"int8": 0.02, "int4": 0.1}


def formats(compiled):
    return {one.name.removesuffix(".weight"): one.format for one in lw.explain(compiled).weights}


@pytest.mark.parametrize(("kind", "format"), [(Decoder, "int8"), (Decoder, "int4"), (Pictures, "int8")])
@pytest.mark.parametrize("calibrates", [False, True], ids=["plain", "calibrated"])
def test_one_graph_is_near_eager_at_every_size(kind, format, calibrates):
    model = kind()
    fast = lw.compile(model, quantize=format, calibration=calls(model) if calibrates else None, dynamic=True, **STRICT)
    for batch, length in [(2, 9), (3, 50), (5, 7)]:
        x = model.example(batch, length)
        assert 1e-3 < error(fast(x), model(x)) < MOST_ERROR[format]
    assert lw.explain(fast).graphs == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_16_bits(dtype):
    model, ids = Decoder(), Decoder.example()
    result = lw.compile(copy.deepcopy(model).to(dtype), quantize="int8", **STRICT)(ids)
    assert result.dtype == dtype
    assert error(result, model(ids)) < 0.02


@pytest.mark.parametrize("kept", [[], ["*.value"]])
def test_attention_is_rounded_only_between_quantized_layers(kept):
    model, ids = Decoder(), Decoder.example(length=130)
    fast = lw.compile(model, quantize="int8", keep_float=kept, **STRICT)
    assert error(fast(ids), model(ids)) < MOST_ERROR["int8"]
    assert (".may_round = true" in lw.explain(fast).source) == (not kept)


def test_every_target_gives_the_interpreters_result(each_target):
    """The first layers see equal inputs, so they round alike."""

    class Both(nn.Sequential):
        def forward(self, x):
            return self[0](x.flatten(2).mT), self[1](x), self[2](x.argmax(1))

    def interpreted(graph, inputs):
        def finish(lowered):
            graph = lowered.schedule(CpuTarget(options)).schedule.graph
            return lambda *arguments: interpret(graph, arguments)

        return NativeBackend(options, finish).for_graph(graph, inputs).run

    options, x = config.resolve(), torch.randn(2, 64, 5, 6)
    model = lw.quantize(Both(nn.Linear(64, 70), nn.Conv2d(64, 32, 3, padding=1), nn.Embedding(64, 80)), "int4")
    for ours, defined, unrounded in zip(
        lw.compile(model, **STRICT)(x), lw.compile(model, backend=interpreted)(x), model(x), strict=True
    ):
        assert error(ours, defined) <= max(error(unrounded, defined) / 10, 1e-6)


def test_explain_names_each_weight_and_why_any_is_float():
    model, ids = Decoder(), Decoder.example()
    fast = lw.compile(model, quantize="int4", keep_float=["*.down"])
    fast(ids)
    linear = dict.fromkeys((f"blocks.0.{name}" for name in ("query", "key", "value", "out", "up")), "int4")
    assert formats(fast) == {"table": "int8", "router": "float", "blocks.0.down": "float", **linear}
    assert "router.weight: float, because it is smaller than 64 by 64" in str(lw.explain(fast))
    assert "blocks.0.down.weight: float, because keep_float names it" in str(lw.explain(fast))
    (plain := lw.compile(model))(ids)
    assert not formats(plain)


def test_int4_keeps_8_bits_for_an_untied_head_and_for_small_layers():
    sizes = [(256, 2048), (2048, 256), (256, 64), (64, 256), (256, 600)]
    model = nn.Sequential(nn.Embedding(600, 256), *(nn.Linear(*size) for size in sizes))
    fast = lw.compile(model, quantize="int4")
    fast(torch.arange(5))
    assert list(formats(fast).values()) == ["int8", "int4", "int4", "int8", "int8", "int8"]


def test_activations_are_rounded_once_by_the_kernel_that_makes_them():
    model, ids = Decoder(), Decoder.example()
    for calibration in (None, calls(model)):
        fast = lw.compile(model, quantize="int8", calibration=calibration)
        fast(ids)
        source = lw.explain(fast).source
        # The inputs of the three projections, `out`, `up`, `down` and the head. Only attention's is rounded apart.
        assert source.count("lw_round_tile(") == 5
        assert source.count(", tile);") == 2


def test_calibrated_bytes_pass_from_one_convolution_to_the_next():
    model, image = Pictures(), Pictures.example()
    fast = lw.compile(model, quantize="int8", calibration=calls(model, 8), **STRICT)
    fast(image)
    assert {name for name, format in formats(fast).items() if "fixed" in format} == {"dense", "pointwise", "grouped"}
    assert lw.explain(fast).source.count(", tile);") == lw.explain(fast).source.count("lw_round_tile(") == 3


def with_outliers(rows):
    mixing = torch.randn(24, 256, generator=torch.Generator().manual_seed(1))
    return (torch.randn(rows, 24) @ mixing + torch.randn(rows, 256)) * torch.where(torch.arange(256) % 50 == 0, 30, 1)


def test_calibration_makes_up_for_rounding():
    model, x = nn.Linear(256, 128), with_outliers(64)
    plain, calibrated = (
        lw.compile(model, quantize="int4", calibration=one)(x) for one in (None, [(with_outliers(512),)])
    )
    assert error(calibrated, model(x)) < error(plain, model(x)) / 4


def test_a_layer_whose_result_cancels_gets_16_bits():
    def nearly_equal(rows):
        return torch.randn(rows, 1) * 10 + torch.randn(rows, 128)

    model, x = nn.Sequential(nn.Linear(128, 64, bias=False)), nearly_equal(50)
    model[0].weight.sub_(model[0].weight.mean(1, keepdim=True))
    fast = lw.compile(model, quantize="int8", calibration=[(nearly_equal(500),)])
    assert error(fast(x), model(x)) < error(lw.compile(model, quantize="int8")(x), model(x)) / 1.3
    assert formats(fast) == {"0": "int8 with 16-bit activations"}


def test_calibration_leaves_no_trace_and_takes_any_iterable():
    model = Pictures().train()
    images, before, state = calls(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    lw.compile(model, quantize="int8", calibration=({"image": image} for (image,) in images))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert state.equal(torch.get_rng_state())
    assert all(one.grad is None for one in model.parameters())


@pytest.mark.parametrize("calibrates", [False, True], ids=["plain", "calibrated"])
def test_what_is_not_finite_reaches_the_result(calibrates):
    model, image = Pictures(), Pictures.example(4)
    fast = lw.compile(model, quantize="int8", calibration=calls(model) if calibrates else None)
    image[0, 0, 0, 0], image[2, 1, 9, 9] = math.nan, math.inf
    assert not (fast(image).isfinite() & ~model(image).isfinite()).any()
    assert fast(image)[1::2].isfinite().all()
    model.pointwise.weight[3, 4] = math.nan
    assert not (fast(image).isfinite() & ~model(image).isfinite()).any()


def test_a_calibrated_model_follows_its_weights_and_can_be_copied():
    model, ids = Decoder(), Decoder.example()
    fast = lw.compile(model, quantize="int4", calibration=calls(model))
    first = fast(ids)
    assert copy.deepcopy(fast)(ids).equal(first)
    saved = pickle.dumps(fast)
    model.load_state_dict(Decoder().state_dict())
    assert error(fast(ids), model(ids)) < MOST_ERROR["int4"]
    del fast
    gc.collect()
    assert pickle.loads(saved)(ids).equal(first)


def test_weights_in_any_layout_and_computed_ones():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.turned, self.joined = nn.Parameter(torch.randn(96, 130)), nn.Parameter(torch.randn(200, 96))
            self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(96, 32, 3))
            self.wider = nn.ConvTranspose1d(96, 32, 3)

        def forward(self, x):
            halves = [F.linear(x.mT, half) for half in self.joined.chunk(2)]
            return (
                x.mT @ self.turned,
                *halves,
                F.linear(x.mT, torch.cat([self.turned.T, self.joined])),
                self.normed(x),
                self.wider(x),
            )

    model, x = Odd(), torch.randn(3, 96, 50)
    for calibration in (None, [(torch.randn(3, 96, 50),)]):
        results = lw.compile(model, quantize="int8", calibration=calibration, **STRICT)(x)
        assert all(1e-3 < error(*pair) < 0.02 for pair in zip(results, model(x), strict=True))


def test_an_index_out_of_range_raises_and_no_rows_are_no_trouble():
    fast = lw.compile(Decoder(), quantize="int8")
    with pytest.raises(IndexError):
        fast(torch.tensor([[1, 300]]))
    assert lw.compile(nn.Linear(64, 64), quantize="int8")(torch.ones(0, 64)).shape == (0, 64)


def test_graphs_and_blocks_share_what_they_can_and_free_it():
    gc.collect()
    before = len(constants._shared)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3)))
    eager = copy.deepcopy(model)
    lw.compile_repeated_blocks(model, [type(model[0])], quantize="int8", dynamic=False)
    with lw.counters.expect(graphs=2):
        for x in (torch.randn(1, 64), torch.randn(5, 64)):
            assert 1e-3 < error(model(x), eager(x)) < 0.03
    assert len(constants._shared) == before + 3
    del model
    gc.collect()
    assert len(constants._shared) == before


class Split(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = torch.ops.aten.tanh.default(layer(x))
        return x


@pytest.mark.parametrize("options", [{}, {"split_ops": "aten::tanh", "replay_sizes": (2,)}], ids=["whole", "replayed"])
def test_a_stored_graph_has_its_own_choices(options):
    model, x = Split(*(nn.Linear(64, 64) for _ in range(3))), torch.randn(2, 64)
    results, calibration = [], [(torch.randn(99, 64),)]
    for choices in ({}, {"keep_float": "1"}, {"keep_float": "1", "calibration": calibration}):
        for traces in (1, 0):
            with lw.counters.expect(traces=traces):
                fast = lw.compile(model, quantize="int8", **choices, **options)
                results += [fast(x), fast(x)]
            assert formats(fast) == {"0": "int8", "1": "float" if choices else "int8", "2": "int8"}
    assert len({one.numpy().tobytes() for one in results}) == 3
    assert max(error(one, model(x)) for one in results) < 0.03


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"quantize": "int2"}, ValueError, "quantize must be one of 'int8', 'int4', not 'int2'"),
        ({"keep_float": ["head"]}, ValueError, "go with quantize="),
        (
            {"quantize": "int8", "keep_float": ["down"]},
            ValueError,
            r"'down', which matches no module of Decoder; did you mean '\*.down'",
        ),
        ({"quantize": "int8", "keep_float": [3]}, TypeError, "names of modules, not 3"),
        ({"quantize": "int8", "calibration": []}, ValueError, "no calls"),
        ({"quantize": "int8", "calibration": torch.ones(2)}, TypeError, "a list of calls"),
        ({"quantize": "int8", "calibration": [torch.ones(2)]}, TypeError, "call 0 must be a tuple"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        lw.compile(Decoder(), **arguments)


def test_where_it_cannot_apply():
    with pytest.raises(lw.UnsupportedError, match="only the native backend"):
        lw.compile(nn.Linear(2, 2), quantize="int8", backend="eager")(torch.ones(2))
    with pytest.raises(TypeError, match="need a module or one of its methods"):
        lw.compile(lambda x: x, quantize="int8", keep_float="head")
    with pytest.raises(TypeError, match=r"call lw\.quantize on the model first"):
        lw.compile_repeated_blocks(Decoder(blocks=2), quantize="int8", keep_float="head")
