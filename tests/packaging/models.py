import collections
import dataclasses

import torch
from torch import nn

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    gain: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(2))

    def forward(self, step):
        return self.count.add_(step)
