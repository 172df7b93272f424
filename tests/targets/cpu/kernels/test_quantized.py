"""The quantized kernels beside their definitions in `ir/quantization.py`, by every method that some CPU has."""

import math

import pytest
import torch
import torch.nn.functional as F

from lampwork.ir import quantization
from lampwork.ir.formats import FORMATS, INT4, INT8, INT8_FIXED, INT8_IN_RUNS, INT8_WIDE, Layout
from lampwork.quantization import kernels
from lampwork.runtime.quantizer import DequantizeProblem, QuantizeProblem
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import choose_instruction_set, runnable_instruction_sets
from tests.targets.cpu.kernels import checks, harness, stand_ins
from tests.targets.cpu.kernels.harness import address_of, as_tensor, guarded

BY_PAIRS, BY_DOTS, BY_MATRICES = range(3)
BUILDS = [
    *(pytest.param((target, None), None, id=target.name) for target in runnable_instruction_sets()),
    pytest.param((choose_instruction_set("auto"), "clang"), None, id="clang", marks=pytest.mark.slow),
    pytest.param((stand_ins.AMX, "clang"), BY_MATRICES, id="amx"),
    pytest.param((stand_ins.FAULTY_AMX, "clang"), BY_DOTS, id="faulty_amx"),
    stand_ins.on_arm("cortex-a72", BY_PAIRS),
    stand_ins.on_arm("neoverse-n1", BY_DOTS),
    stand_ins.on_arm("max", BY_MATRICES),
    stand_ins.on_arm("max", BY_MATRICES, compiler="clang", marks=[pytest.mark.slow]),
]
SOURCES = [one for one in (*c_files.QUANTIZED, *c_files.find("team.c")) if one.name != "outside_programs.c"]


def pointer(tensor):
    return None if tensor is None else tensor.data_ptr()


def scaling_for(layout):
    width = layout.activations.width
    if layout.is_rotated:
        return torch.cat([torch.rand(width) + 0.5, torch.zeros(width)]) if width % 3 else None
    return torch.cat([torch.rand(width) * 20 + 10, torch.randint(60, 200, (width,))])


def quantize(library, weight, layout, scaling):
    weight, packed = (
        guarded(kernels.with_five_axes(weight, layout)),
        guarded(torch.full((layout.bytes,), 77, dtype=torch.uint8)),
    )
    operand = weight.data_ptr(), harness.TYPES[weight.dtype], weight.stride()
    problem = as_tensor(
        QuantizeProblem(layout.words, operand, tuple(weight.shape[2:]), pointer(scaling), None, 0, packed.data_ptr())
    )
    library.quantize(address_of(problem))
    return packed


