"""The `.lwp` file: a zip, with a manifest that vouches for the rest. `docs/packages.md` has the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import platform
import re
import stat
import struct
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lampwork.support.bounded_json import LARGEST_MANIFEST, parse_json, within_limits
from lampwork.support.errors import PackageError

FORMAT = 3
ONLY_FUNCTION = "forward"
"""The name of the function of a package that has just one, which is written in format 2."""
SUFFIX = ".lwp"
MANIFEST, WEIGHTS = "manifest.json", "weights.safetensors"
TRITON_CHECKS = "triton/checks.so"
INDUCTOR_LIBRARY, INDUCTOR_CALLS, INDUCTOR_CHECKS = "inductor/model.so", "inductor/calls.json", "inductor/checks.so"
BLOCK = 8 << 20
"""The weights have a CRC-32 for each block of this many bytes, so that several threads can check them."""

_PAGE = 4096
_ENDING_BYTES = 256
_PADDING_FIELD = 0x776C
_LOCAL_HEADER = struct.Struct("<26x2H")
_ZIP64_FIELD_BYTES = 20
_SAFE_NAME = re.compile(r"(?:\w[\w.+-]*/)*\w[\w.+-]*", re.ASCII)


def checked_path(path: str | os.PathLike[str]) -> Path:
    if not (isinstance(path, str | os.PathLike) and os.fsdecode(path).endswith(SUFFIX)):
        raise ValueError(f"a package's path must end in {SUFFIX}, and {str(path)!r} does not")
    return Path(path)


def library_name(architecture: str, target: str, number: int) -> str:
    return f"libraries/{architecture}/{target}/{number}.so"


def functions_of(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a manifest that describes each function."""
    return dict(manifest.get("functions") or {ONLY_FUNCTION: manifest})


def _checksum(manifest: Mapping[str, Any]) -> str:
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


# ---- writing


def require_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write the package in")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")


def write(path: Path, manifest: dict[str, Any], members: Mapping[str, bytes], weights: Iterable[Any]) -> None:
    """`weights` are buffers that together make that member. Nothing is at `path` until all is written."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                blocks = _write_weights(archive, weights)
                for name, content in sorted(members.items()):
                    archive.writestr(_entry(name), content)
                hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(members.items())}
                whole = {
                    "format": FORMAT if "functions" in manifest else 2,
                    **manifest,
                    "members": hashes,
                    "weight_checksums": blocks,
                }
                whole = json.loads(json.dumps(whole))
                archive.writestr(
                    _entry(MANIFEST), within_limits(json.dumps({**whole, "checksum": _checksum(whole)}).encode())
                )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)  # dated 1980, so that equal packages are equal bytes
    entry.external_attr = 0o644 << 16
    return entry


def _write_weights(archive: zipfile.ZipFile, weights: Iterable[Any]) -> list[int]:
    """Writes the weights as the first member. A field of padding makes them start on the second page."""
    entry = _entry(WEIGHTS)
    padding = _PAGE - _LOCAL_HEADER.size - len(WEIGHTS) - _ZIP64_FIELD_BYTES - 4
    entry.extra = struct.pack(f"<2H{padding}x", _PADDING_FIELD, padding)
    checksums: list[int] = []
    written = 0
    with archive.open(entry, "w", force_zip64=True) as member:
        for buffer in weights:
            rest = memoryview(buffer)
            while len(rest):
                part, rest = rest[: BLOCK - written % BLOCK], rest[BLOCK - written % BLOCK :]
                checksums.append(zlib.crc32(part, checksums.pop() if written % BLOCK else 0))
                written += member.write(part)
    entry.extra = b""  # or the directory would repeat it
    return checksums


# ---- reading

MOST_MEMBERS = 4096


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever a damaged package makes of the code that reads it becomes a `PackageError`."""
    try:
        yield
    except PackageError as error:
        raise PackageError(f"{path}: {error}") from error.__cause__
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, NotImplementedError, RuntimeError),
        *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
    ) as error:
        raise PackageError(f"{path} is damaged, or is not a package: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    """Some exceptions have no message, such as zipfile's for a member that runs past the end of the file."""
    return str(error) or ("it ends in the middle of a member" if isinstance(error, EOFError) else type(error).__name__)


class Container:
    """Reads a package, and loads none of its code. Use it inside `reading`."""

    def __init__(self, file: Any) -> None:
        self._file, self._status = file, os.fstat(file.fileno())
        self._size = self._status.st_size
        self._archive = zipfile.ZipFile(file)
        names = self._archive.namelist()
        if len(names) > MOST_MEMBERS or len(set(names)) != len(names):
            raise PackageError("it has too many members, or two of one name")
        for entry in self._archive.infolist():
            if not _SAFE_NAME.fullmatch(entry.orig_filename):
                raise PackageError(f"the member {entry.orig_filename!r} has a path that a package may not")
        if (size := self._archive.getinfo(MANIFEST).file_size) > LARGEST_MANIFEST:
            raise PackageError(f"a manifest may have {LARGEST_MANIFEST} bytes, and this has {size}")
        self.manifest: dict[str, Any] = parse_json(self._read(MANIFEST))
        if (format := self.manifest["format"]) not in range(1, FORMAT + 1):
            raise PackageError(f"it has format {format!r}, and this Lampwork reads up to {FORMAT}; a newer one may")

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Container]:
        if not stat.S_ISREG(path.stat().st_mode):
            raise PackageError(f"{path} is not a file")
        with path.open("rb") as file, reading(path):
            yield cls(file)

    def require_this_architecture(self) -> None:
        made_for, here = self.manifest["platform"], [platform.system(), platform.machine()]
        if made_for != here:
            raise PackageError(f"it is for {' on '.join(made_for)}, and this is {' on '.join(here)}")

    def verify(self) -> dict[str, bytes]:
        """Checks all but the weights, and returns those members."""
        if self.manifest["checksum"] != _checksum(self.manifest):
            raise PackageError("its manifest has been altered")
        if sum(self._archive.getinfo(name).file_size for name in self.manifest["members"]) > 100 * self._size:
            raise PackageError("its members are larger than it could hold")
        members = {name: self._read(name) for name in self.manifest["members"]}
        for name, content in members.items():
            if hashlib.sha256(content).hexdigest() != self.manifest["members"][name]:
                raise PackageError(f"its member {name} has been altered")
        return members

    def _read(self, name: str) -> bytes:
        entry = self._archive.getinfo(name)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile cannot bound the others
            raise PackageError(f"its member {name} is compressed by a method other than deflate")
        with self._archive.open(entry) as member:
            return member.read(entry.file_size)  # a bound on what is inflated at once

    def _weights_place(self) -> tuple[int, int]:
        entry = self._archive.getinfo(WEIGHTS)
        header = os.pread(self._file.fileno(), _LOCAL_HEADER.size, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header))
        if entry.compress_type != zipfile.ZIP_STORED or start + entry.file_size > self._size:
            raise PackageError("its weights are compressed or cut short")
        return start, entry.file_size

    def watch(self, path: Path) -> FileWatch:
        return FileWatch(path, self._file.fileno(), self._status, self._weights_place(), self.manifest)

    def map_weights(self) -> memoryview:
        """Pages are shared with every other process that maps them, until they are written."""
        start, size = self._weights_place()
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
        view = memoryview(mmap.mmap(self._file.fileno(), start + size, flags))[start:]
        if start % 16 == 0:
            return view
        aligned = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # another tool has zipped it again
        aligned[:] = view
        return memoryview(aligned)

    def verify_weights(self, threads: int) -> None:
        _verify_weights(self._file.fileno(), *self._weights_place(), self.manifest["weight_checksums"], threads)


