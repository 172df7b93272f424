import pytest
import torch

import lampwork as lw
from tests.engines import interpreting

DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()]


@pytest.fixture(params=DEVICES)
def device(request):
    """The triton backend is in force: on a GPU, and under Triton's interpreter."""
    in_float32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with in_float32, lw.options(backend="triton"), interpreting(request.param == "cpu"):
        yield torch.device(request.param, 0 if request.param == "cuda" else None)
