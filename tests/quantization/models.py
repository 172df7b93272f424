"""Small models with each kind of weight."""

import torch
import torch.nn.functional as F
from torch import nn


def error(actual, expected):
    return float((torch.as_tensor(actual).float() - expected.float()).norm() / expected.float().norm())


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        normed = self.norm(x)
        heads = (layer(normed).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Decoder(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, width=128, blocks=1):
        super().__init__()
        self.table, self.head = nn.Embedding(300, width), nn.Linear(width, 300, bias=False)
        self.blocks, self.router = nn.Sequential(*(Block(width) for _ in range(blocks))), nn.Linear(width, 4)
        self.head.weight = self.table.weight
        self.eval()

    def forward(self, ids):
        x = self.blocks(self.table(ids))
        return self.head(x * self.router(x).sigmoid().mean(-1, keepdim=True))

    @staticmethod
    def example(batch=2, length=9):
        return torch.randint(300, (batch, length))


class Pictures(nn.Module):
    """Dense, depthwise, pointwise and grouped convolutions, and a residual sum."""

    def __init__(self):
        super().__init__()
        self.stem, self.dense = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 64, 3, stride=2, padding=1)
        self.depthwise, self.pointwise = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)
        self.grouped, self.norm = nn.Conv2d(64, 48, 3, padding=2, dilation=2, groups=2), nn.BatchNorm2d(64)
        self.eval()

    def forward(self, image):
        x = self.norm(self.dense(self.stem(image).relu())).relu()
        return self.grouped(x + self.pointwise(F.hardswish(self.depthwise(x))))

    @staticmethod
    def example(batch=2, length=19):
        return torch.randn(batch, 3, length, 21)


def calls(model, count=4):
    return [(model.example(),) for _ in range(count)]
