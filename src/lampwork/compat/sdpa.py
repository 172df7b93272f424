"""What the kernels of torch's own attention take, where versions differ."""

import torch

EFFICIENT_KERNEL_TAKES_GROUPED_HEADS = torch.__version__ >= "2.14" and torch.version.hip is None