def convolve(library, image, packed, layout, scaling, window, stride=1, padding=0, dilation=1):
    sizes = [(size + 2 * padding - dilation * (window - 1) - 1) // stride + 1 for size in image.shape[2:]]
    pairs = image.shape[2:], sizes, [window] * 2, [stride] * 2
    geometry = torch.tensor(
        [len(image), *(n for pair in pairs for n in (1, *pair)), 0, padding, padding, 1, dilation, dilation]
    )
    pixels = F.pad(image.movedim(1, -1).flatten(), (0, 16))
    rounded = guarded(torch.zeros(layout.activations.bytes(image[:, 0].numel()), dtype=torch.uint8))
    words, sums = (
        torch.tensor(layout.words, dtype=torch.int32),
        guarded(torch.zeros(len(image), *sizes, layout.matrix[0])),
    )
    library.convolve(*map(address_of, (words, geometry, pixels, rounded, packed, scaling, sums)))
    return sums.movedim(-1, 1), rounded


def decode(rounded, rows, layout, scaling, is_signed):
    """The values that rounded bytes stand for."""
    steps = rounded.view(torch.int8).float() if is_signed else rounded.float() - 128
    multipliers, zeros = (1, 0) if scaling is None else scaling.view(2, -1)
    if not layout.is_rotated:
        return (steps[: rows * layout.activations.width].view(rows, -1) + 128 - zeros) / multipliers
    shape, blocks = (rows, layout.groups, 1 + (layout.format == INT8_WIDE), -1), layout.pitch // layout.block
    scales = rounded.view(shape)[..., layout.pitch :].view(torch.float32)[..., :blocks, None]
    values = (steps.view(shape)[..., : layout.pitch].unflatten(-1, (blocks, -1)) * scales).sum(2)
    return (values @ quantization.rotation(layout.block).inverse()).flatten(2)[..., : layout.channels].flatten(
        1
    ) / multipliers


def check(library, format, image, weight, groups=1, **geometry):
    layout = Layout(format, groups, len(weight) // groups, weight.shape[1], weight[0, 0].numel())
    scaling = scaling_for(layout)
    packed = quantize(library, weight, layout, scaling)
    floats = quantization.dequantize(packed, layout, scaling).reshape(weight.shape)
    assert (floats - weight).norm() < weight.float().norm() * (0.11 if format == INT4 else 0.02)

    wanted = torch.randint(len(weight), (5,))
    rows = guarded(torch.zeros(5, *weight.shape[1:]))
    problem = as_tensor(DequantizeProblem(layout.words, *map(pointer, (packed, scaling, wanted)), 5, rows.data_ptr()))
    library.dequantize(address_of(problem))
    torch.testing.assert_close(rows, floats[wanted])

    found, rounded = convolve(library, image, packed, layout, scaling, weight.shape[2], **geometry)
    pixels = image.movedim(1, -1).flatten(0, 2)
    library.left_offset(address_of(offset := torch.zeros((), dtype=torch.int64)))
    seen, defined = (
        decode(rounded, len(pixels), layout, scaling, not offset),
        quantization.rounded(pixels, layout.activations, scaling),
    )
    # A value that lies on the edge between two bytes may go either way.
    assert (seen - defined).norm() < 0.4 * (defined - pixels).norm()
    seen = seen.view(len(image), *image.shape[2:], -1).movedim(-1, 1)
    # Where a block is padded, the two factors' errors in the padding are multiplied too.
    tolerance = checks.TOLERANCE if layout.pitch == layout.channels else 2.0**-layout.format.bits / 50
    checks.assert_close(found, F.conv2d(seen.double(), floats.double(), groups=groups, **geometry), tolerance)


def check_products(library, format):
    for rows, depth, columns in [
        (1, 128, 16),
        (1, 64, 730),
        (2, 576, 250),
        (7, 96, 33),
        (8, 32, 49),
        (13, 384, 129),
        (17, 200, 64),
        (23, 331, 70),
        (45, 160, 17),
        (150, 64, 300),
    ]:
        check(library, format, torch.randn(1, depth, 1, rows), torch.randn(depth, columns).T[..., None, None])
    image = torch.randn(2, 40, 7, 6)
    check(library, format, image, torch.randn(88, 40, 3, 3).bfloat16(), padding=2, stride=2)
    check(library, format, image, torch.randn(36, 20, 2, 2), groups=2, padding=1, dilation=2)
    check(library, format, image, torch.randn(36, 20, 1, 1).half(), groups=2)


def check_extremes(library, format):
    """Equal and alternating values make the largest sums that 16 bits are asked to hold."""
    layout, steps = Layout(format, 1, 16, 128, 1), torch.arange(128)
    scaling = None if layout.is_rotated else torch.cat([torch.full((128,), 127.0), torch.full((128,), 128.0)])
    patterns = torch.stack([sign * (1 - 2.0 * (steps >> bit & 1)) for bit in range(8) for sign in (1, -1)])
    patterns = patterns @ quantization.rotation(128) / 128 if layout.is_rotated else patterns
    packed = quantize(library, patterns, layout, scaling)
    for count in (16, 1):
        found = convolve(library, patterns[-count:].T[None, :, None], packed, layout, scaling, 1)[0][0, :, 0].T
        seen = quantization.rounded(patterns[-count:], layout.activations, scaling)
        expected = seen @ quantization.dequantize(packed, layout, scaling)[..., 0].T
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.max()))


def check_non_finite(library, format):
    image, weight = torch.randn(1, 32, 6, 9), torch.randn(70, 32, 3, 3)
    image[0, 3, 0, 0], image[0, 31, 5, 4], image[0, 7, 2, 8], weight[4, 5, 1, 1], weight[9] = (
        math.nan,
        math.inf,
        -math.inf,
        math.inf,
        0,
    )
    for window, filters in ((3, weight), (1, weight[..., 1:2, 1:2])):
        layout = Layout(format, 1, 70, 32, window**2)
        scaling = scaling_for(layout)
        found, _ = convolve(library, image, quantize(library, filters, layout, scaling), layout, scaling, window)
        assert torch.equal(found.isfinite(), F.conv2d(image.double(), filters.double()).isfinite())


@pytest.mark.parametrize(("build", "method"), BUILDS)
def test_every_format_is_its_definition(build, method, monkeypatch):
    weight, layouts = torch.randn(19, 200), [Layout(format, 1, 19, 200, 1) for format in (INT8, INT8_IN_RUNS, INT4)]
    own_bytes = [kernels.pack(weight, layout) for layout in layouts]
    library = harness.build("quantized_harness.c", *stand_ins.prepare(build, monkeypatch), SOURCES)
    library.method(address_of(found := torch.zeros((), dtype=torch.int64)))
    assert method in (None, int(found))
    for layout, expected in zip(layouts, own_bytes, strict=True):
        assert torch.equal(quantize(library, weight, layout, None), expected), "the bytes depend on the CPU"
    for format in FORMATS:
        check_products(library, format)
        check_extremes(library, format)
        check_non_finite(library, format)


@pytest.mark.parametrize("format", [INT8_WIDE, INT8_FIXED, INT4], ids=lambda format: format.name)
def test_the_deepest_weight_fits_the_workspace(format):
    library = harness.build("quantized_harness.c", choose_instruction_set("auto"), None, SOURCES)
    check(library, format, torch.randn(1, 1 << 14, 2, 11), torch.randn(50, 1 << 14, 2, 2))


def test_an_outlier_costs_its_block_little():
    rows, layout = torch.randn(50, 128), Layout(INT8, 1, 16, 128, 1)
    rows[:, 17] = 100
    plain = (rows / 100 * 127).round() * 100 / 127
    assert (quantization.rounded(rows, layout.activations) - rows).norm() < (plain - rows).norm() / 3
    assert (quantization.rounded(rows, Layout(INT8_WIDE, 1, 16, 128, 1).activations) - rows).norm() < 1e-4 * rows.norm()
