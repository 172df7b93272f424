import pytest
import torch


def sample(items, every):
    """Parameters `device` and one of the items. A GPU takes them all, and the interpreter some, but for a slow run."""
    found = [pytest.param("cpu", one, marks=[pytest.mark.slow] * bool(n % every)) for n, one in enumerate(items)]
    return found + [pytest.param("cuda", one, marks=pytest.mark.cuda) for one in items if torch.cuda.is_available()]
