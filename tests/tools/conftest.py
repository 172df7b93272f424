import sys

import pytest
import torch

import lampwork as lw


@pytest.fixture(autouse=True)
def _fresh_start(tmp_path, monkeypatch):
    """In a folder of its own, whose name has a space and a letter outside ASCII."""
    lw.reset()
    torch.manual_seed(0)
    (folder := tmp_path / "mes modèles").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
