"""The tuned kernels as Python functions on tensors, for their tests and their benchmark."""

import ctypes
import functools
import math
import mmap
from ctypes import Structure, c_bool, c_double, c_int, c_int64, c_void_p
from pathlib import Path

import torch

from lampwork.attn.backends import native
from lampwork.support.config import Options
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import architecture
from lampwork.targets.cpu.toolchain import build_library
from tests.targets.cpu.kernels import emulation

HERE = Path(__file__).parent
STRICT = ("-Wall", "-Wextra", "-Werror")
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3}
SOURCES = sorted({*c_files.find("team.c", "*bfloat16.c"), *c_files.CONVOLUTION, *c_files.ATTENTION_BACKWARD})


def is_emulated(target):
    return target.architecture not in (None, architecture())


def compiled(source, target, cc=None, support=()):
    options = Options(cc=cc) if cc else Options()
    return build_library([(HERE / source).read_text()], (*target.flags, *STRICT), options, support=support)


def build(source, target, cc=None, support=()):
    path = compiled(source, target, cc, support)
    return emulation.Library(path) if is_emulated(target) else ctypes.CDLL(str(path))


def as_tensor(record):
    """All that C reads is a tensor, since `emulation` knows of no other memory."""
    return torch.frombuffer(bytearray(record), dtype=torch.uint8)


def address_of(tensor):
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _sizes(names, kind=c_int64):
    return [(name, kind) for name in names.split()]


class Operand(Structure):
    _fields_ = [("data", c_void_p), ("type", c_int), ("strides", c_int64 * 5)]


class Result(Structure):
    _fields_ = _sizes("data deliveries", c_void_p) + _sizes("rows columns")


class Epilogue(Structure):
    _fields_ = [*_sizes("apply context", c_void_p), ("touched", Operand * 2)]


class Matmul(Structure):
    _fields_ = [*_sizes("outer inner rows columns depth"), *_sizes("left right", Operand), ("epilogue", Epilogue)]


class Convolution(Structure):
    _fields_ = [
        *_sizes("batch in_channels out_channels groups"),
        *_sizes("in_size out_size window stride padding dilation", c_int64 * 3),
        *_sizes("input weight", Operand),
        ("epilogue", Epilogue),
        ("channels_last", c_bool),
    ]


class InBfloat16(bytes):
    """A forward pass of attention, for the kernel that may round its weights."""


KERNEL_NUMBERS = {Matmul: 0, Convolution: 1, native.Forward: 2, native.Backward: 3, InBfloat16: 4}


def operand(tensor, reverse=None):
    """With `reverse`, the tensor read backwards along that axis: torch itself has no negative strides."""
    address, strides = tensor.data_ptr(), list(tensor.stride())
    if reverse is not None:
        address += (tensor.shape[reverse] - 1) * strides[reverse] * tensor.element_size()
        strides[reverse] *= -1
    return Operand(address, TYPES[tensor.dtype], tuple(strides))


def guarded(tensor, side="end"):
    """A copy with the same strides, whose first or last element lies against a page that faults."""
    if tensor.numel() == 0:
        return tensor
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = elements * tensor.element_size()
    pages = math.ceil(size / mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (0, pages + 1):
        assert ctypes.CDLL(None).mprotect(c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    offset = mmap.PAGESIZE if side == "start" else (pages + 1) * mmap.PAGESIZE - size
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=elements, offset=offset)
    flat.copy_(tensor.as_strided([elements], [1]))
    return flat.as_strided(tensor.shape, tensor.stride())


def _spatial(values, fill):
    return (fill,) * (3 - len(values)) + tuple(values)


def _five_axes(tensor):
    return tensor[(slice(None), slice(None), *[None] * (5 - tensor.dim()))]


class Kernels:
    """One build. The `describe` methods borrow their tensors, so the caller keeps those alive."""

    def __init__(self, target, cc=None):
        self.target = target
        self.library = build("harness.c", target, cc, SOURCES)
        self.library.peak_flops.restype = c_double

    def run(self, problems, threads, *, poison=True):
        """Returns the seconds that each problem took."""
        copies = [as_tensor(problem) for problem in problems]
        addresses = torch.tensor([copy.data_ptr() for copy in copies])
        seconds = torch.zeros(len(problems), dtype=torch.float64)
        described = KERNEL_NUMBERS[type(problems[0])], c_void_p(addresses.data_ptr()), c_int64(len(problems))
        self.library.run(*described, threads, c_bool(poison), c_void_p(seconds.data_ptr()))
        return seconds.tolist()

    def _with_epilogue(self, problem, output, deliveries, rows, columns):
        result = Result(output.data_ptr(), None if deliveries is None else deliveries.data_ptr(), rows, columns)
        touched = Operand(output.data_ptr(), TYPES[output.dtype], (rows * columns, columns, 1))
        problem.result = as_tensor(result)  # it lives as long as the problem does
        apply = ctypes.cast(self.library.store_tile, c_void_p)
        problem.epilogue = Epilogue(apply, problem.result.data_ptr(), (touched,))
        return problem

    def describe_matmul(self, left, right, output, deliveries=None):
        left, right = (tensor.expand(*(1, 1, *output.shape)[-4:-2], *tensor.shape[-2:]) for tensor in (left, right))
        outer, inner, rows, depth = left.shape
        problem = Matmul(outer, inner, rows, right.shape[3], depth, operand(left), operand(right))
        return self._with_epilogue(problem, output, deliveries, rows, right.shape[3])

    def describe_convolution(
        self, image, weight, output, deliveries=None, stride=1, padding=0, dilation=1, groups=1, channels_last=False
    ):
        """With `channels_last`, the output's last dimension is its channels."""
        output = output.movedim(-1, 1) if channels_last else output

        def each_axis(value, fill):
            return _spatial([value] * (image.dim() - 2) if isinstance(value, int) else value, fill)

        problem = Convolution(
            *image.shape[:2],
            weight.shape[0],
            groups,
            *(_spatial(tensor.shape[2:], 1) for tensor in (image, output, weight)),
            each_axis(stride, 1),
            each_axis(padding, 0),
            each_axis(dilation, 1),
            operand(_five_axes(image)),
            operand(_five_axes(weight)),
            channels_last=channels_last,
        )
        channels, positions = output.shape[1], math.prod(output.shape[2:])
        tiled = (len(output) * positions, channels) if channels_last else (channels, positions)
        return self._with_epilogue(problem, output, deliveries, *tiled)


kernels_for = functools.cache(Kernels)
