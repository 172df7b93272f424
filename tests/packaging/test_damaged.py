"""A package that is not as it was written is refused clearly, or else gives the right answer."""

import collections
import json
import os
import platform
import random
import re
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy
import pytest
import torch

import lampwork as lw
from lampwork.packaging.container import MOST_MEMBERS, reading
from lampwork.support.bounded_json import DEEPEST_MANIFEST, LARGEST_MANIFEST
from tests.packaging.c_caller import CALLER, SANITISED, build, running
from tests.packaging.zips import (
    MANIFEST,
    ONE_TARGET,
    WEIGHTS,
    flipped,
    manifest_of,
    members_of,
    sealed,
    spans_of,
    with_manifest,
    write_zip,
)

X = numpy.arange(6, dtype="float32").reshape(2, 3).copy()
ANSWER = (X * [2, 3, 4]).tolist()


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = torch.nn.Parameter(torch.tensor([2.0, 3.0, 4.0]))

    def forward(self, x):
        return x * self.factors


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "good.lwp"
    return Path(lw.export(Scale(), (torch.tensor(X),), path=path, targets=ONE_TARGET))


@pytest.fixture
def bad(tmp_path):
    return tmp_path / "bad.lwp"


def assert_refused(path, words, **options):
    with pytest.raises(lw.PackageError) as caught:
        lw.load(path, **options)
    _, named, reason = str(caught.value).partition(str(path))  # the path has the test's name in it
    assert named
    assert re.search(words, reason), reason


def assert_refused_in_little_memory(path, words):
    tracemalloc.start()
    try:
        assert_refused(path, words)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zipping_it_again_is_no_damage(good, bad, compression):
    assert lw.load(write_zip(bad, members_of(good), compression))(X).tolist() == ANSWER


def test_a_missing_file(bad):
    with pytest.raises(FileNotFoundError, match="bad.lwp"):
        lw.load(bad)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file(bad, make):
    make(bad)
    assert_refused(bad, "not a file")


def test_an_empty_or_truncated_file(good, bad):
    content = good.read_bytes()
    for length in (0, 1, 22, 4096, *(span[-1] for span in spans_of(good).values()), len(content) - 22, -1):
        bad.write_bytes(content[:length])
        assert_refused(bad, "damaged, or is not a package")


def test_a_member_that_runs_past_the_end_of_the_file(good, bad):
    with zipfile.ZipFile(good) as archive:
        extra_length_at = archive.getinfo(MANIFEST).header_offset + 28
    content = bytearray(good.read_bytes())
    struct.pack_into("<H", content, extra_length_at, 0xFFFF)
    bad.write_bytes(content)
    assert_refused(bad, "ends in the middle of a member|Overlapped entries")  # a newer zipfile sees it sooner


@pytest.mark.parametrize(
    ("error", "reason"), [(EOFError, "it ends in the middle of a member"), (NotImplementedError, "NotImplementedError")]
)
def test_an_exception_with_no_message_still_gives_a_reason(bad, error, reason):
    with pytest.raises(lw.PackageError, match=f": {reason}$"), reading(bad):
        raise error


@pytest.mark.parametrize("members", [{}, {"notes.txt": "hello"}, *({MANIFEST: text} for text in ("", "[]", "{}", "1"))])
def test_another_kind_of_zip(bad, members):
    assert_refused(write_zip(bad, members), "damaged, or is not a package")