class FileWatch:
    """Mapped weights follow their file, so a call must know that nobody has written into it."""

    def __init__(
        self, path: Path, file: int, status: os.stat_result, place: tuple[int, int], manifest: dict[str, Any]
    ) -> None:
        self._path, self._file, self._status, self._place, self._manifest = path, os.dup(file), status, place, manifest
        weakref.finalize(self, os.close, self._file)
        self._ending = self._read_ending()

    def require_unchanged(self) -> None:
        now, then = os.fstat(self._file), self._status
        if now.st_ctime_ns == then.st_ctime_ns and now.st_size == then.st_size:
            return
        if now.st_size != then.st_size or self._read_ending() != self._ending or not self._survives(now):
            raise PackageError(f"{self._path} was overwritten after it was loaded; load it again")
        self._status = now  # it was only renamed, deleted or touched

    def _read_ending(self) -> bytes:
        """The zip's directory ends with the checksum of the manifest, which has those of everything else."""
        return os.pread(self._file, _ENDING_BYTES, max(self._status.st_size - _ENDING_BYTES, 0))

    def _survives(self, now: os.stat_result) -> bool:
        """Writing even the same bytes again would undo what the model has written to its buffers."""
        if now.st_mtime_ns == self._status.st_mtime_ns:
            return True
        with contextlib.suppress(PackageError):
            _verify_weights(self._file, *self._place, self._manifest["weight_checksums"], 1)
            return not self._manifest["writes_weights"]
        return False


def _verify_weights(file: int, start: int, size: int, checksums: list[int], threads: int) -> None:
    """The file is read, so that none of it comes to count as resident."""
    blocks, passed = range(0, size, BLOCK), []

    def check(share: range) -> None:
        buffer = memoryview(bytearray(1 << 18))
        for first in share:
            end, checksum = min(first + BLOCK, size), 0
            for at in range(first, end, len(buffer)):
                count = os.preadv(file, [buffer[: end - at]], start + at)
                checksum = zlib.crc32(buffer[:count], checksum)
            passed.append(checksums[first // BLOCK : first // BLOCK + 1] == [checksum])

    # Each thread has its own blocks: without the GIL, a shared iterator may give one block to two of them.
    sharers = max(min(threads, len(blocks)), 1)
    workers = [threading.Thread(target=check, args=(blocks[n::sharers],)) for n in range(1, sharers)]
    for worker in workers:
        worker.start()
    check(blocks[::sharers])
    for worker in workers:
        worker.join()
    if passed != [True] * len(checksums):
        raise PackageError("its weights have been altered")
