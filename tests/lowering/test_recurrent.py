"""LSTM, GRU and RNN."""

import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close

import lampwork as lw
from tests.agreement import assert_native
from tests.quantization.models import error

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:LSTM with projections")]

LAYERS = {
    "lstm": lambda: nn.LSTM(7, 19, 2, batch_first=True),
    "projected": lambda: nn.LSTM(7, 19, 2, bidirectional=True, proj_size=5, bias=False),
    "gru": lambda: nn.GRU(7, 19, 2, bidirectional=True, dropout=0.5).eval(),
    "tanh": lambda: nn.RNN(7, 19, batch_first=True, bidirectional=True),
    "relu": lambda: nn.RNN(7, 19, 3, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_one_graph_serves_every_length(name):
    assert_native(LAYERS[name](), (randn(3, 5, 7),), (randn(4, 33, 7),), (randn(2, 2, 7),))


def test_a_given_state_and_no_batch():
    assert_native(nn.LSTM(7, 19), (randn(5, 7), (randn(1, 19), randn(1, 19))))
    assert_native(nn.GRU(7, 19).double(), (randn(5, 2, 7).double(), randn(1, 2, 19).double()))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_packed_argument(name):
    layer = LAYERS[name]()
    fast = lw.compile(layer, dynamic=True, fullgraph=True, strict=True)
    for lengths in ((4, 2), (5, 3, 3, 1)):
        packed = pack_sequence([randn(length, 7) for length in lengths])
        assert_close(fast(packed), layer(packed))
    assert (lw.explain(fast).graphs, lw.explain(fast).notes) == (1, [])
    with pytest.raises(RuntimeError):
        fast(PackedSequence(packed.data, packed.batch_sizes + 1))


class Tagger(nn.Module):
    def __init__(self, keeps_length=False):
        super().__init__()
        self.lstm, self.keeps_length = nn.LSTM(7, 19, batch_first=True, bidirectional=True), keeps_length

    def forward(self, x, lengths):
        packed, (last, _) = self.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return *pad_packed_sequence(packed, True, -1.0, x.shape[1] if self.keeps_length else None), last


CALLS = [(randn(3, 6, 7), torch.tensor([2, 4, 3])), (randn(4, 9, 7), torch.tensor([9, 4, 1, 5]))]


@pytest.mark.parametrize("keeps_length", [False, True])
def test_packing_inside_the_call(keeps_length):
    assert_native(Tagger(keeps_length), *CALLS)


def test_a_package_needs_no_torch(packaged):
    model = Tagger()
    package = packaged(model, CALLS[0], dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    assert not package.needs_torch
    assert_close(package(*CALLS[1]), model(*CALLS[1]))
    with pytest.raises(RuntimeError, match="greater than 0"):
        package(CALLS[0][0], torch.tensor([2, 0, 3]))


def test_in_int8():
    layer, x = nn.LSTM(64, 96), randn(9, 2, 64)
    fast = lw.compile(layer, quantize="int8", strict=True)
    assert 1e-4 < error(fast(x)[0], layer(x)[0]) < 0.02
    assert [one.format for one in lw.explain(fast).weights] == ["int8", "int8"]


def test_gradients_are_left_to_torch_unless_that_is_an_error():
    layer, x = nn.GRU(7, 19), randn(3, 2, 7)
    with torch.enable_grad():
        expected = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)
        loose, strict = lw.compile(layer), lw.compile(layer, strict=True)
        for fast in (loose, strict):
            assert_close(torch.autograd.grad(fast(x)[0].sum(), layer.weight_hh_l0), expected)
    assert "recurrent layer" in lw.explain(loose).graph_breaks[0].reason
    assert (lw.explain(strict).graphs, lw.explain(strict).graph_breaks) == (1, [])
