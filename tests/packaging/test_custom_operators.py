"""Users' operators, in a package and under `lw.compile`, against eager."""

import zlib

import pytest
import torch
from torch import Tensor
from torch.export import Dim

import lampwork as lw
from tests.engines import slow_with_inductor
from tests.packaging.shipped import LIBRARY, define, ops
from tests.packaging.zips import ONE_TARGET, manifest_of, with_manifest

REPORT_BYTES = 300


def spelled(value):
    if isinstance(value, Tensor):
        return f"<{value.dtype} {list(value.shape)} {zlib.crc32(repr(value.tolist()).encode())}>"
    return f"[{', '.join(map(spelled, value))}]" if isinstance(value, list | tuple) else repr(value)


def report(*args, **keywords):
    """The kernel of operators that return, as text, just what they were given."""
    text = spelled([args, sorted(keywords.items())]).encode()
    assert len(text) <= REPORT_BYTES
    return torch.tensor(list(text.ljust(REPORT_BYTES)), dtype=torch.uint8)


for schema in (
    "tensors(Tensor x, Tensor y)",
    "numbers(Tensor x, bool b, int i, float f, str s)",
    "size(Tensor x, SymInt n)",
    "scalar(Tensor x, Scalar s)",
    "enums(Tensor x, Device device, ScalarType dtype, Layout layout, MemoryFormat format)",
    "lists(Tensor[] xs, bool[] bs, int[] ints, SymInt[] sizes, float[] fs, Scalar[] scalars, str[] strings)",
    "enum_lists(Tensor x, Device[] devices, ScalarType[] dtypes, Layout[] layouts, MemoryFormat[] formats)",
    "optionals(Tensor x, Tensor? y, bool? b, int? i, SymInt? n, float? f, Scalar? scalar, str? s)",
    "optional_enums(Tensor x, Device? device, ScalarType? dtype, Layout? layout, MemoryFormat? format)",
    "optional_lists(Tensor x, Tensor[]? xs, bool[]? bs, int[]? ints, SymInt[]? sizes, float[]? fs, str[]? strings)",
    "holes(Tensor?[] xs)",
    "keywords(Tensor x, *, SymInt n, Tensor? y=None, float f=0.5, str s='plain')",
    "defaults(Tensor x, int i=3, float f=1.5, bool b=True, str s='abc', int[] ints=[1,2], Tensor? y=None, Scalar c=2)",
    "overloaded(Tensor x, int i)",
    "overloaded.text(Tensor x, str s)",
    "no_tensors(int i, *, Device device)",
):
    define(f"{schema} -> Tensor", report, lambda *_, **__: torch.empty(REPORT_BYTES, dtype=torch.uint8))


def new_size():
    return torch.library.get_ctx().new_dynamic_size()


def add_into(target, source):
    target.add_(source)


def add_into_all(targets, maybe, amount):
    for target in (*targets, *([] if maybe is None else [maybe])):
        target.add_(amount)


define("double(Tensor x) -> Tensor", lambda x: (x * 2).contiguous())
define("column_major(Tensor x) -> Tensor", lambda x: x.t().clone(memory_format=torch.contiguous_format).t())
define("filled(Tensor x, SymInt[] shape, ScalarType dtype) -> Tensor", lambda x, s, dtype: x.new_ones(s, dtype=dtype))
define("pair(Tensor x) -> (Tensor, Tensor)", lambda x: (x + 1, x.sum(1).long()))
define("several(Tensor x, int n) -> Tensor[]", lambda x, n: [x * k for k in range(n)])
define("one_and_several(Tensor x) -> (Tensor, Tensor[])", lambda x: (x - 1, [x.sum(0), x * x]))
define("tensor_and_none(Tensor x) -> (Tensor, Tensor?)", lambda x: (x - 1, None))
define("twice_rows(Tensor x) -> SymInt", lambda x: 2 * x.shape[0])
define("is_matrix(Tensor x) -> bool", lambda x: x.dim() == 2)
define("constants(Tensor x) -> (Tensor, int, float, bool)", lambda x: (x + 1, x.dim(), 0.25, True))
define("count(Tensor x) -> SymInt", lambda x: int((x > 0).sum()), lambda x: new_size())
define("positives(Tensor x) -> Tensor", lambda x: x[x > 0], lambda x: x.new_empty(new_size()))
define(
    "by_sign(Tensor x) -> (Tensor, Tensor[])",
    lambda x: (x[x == 0], [x[x > 0], (x < 0).nonzero().contiguous()]),
    lambda x: (x.new_empty(new_size()), [x.new_empty(new_size()), x.new_empty(new_size(), 2, dtype=torch.long)]),
)
define("add_into(Tensor(a!) target, Tensor source) -> ()", add_into, lambda *_: None)
define("add_into_all(Tensor(a!)[] targets, Tensor(b!)? maybe, float amount) -> ()", add_into_all, lambda *_: None)


