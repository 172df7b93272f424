"""A small model with the awkward cases in it, and the ways to combine compiling with offloading."""

import torch
from torch import nn

import lampwork as lw

WIDTH, DEPTH = 512, 8
BLOCK_KB = WIDTH * WIDTH * 4 // 1024
X = torch.randn(3, WIDTH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.linear(x))


class Tower(nn.Module):
    """Its head is tied to one block, and it uses a weight of another from outside."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH)
        self.head.weight = self.blocks[1].norm.weight

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x) + self.blocks[0].linear.weight[0]


WAYS = ("eager", "whole, after", "whole, before", "blocks, after", "blocks, before")


def combined(model, way, backend, **placement):
    """Compiled after or before it is offloaded, with no room for a recompile or an operator left to torch."""
    if way == "eager":
        return lw.offload(model, **placement)
    compiler = lw.compile if way.startswith("whole") else lw.compile_repeated_blocks
    is_cut_at_blocks = compiler is lw.compile and placement.get("onload_device", "cpu") != "cpu"
    options = {"backend": backend, "fullgraph": not is_cut_at_blocks, "strict": not is_cut_at_blocks}
    options |= {"recompile_limit": 1, "on_limit": "error"}
    if way.endswith("after"):
        return compiler(lw.offload(model, **placement), **options)
    return lw.offload(compiler(model, **options), **placement)
