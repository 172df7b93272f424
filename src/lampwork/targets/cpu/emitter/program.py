"""Writes a plan as C."""

from __future__ import annotations

from lampwork.ir import kernel, nodes
from lampwork.ir.kernel import Launch
from lampwork.ir.sizes import Expr, Size, Symbol, as_atom, symbols_of
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.emitter import functions, syntax
from lampwork.targets.cpu.emitter.syntax import Writer
from lampwork.targets.cpu.instruction_sets import InstructionSet
from lampwork.targets.cpu.source import CSource, Function
from lampwork.targets.planning import Plan, Stage

_LINKED_FOR = {
    kernel.Matmul: c_files.MATMUL,
    kernel.Convolution: c_files.CONVOLUTION,
    kernel.Chain: c_files.CHAIN,
    kernel.Attention: c_files.ATTENTION,
    kernel.AttentionBackward: c_files.ATTENTION_BACKWARD,
    **dict.fromkeys((kernel.StorePages, kernel.PagedAttention), c_files.PAGES),
    kernel.Sort: c_files.SORT,
    kernel.PlainMatmul: c_files.PLAIN_MATMUL,
    kernel.Fourier: c_files.FOURIER,
    kernel.Pack: c_files.MATMUL,
    **dict.fromkeys((kernel.Quantize, kernel.Dequantize, kernel.QuantizedProduct), c_files.QUANTIZED),
}
_LINKED_FOR_BFLOAT16 = {
    kernel.Matmul: c_files.MATMUL_BFLOAT16,
    kernel.Convolution: c_files.CONVOLUTION_BFLOAT16,
    kernel.Attention: c_files.ATTENTION_BFLOAT16,
}


def write_program(plan: Plan, target: InstructionSet) -> CSource:
    atoms = {as_atom(size): slot for size, slot in plan.slots.items() if isinstance(size, Expr)}
    symbol_slots = {atom: slot for atom, slot in atoms.items() if isinstance(atom, Symbol)}
    firsts: dict[str, Launch] = {}
    for launch, name in plan.kernel_names.items():
        firsts.setdefault(name, launch)
    written = tuple(
        Function(
            name,
            "".join(f"{line}\n" for line in syntax.comment(first.origin)),
            functions.write_kernel(name, first.kernel, symbol_slots, target.lanes),
        )
        for name, first in firsts.items()
    )
    linked = {*c_files.RUNTIME}
    for first in firsts.values():
        linked.update(_LINKED_FOR.get(type(first.kernel), ()))
        linked.update(
            _LINKED_FOR_BFLOAT16[type(first.kernel)] if getattr(first.kernel, "form", None) == "bfloat16" else ()
        )
    return CSource(written, _tables(plan, plan.kernel_names, symbol_slots), tuple(sorted(linked)))


def _tables(plan: Plan, names: dict[Launch, str], symbol_slots: dict[Symbol, int]) -> str:
    out = Writer()
    measured = [_measure(out, f"measure_{n}", stage, plan, symbol_slots) for n, stage in enumerate(plan.stages)]
    steps = [_step(out, f"step_{n}", stage.loop, plan, symbol_slots) for n, stage in enumerate(plan.stages)]

    with out.block("static const int32_t buffers[] =", ";"):
        out.line(*(f"{', '.join(str(plan.slots[b]) for b in launch.buffers)}," for launch in names if launch.buffers))
        out.line("0,")
    with out.block("static const lw_launch launches[] =", ";"):
        first_buffer = checks = 0
        barriers = {launch for stage in plan.stages for launch in place_barriers(plan, stage.launches)}
        for launch, name in names.items():
            checks += launch.check is not None
            barrier = str(launch in barriers).lower()
            out.line(f"{{{name}, {first_buffer}, {checks if launch.check else 0}, {barrier}}},")
            first_buffer += len(launch.buffers)
        out.line("{0},")
    with out.block("static const lw_stage stages[] =", ";"):
        first_launch = 0
        for number, (stage, measure) in enumerate(zip(plan.stages, measured, strict=True)):
            cells = f"{plan.slots[stage.cells[0]] if stage.cells else 0}, {len(stage.cells)}"
            launches = f"{first_launch}, {len(stage.launches)}, {plan.slots[stage.work] if stage.launches else 0}"
            loop = f"{steps[number]}, {len(plan.body_of(number))}"
            out.line(f"{{{measure}, {cells}, {number if stage.actions else -1}, {launches}, {loop}}},")
            first_launch += len(stage.launches)
    counts = f"{int(plan.preparation is not None)}, {len(plan.stages)}"
    out.line(f"const lw_program lw_this_program = {{stages, {counts}, launches, buffers}};")
    return out.text()


def place_barriers(plan: Plan, launches: list[Launch]) -> list[Launch]:
    """Threads wait only where a launch touches memory that one since the last barrier wrote, or the reverse."""
    barriers, touched, written = [], plan.places(()), plan.places(())
    for previous, launch in zip([None, *launches], launches, strict=False):
        touches, writes = plan.places(launch.buffers), plan.places(launch.written)
        if previous and (previous.check or written & touches or touched & writes):
            barriers.append(previous)
            touched, written = set(), set()
        touched |= touches
        written |= writes
    return barriers + launches[-1:]


def _step(out: Writer, name: str, loop: nodes.Loop | None, plan: Plan, symbol_slots: dict[Symbol, int]) -> str:
    if loop is None:
        return "NULL"
    with out.block(f"static bool {name}(lw_slot *slots, int64_t step)"):
        out.line(f"slots[{symbol_slots[loop.counter]}].size = step;")
        if loop.count is None:
            out.line(f"return *(const uint8_t *)slots[{plan.slot_of(loop.result)}].pointer;")
        else:
            out.line(*_declarations(symbol_slots, loop.count), f"return step < {syntax.size(loop.count)};")
    out.line("")
    return name


def _declarations(symbol_slots: dict[Symbol, int], *sizes: Size) -> list[str]:
    return [f"const int64_t {one.name} = slots[{symbol_slots[one]}].size;" for one in sorted(symbols_of(*sizes))]


def _measure(out: Writer, name: str, stage: Stage, plan: Plan, symbol_slots: dict[Symbol, int]) -> str:
    sizes = {plan.slots[size]: size for size in stage.sizes}
    cells = {plan.slots[cell]: cell.sizes for cell in stage.cells}
    if not (sizes or cells or stage.reads):
        return "NULL"
    with out.block(f"static void {name}(lw_slot *slots)"):
        for read in stage.reads:
            source = f"slots[{plan.slot_of(read.operands[0])}].pointer"
            out.line(f"slots[{symbol_slots[read.symbol]}].size = *(const int64_t *){source};")
        out.line(*_declarations(symbol_slots, *sizes.values(), *(size for held in cells.values() for size in held)))
        out.line(*(f"slots[{slot}].size = {syntax.size(size)};" for slot, size in sizes.items()))
        for slot, held in cells.items():
            fixed = max((size for size in held if isinstance(size, int)), default=0)
            largest = str(fixed)
            for size in held:
                largest = largest if isinstance(size, int) else f"lw_max({largest}, {syntax.size(size)})"
            out.line(f"slots[{slot}].size = {largest};")
    out.line("")
    return name
