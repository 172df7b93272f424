"""A hypothesis strategy for random programs. Each is Python source, so that a failure can be kept as a test.

Values are small multiples of a quarter, and nearly all steps are exact on those, so no comparison hinges on rounding.
"""

import ast
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

SIZES = (1, 2, 2, 3, 3, 4, 5, 6, 7, 12, 17, 33)
DTYPES = ("float32",) * 6 + ("float64", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool")
MOST_ELEMENTS = 6000
LARGEST_VALUE = 2000


@dataclass(frozen=True)
class Program:
    inputs: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]
    """The dtype, shape and order in memory of each."""
    body: tuple[str, ...]
    dynamic: bool

    def __repr__(self):
        return f"Program({self.inputs}, {self.body}, {self.dynamic})"

    def arguments(self, growth=0):
        """With `growth`, every size above 1 is that much larger."""
        generator, tensors = torch.Generator().manual_seed(growth), []
        for name, shape, order in self.inputs:
            dtype, stored = getattr(torch, name), [shape[d] + growth * (shape[d] > 1) for d in order]
            values = torch.randint(-8, 9, stored, generator=generator, device="cpu").to(torch.get_default_device())
            values = values / 4 if dtype.is_floating_point else values > 0 if dtype == torch.bool else values
            tensors.append(values.to(dtype).permute([order.index(d) for d in range(len(shape))]))
        return tuple(tensors)

    def function(self):
        parameters = ", ".join(f"x{n}" for n in range(len(self.inputs)))
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec("\n    ".join([f"def program({parameters}):", *self.body]), scope)
        return scope["program"]


