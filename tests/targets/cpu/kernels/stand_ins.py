"""Builds that have instructions which this CPU may lack: in portable code, in a model, or under qemu."""

import dataclasses

import pytest

from lampwork.targets.cpu.instruction_sets import InstructionSet, choose_instruction_set
from tests.targets.cpu.kernels import emulation
from tests.targets.cpu.kernels.harness import HERE, is_emulated

_OWN = tuple(flag for flag in choose_instruction_set("auto").flags if "512" not in flag and "NEON" not in flag)
WIDE = InstructionSet("wide", 16, (*_OWN, "-DLW_WIDE_STAND_IN", "-DLW_BFLOAT16_STAND_IN", "-Wno-psabi"))
"""AVX-512's lanes, tiles and blocks, with VNNI and pairs of bfloat16, in portable code."""
AMX = dataclasses.replace(WIDE, name="amx", flags=(*WIDE.flags, "-include", str(HERE / "amx_model.h")))
FAULTY_AMX = dataclasses.replace(AMX, flags=(*AMX.flags, "-DLW_AMX_FAULTY=1"))


def on_arm(cpu, *values, compiler="gcc", marks=()):
    """Parameters for a test that takes `build`, and then `values`."""
    marks = [
        emulation.needs_tools(compiler),
        pytest.mark.skipif(not is_emulated(emulation.NEON), reason="it is native"),
        *marks,
    ]
    return pytest.param(
        (emulation.NEON, emulation.COMPILERS[compiler], cpu), *values, id=f"{cpu}-{compiler}", marks=marks
    )


def prepare(build, monkeypatch):
    """Returns a build's target and compiler. Libraries that are built from now on run on its CPU."""
    target, compiler, *cpu = build
    if cpu:
        emulation.lend_tensors(monkeypatch)
        monkeypatch.setattr(emulation, "QEMU", tuple(cpu[0] if one == "cortex-a72" else one for one in emulation.QEMU))
    return target, compiler
