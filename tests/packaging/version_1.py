"""The models in the version 1 packages beside this file. Those files must load for ever, so never write them again."""

import torch
from torch import nn

from tests.serving.operators import halves, mixed


class Native(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.arange(4.0).cos(), requires_grad=False), nn.Buffer(torch.zeros(()))

    def forward(self, x, total):
        self.calls += 1
        total += x.sum(0)
        return {"y": (x * self.weight).softmax(-1) + self.calls, "rows": x.shape[0]}


class WithTorch(Native):
    def forward(self, x, total):
        y = super().forward(x, total)["y"]
        return torch.cond(y.sum() > 5, torch.sin, torch.cos, (halves(mixed(y.t()).t(), gain=2.0)[1],)), y[y > 1.3]


MODELS = {"native": Native, "with_torch": WithTorch}


def example(rows):
    return torch.arange(rows * 4.0).view(rows, 4).sin(), torch.ones(4)
