"""A package stores its weights in row-major order, which must never change an answer."""

import pytest
import torch
from torch.export import Dim

import lampwork as lw
from tests.packages.zips import ONE_TARGET


class Windows(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = torch.nn.Buffer(table)

    def forward(self, x):
        return (self.table + 1).as_strided((3,), (1,)) + x.as_strided((3,), (2,))


def export(model, x, folder, **options):
    return lw.export(model, (x,), path=folder / "model.lwp", targets=ONE_TARGET, **options)


def test_as_strided_works_on_what_keeps_its_layout(tmp_path):
    model, x = Windows(torch.arange(12.0).view(3, 4)), torch.arange(20.0).view(5, 4)
    package = lw.load(export(model, x, tmp_path, dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]))
    assert package(x).tolist() == model(x).tolist()


def test_as_strided_is_refused_on_what_does_not(tmp_path):
    table, x = torch.arange(12.0).view(3, 4), torch.arange(20.0)
    with pytest.raises(lw.PackageError, match="as_strided depends on how table lies"):
        export(Windows(table.t()), x, tmp_path)
    with pytest.raises(lw.PackageError, match="as_strided depends on how x lies"):
        export(Windows(table), x[::2], tmp_path)
