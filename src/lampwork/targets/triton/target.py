"""A GPU as a target: its passes and costs, and the way from a schedule to a loaded program."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from lampwork.ir import nodes
from lampwork.ir.kernel import Launch, Loops, ScheduleItem
from lampwork.lowering.graphs import Abilities
from lampwork.runtime.gpu.program import GpuProgram
from lampwork.schedule.costs import Costs
from lampwork.schedule.passes.channels import put_all_channels_last
from lampwork.schedule.passes.density import copy_dense_operands
from lampwork.schedule.passes.heads import share_repeated_heads
from lampwork.schedule.passes.padding import absorb_padding
from lampwork.schedule.passes.simplify import remove_dead_nodes, simplify
from lampwork.schedule.rewriter import Pass
from lampwork.schedule.scheduling import Schedule
from lampwork.support import logs
from lampwork.support.config import Options
from lampwork.support.errors import UnsupportedError
from lampwork.support.phases import phase
from lampwork.targets.base import Built
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.toolchain import build_library
from lampwork.targets.listing import make_listing
from lampwork.targets.planning import Plan, make_plan
from lampwork.targets.script_writer import write_script
from lampwork.targets.triton import abilities, attention_launches, staging, toolchain
from lampwork.targets.triton.emitter.kernels import KernelWriter, Written, as_module
from lampwork.targets.triton.hardware import INTERPRETED, Hardware, is_interpreting
from lampwork.targets.triton.passes.concatenation import select_among_pieces
from lampwork.targets.triton.passes.convolutions import copy_with_channels_last
from lampwork.targets.triton.passes.missing_kernels import sort_in_torch, sum_products
from lampwork.targets.triton.passes.reductions import split_reductions

COSTS = Costs(
    most_terms=160,
    longest_epilogue=48,
    most_repeats=4,
    most_costly_repeats=2,
    fewest_rows_to_share=32,
    most_work_for_one_thread=1 << 22,  # here, for one program
    most_results=4,
    spare_evaluations=1 << 21,
    cheap_repeats=2,
)
_RESTING_CELLS = 16


class Generated(NamedTuple):
    """A program before Triton has seen it."""

    plan: Plan
    written: dict[Launch, Written]
    stager: staging.Stager


class TritonTarget:
    costs = COSTS
    first_passes: Sequence[Pass] = (
        remove_dead_nodes,
        simplify,
        share_repeated_heads,
        absorb_padding,
        remove_dead_nodes,
    )
    passes: Sequence[Pass] = (
        sum_products,
        sort_in_torch,
        select_among_pieces,
        remove_dead_nodes,
        put_all_channels_last,
        copy_with_channels_last,
        copy_dense_operands,
        split_reductions,
    )
    frozen_passes: Sequence[Pass] = ()

    def __init__(self, options: Options, device: torch.device, hardware: Hardware) -> None:
        self.options, self.device, self.hardware = options, device, hardware
        self.abilities = Abilities(device, abilities.lacks, abilities.is_for_library)
        self.is_deterministic = torch.are_deterministic_algorithms_enabled()

    @classmethod
    def on(cls, device: torch.device, options: Options) -> TritonTarget:
        toolchain.triton_version()
        if device.type == "cuda":
            return cls(options, device, Hardware.of(device))
        if device.type != "cpu" or not is_interpreting():
            raise UnsupportedError(
                f"the triton backend takes CUDA tensors, or with TRITON_INTERPRET=1 the CPU's; these are on {device}"
            )
        return cls(options, device, INTERPRETED)

    def generate(self, schedule: Schedule) -> Generated:
        def unaligned(launch: Launch) -> list[bool]:
            """Arguments that overlap cannot be copied to where they would be aligned."""
            return [schedule.graph.inputs_overlap and isinstance(one.node, nodes.Input) for one in launch.buffers]

        needed = (step for step in schedule.steps if not _is_empty(step))
        steps = [part for step in needed for part in attention_launches.divide(step, self.hardware)]
        plan = make_plan(dataclasses.replace(schedule, steps=steps), _RESTING_CELLS)
        writer = KernelWriter(self.hardware, self.is_deterministic, unaligned)
        written = {launch: writer.write(launch) for launch in plan.launches if staging.as_sizes(launch) is None}
        plan.kernel_names.update((launch, one.variants[0].name) for launch, one in written.items())
        return Generated(plan, written, staging.Stager(plan, written))

    def build(self, schedule: Schedule) -> Built:
        with phase("writing Triton"):
            plan, written, stager = self.generate(schedule)
            script = dataclasses.replace(write_script(plan), slot_count=stager.slot_count)
            texts = {
                plan.kernel_names[launch]: "\n\n".join(one.function for one in written[launch].variants)
                for launch in written
            }
            listing = make_listing(
                plan, script.workload, [texts.get(name, "") for name in dict.fromkeys(plan.kernel_names.values())]
            )
            source = as_module(list(texts.values())) if texts else ""
        logs.show(logs.C, self.options.debug, lambda: source)
        with phase("Triton"), ThreadPoolExecutor(1) as pool:
            launcher = pool.submit(self._launcher)
            kernels = toolchain.build_kernels(stager.kernels, self.hardware, self.options)
        changed = {schedule.writes.owner(old).node for node in plan.graph.nodes for old, _ in node.overwrites}
        program = GpuProgram(
            script,
            stager.stages,
            kernels,
            dict(script.workload.symbols),
            frozenset(node.position for node in plan.inputs if node in changed),
            not schedule.graph.inputs_overlap,
            self.device,
            self.hardware.capability,
            launcher.result(),
        )
        return Built(program, source, len(written), plan.arena_bytes, listing.pack())

    def _launcher(self) -> bytes:
        if not self.hardware.capability:
            return b""
        return build_library([], (), self.options, support=c_files.find("launcher.c")).read_bytes()


def _is_empty(step: ScheduleItem) -> bool:
    """Its addresses are all 0, in buffers that may have no memory."""
    return (
        isinstance(step, Launch)
        and isinstance(step.kernel, Loops)
        and any(axis.extent == 0 for axis in step.kernel.axes)
    )
