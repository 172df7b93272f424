"""Operators to split at. Each call is logged, with the metadata of its context."""

import torch
from torch import Tensor

import lampwork as lw

LOG = []


@torch.library.custom_op("serving_tests::mix", mutates_args=("out",))
def mix(x: Tensor, out: Tensor) -> None:
    LOG.append(metadata := lw.get_forward_context().metadata)
    torch.add(x.flip(-1), metadata or 0, out=out)


@torch.library.custom_op("serving_tests::halves", mutates_args=())
def halves(x: Tensor, *, gain: float = 1.0) -> tuple[Tensor, Tensor]:
    """Its first result is not laid out as its fake kernel says."""
    return (x * gain).t().contiguous().t(), x / 2


halves.register_fake(lambda x, *, gain=1.0: (torch.empty_like(x), torch.empty_like(x)))


@torch.library.custom_op("serving_tests::keep", mutates_args=("x",))
def keep(x: Tensor) -> None:
    LOG.append(x)


def mixed(x):
    out = torch.empty_like(x)
    mix(x, out)
    return out