def test_a_bit_flipped_in_any_member(good, bad):
    for span in spans_of(good).values():
        for at in (span[0], span[len(span) // 2], span[-1]):
            bad.write_bytes(flipped(good.read_bytes(), at))
            assert_refused(bad, "damaged|altered")


def test_any_member_altered_or_left_out_by_a_zip_tool(good, bad):
    members = members_of(good)
    for name, content in members.items():
        edited = content.replace(b'"x"', b'"y"') if name == MANIFEST else flipped(content, len(content) - 1)
        assert_refused(write_zip(bad, members | {name: edited}), "altered")
        assert_refused(write_zip(bad, {other: one for other, one in members.items() if other != name}), name)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("length", [0, 7, 20, -1])
def test_weights_cut_short(good, bad, verify, length):
    write_zip(bad, members_of(good) | {WEIGHTS: members_of(good)[WEIGHTS][:length]})
    assert_refused(bad, "weights|damaged", verify=verify)


@pytest.mark.parametrize(("old", "new"), [(b"[3]", b"[1]"), (b"F32", b"F16"), (b"[0,12]", b"[-4,8]")])
def test_the_weights_header_is_checked_even_if_their_values_are_not(good, bad, old, new):
    write_zip(bad, members_of(good) | {WEIGHTS: members_of(good)[WEIGHTS].replace(old, new)})
    assert_refused(bad, "weights do not fill", verify=False)


def test_a_newer_format(good, bad):
    assert_refused(with_manifest(good, bad, format=4), "format 4.*newer")
    assert_refused(write_zip(bad, {MANIFEST: '{"format": 4}'}), "format 4.*newer")


def test_another_architecture_or_system(good, bad):
    assert_refused(with_manifest(good, bad, platform=[platform.system(), "vax"]), f"vax.*{platform.machine()}")
    assert_refused(with_manifest(good, bad, platform=["Plan9", platform.machine()]), f"Plan9.*{platform.system()}")


def test_no_target_that_this_cpu_runs(good, bad):
    assert_refused(with_manifest(good, bad, targets=["avx1024"]), f"avx1024.*{ONE_TARGET[0]}")


@pytest.mark.parametrize(
    "name", ["../out", "source/../../out", "{folder}/out", "..\\out", "C:out", "source//out", ".."]
)
def test_a_member_whose_path_leaves_its_folder(good, bad, name):
    write_zip(bad, members_of(good) | {name.format(folder=bad.parent): b"text"})
    assert_refused(bad, "has a path that a package may not")
    assert list(bad.parent.iterdir()) == [bad]


def test_two_members_of_one_name(good, bad):
    with zipfile.ZipFile(write_zip(bad, members_of(good)), "a") as archive, pytest.warns(UserWarning, match="Dupl"):
        archive.writestr(MANIFEST, members_of(good)[MANIFEST])
    assert_refused(bad, "two of one name")


def test_too_many_members(good, bad):
    assert_refused(write_zip(bad, members_of(good) | {f"m{n}": b"" for n in range(MOST_MEMBERS)}), "too many members")


def test_the_depth_of_a_manifest(good, bad):
    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    within = with_manifest(good, bad, extra=nested(DEEPEST_MANIFEST - 1), text='\\"' + "[" * 1000)
    assert lw.load(within)(X).tolist() == ANSWER
    assert_refused(with_manifest(good, bad, extra=nested(DEEPEST_MANIFEST)), f"nested {DEEPEST_MANIFEST} deep")
    for text in (b"[" * 10**6, b'["\\\\",' * 10**5):
        assert_refused(write_zip(bad, {MANIFEST: text}), f"nested {DEEPEST_MANIFEST} deep")


def test_a_manifest_that_is_too_large(bad):
    write_zip(bad, {MANIFEST: b" " * (LARGEST_MANIFEST + 1)}, zipfile.ZIP_DEFLATED)
    assert_refused_in_little_memory(bad, f"may have {LARGEST_MANIFEST} bytes")


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_compressed_bomb(good, bad, compression, is_declared):
    manifest, size = manifest_of(good), 33_333_333
    manifest["members"]["bomb"] = "0" * 64
    write_zip(bad, members_of(good) | {MANIFEST: sealed(manifest), "bomb": bytes(size)}, compression)
    if not is_declared:
        bad.write_bytes(bad.read_bytes().replace(struct.pack("<I", size), struct.pack("<I", 100)))
    assert_refused_in_little_memory(bad, "larger than it could hold|Bad CRC|other than deflate")


def test_compressed_weights(good, bad):
    with zipfile.ZipFile(bad, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members_of(good).items():
            archive.writestr(name, content)
    assert_refused(bad, "weights are compressed")


# ---- fuzzing


def mutants(good, path, count, seed):
    """Writes each at `path`. Most changes go where the zip's own structure is, since checksums cover the rest."""
    rng, content, spans = random.Random(seed), good.read_bytes(), spans_of(good)
    directory = range(max(span.stop for span in spans.values()), len(content))
    headers = [at for span in spans.values() for at in range(span.start - 70, span.start)]
    places = [directory, directory, directory[-22:], headers, range(60), spans[WEIGHTS], range(len(content))]
    for _ in range(count):
        mutant = bytearray(content)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, width = rng.choice(rng.choice(places)), rng.choice([1, 2, 4, 8])
            other = rng.choice(directory)
            fillers = [rng.randbytes(width), bytes(width), b"\xff" * width, content[other : other + width]]
            filler = rng.choice([*fillers, bytes([content[at] ^ 1 << rng.randrange(8)]), bytes([rng.randrange(20)])])
            mutant[at : at + (len(filler) if rng.random() < 0.9 else rng.randrange(100))] = filler
        path.write_bytes(mutant)
        yield path


def assert_refused_or_right(paths, run):
    outcomes = collections.Counter()
    for path in paths:
        try:
            assert run(path).tolist() == ANSWER
            outcomes["right"] += 1
        except lw.PackageError as error:
            assert str(error).rpartition(": ")[2], "it gives no reason"
            outcomes["refused"] += 1
    assert min(outcomes["right"], outcomes["refused"]) > outcomes.total() // 20


def test_fuzzing_the_python_reader(good, bad):
    assert_refused_or_right(mutants(good, bad, 1500, seed=0), lambda path: lw.load(path)(X))


def test_fuzzing_the_c_loader(good, bad):
    with running(build(CALLER, good, bad.parent, SANITISED)) as c:

        def run(path):
            c.open(path)
            return c.call(X, outputs=1)[0]

        assert_refused_or_right(mutants(good, bad, 1500, seed=1), run)


def test_a_sealed_manifest_with_any_field_missing_or_of_another_kind(good, bad):
    """The checksum is no signature, so this is what a faulty writer would make. Only loading is asked to cope."""
    manifest, members, refused = manifest_of(good), members_of(good), set()
    for field in manifest.keys() - {"checksum"}:
        without = {name: value for name, value in manifest.items() if name != field}
        for changed in (without, *(manifest | {field: other} for other in (None, -1, 2**70, "text", [[]], {"a": 1}))):
            try:
                lw.load(write_zip(bad, members | {MANIFEST: sealed(changed)}))
            except lw.PackageError:
                refused.add(field)
    assert refused >= {"format", "platform", "targets", "libraries", "members", "weight_order", "weight_checksums"}
