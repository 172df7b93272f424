"""Takes packages apart and puts them together again, by the documented format alone."""

import hashlib
import json
import struct
import zipfile

from lampwork.support.config import in_force
from lampwork.targets.cpu.instruction_sets import choose_instruction_set

MANIFEST, WEIGHTS = "manifest.json", "weights.safetensors"
ONE_TARGET = [choose_instruction_set(in_force("cpu_target") or "auto").name]


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def manifest_of(path):
    return json.loads(members_of(path)[MANIFEST])


def spans_of(path):
    """Where in the file each member's bytes are."""
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
    starts = [
        one.header_offset + 30 + sum(struct.unpack_from("<2H", content, one.header_offset + 26)) for one in entries
    ]
    return {one.filename: range(at, at + one.file_size) for one, at in zip(entries, starts, strict=True)}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    """A stored first member starts on a cache line, as the weights must for the C loader."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            entry, padding = zipfile.ZipInfo(name), -(30 + len(name) + 4) % 64
            entry.extra = struct.pack(f"<2H{padding}x", 0x776C, padding)
            archive.writestr(entry, content, zipfile.ZIP_STORED if name == WEIGHTS else compression)
    return path


def sealed(manifest):
    """Its text, with a checksum that is right."""
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return json.dumps(rest | {"checksum": hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()})


def with_manifest(original, path, **changes):
    """The package that an exporter with other ideas would have written."""
    return write_zip(path, members_of(original) | {MANIFEST: sealed(manifest_of(original) | changes)})


def flipped(content, at, bit=0):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
