from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lampwork.store import disk_document, make_key, remote_document
from tests.store.helpers import append, fill_disk, one_warning, run_together


@pytest.fixture(params=[disk_document, remote_document])
def opener(request):
    return request.param


@pytest.fixture
def options(options, redis_url):
    return replace(options, cache=False, remote=redis_url)


def test_read_and_update(opener, options, key):
    document = opener(options, key)
    assert (document.read(), document.update(lambda _: None), document.read()) == (None, False, None)
    assert (document.update(append(b"a")), document.update(append(b"b"))) == (True, True)
    assert opener(options, key).read() == b"ab"
    assert opener(options, make_key(key)).read() is None


def test_a_write_in_between_is_not_lost(opener, options, key):
    document, seen = opener(options, key), []

    def change(text):
        seen.append(text)
        if text is None:
            document.update(append(b"theirs,"))
        return append(b"mine")(text)

    assert document.update(change)
    assert (seen, document.read()) == ([None, b"theirs,"], b"theirs,mine")


def test_an_error_in_the_change_is_the_callers(opener, options, key, tmp_path):
    with pytest.raises(FileNotFoundError):
        opener(options, key).update(lambda _: (tmp_path / "absent").read_bytes())


def test_threads_merge(opener, options, key):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda number: opener(options, key).update(append(b"%d " % number)), range(12)))
    assert sorted(map(int, opener(options, key).read().split())) == list(range(12))


def test_processes_merge(opener, options):
    program = f"""
        for turn in range(3):
            assert {opener.__name__}(options, key).update(lambda text: (text or b"") + b"%d " % (3 * number + turn))
    """
    run_together(program, 3, cache_dir=options.cache_dir, remote=options.remote)
    assert sorted(map(int, opener(options, make_key()).read().split())) == list(range(9))


def test_there_is_no_remote_document_without_remote(options, key):
    assert remote_document(replace(options, remote=None), key) is None


def test_version_1_is_found_where_it_was_left(options, redis_server):
    key = make_key("../x", {"tag": "é"})
    assert key == "da0baa1a4cee7df1263dd28e7285bae5ec574322"
    (options.cache_dir / "profiles" / "v1").mkdir(parents=True)
    (options.cache_dir / "profiles" / "v1" / f"{key}.json").write_text("[1]")
    redis_server.client(options.remote).set(f"lampwork:v1:profile:{key}", "[2]")
    assert (disk_document(options, key).read(), remote_document(options, key).read()) == (b"[1]", b"[2]")


def test_a_full_disk_keeps_the_old_text(options, key, monkeypatch):
    document = disk_document(options, key)
    document.update(append(b"before"))
    fill_disk(monkeypatch, options.cache_dir)
    with one_warning("No space left"):
        assert [document.update(append(b"after")) for _ in range(2)] == [False, False]
    assert document.read() == b"before"


def test_a_killed_writer_leaves_the_old_text(options):
    document = disk_document(options, make_key())
    document.update(append(b"before,"))
    program = """
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        disk_document(options, key).update(lambda _: b"lost")
    """
    run_together(program, status=-9, cache_dir=options.cache_dir)
    assert document.update(append(b"after"))
    assert document.read() == b"before,after"