@torch.library.custom_op("shipped::scale_and_count", mutates_args=["counts"])
def scale_and_count(x: Tensor, counts: Tensor, factor: float = 3.0) -> Tensor:
    counts += 1
    return x * factor


scale_and_count.register_fake(lambda x, counts, factor=3.0: torch.empty_like(x))


define("gram(Tensor x) -> Tensor", lambda x: (x @ x.t() * 1001).float())  # so that bfloat16 rounds it
LIBRARY.impl(LIBRARY.define("composite(Tensor x) -> Tensor"), lambda x: x + ops.double(x), "CompositeImplicitAutograd")
NOTES = []


@torch.library.custom_op("shipped::note", mutates_args=[])
def note(x: Tensor, text: str) -> None:
    NOTES.append((text, x.tolist()))


@torch.library.custom_op("shipped::note_and_sum", mutates_args=[])
def note_and_sum(x: Tensor, text: str) -> Tensor:
    NOTES.append((text, x.tolist()))
    return x.sum()


note.register_fake(lambda x, text: None)
note_and_sum.register_fake(lambda x, text: x.sum())
for effectful in (note, note_and_sum):
    effectful.register_effect(torch.library.EffectType.ORDERED)


def writes_an_input(x, y):
    before = x + 0
    ops.add_into(x, y[0])
    return before, x * 2


def writes_a_view(x, y):
    made = x * 2
    ops.add_into(made.t()[1:3], x[:, 0])
    return made + 1


def writes_a_list(x, y):
    made = [x + 1, y + 1, x * 3]
    ops.add_into_all(made[:2], None, 2.0)
    ops.add_into_all(made[1:2], made[2], 4.0)
    return made


def writes_and_returns(x, y):
    counts = torch.zeros_like(y)
    return scale_and_count(scale_and_count(x, counts), counts, factor=2.0), counts


def feeds_the_next(x, y):
    first, rest = ops.one_and_several(ops.double(x))
    return ops.holes([*ops.pair(first), None, *rest]), ops.double(ops.several(rest[1], 3)[2]) + y[0]


CPU, LAST, DENSE = torch.device("cpu"), torch.channels_last, torch.contiguous_format

