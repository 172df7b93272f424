import pytest

from lampwork.frontend.autodiff import cross_entropy, recomputation, totals
from lampwork.lowering import linear_loss
from lampwork.runtime import heap
from lampwork.targets import planning


@pytest.fixture(autouse=True)
def _small_counts_as_large(monkeypatch):
    """So that small tensors are recomputed, packed, released and accumulated as large ones are."""
    monkeypatch.setattr(recomputation, "FEWEST_BYTES", 1)
    monkeypatch.setattr(totals, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(heap, "FEWEST_BYTES", 1)
    monkeypatch.setattr(planning, "_BYTES_WORTH_A_STAGE", 1)
    for module in (cross_entropy, linear_loss):
        monkeypatch.setattr(module, "LOGITS_AT_ONCE", 1000)
