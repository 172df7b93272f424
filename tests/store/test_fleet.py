from dataclasses import replace

import pytest

from lampwork.store import buckets, make_key, open_bucket, remote_document
from tests.store.helpers import append, contents, entries, one_warning, run_together


@pytest.fixture
def first(options, redis_url):
    return replace(options, remote=redis_url, remote_secret=b"secret")


@pytest.fixture
def second(first, tmp_path):
    return replace(first, cache_dir=tmp_path / "second")


@pytest.fixture
def database(redis_server, redis_url):
    return redis_server.client(redis_url)


def test_another_machine_gets_an_item_and_keeps_it_once_used(first, second, key):
    for content in (b"a", b"b"):
        open_bucket(first, key).put(content)
    bucket = open_bucket(second, key)
    assert contents(bucket) == [b"b", b"a"]
    assert entries(second.cache_dir) == []
    bucket.used(list(bucket.items())[1])
    assert contents(open_bucket(replace(second, remote=None), key)) == [b"a"]
    assert contents(bucket) == [b"a", b"b"]
    assert contents(open_bucket(replace(second, cache_dir=second.cache_dir / "third"), key)) == [b"a", b"b"]


def test_without_the_secret_no_program_is_read_or_written(first, second, key, database):
    open_bucket(replace(first, remote_secret=None), key).put(b"local")
    assert database.keys() == []
    open_bucket(first, key).put(b"signed")
    assert contents(open_bucket(replace(second, remote_secret=None), key)) == []


def test_another_secret_is_one_warning(first, second, key):
    for content in (b"a", b"b"):
        open_bucket(first, key).put(content)
    with one_warning("bad signature"):
        assert contents(open_bucket(replace(second, remote_secret=b"other"), key)) == []


@pytest.mark.parametrize("damage", [lambda old: old[:-1], lambda old: old[:5], lambda old: old[:32] + b"other"])
def test_a_damaged_item_is_passed_over_and_mended_by_a_put(first, second, key, database, damage):
    open_bucket(first, key).put(b"program")
    (name,) = database.keys("*:entry:*")
    open_bucket(first, key).put(b"intact")
    database.set(name, damage(database.get(name)))
    with one_warning("bad signature"):
        assert contents(open_bucket(second, key)) == [b"intact"]
    open_bucket(first, key).put(b"program")
    assert contents(open_bucket(second, key)) == [b"program", b"intact"]


def test_a_signature_holds_only_under_its_key(first, second, key, database):
    open_bucket(first, key).put(b"program")
    for name in database.keys("*"):
        database.rename(name, name.replace(key.encode(), make_key(key).encode()))
    with one_warning("bad signature"):
        assert contents(open_bucket(second, make_key(key))) == []


def test_an_item_that_redis_evicted_is_a_plain_miss(first, second, key, database):
    open_bucket(first, key).put(b"program")
    database.delete(*database.keys("*:entry:*"))
    assert contents(open_bucket(second, key)) == []


def test_a_key_of_another_type_is_one_warning(second, key, database):
    database.set(f"lampwork:v1:bucket:{key}", "not a list")
    with one_warning("cannot be used"):
        open_bucket(second, key).put(b"program")
        assert contents(open_bucket(second, key)) == [b"program"]


def test_redis_keeps_the_latest_programs_for_a_while_and_profiles_for_good(first, second, key, database, monkeypatch):
    monkeypatch.setattr(buckets, "CAPACITY", 2)
    for content in (b"a", b"b", b"c"):
        open_bucket(first, key).put(content)
    remote_document(first, key).update(append(b"{}"))
    assert contents(open_bucket(second, key)) == [b"c", b"b"]
    expiring = sorted((name.split(b":")[2], database.ttl(name) > 0) for name in database.scan_iter())
    assert expiring == [(b"bucket", True), (b"entry", True), (b"entry", True), (b"profile", False)]


def test_forked_children_use_redis_beside_their_parent(first):
    program = """
        document = remote_document(options, key)
        assert document.update(lambda _: b"")
        is_parent = all(os.fork() for _ in range(2))
        for _ in range(5):
            assert document.update(lambda text: text + b"x")
        if is_parent:
            print(os.wait()[1], os.wait()[1], len(document.read()))
    """
    assert run_together(program, remote=first.remote) == ["0", "0", "15"]
