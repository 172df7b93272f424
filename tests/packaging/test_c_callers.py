"""Packages called from C, by programs built from nothing but the source that a package holds."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.export import Dim

import lampwork as lw
from tests.packaging.c_caller import CALLER, SANITISED, Raw, build, running
from tests.packaging.zips import MANIFEST, ONE_TARGET, WEIGHTS, flipped, members_of, spans_of, with_manifest, write_zip

EXAMPLE = Path(__file__).parents[2] / "examples/run_package.c"
COMMANDS = {"gcc": ["gcc", "-O2"], "clang": ["clang", "-O2"], "sanitised": SANITISED}
NEEDS_CLANG = pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
COMPILERS = ["gcc", pytest.param("clang", marks=NEEDS_CLANG), "sanitised"]


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(10, 6), nn.Linear(6, 4)

    def forward(self, x, ids):
        scores = self.linear(x + self.table(ids)).tanh()
        return scores.t(), (ids > 4).nonzero()


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros((), dtype=torch.long))

    def forward(self, total, pairs, extra):
        self.calls += 1
        total += pairs.view(-1, 2).sum(1, keepdim=True)
        return self.calls * 1, extra.view(3, -1) * 2


def scorer_inputs(rows):
    generator = numpy.random.default_rng(rows)
    return generator.standard_normal((rows, 6), "float32"), generator.integers(0, 10, rows)


def tally_inputs(rows, extra=12):
    return numpy.ones((rows, 3), "float32"), numpy.arange(2 * rows, dtype="float32"), numpy.ones(extra, "float32")


def export(model, arrays, folder, shapes=None):
    example = tuple(map(torch.from_numpy, arrays))
    return Path(lw.export(model, example, path=folder / "model.lwp", dynamic_shapes=shapes, targets=ONE_TARGET))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Scorer().requires_grad_(False)


@pytest.fixture(scope="module")
def scorer(model, tmp_path_factory):
    rows = Dim("rows", max=500)
    return export(model, scorer_inputs(5), tmp_path_factory.mktemp("scorer"), [{0: rows}, {0: rows}])


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    rows = Dim("rows")
    return export(Tally(), tally_inputs(4), tmp_path_factory.mktemp("tally"), [{0: rows}, {0: 2 * rows}, {0: Dim.AUTO}])


@pytest.fixture(scope="module", params=COMPILERS)
def program(request, scorer, tmp_path_factory):
    return build(CALLER, scorer, tmp_path_factory.mktemp("caller"), COMMANDS[request.param])


@pytest.fixture
def c(program, scorer):
    with running(program) as caller:
        caller.open(scorer)
        yield caller


def assert_agrees(results, model, *inputs):
    eager = model(*(torch.tensor(one.copy()) for one in inputs))
    torch.testing.assert_close([torch.tensor(one) for one in results], list(eager))


def test_a_quantized_package(c, tmp_path):
    x = torch.randn(3, 64)
    path = lw.export(nn.Linear(64, 64), (x,), path=tmp_path / "model.lwp", quantize="int8", targets=ONE_TARGET)
    c.open(path, slot=1)
    (result,) = c.call(x.numpy().copy(), outputs=1, slot=1)
    numpy.testing.assert_array_equal(result, lw.load(path)(x.numpy()))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_example(compiler, model, scorer, tmp_path):
    program = build(EXAMPLE, scorer, tmp_path, COMMANDS[compiler])

    def run(*arguments):
        return subprocess.run([program, *arguments], env={}, capture_output=True, text=True, check=False)

    done = run(scorer, "3")
    assert done.returncode == 0, done.stderr
    *signature, scores, positions = done.stdout.splitlines()
    assert signature == [
        "input x [any, 6]",
        "input ids [any]",
        "output result[0] [4, any]",
        "output result[1] [any, 1]",
    ]
    eager, _ = model((torch.arange(18) % 8 / 8).view(3, 6), torch.zeros(3, dtype=torch.long))
    torch.testing.assert_close(torch.tensor(list(map(float, scores.split()[2:-1]))), eager.flatten()[:6])
    assert positions == "result[1] ="

    for arguments, status, words in [
        ((), 2, "usage"),
        ((scorer, "501"), 1, "ValueError: input x must have in dimension 0 a size of at most 500"),
        ((tmp_path / "absent.lwp",), 1, "No such file"),
    ]:
        done = run(*arguments)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr


def test_the_header_serves_cpp_too(scorer, tmp_path):
    (tmp_path / "lampwork.h").write_bytes(members_of(scorer)["source/lampwork.h"])
    (tmp_path / "use.cpp").write_text('#include "lampwork.h"\nvoid use() { lw_close(nullptr); }\n')
    command = ["g++", "-Wall", "-Wextra", "-Werror", "-S", "-o-", tmp_path / "use.cpp"]
    assert "lw_close" in subprocess.check_output(command, text=True).replace("@", " ").split()  # it is not mangled


def test_sizes_may_vary(c, model):
    for rows in (5, 1, 2, 37, 500, 0):
        inputs = scorer_inputs(rows)
        assert_agrees(c.call(*inputs, outputs=2), model, *inputs)


def test_any_strides_work(c, model):
    x, ids = scorer_inputs(21)
    for inputs in [
        (numpy.asfortranarray(x), ids),
        (x[1::3], ids[::3]),
        (x[::-1, ::-1], ids[::-1]),
        (x[::-2], ids[:11]),
        (numpy.broadcast_to(x[2], x.shape), numpy.broadcast_to(ids[3:4], ids.shape)),
    ]:
        assert_agrees(c.call(*inputs, outputs=2), model, *inputs)


def test_an_input_need_not_be_aligned(c, model):
    x, ids = scorer_inputs(9)
    shifted = [Raw.of(one)._replace(first=1, memory=b"\0" + one.tobytes()) for one in (x, ids)]
    assert_agrees(c.call(*shifted, outputs=2), model, x, ids)


def test_inputs_and_buffers_are_written(c, tally):
    c.open(tally)
    before, (_, pairs, extra), eager = tally.read_bytes(), tally_inputs(5), Tally()
    for view in (numpy.s_[:5], numpy.s_[::-2, ::-1]):
        whole, eager_whole = (numpy.arange(30, dtype="float32").reshape(10, 3).copy() for _ in range(2))
        eager_total = torch.tensor(eager_whole[view].copy())
        expected = eager(eager_total, torch.tensor(pairs), torch.tensor(extra))
        eager_whole[view] = eager_total.numpy()
        assert [one.tolist() for one in c.call(whole[view], pairs, extra, outputs=2)] == [x.tolist() for x in expected]
        assert whole.tolist() == eager_whole.tolist()

    c.open(tally, slot=1)
    assert [c.call(*tally_inputs(2), outputs=2, slot=slot)[0] for slot in (1, 0)] == [1, 3]
    assert tally.read_bytes() == before


def test_wrong_inputs_are_named(c, model):
    x, ids = scorer_inputs(5)
    for inputs, outputs, words in [
        ((x,), 2, "2 inputs and 2 outputs, not 1 and 2"),
        ((x, ids, ids), 2, "2 inputs and 2 outputs, not 3 and 2"),
        ((x, ids), 1, "2 inputs and 2 outputs, not 2 and 1"),
        ((x[0], ids), 2, "input x must have 2 dimensions, not 1"),
        ((x, ids.astype("int32")), 2, "input ids must be int64, not int32"),
        ((Raw.of(x)._replace(dtype=0), ids), 2, "input x must be float32, not no known dtype"),
        ((Raw.of(x)._replace(dtype=-1), ids), 2, "input x must be float32, not no known dtype"),
        ((x[:, :5], ids), 2, "input x must have size 6 in dimension 1, not 5"),
        ((x, ids[:4]), 2, "input ids must have size 5 in dimension 0, to match the other sizes, not 4"),
        (scorer_inputs(501), 2, "input x must have in dimension 0 a size of at most 500, not 501"),
        ((Raw.of(x)._replace(shape=(-5, 6)), ids), 2, "input x has an impossible size, -5"),
        ((Raw.of(x)._replace(shape=(2**62, 6)), ids), 2, "input x has an impossible size"),
        ((Raw.of(x)._replace(memory=b""), ids), 2, "input x has 30 elements and no memory"),
    ]:
        with pytest.raises(ValueError, match=words):
            c.call(*inputs, outputs=outputs)
    assert_agrees(c.call(x, ids, outputs=2), model, x, ids)


def test_broken_relations_are_named_before_anything_is_written(c, tally):
    c.open(tally)
    total, pairs, extra = tally_inputs(4)
    for inputs, words in [
        ((total, pairs[:6], extra), "input pairs must have size 8 in dimension 0, to match the other sizes, not 6"),
        ((total, pairs, extra[:10]), "extra"),
        ((numpy.broadcast_to(total[0], (4, 3)), pairs, extra), "input total is written, so it must not be broadcast"),
    ]:
        with pytest.raises(ValueError, match=words):
            c.call(*inputs, outputs=2)
    assert (total == 1).all()
    assert c.call(total, pairs, extra, outputs=2)[0] == 1


def test_an_index_out_of_range_is_an_error(c, model):
    x, ids = scorer_inputs(5)
    for index in (10, -1, 2**62):
        with pytest.raises(IndexError, match="out of"):
            c.call(x[::-1], numpy.array([0, 1, index, 3, 4]), outputs=2)
    assert_agrees(c.call(x, ids, outputs=2), model, x, ids)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_share_a_model(c, model, scorer, threads):
    c.open(scorer, threads=threads)
    inputs = scorer_inputs(500)
    answers = c.call_at_once(*inputs, outputs=2, callers=4, repeats=50)
    assert len(answers) == 4
    for results in answers:
        assert_agrees(results, model, *inputs)


def test_threads_take_turns_at_a_model_that_writes_its_buffers(c, tally):
    c.open(tally)
    answers = c.call_at_once(*tally_inputs(200), outputs=2, callers=4, repeats=500)
    assert max(calls for calls, _ in answers) == 2000


def test_two_packages_are_open_at_once(c, model, scorer, tally):
    inputs = scorer_inputs(7)
    c.open(tally, slot=1)
    for calls in (1, 2):
        assert_agrees(c.call(*inputs, outputs=2), model, *inputs)
        assert c.call(*tally_inputs(3), outputs=2, slot=1)[0] == calls
    c.close(0)
    assert c.call(*tally_inputs(3), outputs=2, slot=1)[0] == 3
    c.open(scorer)
    assert_agrees(c.call(*inputs, outputs=2), model, *inputs)


@pytest.fixture(scope="module")
def random_draw(tmp_path_factory):
    return export(lambda x: x + torch.rand(3), [numpy.ones(3, "float32")], tmp_path_factory.mktemp("random"))


def test_a_package_that_needs_torch_is_refused(c, random_draw):
    with pytest.raises(lw.PackageError, match="in torch, so it needs Python"):
        c.open(random_draw)


def test_damaged_files_are_refused(c, model, scorer, tmp_path):
    content, members, spans, path = scorer.read_bytes(), members_of(scorer), spans_of(scorer), tmp_path / "bad.lwp"
    library = next(name for name in members if name.startswith("libraries/"))

    def refuses(path, words):
        with pytest.raises(lw.PackageError, match=words):
            c.open(path, slot=1)

    for damaged, words in [
        (b"", "empty"),
        *((content[:length], "damaged, or is none") for length in (1, 21, 22, 5000, len(content) - 1)),
        *(
            (flipped(content, spans[name][-1]), f"checksum is wrong for {name}")
            for name in (MANIFEST, WEIGHTS, library)
        ),
    ]:
        path.write_bytes(damaged)
        refuses(path, words)
    refuses(tmp_path, "cannot be mapped")
    refuses(with_manifest(scorer, path, format=4), "format")
    refuses(write_zip(path, members | {library: b"no library"}), "cannot load the package's library")
    refuses(write_zip(path, members | {WEIGHTS: members[WEIGHTS][:-4]}), "weights are not as they were written")
    refuses(write_zip(path, members, zipfile.ZIP_DEFLATED), "compressed")
    elsewhere = {name.replace("libraries/", "libraries/other"): one for name, one in members.items()}
    refuses(write_zip(path, elsewhere), "no library that this CPU can run")
    with pytest.raises(FileNotFoundError, match="No such file"):
        c.open(tmp_path / "absent.lwp", slot=1)

    inputs = scorer_inputs(3)
    c.open(write_zip(path, members), slot=1)
    assert_agrees(c.call(*inputs, outputs=2, slot=1), model, *inputs)
