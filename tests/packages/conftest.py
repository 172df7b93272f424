import pytest
import torch

import lampwork as lw
from lampwork.codegen.targets import runnable_targets


@pytest.fixture(autouse=True)
def _fresh_start():
    lw.reset()
    torch.manual_seed(0)


@pytest.fixture
def packaged(tmp_path):
    """Exports for this CPU alone, and loads."""

    def export_and_load(model, *args, **keywords):
        path = lw.export(model, *args, path=tmp_path / "model.lwp", targets=[runnable_targets()[0].name], **keywords)
        return lw.load(path)

    return export_and_load
