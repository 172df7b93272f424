"""Calls a library built for aarch64 as ctypes would, in a server under qemu.

The server and this process share an arena. While tensors are lent, `data_ptr` gives a storage a place there and returns
the server's address for it, so a problem is described just as for this CPU. Storages are copied in before each call and
out after it. Each keeps its offset in its page and lies between two pages that fault, so guard pages work as usual.
"""

import atexit
import ctypes
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lampwork.targets.cpu.instruction_sets import INSTRUCTION_SETS

NEON = next(target for target in INSTRUCTION_SETS if target.name == "neon")
COMPILERS = {"gcc": "aarch64-linux-gnu-gcc", "clang": "clang --target=aarch64-linux-gnu"}
QEMU = ("qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu")  # ARMv8.0, so nothing later may be used
SERVER = Path(__file__).with_name("emulation_server.c")
PAGE, ARENA_ADDRESS, ARENA_BYTES = 4096, 1 << 40, 1 << 30
REGISTERS = 8  # that carry integers and pointers to a function


def needs_tools(compiler):
    programs = QEMU[0], COMPILERS["gcc"], COMPILERS[compiler].split()[0]  # clang links with gcc's libraries
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"`make test` installs {', '.join(missing)}, or says how to")


class Loan(NamedTuple):
    storage: StorageWeakRef
    address: int
    size: int
    offset: int

    @property
    def guards(self):
        """The offsets of the pages on each side."""
        return (self.offset // PAGE - 1) * PAGE, -(-(self.offset + self.size) // PAGE) * PAGE


class Arena:
    def __init__(self):
        self.file = ctypes.CDLL(None).memfd_create(b"arena", 0)  # conda's Python has no os.memfd_create
        os.ftruncate(self.file, ARENA_BYTES)
        self.memory = mmap.mmap(self.file, ARENA_BYTES)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.loans = []

    def live_loans(self):
        self.loans = [loan for loan in self.loans if not loan.storage.expired()]
        return self.loans

    def lend(self, tensor):
        storage, loans = tensor.untyped_storage(), self.live_loans()
        if not tensor.numel():
            return 0
        address, size = storage.data_ptr(), storage.nbytes()
        loan = next((loan for loan in loans if loan.address == address), None)
        if loan is None:
            first_free = loans[-1].guards[1] + PAGE if loans else PAGE
            loans.append(loan := Loan(StorageWeakRef(storage), address, size, first_free + address % PAGE))
            assert loan.guards[1] < ARENA_BYTES
        return ARENA_ADDRESS + loan.offset + tensor.storage_offset() * tensor.element_size()


arena = functools.cache(Arena)


def lend_tensors(monkeypatch):
    def data_ptr(tensor):
        return arena().lend(tensor)

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)


@functools.cache
def server_program():
    folder = Path(tempfile.mkdtemp(prefix="lampwork-server-"))
    atexit.register(shutil.rmtree, folder)
    subprocess.run([COMPILERS["gcc"], "-Wall", "-Werror", SERVER, "-ldl", "-o", folder / "server"], check=True)
    return folder / "server"


class Function:
    """It takes integers and pointers, and returns nothing."""

    def __init__(self, library, name):
        self.library, self.name = library, name

    @property
    def _as_parameter_(self):
        return ctypes.c_void_p(self.library.ask("find", self.name))

    def __call__(self, *arguments):
        numbers = [int(getattr(one, "value", one) or 0) for one in arguments]
        numbers += [0] * (REGISTERS - len(numbers))
        loans, start = arena().live_loans(), arena().start
        held = [torch.UntypedStorage._new_with_weak_ptr(loan.storage.cdata) for loan in loans]
        guards = sorted({page for loan in loans for page in loan.guards})
        for loan in loans:
            ctypes.memmove(start + loan.offset, loan.address, loan.size)
        self.library.ask("call", self.name, *numbers, len(guards), *guards)
        for loan in loans:
            ctypes.memmove(loan.address, start + loan.offset, loan.size)
        del held  # until here, or collecting garbage could free what is being copied


class Library:
    def __init__(self, path):
        self.path, self.server = path, None
        atexit.register(self.stop)

    def __getattr__(self, name):
        return Function(self, name)

    def ask(self, *words):
        if self.server is None:
            settings = map(str, (self.path, arena().file, ARENA_ADDRESS, ARENA_BYTES))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [arena().file]}
            self.server = subprocess.Popen([*QEMU, server_program(), *settings], text=True, **pipes)
        print(" ".join(map(str, words)), file=self.server.stdin, flush=True)
        if not (answer := self.server.stdout.readline()):
            raise ChildProcessError(f"the server ended with status {self.stop()} in {words[1]}")
        return int(answer)

    def stop(self):
        server, self.server = self.server, None
        if server:
            server.communicate()
        return server and server.returncode
