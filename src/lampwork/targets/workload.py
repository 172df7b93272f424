"""Counts the arithmetic and the memory traffic of each kernel of a plan."""

from __future__ import annotations

from dataclasses import replace

from lampwork.ir import kernel
from lampwork.ir.kernel import Launch, Loops, Strided
from lampwork.ir.pages import PAGE
from lampwork.ir.sizes import Expr, Shape, Size, Symbol, as_atom, estimate, product
from lampwork.runtime.workload import KernelCost, Workload
from lampwork.schedule.nests import needed_loops
from lampwork.targets.planning import Plan


def describe_workload(plan: Plan) -> Workload:
    numbers: dict[object, int] = {}
    jobs: list[KernelCost] = []
    launches = []
    for launch, name in plan.kernel_names.items():
        launches.append(numbers.setdefault((name, launch.origin), len(jobs)))
        if launches[-1] == len(jobs):
            jobs.append(KernelCost(name, str(launch.origin or ""), *_measure(launch)))
    atoms = ((as_atom(size), slot) for size, slot in plan.slots.items() if isinstance(size, Expr))
    return Workload(tuple(jobs), tuple(launches), tuple(one for one in atoms if isinstance(one[0], Symbol)))  # type: ignore[misc]


def _measure(launch: Launch) -> tuple[Shape, Size, Size]:
    match body := launch.kernel:
        case kernel.Matmul(left, right, epilogue):
            shape = (left.shape[0] * left.shape[1], *left.shape[2:], right.shape[3])
            return shape, 2 * product(shape), _bytes(left) + _weight_bytes(launch, right) + _traffic(launch, epilogue)
        case kernel.Convolution(image, weight):
            shape = (image.shape[0], weight.shape[0], product(weight.shape[1:]), product(body.out_size))
            return (
                shape,
                2 * product(shape),
                _bytes(image) + _weight_bytes(launch, weight) + _traffic(launch, body.epilogue),
            )
        case kernel.Chain(links):
            shapes, operations, _ = zip(*(_measure(replace(launch, kernel=link)) for link in links), strict=True)
            outside = (buffer for buffer in launch.buffers if buffer not in launch.written[1:])
            return shapes[0], sum(operations), sum(buffer.bytes for buffer in outside)
        case kernel.Attention(operands):
            named = dict(operands)
            shape = (*named["query"].shape[:3], *named["key"].shape[2:])
            return shape, launch.work, sum(map(_bytes, named.values())) + _bytes(named["query"])
        case kernel.StorePages(_, key, value):
            return key.shape, launch.work, 2 * (_bytes(key) + _bytes(value))
        case kernel.PagedAttention(query, pool, table):
            keys = product((*table, *pool.shape[1:])) * pool.dtype.itemsize
            return (*query.shape, table[1] * PAGE), launch.work, 2 * _bytes(query) + keys
        case kernel.Pack(weight):
            return weight.shape, launch.work, _bytes(weight) + launch.written[0].bytes
        case kernel.QuantizedProduct(layout, windows):
            rows = windows.batch * product(windows.out_size)
            shape = (layout.groups, rows, layout.channels * layout.taps, layout.columns)
            rounded = layout.activations.bytes(windows.batch * product(windows.in_size))
            return shape, 2 * product(shape), rounded + layout.bytes + _traffic(launch, body.epilogue)
        case kernel.Quantize(layout, weight):
            return weight.shape, launch.work, _bytes(weight) + layout.bytes
        case kernel.Dequantize(layout, count):
            return (count, layout.channels * layout.taps), launch.work, launch.written[0].bytes
        case kernel.PlainMatmul(left, right):
            return (*left.shape, right.shape[2]), launch.work, _bytes(left) + _bytes(right) + launch.written[0].bytes
        case kernel.Fourier(dtype, rows, length, kept):
            return (rows, length), launch.work, 2 * rows * (length + kept) * dtype.itemsize
        case kernel.Sort():
            return (body.rows, body.length), launch.work, body.rows * body.length * body.dtype.itemsize
    return tuple(axis.extent for axis in body.axes), _arithmetic(body), _traffic(launch, body)


def _arithmetic(loops: Loops) -> Size:
    """A function such as `exp` counts as one operation, and a load or a store as none."""
    total: Size = 0
    for term, needs in zip(loops.terms, needed_loops(loops), strict=True):
        if isinstance(term, kernel.Apply | kernel.Running | kernel.Fold):
            folded = term.axes if isinstance(term, kernel.Fold) else ()
            total = total + product(axis.extent for axis in (*needs, *folded))
    return total


def _bytes(operand: Strided) -> Size:
    distinct = (size for size, stride in zip(operand.shape, operand.strides, strict=True) if stride != 0)
    return product(distinct) * operand.dtype.itemsize


def _weight_bytes(launch: Launch, weight: Strided) -> Size:
    return launch.buffers[weight.buffer].bytes if weight.is_packed else _bytes(weight)


def _traffic(launch: Launch, loops: Loops) -> Size:
    touched: dict[int, Size] = {}
    for term, needs in zip(loops.terms, needed_loops(loops), strict=True):
        if isinstance(term, kernel.Load | kernel.Store) and term.buffer != kernel.STAGING:
            elements = min(product(axis.extent for axis in needs), launch.buffers[term.buffer].elements, key=estimate)
            touched[term.buffer] = max(touched.get(term.buffer, 0), elements * term.dtype.itemsize, key=estimate)
    return sum(touched.values()) + (launch.buffers[loops.rounding.rounded].bytes if loops.rounding else 0)
