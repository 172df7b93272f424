"""A fault is planted in each stage, and must be found there."""

import dataclasses
import logging
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork.ir import nodes
from lampwork.lowering.table import TABLE
from lampwork.support.pytorch.versions import UntestedTorchWarning, warn_if_untested
from lampwork.targets.cpu import target as cpu
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from lampwork.targets.cpu.target import CpuTarget

pytestmark = pytest.mark.usefixtures("own_folder")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.first(x).relu() + 1
        squashed = torch.tanh(hidden)
        return self.last(squashed * 2)


def plant_in_lowering(monkeypatch):
    monkeypatch.setitem(TABLE.lowerings, torch.ops.aten.tanh.default, lambda b, out, x: x.apply("sigmoid"))


def plant_in_a_pass(monkeypatch):
    def careless(graph):
        for node in graph.nodes:
            if isinstance(node, nodes.Elementwise) and node.primitive == "tanh":
                node.primitive = "sigmoid"

    monkeypatch.setattr(CpuTarget, "passes", (careless, *CpuTarget.passes))


def plant_in_the_c(monkeypatch, targets=None):
    build = cpu.build_program

    def miswritten(source, flags, options):
        if targets is None or tuple(flags) in [target.flags for target in targets]:
            wrong = [one._replace(text=one.text.replace("lw_tanh(", "lw_sigmoid(")) for one in source.functions]
            source = dataclasses.replace(source, functions=tuple(wrong))
        return build(source, flags, options)

    monkeypatch.setattr(cpu, "build_program", miswritten)


@pytest.mark.parametrize(
    ("plant", "culprit"),
    [(plant_in_lowering, "lowering"), (plant_in_a_pass, "careless"), (plant_in_the_c, "code generation")],
)
def test_a_planted_fault_is_found_and_reproduced(monkeypatch, plant, culprit):
    with monkeypatch.context() as planting:
        plant(planting)
        finding = lw.bisect(Net(), (torch.randn(4, 8),))
        assert (finding.operator, finding.culprit) == ("tanh", culprit)
        assert finding.line.endswith("squashed = torch.tanh(hidden)")
        assert "linear" not in finding.reproducer.read_text()
        with pytest.raises(AssertionError, match="elements differ"):
            runpy.run_path(str(finding.reproducer), run_name="__main__")
    runpy.run_path(str(finding.reproducer), run_name="__main__")


@pytest.mark.skipif(len(runnable_instruction_sets()) < 2, reason="this CPU runs only the baseline")
def test_a_fault_of_one_target(monkeypatch):
    best = runnable_instruction_sets()[0]
    plant_in_the_c(monkeypatch, [best])
    assert lw.bisect(Net(), (torch.randn(4, 8),), cpu_target=best.name).culprit == f"the code for {best.name}"


def test_code_that_tracing_changes_is_blamed_on_capture():
    finding = lw.bisect(lambda x: x + torch.compiler.is_compiling(), (torch.ones(3),))
    assert (finding.culprit, finding.reproducer) == ("capture", None)


def test_a_right_model_is_left_as_it_was():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.ReLU(inplace=True)), torch.randn(4, 3)
    assert lw.bisect(model, (x,)) is None
    assert model[0].num_batches_tracked == 0
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("debug", "shown"), [(0, set()), (1, {"timings"}), (2, {"timings", "ir"}), (3, {"timings", "ir", "c"})]
)
def test_each_debug_level_shows_one_thing_more(debug, shown):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("lampwork").addHandler(handler)
    try:
        lw.compile(lambda x: x.tanh(), debug=debug)(torch.ones(3))
    finally:
        logging.getLogger("lampwork").removeHandler(handler)
    assert {record.name.removeprefix("lampwork.") for record in records} == shown


def test_an_untested_torch_is_warned_of():
    with pytest.warns(UntestedTorchWarning, match="this is 2.130.0") as caught:
        warn_if_untested("2.13.0+cpu"), warn_if_untested("2.130.0")
    assert len(caught) == 1