# Every case takes two matrices with the same number of columns.
TABLE = {
    "arguments": {
        "tensors": lambda x, y: ops.tensors(x, y.long()),
        "one tensor twice": lambda x, y: ops.tensors(x, x),
        "bool, int, float and string": lambda x, y: ops.numbers(x, True, -(2**62), 0.1, 'a "é"\n'),
        "falsy values": lambda x, y: ops.numbers(x, False, 0, -0.0, ""),
        "an infinite float": lambda x, y: ops.numbers(x, False, 1, float("-inf"), "inf"),
        "a NaN": lambda x, y: ops.scalar(x, float("nan")),
        "an int for a float": lambda x, y: ops.numbers(x, False, 1, 2, "2"),
        "a size": lambda x, y: ops.size(x, y.shape[0]),
        "a sum of sizes": lambda x, y: ops.size(x, x.shape[0] + y.shape[0]),
        "a product of sizes": lambda x, y: ops.size(x, x.shape[1] * y.shape[0]),
        "a negative quotient of sizes": lambda x, y: ops.size(x, (1 - x.numel()) // y.shape[0]),
        "Scalars": lambda x, y: [ops.scalar(x, one) for one in (1, 1.0, True, 1 + 2j)],
        "a size for a Scalar": lambda x, y: ops.scalar(x, x.shape[0] + 1),
        "a ratio of sizes for a Scalar": lambda x, y: ops.scalar(x, x.shape[0] / y.shape[0]),
        "device, dtype, layout and format": lambda x, y: ops.enums(x, x.device, torch.bfloat16, torch.strided, LAST),
        "other such": lambda x, y: ops.enums(x, CPU, torch.bool, torch.sparse_coo, torch.preserve_format),
        "lists": lambda x, y: ops.lists([x, y], [True, False], [1, -2], [x.numel(), 7], [0.5], [1, 2.5, True], ["a"]),
        "empty lists": lambda x, y: ops.lists([x], [], [], [], [], [], []),
        "a shape for a list": lambda x, y: ops.lists((y,), (True,), (3,), x.shape, (1.0,), (x.shape[0],), ("", "b")),
        "lists of devices and such": lambda x, y: ops.enum_lists(
            x, [CPU, CPU], [torch.int8, torch.float64], [torch.strided], [LAST, DENSE]
        ),
        "optionals given": lambda x, y: ops.optionals(x, y, False, 0, x.shape[0] * 2, 0.0, 3, ""),
        "optionals None": lambda x, y: ops.optionals(x, *[None] * 7),
        "optional devices and such given": lambda x, y: ops.optional_enums(x, CPU, torch.half, torch.strided, DENSE),
        "optional devices and such None": lambda x, y: ops.optional_enums(x, *[None] * 4),
        "optional lists given": lambda x, y: ops.optional_lists(x, [y], [True], [], [y.numel()], [2.5], ["z"]),
        "optional lists None": lambda x, y: ops.optional_lists(x, *[None] * 6),
        "a list of optional tensors": lambda x, y: ops.holes([None, x, None, y + 1]),
        "keywords": lambda x, y: ops.keywords(x, s="other", y=y * 2, n=x.shape[0] + 2),
        "keywords left out": lambda x, y: ops.keywords(x, n=5),
        "positionals by keyword": lambda x, y: ops.tensors(y=x, x=y),
        "defaults left out": lambda x, y: ops.defaults(x),
        "defaults before a keyword": lambda x, y: ops.defaults(x, 4, y=y),
        "overloads": lambda x, y: (ops.overloaded(x, 1), ops.overloaded(x, "1"), ops.overloaded.text(x, "2")),
        "no tensor at all": lambda x, y: ops.no_tensors(4, device=CPU),
    },
    "results": {
        "a tensor": lambda x, y: ops.double(x) + y[0],
        "a tensor in another layout": lambda x, y: ops.column_major(x) + y[0],
        "a tensor sized by arguments": lambda x, y: ops.filled(x, [x.shape[0] + y.shape[0], 2], torch.int16) + 1,
        "a tuple": lambda x, y: tuple(ops.pair(x)),
        "a tuple partly unused": lambda x, y: ops.pair(y)[1] + 1,
        "a list": lambda x, y: list(ops.several(x, 3)),
        "a list of one": lambda x, y: ops.several(y, 1)[0] + 1,
        "a tensor and a list": lambda x, y: tuple(ops.one_and_several(x)),
        "a tensor and None": lambda x, y: tuple(ops.tensor_and_none(x)),
        "a size": lambda x, y: (ops.twice_rows(x), y * ops.twice_rows(y)),
        "a bool": lambda x, y: x + 1 if ops.is_matrix(x) else y,
        "scalars beside a tensor": lambda x, y: tuple(ops.constants(x)),
    },
    "data": {
        "a scalar": lambda x, y: (ops.count(x), y + ops.count(y)),
        "a scalar that sizes a tensor": lambda x, y: torch.arange(ops.count(x)),
        "a size": lambda x, y: ops.positives(x) * 2,
        "a size of zero": lambda x, y: ops.positives(-x.abs()) + 1,
        "sizes in a tuple and a list": lambda x, y: tuple(ops.by_sign(y)),
        "a size for the next operator": lambda x, y: ops.size(kept := ops.positives(y), kept.shape[0] + x.shape[0]),
    },
    "writes": {
        "a view": writes_a_view,
        "a list and an optional": writes_a_list,
        "with a result": writes_and_returns,
        "an input": writes_an_input,
    },
    "inputs": {
        "a permuted input": lambda x, y: ops.tensors(x.t(), y.permute(1, 0)),
        "a permuted intermediate": lambda x, y: ops.double((x[:, None] * y).permute(2, 0, 1)) + 1,
        "a slice and a broadcast": lambda x, y: ops.tensors((x + 1)[:, 1], y[0].expand(2, -1)),
        "a concatenation": lambda x, y: ops.double(torch.cat([x, y * 2])) - 1,
        "a concatenation and its part": lambda x, y: ops.tensors(torch.cat([part := x + 1, y, part]), part),
        "a concatenation of results": lambda x, y: ops.double(torch.cat([ops.double(x), ops.column_major(y)])),
        "outputs that feed the next": feeds_the_next,
    },
}
SIZES = {"static": [(4, 3, 6)] * 2, "dynamic": [(4, 3, 6), (9, 5, 7), (2, 11, 4)]}


def whole_numbers(x_rows, y_rows, columns, seed=0, device="cpu"):
    """Arithmetic on them is exact, so results must be equal."""
    generator = torch.Generator().manual_seed(seed)
    drawn = (torch.randint(-5, 6, (rows, columns), generator=generator) for rows in (x_rows, y_rows))
    return tuple(one.to(device, torch.float32) for one in drawn)


def export(model, args, folder, **options):
    return lw.export(model, args, path=folder / "model.lwp", targets=ONE_TARGET, **options)


class Cases(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.cases = TABLE[group]

    def forward(self, x, y):
        return {name: case(x, y) for name, case in self.cases.items()}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class WholeTable(torch.nn.Module):
    """The writes come last, since they change an input."""

    def forward(self, x, y):
        return {
            group: {name: case(x, y) for name, case in TABLE[group].items()}
            for group in sorted(TABLE, key="writes".__eq__)
        }


def dynamic_shapes(sizes):
    columns = Dim("columns", min=4)
    return [{0: Dim(rows, min=2), 1: columns} for rows in ("x_rows", "y_rows")] if sizes == "dynamic" else None


def plain(value):
    """Unlike `assert_close`, comparing these tells a list from a tuple and 1 from True, and shows a report's text."""
    if isinstance(value, list | tuple):
        return isinstance(value, list), [plain(one) for one in value]
    if not isinstance(value, Tensor):
        return type(value), value
    return value.dtype, value.shape, bytes(value.tolist()).strip() if value.dtype == torch.uint8 else value.tolist()


def assert_agrees_with_eager(built, model, sizes, device="cpu"):
    def outcome(function, inputs):
        return {name: plain(one) for name, one in (function(*inputs) | {"the inputs afterwards": inputs}).items()}

    for seed, one in enumerate(SIZES[sizes]):
        assert outcome(built, whole_numbers(*one, seed, device)) == outcome(model, whole_numbers(*one, seed, device))


def assert_packaged_table_agrees_with_eager(engine, sizes, folder):
    """It is one package in one test, because Inductor takes long over each and every worker would build its own."""
    example = whole_numbers(*SIZES[sizes][0], device=engine.device)
    path = export(WholeTable(), example, folder, dynamic_shapes=dynamic_shapes(sizes), backend=engine.backend)

    def by_case(function):
        return lambda *x: {(group, name): one for group, part in function(*x).items() for name, one in part.items()}

    assert_agrees_with_eager(by_case(lw.load(path)), by_case(WholeTable()), sizes, engine.device)


def test_packaged_operators_agree_with_eager_at_dynamic_sizes(engine, tmp_path):
    assert_packaged_table_agrees_with_eager(engine, "dynamic", tmp_path)


@slow_with_inductor
def test_packaged_operators_agree_with_eager_at_static_sizes(engine, tmp_path):
    assert_packaged_table_agrees_with_eager(engine, "static", tmp_path)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("group", TABLE)
def test_compiled_operators_agree_with_eager(group, sizes):
    compiled = lw.compile(Cases(group), fullgraph=True, dynamic=sizes == "dynamic")
    assert_agrees_with_eager(compiled, Cases(group), sizes)


@slow_with_inductor
@pytest.mark.parametrize("sizes", SIZES)
def test_operators_that_write_survive_being_made_functional(engine, sizes, tmp_path):
    model, example = Cases("writes"), whole_numbers(*SIZES[sizes][0], device=engine.device)
    program = torch.export.export(model, example, dynamic_shapes=dynamic_shapes(sizes)).run_decompositions()
    assert "auto_functionalized" in str(program.graph)
    assert_agrees_with_eager(
        lw.load(export(program, (), tmp_path, backend=engine.backend)), model, sizes, engine.device
    )


@slow_with_inductor
def test_operators_in_subgraphs_of_a_functional_program(engine, tmp_path):
    def model(x, y):
        return {"branch": torch.cond(x[0, 0] > 0, writes_a_view, lambda x, y: ops.double(x) - 1, (x, y))}

    x, y = whole_numbers(4, 3, 6, device=engine.device)
    program = torch.export.export(Calling(model), (x, y)).run_decompositions()
    before = [module.code for module in program.graph_module.modules()]
    assert "auto_functionalized" in "".join(before[1:])
    package = lw.load(export(program, (), tmp_path, backend=engine.backend))
    for first in (x.abs() + 1, -x.abs()):
        assert package(first, y)["branch"].tolist() == model(first, y)["branch"].tolist()
    assert [module.graph.python_code("self").src for module in program.graph_module.modules()] == before


def test_operators_with_effects_run_in_order_or_are_refused(engine, tmp_path):
    def model(x, y):
        note(x + 1, "first")
        note(y, "second")
        return x * 2 + note_and_sum(x, "third")

    x, y = whole_numbers(4, 3, 6, device=engine.device)
    program = torch.export.export(Calling(model), (x, y)).run_decompositions()
    assert "with_effects" in str(program.graph)
    if engine.backend == "inductor":
        with pytest.raises(lw.PackageError, match="shipped::note is called for its effects"):
            export(program, (), tmp_path, backend=engine.backend)
        return
    package = lw.load(export(program, (), tmp_path, backend=engine.backend))
    NOTES.clear()
    assert package(x, y).tolist() == (x * 2 + x.sum()).tolist()
    assert [("first", (x + 1).tolist()), ("second", y.tolist()), ("third", x.tolist())] == NOTES


@slow_with_inductor
def test_operators_under_autocast_and_inside_others(engine, tmp_path):
    def model(x):
        with torch.autocast(engine.device, torch.bfloat16):
            low = ops.gram(x)
        return low, ops.gram(x), ops.composite(x)

    x, _ = whole_numbers(4, 3, 6, device=engine.device)
    package = lw.load(export(model, (x,), tmp_path, backend=engine.backend))
    assert plain(package(x)) == plain(model(x))
    assert manifest_of(package.path)["torch"]["operators"] == ["shipped::double", "shipped::gram"]


@slow_with_inductor
def test_a_functional_program_writes_to_a_view_of_a_buffer_in_another_layout(engine, tmp_path):
    class Accumulator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.totals = torch.nn.Buffer(torch.arange(12.0).view(3, 4).t())

        def forward(self, x):
            ops.add_into(self.totals[1], x)
            return self.totals + 0

    x, eager = torch.tensor([100.0, 200.0, 300.0], device=engine.device), Accumulator().to(engine.device)
    program = torch.export.export(Accumulator().to(engine.device), (x,)).run_decompositions()
    package = lw.load(export(program, (), tmp_path, backend=engine.backend))
    assert [package(x).tolist() for _ in range(2)] == [eager(x).tolist() for _ in range(2)]


@slow_with_inductor
def test_an_operator_writes_to_a_numpy_input(engine, tmp_path):
    x, y = whole_numbers(4, 3, 6)
    package = lw.load(
        export(writes_an_input, (x.to(engine.device), y.to(engine.device)), tmp_path, backend=engine.backend)
    )
    array = x.numpy()[::-1].copy()[::-1]
    results = package(array, y.numpy())
    assert [one.tolist() for one in (*results, array)] == [one.tolist() for one in (*writes_an_input(x, y), x)]


@pytest.mark.parametrize(
    ("model", "operator", "argument"),
    [
        (lambda x: ops.tensors(x, None), "tensors", "y"),
        (lambda x: ops.tensors.default(y=x, x=None), "tensors", "x"),
        (lambda x: ops.lists([x, None], [], [], [], [], [], []), "lists", "xs"),
        (lambda x: x + ops.double(None), "double", "x"),
        (lambda x: scale_and_count(x, None), "scale_and_count", "counts"),
    ],
)
def test_none_for_a_tensor_is_refused_at_export(model, operator, argument, engine, tmp_path):
    with pytest.raises(lw.PackageError, match=f"shipped::{operator} .*'{argument}'.*None"):
        export(model, (torch.ones(3, device=engine.device),), tmp_path, backend=engine.backend)
    assert not list(tmp_path.iterdir())


def test_none_that_is_an_input_is_refused_too(engine, tmp_path):
    with pytest.raises(lw.PackageError, match="shipped::tensors .*'y'.*None"):
        export(
            lambda x, y: ops.tensors(x, y),
            (torch.ones(3, device=engine.device), None),
            tmp_path,
            backend=engine.backend,
        )


@slow_with_inductor
def test_an_operators_error_reaches_the_caller(engine, tmp_path):
    ones = torch.ones(3, device=engine.device)
    package = lw.load(export(lambda x: ops.checked(x + 1) * 2, (ones,), tmp_path, backend=engine.backend))
    with pytest.raises(ArithmeticError, match="a negative value"):
        package(ones * -2)
    assert package(ones).tolist() == [4, 4, 4]


@slow_with_inductor
def test_an_operator_that_is_missing_or_has_changed_is_named_at_load(engine, tmp_path):
    schema, ones = "shift(Tensor x, int by) -> Tensor", torch.ones(3, device=engine.device)
    with torch.library._scoped_library("passing", "DEF") as library:
        define(schema, lambda x, by: x + by, library=library)
        path = export(lambda x: torch.ops.passing.shift(x, 2) * 3, (ones,), tmp_path, backend=engine.backend)

    with pytest.raises(lw.PackageError, match="passing::shift is not registered"):
        lw.load(path)

    with torch.library._scoped_library("passing", "DEF") as library:
        define(schema.replace("int", "float"), lambda x, by: x + by, library=library)
        with pytest.raises(lw.PackageError, match="schema of passing::shift changed from .*int by.* to .*float by"):
            lw.load(path)

    with torch.library._scoped_library("passing", "DEF") as library:
        library.impl(
            library.define(schema), lambda x, by: x + by, engine.device.upper()
        )  # running needs no fake kernel
        assert lw.load(path)(ones).tolist() == [9, 9, 9]


def test_operators_in_python_bind_a_package_to_no_version_of_torch(tmp_path):
    path = export(lambda x: ops.double(x), (torch.ones(3),), tmp_path)
    with_manifest(path, path, torch=manifest_of(path)["torch"] | {"version": "2.0.1"})
    assert lw.load(path)(torch.ones(3)).tolist() == [2, 2, 2]
