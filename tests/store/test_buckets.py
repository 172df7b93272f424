import shutil
from dataclasses import replace

import pytest

from lampwork.store import buckets, disk_document, make_key, open_bucket
from tests.store.helpers import append, contents, entries, fill_disk, one_warning, run_together


def test_the_most_recently_used_comes_first(options, key):
    bucket = open_bucket(options, key)
    assert contents(bucket) == []
    assert not options.cache_dir.exists()
    for content in (b"a", b"b", b"c", b"b"):
        bucket.put(content)
    assert contents(bucket) == [b"b", b"c", b"a"]
    bucket.used(list(bucket.items())[-1])
    assert contents(open_bucket(options, key)) == [b"a", b"b", b"c"]
    assert contents(open_bucket(options, make_key(key))) == []


def test_a_bucket_keeps_its_latest(options, key):
    bucket, written = open_bucket(options, key), [b"%d" % number for number in range(buckets.CAPACITY + 3)]
    for content in written:
        bucket.put(content)
    assert contents(bucket) == written[:2:-1]


@pytest.mark.parametrize("opener", [open_bucket, disk_document])
def test_a_path_is_not_a_key(options, opener):
    with pytest.raises(ValueError, match="not a key"):
        opener(options, "../x")


def test_damaged_items_are_dropped_with_one_warning(options, key):
    bucket = open_bucket(options, key)
    bucket.put(b"to be truncated")
    bucket.put(b"to be altered")
    for path, damaged in zip(entries(options.cache_dir), (b"to be", b"to be alterex"), strict=True):
        path.write_bytes(damaged)
    bucket.put(b"intact")
    with one_warning("damaged"):
        assert contents(bucket) == [b"intact"]
    assert len(entries(options.cache_dir)) == 1


def test_another_format_is_not_read(options, key):
    open_bucket(options, key).put(b"newer")
    (options.cache_dir / "v1").rename(options.cache_dir / "v2")
    assert contents(open_bucket(options, key)) == []


def test_the_cache_may_vanish_while_it_is_read(options, key):
    bucket = open_bucket(options, key)
    bucket.put(b"old")
    bucket.put(b"new")
    items = bucket.items()
    first = next(items)
    shutil.rmtree(options.cache_dir)
    assert list(items) == []
    bucket.used(first)
    assert contents(bucket) == [b"new"]


def test_an_unwritable_cache_is_one_warning_for_everything(options, key, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    options = replace(options, cache_dir=tmp_path / "file" / "cache")
    bucket = open_bucket(options, key)
    with bucket.locked():
        assert contents(bucket) == []
    with one_warning("cannot write to the cache"), bucket.locked():
        bucket.put(b"a")
        bucket.put(b"b")
        assert not disk_document(options, key).update(append(b"a"))


def test_a_read_only_cache_is_still_read(options):
    open_bucket(options, make_key()).put(b"kept")
    for path in [options.cache_dir, *options.cache_dir.rglob("*")]:
        path.chmod(0o555)
    program = """
        import dataclasses, filelock
        os.chdir(options.cache_dir)
        if os.getuid() == 0:
            os.setuid(65534)  # root writes anywhere
        bucket = open_bucket(dataclasses.replace(options, cache_dir=Path()), key)
        with warnings.catch_warnings(record=True) as caught, bucket.locked():
            warnings.simplefilter("always")
            bucket.used(next(bucket.items()))
            bucket.put(b"a")
            bucket.put(b"b")
        print(*(item.content.decode() for item in bucket.items()), *(each.category.__name__ for each in caught))
    """
    assert run_together(program, cache_dir=options.cache_dir) == ["kept", "CacheWarning"]


def test_a_full_disk_keeps_what_it_had(options, key, monkeypatch):
    bucket = open_bucket(options, key)
    bucket.put(b"before")
    fill_disk(monkeypatch, options.cache_dir)
    with one_warning("No space left"):
        bucket.put(b"after")
        bucket.put(b"later")
    assert contents(bucket) == [b"before"]
    assert not list(options.cache_dir.rglob(".partial"))


def test_a_writer_killed_half_way_leaves_no_item_and_no_lock(options):
    program = """
        def write_half(path, content, write=Path.write_bytes):
            write(path, content[:2])
            os.kill(os.getpid(), 9)

        Path.write_bytes = write_half
        with open_bucket(options, key).locked():
            open_bucket(options, key).put(b"lost")
    """
    run_together(program, status=-9, cache_dir=options.cache_dir)
    bucket = open_bucket(options, make_key())
    with bucket.locked():
        bucket.put(b"next")
    assert contents(bucket) == [b"next"]
    assert not list(options.cache_dir.rglob(".partial"))


def test_of_sixteen_processes_one_traces(options):
    program = """
        bucket = open_bucket(options, key)
        with bucket.locked(), bucket.locked():
            if not list(bucket.items()):
                time.sleep(0.2)
                bucket.put(b"%d" % number)
                print("traced")
    """
    assert run_together(program, 16, cache_dir=options.cache_dir) == ["traced"]
    assert {path.name for path in (options.cache_dir / "v1" / "locks").iterdir()} <= {"write"}


def test_nobody_waits_for_ever_for_a_tracer(options):
    program = """
        from lampwork.store import buckets
        buckets.TRACER_PATIENCE_SECONDS = 0.05
        with open_bucket(options, key).locked():
            print("entered")
    """
    with open_bucket(options, make_key()).locked():
        assert run_together(program, cache_dir=options.cache_dir) == ["entered"]


def test_an_error_under_the_lock_is_the_callers(options, key):
    with pytest.raises(FileNotFoundError), open_bucket(options, key).locked():
        raise FileNotFoundError


def test_a_hit_imports_nothing_heavy_and_leaves_redis_alone(options, redis_url):
    open_bucket(options, make_key()).put(b"kept")
    program = """
        bucket = open_bucket(options, key)
        bucket.used(next(bucket.items()))
        disk_document(options, key).update(lambda text: None)
        print(*{"torch", "filelock", "redis"} & sys.modules.keys())
    """
    assert run_together(program, cache_dir=options.cache_dir, remote=redis_url, remote_secret="secret") == []
