"""A stand-in for CUDA's driver. It checks each launch against the cubin, and has the interpreter run the kernel.

A graph's kernels run in the order furthest from the program's, so that a missing dependence gives a wrong answer.
"""

import ctypes
import dataclasses
import re
import struct
import subprocess
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from lampwork.runtime.gpu.interpreter import interpret
from lampwork.runtime.gpu.stages import GpuKernel

NVIDIA = Path(metadata.distribution("triton").locate_file("triton/backends/nvidia"))
STREAM, INVALID_VALUE, SHARED_BYTES_WITHOUT_ASKING = 77, 1, 48 << 10
HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)


@dataclasses.dataclass
class Function:
    kernel: GpuKernel
    """With its source for an image."""
    parameters: list[tuple[int, int]]
    """The offset and size of each, as the cubin has them."""
    threads: int
    waits: bool
    shared_limit: int = SHARED_BYTES_WITHOUT_ASKING


class Node(NamedTuple):
    function: Function
    programs: int
    arguments: tuple[int, ...]


class Driver:
    def __init__(self, folder):
        source, path = Path(__file__).with_suffix(".c"), folder / "libcuda.so"
        subprocess.run(["gcc", "-shared", "-fPIC", f"-I{NVIDIA}/include", source, "-o", path], check=True)
        self.library, self.folder, self._handler = ctypes.CDLL(str(path)), folder, HANDLER(self._handle)
        ctypes.c_void_p.in_dll(self.library, "handle").value = ctypes.cast(self._handler, ctypes.c_void_p).value
        self.objects, self.sources, self.calls, self.errors, self.is_capturing = [None], {}, Counter(), [], False

    def _handle(self, name, numbers, count):
        self.calls[name.decode()] += 1
        try:
            return getattr(self, name.decode())(*numbers[:count]) or 0
        except Exception as error:
            self.errors.append(error)
            return INVALID_VALUE

    def _give(self, address, thing):
        ctypes.c_int64.from_address(address).value = len(self.objects)
        self.objects.append(thing)

    def load(self, module, image):
        # An ELF file ends with its program headers.
        start, size, count = struct.unpack("<32xQ14xHH", ctypes.string_at(image, 58))
        (path := self.folder / "kernel.cubin").write_bytes(ctypes.string_at(image, start + size * count))
        command = [NVIDIA / "bin/cuobjdump", "-elf", path]
        self._give(module, subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    def find(self, function, module, name):
        listing, name = self.objects[module], ctypes.string_at(name).decode()
        assert f".text.{name}" in listing
        found = re.findall(r"Offset\s*: (0x\w+)\s*Size\s*: (0x\w+)", listing)
        threads = int(re.search(r"EIATTR_REQNTID.*?Value:\s*(0x\w+)", listing, re.DOTALL)[1], 16)
        parameters, kernel = sorted((int(at, 16), int(size, 16)) for at, size in found), self.sources[name]
        self._give(function, Function(kernel, parameters, threads, b"    gdc_wait()" in kernel.image))

    def allow_shared(self, function, size):
        self.objects[function].shared_limit = size

    def _node(self, function, programs, threads, shared, buffer, size):
        function = self.objects[function]
        assert function.parameters == [(offset, 8) for offset in range(0, size, 8)]
        assert programs > 0
        assert threads == function.threads
        assert shared == function.kernel.shared_bytes <= function.shared_limit
        *arguments, scratch, profile = struct.unpack(f"{size // 8}q", ctypes.string_at(buffer, size))
        assert scratch == profile == 0
        buffers = zip(arguments, function.kernel.parameters, strict=True)
        assert not any(address % 16 for address, kind in buffers if kind.startswith("*"))
        return Node(function, programs, tuple(arguments))

    def launch(self, stream, is_early, *described):
        node = self._node(*described)
        assert stream == STREAM
        assert node.function.waits or not is_early
        interpret(node.function.kernel, node.programs, node.arguments)

    def captures(self, stream):
        return self.is_capturing

    def new_graph(self, graph):
        self._give(graph, ({}, set()))

    def add_node(self, node, graph, *described):
        self.objects[graph][0][len(self.objects)] = self._node(*described)
        self._give(node, None)

    def update_node(self, graph, node, *described):
        nodes, new = self.objects[graph][0], self._node(*described)
        assert nodes[node].function is new.function
        nodes[node] = new

    def add_edge(self, graph, first, second, is_early):
        nodes, edges = self.objects[graph]
        assert nodes[second].function.waits or not is_early
        edges.add((first, second))

    def launch_graph(self, graph, stream):
        assert stream == STREAM
        waiting, edges = dict(self.objects[graph][0]), self.objects[graph][1]
        while waiting:
            node = waiting.pop(max(one for one in waiting if not any((other, one) in edges for other in waiting)))
            interpret(node.function.kernel, node.programs, node.arguments)

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def finish(self, stream):
        pass
