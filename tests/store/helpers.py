import contextlib
import errno
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from lampwork.store import CacheWarning


class Builder:
    def __init__(self, content=b"built content", suffix=".so"):
        self.content, self.suffix, self.runs = content, suffix, 0

    def __call__(self, folder):
        self.runs += 1
        product = folder / f"product{self.suffix}"
        product.write_bytes(self.content)
        return product


def entries(root):
    return [path for path in root.glob("v1/*/*") if path.suffix in (".so", ".o", ".entry")]


def contents(bucket):
    return [item.content for item in bucket.items()]


def append(text):
    return lambda old: (old or b"") + text


def fill_disk(monkeypatch, root):
    write_bytes = Path.write_bytes

    def write_unless_under_root(path, content):
        if path.is_relative_to(root):
            write_bytes(path, content[:3])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_unless_under_root)


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(CacheWarning, match=match) as caught:
        yield caught
    assert [warning.category for warning in caught].count(CacheWarning) == 1


PRELUDE = """
import os, sys, time, warnings
from pathlib import Path
from lampwork.support import config
from lampwork.store import *
warnings.simplefilter("error", CacheWarning)
options, key, number = config.resolve(**{settings!r}), make_key(), {number}
"""


def run_together(program, count=1, status=0, **settings):
    """What `count` processes print. Each has `options`, `key` and its `number`."""
    settings = {name: str(value) for name, value in settings.items()}
    programs = [PRELUDE.format(settings=settings, number=number) + textwrap.dedent(program) for number in range(count)]
    processes = [subprocess.Popen([sys.executable, "-c", text], stdout=subprocess.PIPE, text=True) for text in programs]
    output = "".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [status] * count
    return output.split()
