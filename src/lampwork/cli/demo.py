"""`lampwork demo`: a decoder in the style of GPT-2, with random weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from lampwork.cli.bench import bench
from lampwork.cli.terminal import Announce, Outcome
from lampwork.frontend.dynamo.records import Call
from lampwork.tools.diagnosis.comparison import observe_with_buffers

VOCABULARY, TOKENS, WIDTH, HEADS, LAYERS = 1000, 32, 256, 4, 4


def demo(announce: Announce) -> Outcome:
    torch.manual_seed(0)
    model = Transformer(VOCABULARY, TOKENS, WIDTH, HEADS, LAYERS).eval()
    call = Call(model, (), {"ids": torch.randint(VOCABULARY, (1, TOKENS))})
    return bench(announce, call, observe_with_buffers(call), {"fullgraph": True})


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        packed = self.query_key_value(self.norm(x)).view(batch, tokens, 3, self.heads, -1)
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, tokens, width))
        output: Tensor = x + self.feed_forward(x)
        return output


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(DecoderLayer(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        logits: Tensor = self.head(self.blocks(x))
        return logits
