"""An MLP whose hidden units are shared out among the ranks, as one graph with the all-reduce inside it.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives

import lampwork as lw

WIDTH, HIDDEN = 16, 64


class ParallelMLP(nn.Module):
    """This rank's part of `down(gelu(up(x)))`."""

    def __init__(self, up: nn.Linear, down: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__()

        def own_share(weight: Tensor, dim: int) -> nn.Parameter:
            return nn.Parameter(weight.detach().chunk(group.size(), dim)[group.rank()].contiguous())

        self.group, self.down_bias = group, down.bias
        self.up, self.up_bias, self.down = own_share(up.weight, 0), own_share(up.bias, 0), own_share(down.weight, 1)

    def forward(self, x: Tensor) -> Tensor:
        partial = F.linear(F.gelu(F.linear(x, self.up, self.up_bias)), self.down)
        return collectives.all_reduce(partial, "sum", self.group) + self.down_bias


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    up, down, x = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), torch.randn(4, WIDTH)
    fast = lw.compile(ParallelMLP(up, down, dist.group.WORLD), fullgraph=True)
    torch.testing.assert_close(fast(x), down(F.gelu(up(x))))
    print(f"rank {dist.get_rank()} agrees with the whole MLP; graphs that it traced itself: {lw.counters.traces}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
