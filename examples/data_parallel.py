"""Trains a compiled model in `DistributedDataParallel`.

torchrun --nproc-per-node 2 examples/data_parallel.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lampwork as lw

WIDTH, BATCH, STEPS = 16, 8, 20


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))


def train(model: nn.Module) -> list[float]:
    """Each rank draws its own batches. Returns this rank's losses."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))
    losses = []
    for x in batches:
        loss = F.mse_loss(model(x), x[:, :1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    losses = train(DistributedDataParallel(lw.compile(make_model(), fullgraph=True)))
    print(f"rank {dist.get_rank()}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
