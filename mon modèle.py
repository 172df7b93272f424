import torch
from torch import nn

print("noise from the script")


def net():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))).eval(), (torch.randn(2, 8),)


def branching():
    def model(x):
        return x + 1 if x.sum() > 0 else x - 1

    return model, (torch.ones(3),)


def unfit():
    return nn.Linear(8, 8), (torch.randn(3),)


def bare():
    return nn.Linear(8, 8)


def failing():
    raise KeyError("weights")
