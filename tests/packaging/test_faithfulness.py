"""Where a package could give another answer than the model, it gives the model's or refuses."""

import os
import shutil

import numpy
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw
from tests.packaging.c_caller import CALLER, build, running
from tests.packaging.zips import ONE_TARGET

X = torch.ones(1, 64)


class Window(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.whole, self.writes = nn.Buffer(torch.arange(4.0)), writes
        self.tail = nn.Buffer(self.whole[2:])

    def forward(self, x):
        return (self.tail.add_(x) if self.writes else self.tail + x).sum() + self.whole


def test_buffers_that_share_memory_are_refused_if_one_is_written(tmp_path):
    x, path = torch.ones(2), tmp_path / "model.lwp"
    with pytest.raises(lw.PackageError, match="writes to tail, which shares memory with whole"):
        lw.export(Window(writes=True), (x,), path=path, targets=ONE_TARGET)
    assert_close(lw.load(lw.export(Window(writes=False), (x,), path=path, targets=ONE_TARGET))(x), Window(False)(x))


@pytest.mark.parametrize(
    ("is_special", "accepted"),
    [
        (lambda x: x.shape[0] == 1, {(2, 1), (2, 2)}),
        (lambda x: not x.shape[1] > 1, {(1, 2), (2, 2)}),
        (lambda x: x.shape[:1] == (1,), {(2, 1), (2, 2)}),
        (lambda x: not x.shape[0] - 1, {(2, 1), (2, 2)}),
        (lambda x: x.shape[0] == 0, {(1, 1), (1, 2), (2, 1), (2, 2)}),
    ],
)
def test_a_size_that_a_branch_treats_apart_is_refused(is_special, accepted, tmp_path):
    def model(x):
        return x + 5 if is_special(x) else x * 2

    shapes = ({0: Dim("rows"), 1: Dim("columns")},)
    path = lw.export(model, (torch.ones(4, 3),), path=tmp_path / "model.lwp", dynamic_shapes=shapes, targets=ONE_TARGET)
    package = lw.load(path)
    for shape in ((1, 1), (1, 2), (2, 1), (2, 2)):
        if shape in accepted:
            assert_close(package(torch.ones(shape)), model(torch.ones(shape)))
        else:
            with pytest.raises(ValueError, match="x"):
                package(torch.ones(shape))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, widths = tmp_path_factory.mktemp("files"), {"old": 512, "as large": 512, "smaller": 2}
    paths = {
        name: lw.export(nn.Linear(64, n), (X,), path=folder / f"{name}.lwp", targets=ONE_TARGET)
        for name, n in widths.items()
    }
    return paths, build(CALLER, paths["old"], folder, ["gcc", "-O1"])


@pytest.fixture(params=["Python", "C"])
def opened(request, files, tmp_path):
    path = shutil.copy(files[0]["old"], tmp_path / "live.lwp")
    if request.param == "Python":
        package = lw.load(path)
        yield path, lambda: package(X.numpy())
    else:
        with running(files[1]) as caller:
            caller.open(path)
            yield path, lambda: caller.call(X.numpy().copy(), outputs=1)[0]


def write_in_the_middle(path, _):
    with path.open("r+b") as file:
        file.seek(20_000)
        file.write(b"\1\2\3\4")


def copy_and_keep_the_time(path, others):
    before = path.stat()
    shutil.copyfile(others["as large"], path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda path, others: shutil.copyfile(others["as large"], path),
        lambda path, others: shutil.copyfile(others["smaller"], path),
        write_in_the_middle,
        copy_and_keep_the_time,
    ],
)
def test_a_file_that_is_overwritten_in_place(opened, files, overwrite):
    path, call = opened
    call()
    wait_for_the_clock(path)
    overwrite(path, files[0])
    for _ in range(2):
        with pytest.raises(lw.PackageError, match="overwritten"):
            call()


@pytest.mark.parametrize(
    "change",
    [
        lambda path, _: path.touch(),
        lambda path, _: path.unlink(),
        lambda path, others: shutil.copy(others["smaller"], path.with_name("new")).replace(path),
    ],
)
def test_a_file_that_is_touched_deleted_or_renamed_over(opened, files, change):
    path, call = opened
    before = call()
    wait_for_the_clock(path)
    change(path, files[0])
    numpy.testing.assert_array_equal(call(), before)


def wait_for_the_clock(path):
    """A file system's clock may tick only every few milliseconds."""
    while (probe := path.with_name("probe"), probe.touch(), probe.stat().st_ctime_ns)[2] == path.stat().st_ctime_ns:
        pass
