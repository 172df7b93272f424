"""Builds C programs from the source in a package, and drives `caller.c`."""

import builtins
import contextlib
import json
import subprocess
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy

import lampwork as lw
from lampwork.support.dtypes import DTYPES

CALLER = Path(__file__).with_name("caller.c")
SANITISED = ["gcc", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build(source, package, folder, compiler, *sources):
    with zipfile.ZipFile(package) as archive:
        archive.extractall(folder)
    loader = [
        f"-I{folder / 'source'}",
        *(folder / "source" / name for name in ("loader.c", *sources)),
        "-ldl",
        "-pthread",
        "-lm",
    ]
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", source, *loader, "-o", folder / "program"], check=True)
    return folder / "program"


class Raw(NamedTuple):
    """An input as C has it, which need make no sense."""

    dtype: int
    shape: tuple
    strides: tuple
    first: int
    memory: bytes

    @classmethod
    def of(cls, array):
        whole = array if array.base is None else array.base
        strides = tuple(stride // array.itemsize for stride in array.strides)
        first = array.ctypes.data - whole.ctypes.data
        return cls(DTYPES[array.dtype.name].code, array.shape, strides, first, whole.tobytes("A"))

    def words(self):
        layout = [number for pair in zip(self.shape, self.strides, strict=True) for number in pair]
        return [self.dtype, len(self.shape), *layout, self.first, len(self.memory), self.memory.hex()]


def _array(code, layout, content):
    dtype = numpy.dtype(next(one.name for one in DTYPES.values() if one.code == code))
    shape, strides = [size for size, _ in layout], [stride * dtype.itemsize for _, stride in layout]
    return (
        numpy.ndarray(shape, dtype, bytes.fromhex(content), strides=strides) if content else numpy.empty(shape, dtype)
    )


def _unless_error(answer):
    if "kind" in answer:
        kind = lw.PackageError if answer["kind"] == "PackageError" else getattr(builtins, answer["kind"])
        raise kind(bytes.fromhex(answer["message"]).decode())
    return answer


class Caller:
    """An `lw_error` is raised as the exception that it names."""

    def __init__(self, process):
        self._process = process

    def _ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line.endswith("\n"), f"the program ended with status {self._process.wait()}"
        return _unless_error(json.loads(line))

    def open(self, path, slot=0, threads=0):
        self._ask("open", slot, threads, path)

    def close(self, slot):
        self._ask("close", slot)

    def call_at_once(self, *inputs, outputs, slot=0, callers=1, repeats=1):
        """The last results of each thread. What C wrote to its inputs' memory is written to that of these."""
        words = [word for one in inputs for word in (one if isinstance(one, Raw) else Raw.of(one)).words()]
        answer = self._ask("call", slot, callers, repeats, outputs, len(inputs), *words)
        for one, after in zip(inputs, map(bytes.fromhex, answer["inputs"]), strict=True):
            if not isinstance(one, Raw) and after != Raw.of(one).memory:
                (one if one.base is None else one.base).ravel("K")[:] = numpy.frombuffer(after, one.dtype)
        return [[_array(*one) for one in _unless_error(results)] for results in answer["callers"]]

    def call(self, *inputs, **options):
        return self.call_at_once(*inputs, **options)[0]


@contextlib.contextmanager
def running(program):
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Caller(process)
    assert process.returncode == 0  # a sanitiser reports leaks at the end
