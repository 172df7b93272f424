"""The CPU as a target: its passes and costs, and the way from a schedule to a loaded library."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from lampwork.lowering.graphs import Abilities
from lampwork.runtime.library import Library
from lampwork.runtime.program import Program
from lampwork.schedule.passes.attention import fuse_attention
from lampwork.schedule.passes.channels import put_channels_last
from lampwork.schedule.passes.density import copy_dense_operands
from lampwork.schedule.passes.heads import share_repeated_heads
from lampwork.schedule.passes.padding import absorb_padding
from lampwork.schedule.passes.simplify import join_views, remove_dead_nodes, simplify
from lampwork.schedule.rewriter import Pass
from lampwork.schedule.scheduling import Schedule
from lampwork.support import logs
from lampwork.support.config import Options
from lampwork.support.phases import phase
from lampwork.support.pytorch import aten
from lampwork.targets.base import Built
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.costs import COSTS
from lampwork.targets.cpu.emitter.program import write_program
from lampwork.targets.cpu.instruction_sets import InstructionSet, choose_instruction_set
from lampwork.targets.cpu.passes.bytes import read_bytes_in_place
from lampwork.targets.cpu.passes.dropout import use_own_bernoulli
from lampwork.targets.cpu.passes.orientation import orient_factors
from lampwork.targets.cpu.passes.packing import pack_weights
from lampwork.targets.cpu.passes.reductions import split_reductions
from lampwork.targets.cpu.toolchain import build_program, prepare_support
from lampwork.targets.listing import make_listing
from lampwork.targets.planning import make_plan
from lampwork.targets.script_writer import write_script

_FILES_FOR_MODULES = {"Linear": c_files.MATMUL, "Conv": c_files.CONVOLUTION, "Attention": c_files.ATTENTION}
"""By a word in the name of a module's class. A wrong guess only costs time."""


class CpuTarget:
    abilities = Abilities()
    costs = COSTS
    first_passes: Sequence[Pass] = (
        remove_dead_nodes,
        simplify,
        fuse_attention,
        share_repeated_heads,
        absorb_padding,
        remove_dead_nodes,
    )
    passes: Sequence[Pass] = (
        read_bytes_in_place,
        remove_dead_nodes,
        put_channels_last,
        join_views,
        remove_dead_nodes,
        orient_factors,
        copy_dense_operands,
        split_reductions,
    )
    frozen_passes: Sequence[Pass] = (pack_weights,)

    def __init__(self, options: Options, instruction_set: InstructionSet | None = None) -> None:
        self.options, self.instruction_set = options, instruction_set or choose_instruction_set(options.cpu_target)

    def warm_up(self, model: object) -> None:
        """Starts to compile, in the background, the hand-written C that a model is likely to need."""
        names = {type(one).__name__ for one in model.modules()} if isinstance(model, nn.Module) else {"Linear"}
        likely = [*c_files.RUNTIME, *(c_files.QUANTIZED if self.options.quantize else ())]
        for word, files in _FILES_FOR_MODULES.items():
            likely += files if any(word in name for name in names) else ()
        prepare_support(tuple(dict.fromkeys(likely)), self.instruction_set.flags, self.options)

    def build(self, schedule: Schedule) -> Built:
        use_own_bernoulli(schedule.graph, self.instruction_set, self.options)
        with phase("writing C"):
            plan = make_plan(schedule)
            script, source = write_script(plan), write_program(plan, self.instruction_set)
            listing = make_listing(plan, script.workload, source.kernels).pack()
        if not plan.stages:
            return Built(Program(script, None), "", 0, 0, listing)
        logs.show(logs.C, self.options.debug, lambda: source.text)
        with phase("the C compiler"):
            path = build_program(source, self.instruction_set.flags, self.options)
            program = Program(script, Library(path, aten.parallel_entry()))
        return Built(program, source.text, len(plan.launches), plan.arena_bytes, listing)
