import ctypes
from dataclasses import replace

import pytest

from lampwork.store import Usage, cache_usage, clear_cache, disk_document, make_key, open_bucket, open_store, space
from lampwork.targets.cpu.toolchain import build_library
from tests.store.helpers import Builder, append, contents, entries, run_together


def size(options):
    return sum(path.stat().st_size for path in entries(options.cache_dir))


def put(options, number, length=100):
    open_bucket(options, make_key(number)).put(bytes([number]) * length)


def test_the_least_recently_used_go_whatever_their_kind(options):
    options = replace(options, cache_limit=450)
    store, bucket = open_store(options), open_bucket(options, make_key(2))
    store.get_or_build(make_key(0), Builder(b"\0" * 100))
    store.get_or_build(make_key(1), Builder(b"\1" * 100, ".o"))
    put(options, 2)
    put(options, 3)
    store.get_or_build(make_key(0), Builder())
    bucket.used(next(bucket.items()))

    for number, kept in [(4, {0, 2, 3, 4}), (5, {0, 2, 4, 5}), (6, {2, 4, 5, 6}), (7, {4, 5, 6, 7})]:
        put(options, number)
        assert {path.read_bytes()[0] for path in entries(options.cache_dir)} == kept
    assert not (options.cache_dir / "v1" / make_key(0)).exists()


def test_the_cache_is_seldom_walked(options, monkeypatch):
    options, walks, all_files = replace(options, cache_limit=10_000), [], space.all_files
    monkeypatch.setattr(space, "all_files", lambda area: walks.append(area) or all_files(area))
    for number in range(100):
        put(options, number)
        assert contents(open_bucket(options, make_key(number)))
    assert len(walks) == 1
    for number in range(100, 130):
        put(options, number)
        assert size(options) <= 10_000
    assert len(walks) == 1 + 3


@pytest.mark.parametrize("total", [b"", b"3", b"\xff\n", b"999999\n"])
def test_a_damaged_total_is_worked_out_again(options, total):
    options = replace(options, cache_limit=350)
    for number in range(3):
        put(options, number)
    (options.cache_dir / "v1" / "usage").write_bytes(total)
    put(options, 3)
    assert size(options) == 300


def test_what_is_larger_than_the_cache_evicts_nothing(options):
    options = replace(options, cache_limit=150)
    put(options, 0)
    put(options, 1, length=151)
    assert size(options) == 100
    put(replace(options, cache_limit=50), 2)
    assert size(options) == 0


@pytest.mark.parametrize("remove", [clear_cache, None])
def test_profiles_and_other_peoples_files_stay(options, key, tmp_path, remove):
    put(options, 0)
    disk_document(options, key).update(append(b"profile"))
    like_ours = "0" * 64 + ".so"
    names = ["notes", f"v1/{make_key(0)}/notes.so", f"v1/mine/{like_ours}", f"v2/{key}/{like_ours}"]
    others = [*(options.cache_dir / name for name in names), tmp_path / "outside" / like_ours]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("not ours")
    (options.cache_dir / "v1" / key).symlink_to(tmp_path / "outside")

    if remove:
        remove(options.cache_dir)
    else:
        put(replace(options, cache_limit=1), 1)
    assert contents(open_bucket(options, make_key(0))) == []
    assert all(path.exists() for path in others)
    assert disk_document(options, key).read() == b"profile"


def test_usage_and_clearing(options, key):
    kinds = ("objects", "libraries", "buckets", "profiles")
    clear_cache(options.cache_dir, profiles=True)
    assert not options.cache_dir.exists()
    open_store(options).get_or_build(make_key("o"), Builder(b"1", ".o"))
    open_store(options).get_or_build(make_key("so"), Builder(b"22"))
    put(options, 0)
    put(options, 1)
    disk_document(options, key).update(append(b"333"))
    expected = (Usage(1, 1), Usage(1, 2), Usage(2, 200), Usage(1, 3))
    assert cache_usage(options.cache_dir) == dict(zip(kinds, expected, strict=True))
    clear_cache(options.cache_dir, profiles=True)
    assert cache_usage(options.cache_dir) == dict.fromkeys(kinds, Usage(0, 0))


@pytest.mark.parametrize("limit", [1, 20_000, 10**9])
def test_a_library_links_loads_and_runs_whatever_is_evicted(options, tmp_path, limit):
    options = replace(options, cache_limit=limit)
    (tmp_path / "helper.c").write_text("int helper(void) { return 40; }")
    unit = 'int helper(void); __attribute__((visibility("default"))) int answer(void) { return helper() + 2; }'
    path = build_library([unit], [], options, support=[tmp_path / "helper.c"])
    assert size(options) <= limit
    for entry in entries(options.cache_dir):
        entry.write_bytes(b"")
    clear_cache(options.cache_dir)
    assert ctypes.CDLL(path).answer() == 42


def test_processes_that_evict_each_others_files_all_succeed(options):
    program = """
        for turn in range(25):
            content = bytes([turn % 7]) * 100
            def build(folder):
                (folder / "a.so").write_bytes(content)
                return folder / "a.so"
            path = open_store(options).get_or_build(make_key(turn % 7), build)
            bucket = open_bucket(options, make_key("bucket", turn % 3))
            with bucket.locked():
                for item in bucket.items():
                    bucket.used(item)
                bucket.put(content)
            if number == 0 and turn % 5 == 0:
                clear_cache(options.cache_dir)
            assert path.read_bytes() == content
    """
    run_together(program, 4, cache_dir=options.cache_dir, cache_limit=350)
    assert size(options) <= 350
