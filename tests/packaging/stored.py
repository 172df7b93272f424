"""The models in the stored packages beside this file. Those files must load for ever, so never write them again."""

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


class Quantized(nn.Module):
    """Also in `../quantization/saved_int4.safetensors`."""

    def __init__(self, phase=0.0):
        super().__init__()
        self.layer, self.cache = nn.Linear(128, 64), nn.Buffer(torch.zeros(32, 64))
        self.layer.weight.data = (torch.arange(8192.0).square().double() + phase).sin().float().view(64, 128)
        self.layer.bias.data.zero_()

    def forward(self, x):
        return self.layer(x) + self.cache[:2]

    @staticmethod
    def example():
        return torch.arange(256.0).square().double().cos().float().view(2, 128)


class Counter(nn.Module):
    """Its two methods are the functions of `version_3_functions.lwp`."""

    def __init__(self):
        super().__init__()
        self.weight, self.total = nn.Buffer(torch.arange(4.0).cos()), nn.Buffer(torch.ones(4))

    def add(self, x):
        return self.total.add_((x * self.weight).sum(0)).clone()

    def share(self, x):
        return x / self.total
