"""Parts of torch, and of Lampwork, that would take another path than eager's."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from tests.frontend.scenarios import agree, each_route

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
ON_THE_RIGHT = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
PADDINGS = ON_THE_RIGHT, ON_THE_RIGHT.flip(1), torch.tensor([[0, 0, 0, 1], [0, 1, 1, 1]]).bool()


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def encoder(**options):
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm, **options).eval()


@each_route
@pytest.mark.parametrize("options", [{}, {"enable_nested_tensor": False}])
def test_a_transformer_encoder_at_padded_positions(options, route):
    def story(wrap):
        fast = wrap(encoder(**options))
        return [fast(torch.randn(2, 4, 8), src_key_padding_mask=padding) for padding in PADDINGS]

    agree(story, route, strict=True)


def test_so_in_a_package(tmp_path):
    model, x = encoder(), torch.randn(2, 4, 8)
    path = lw.export(
        model, (x,), {"src_key_padding_mask": ON_THE_RIGHT}, path=tmp_path / "model.lwp", targets=["baseline"]
    )
    assert_close(lw.load(path)(x, src_key_padding_mask=ON_THE_RIGHT), model(x, src_key_padding_mask=ON_THE_RIGHT))


@pytest.mark.parametrize("body", [lambda x, w: x * w, lambda x, w: x.softmax(-1) * w, lambda x, w: x[:, :2]])
def test_repeated_blocks_keep_strides(body):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return body(x, self.scale)

    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 4, 3).transpose(1, 2)
    expected = model(x)
    lw.compile_repeated_blocks(model)
    assert_close(model(x), expected, check_stride=True)
    assert_close(model(x), expected, check_stride=True)