class Writer:
    """Adds steps one by one, running each to learn whether it is valid."""

    def __init__(self, draw, arguments, dynamic):
        self.draw, self.dynamic, self.body = draw, dynamic, []
        self.values = {f"x{n}": tensor for n, tensor in enumerate(arguments)}

    def one_of(self, *options):
        return self.draw(st.sampled_from(options))

    def number(self, least, most):
        return self.draw(st.integers(least, most))

    def name(self):
        return self.one_of(*list(self.values)[::-1], *list(self.values)[-2:])

    def partner(self, x):
        """Something that broadcasts to `x`."""
        shape = self.values[x].shape

        def fits(other):
            return other.dim() <= len(shape) and all(
                a in (1, b) for a, b in zip(other.shape[::-1], shape[::-1], strict=False)
            )

        return self.one_of(*(name for name, other in reversed(self.values.items()) if fits(other)))

    def axis(self, x):
        return self.number(0, max(self.values[x].dim() - 1, 0))

    def positions(self, x, axis):
        return f"((torch.arange({self.number(1, 5)}) * {self.number(1, 4)} + 1) % {x}.shape[{axis}])"

    def view(self, x):
        d, e, shape = self.axis(x), self.axis(x), self.values[x].shape
        before, size = ":, " * d, shape[d] if shape else 1
        factor = self.one_of(*(n for n in range(1, size + 1) if size % n == 0), 1)
        return self.one_of(
            f"{x}.transpose({d}, {e})",
            f"{x}[{before}{self.number(0, 2)}::{self.number(1, 3)}]",
            f"{x}[{before}:-{self.number(1, 2)}]",
            f"{x}.select({d}, {self.number(-1, 1)})",
            f"{x}.unsqueeze({d})",
            f"{x}.flatten({min(d, e)}, {max(d, e)})",
            f"{x}.unflatten({d}, ({factor}, -1))",
            f"{x}.reshape(-1, {factor})",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.diagonal({self.number(-1, 1)}, {d}, {e})",
            f"{x}.unfold({d}, 2, {self.number(1, 3)})",
            f"{x}.expand(({self.number(2, 3)},) + {x}.shape)",
            f"{x}.chunk(2, {d})[-1]",
        )

    def arithmetic(self, x):
        y = self.partner(x)
        return self.one_of(
            *(f"{x} {operator} {y}" for operator in ("+", "-", "*", "<", "==", ">=")),
            f"{x} {self.one_of('+', '*', '>', '//', '%')} {self.one_of(2, 3, -2, 0.5, 1, 0)}",
            f"torch.{self.one_of('maximum', 'minimum', 'logical_xor', 'copysign')}({x}, {y})",
            f"torch.where({y} > 0, {x}, {self.partner(x)})",
            f"{x}.{self.one_of('neg', 'abs', 'floor', 'relu', 'sign', 'round', 'clone', 'contiguous')}()",
            f"{x}.clamp(-1, 2)",
            f"{x}.to(torch.{self.one_of(*DTYPES)})",
            f"{x} + {x}.shape[{self.axis(x)}]",
        )

    def reduction(self, x):
        d, keep = self.axis(x), self.one_of(True, False)
        return self.one_of(
            f"{x}.{self.one_of('sum', 'amax', 'amin', 'argmax', 'argmin', 'any', 'all')}({d}, keepdim={keep})",
            f"{x}.{self.one_of('sum', 'amax')}(({d}, {self.axis(x)}), keepdim={keep})",
            f"{x} - {x}.{self.one_of('sum', 'amax')}({d}, keepdim=True)",
            f"{x}.{self.one_of('sum', 'max')}()",
            f"{x}.cumsum({d})",
            f"{x}.sort(dim={d}, stable=True, descending={keep})[{self.number(0, 1)}]",
        )

    def movement(self, x):
        d, y = self.axis(x), self.partner(x)
        return self.one_of(
            f"torch.cat([{x}, {y}.expand_as({x})], {d})",
            f"torch.stack([{y}.expand_as({x}), {x}], {d})",
            f"{x}.flip({d})",
            f"{x}.roll({self.number(-2, 3)}, {d})",
            f"F.pad({x}, ({self.number(-1, 2)}, {self.number(0, 3)}), value=1)",
            f"{x}.repeat_interleave(2, {d})",
            f"{x}.tril({self.number(-1, 1)})",
            f"{x}.index_select({d}, {self.positions(x, d)})",
            f"{x}[{':, ' * d}{self.positions(x, d)}]",
            f"{x}.gather({d}, {x}.argsort(dim={d}, stable=True))",
        )

    def product(self, x):
        y = self.partner(x)
        return self.one_of(
            f"{x} @ {y}.to({x}.dtype).expand_as({x}).mT",
            f"{y}.to({x}.dtype).expand_as({x}).mT @ {x}",
            f"F.conv1d({x}, {x}.new_ones((3, {x}.shape[-2], 2)), stride={self.number(1, 2)}, padding=1)",
            f"F.max_pool2d({x}, 2, 1, 1)",
        )

    def write(self, x):
        d, y = self.axis(x), self.partner(x)
        if self.values[y].untyped_storage().data_ptr() == self.values[x].untyped_storage().data_ptr():
            y = self.one_of(f"{y}.clone()", f"({y} * 1)")  # eager leaves a write that overlaps its source undefined
        where = self.positions(x, d)
        return self.one_of(
            f"{x}.{self.one_of('add_', 'mul_', 'copy_', 'sub_')}({y})",
            f"{x}.{self.one_of('add_', 'mul_', 'fill_')}({self.number(0, 3)})",
            f"{x}.{self.one_of('neg_', 'zero_', 'relu_')}()",
            f"{x}.masked_fill_({y} > 0, 1)",
            f"{x}.copy_({x}.flip({d}))",
            f"{x}.index_fill_({d}, {where}, 1)",
            f"{x}.index_add_({d}, {where}, {x}.index_select({d}, {where}))",
        )

    def step(self):
        kind = self.one_of(*[self.view, self.arithmetic, self.write] * 2, self.reduction, self.movement, self.product)
        x = self.name()
        if kind == self.write and overlaps_itself(self.values[x]):
            return
        expression = kind(x)
        # Whether these copy can hinge on a size, and a dynamic graph copies unless it never needs to.
        may_copy = any(word in expression for word in (".reshape(", ".flatten(", ".contiguous("))
        is_unsure = self.dynamic and may_copy
        self.attempt(f"{expression}.clone(memory_format=torch.contiguous_format)" if is_unsure else expression)

    def attempt(self, expression):
        """Keeps a step that eager accepts, and whose values stay exact."""
        memory = {t.untyped_storage(): t.untyped_storage().clone() for t in self.values.values()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = eval(expression, {"torch": torch, "F": F, **self.values})
            accepted = is_tame(result) and casts_are_defined(expression, self.values)
        except (RuntimeError, IndexError, ValueError, TypeError):
            accepted = False
        if accepted:
            name = f"v{len(self.body)}"
            self.body.append(f"{name} = {expression}")
            self.values[name] = result
        else:
            for storage, before in memory.items():
                storage.copy_(before)


def overlaps_itself(tensor):
    addresses = torch.arange(tensor.untyped_storage().nbytes() + 1).as_strided(tensor.shape, tensor.stride())
    return len(addresses.unique()) < tensor.numel()


def is_tame(tensor):
    if tensor.numel() > MOST_ELEMENTS or tensor.dim() > 5:
        return False
    limit = 16 if tensor.dtype in (torch.float16, torch.bfloat16) else LARGEST_VALUE
    scaled = tensor.double() * 16
    return not tensor.is_floating_point() or bool(((scaled.abs() < limit * 16) & (scaled == scaled.round())).all())


def casts_are_defined(expression, values):
    """C leaves the conversion of a float that is out of an integer's range undefined, and so does torch."""
    names = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)} & values.keys()
    may_cast = any(word in expression for word in (".to(", "copy_"))
    return not may_cast or all(not values[n].is_floating_point() or (values[n].abs() < 100).all() for n in names)


@st.composite
def programs(draw):
    sizes = draw(st.lists(st.sampled_from(SIZES), min_size=1, max_size=4))
    while torch.Size(sizes).numel() > MOST_ELEMENTS // 4:
        sizes.pop(0)
    inputs = []
    for number in range(draw(st.integers(1, 3))):
        shape = [size if number == 0 or draw(st.integers(0, 3)) else 1 for size in sizes]
        shape = shape[draw(st.integers(0, len(shape))) if number and draw(st.booleans()) else 0 :]
        order = draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))
        inputs.append((draw(st.sampled_from(DTYPES)), tuple(shape), tuple(order)))

    dynamic = draw(st.integers(0, 5)) == 5
    writer = Writer(draw, Program(tuple(inputs), (), False).arguments(), dynamic)
    for _ in range(draw(st.integers(4, 16))):
        writer.step()
    outputs = dict.fromkeys([list(writer.values)[-1], *(writer.name() for _ in range(draw(st.integers(0, 3))))])
    return Program(tuple(inputs), (*writer.body, f"return {', '.join(outputs)},"), dynamic)
