"""A package stores its weights in row-major order, which must never change an answer."""

import pytest
import torch
from torch.export import Dim

import lampwork as lw
from tests.packaging.zips import ONE_TARGET


class Windows(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = torch.nn.Buffer(table)

    def forward(self, x):
        return (self.table + 1).as_strided((3,), (1,)) + x.as_strided((3,), (2,))


class Holding(torch.nn.Module):
    def __init__(self, table, function):
        super().__init__()
        self.table, self.function = torch.nn.Buffer(table), function

    def forward(self, x):
        return self.function(self.table, x)


def window(table):
    return table.as_strided((3,), (1,)) + 0


def in_a_branch(table, x):
    return torch.cond(x.sum() > 0, lambda table, x: x + 1, lambda table, x: window(table) + x, (table, x))


def without_gradients(table, x):
    with torch.no_grad():
        part = window(table)
    return part + x


def under_autocast(table, x):
    with torch.autocast("cpu"):
        part = window(table)
    return part + x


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


@pytest.mark.parametrize("function", [in_a_branch, without_gradients, under_autocast])
def test_as_strided_is_refused_in_a_subgraph(function, tmp_path):
    program = torch.export.export(Holding(torch.arange(12.0).view(3, 4).t(), function), (torch.ones(3),))
    assert "as_strided" not in str(program.graph)
    with pytest.raises(lw.PackageError, match="as_strided depends on how table lies"):
        lw.export(program, path=tmp_path / "model.lwp")


def test_a_subgraph_may_use_as_strided_on_its_other_operands(tmp_path):
    def function(table, x):
        with torch.autocast("cpu"):
            return window(x) + table[0]

    model, x = Holding(torch.arange(12.0).view(3, 4).t(), function), torch.arange(5.0)
    assert lw.load(export(model, x, tmp_path))(x).tolist() == model(x).tolist()


def test_an_offset_into_the_storage_is_refused_where_a_tensor_started_later(tmp_path):
    table, x = torch.arange(12.0)[4:], torch.ones(3)
    with pytest.raises(lw.PackageError, match="as_strided depends on where table starts"):
        export(Holding(table, lambda table, x: table[1:].as_strided((3,), (1,), 5) + x), x, tmp_path)
    model = Holding(table, lambda table, x: window(table) + (table * 2).as_strided((3,), (1,), 5) + x)
    assert lw.load(export(model, x, tmp_path))(x).tolist() == model(x).tolist()


def test_a_write_through_a_view_that_would_become_a_copy_is_refused(tmp_path):
    table, x = torch.zeros(3, 4).t(), torch.ones(12)
    with pytest.raises(lw.PackageError, match="a view or a copy depends on how table lies"):
        export(Holding(table, lambda table, x: table.t().view(-1).add_(x)), x, tmp_path)
    model = Holding(table, lambda table, x: (table + 1).t().view(-1).add_(x))
    assert lw.load(export(model, x, tmp_path))(x).tolist() == model(x).tolist()
