import shutil
from dataclasses import replace

import pytest

from lampwork.store import disk_document, make_key, open_shelf, shelves
from tests.store.helpers import append, contents, entries, fill_disk, one_warning, run_together


def test_the_most_recently_used_comes_first(options, key):
    shelf = open_shelf(options, key)
    assert contents(shelf) == []
    assert not options.cache_dir.exists()
    for content in (b"a", b"b", b"c", b"b"):
        shelf.put(content)
    assert contents(shelf) == [b"b", b"c", b"a"]
    shelf.used(list(shelf.items())[-1])
    assert contents(open_shelf(options, key)) == [b"a", b"b", b"c"]
    assert contents(open_shelf(options, make_key(key))) == []


def test_a_shelf_keeps_its_latest(options, key):
    shelf, written = open_shelf(options, key), [b"%d" % number for number in range(shelves.CAPACITY + 3)]
    for content in written:
        shelf.put(content)
    assert contents(shelf) == written[:2:-1]


@pytest.mark.parametrize("opener", [open_shelf, disk_document])
def test_a_path_is_not_a_key(options, opener):
    with pytest.raises(ValueError, match="not a key"):
        opener(options, "../x")


def test_damaged_items_are_dropped_with_one_warning(options, key):
    shelf = open_shelf(options, key)
    shelf.put(b"to be truncated")
    shelf.put(b"to be altered")
    for path, damaged in zip(entries(options.cache_dir), (b"to be", b"to be alterex"), strict=True):
        path.write_bytes(damaged)
    shelf.put(b"intact")
    with one_warning("damaged"):
        assert contents(shelf) == [b"intact"]
    assert len(entries(options.cache_dir)) == 1


def test_another_format_is_not_read(options, key):
    open_shelf(options, key).put(b"newer")
    (options.cache_dir / "v1").rename(options.cache_dir / "v2")
    assert contents(open_shelf(options, key)) == []


def test_the_cache_may_vanish_while_it_is_read(options, key):
    shelf = open_shelf(options, key)
    shelf.put(b"old")
    shelf.put(b"new")
    items = shelf.items()
    first = next(items)
    shutil.rmtree(options.cache_dir)
    assert list(items) == []
    shelf.used(first)
    assert contents(shelf) == [b"new"]


def test_an_unwritable_cache_is_one_warning_for_everything(options, key, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    options = replace(options, cache_dir=tmp_path / "file" / "cache")
    shelf = open_shelf(options, key)
    with shelf.locked():
        assert contents(shelf) == []
    with one_warning("cannot write to the cache"), shelf.locked():
        shelf.put(b"a")
        shelf.put(b"b")
        assert not disk_document(options, key).update(append(b"a"))


def test_a_read_only_cache_is_still_read(options):
    open_shelf(options, make_key()).put(b"kept")
    for path in [options.cache_dir, *options.cache_dir.rglob("*")]:
        path.chmod(0o555)
    program = """
        import dataclasses, filelock
        os.chdir(options.cache_dir)
        if os.getuid() == 0:
            os.setuid(65534)  # root writes anywhere
        shelf = open_shelf(dataclasses.replace(options, cache_dir=Path()), key)
        with warnings.catch_warnings(record=True) as caught, shelf.locked():
            warnings.simplefilter("always")
            shelf.used(next(shelf.items()))
            shelf.put(b"a")
            shelf.put(b"b")
        print(*(item.content.decode() for item in shelf.items()), *(each.category.__name__ for each in caught))
    """
    assert run_together(program, cache_dir=options.cache_dir) == ["kept", "CacheWarning"]


def test_a_full_disk_keeps_what_it_had(options, key, monkeypatch):
    shelf = open_shelf(options, key)
    shelf.put(b"before")
    fill_disk(monkeypatch, options.cache_dir)
    with one_warning("No space left"):
        shelf.put(b"after")
        shelf.put(b"later")
    assert contents(shelf) == [b"before"]
    assert not list(options.cache_dir.rglob(".partial"))


def test_a_writer_killed_half_way_leaves_no_item_and_no_lock(options):
    program = """
        def write_half(path, content, write=Path.write_bytes):
            write(path, content[:2])
            os.kill(os.getpid(), 9)

        Path.write_bytes = write_half
        with open_shelf(options, key).locked():
            open_shelf(options, key).put(b"lost")
    """
    run_together(program, status=-9, cache_dir=options.cache_dir)
    shelf = open_shelf(options, make_key())
    with shelf.locked():
        shelf.put(b"next")
    assert contents(shelf) == [b"next"]
    assert not list(options.cache_dir.rglob(".partial"))


def test_of_sixteen_processes_one_traces(options):
    program = """
        shelf = open_shelf(options, key)
        with shelf.locked(), shelf.locked():
            if not list(shelf.items()):
                time.sleep(0.2)
                shelf.put(b"%d" % number)
                print("traced")
    """
    assert run_together(program, 16, cache_dir=options.cache_dir) == ["traced"]
    assert {path.name for path in (options.cache_dir / "v1" / "locks").iterdir()} <= {"write"}


def test_nobody_waits_for_ever_for_a_tracer(options):
    program = """
        from lampwork.store import shelves
        shelves.TRACER_PATIENCE_SECONDS = 0.05
        with open_shelf(options, key).locked():
            print("entered")
    """
    with open_shelf(options, make_key()).locked():
        assert run_together(program, cache_dir=options.cache_dir) == ["entered"]


def test_an_error_under_the_lock_is_the_callers(options, key):
    with pytest.raises(FileNotFoundError), open_shelf(options, key).locked():
        raise FileNotFoundError


def test_a_hit_imports_nothing_heavy_and_leaves_redis_alone(options, redis_url):
    open_shelf(options, make_key()).put(b"kept")
    program = """
        shelf = open_shelf(options, key)
        shelf.used(next(shelf.items()))
        disk_document(options, key).update(lambda text: None)
        print(*{"torch", "filelock", "redis"} & sys.modules.keys())
    """
    assert run_together(program, cache_dir=options.cache_dir, remote=redis_url, remote_secret="secret") == []
