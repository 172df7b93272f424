import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lampwork.store import CacheWarning, DiskStore, make_key
from tests.store.helpers import Builder, entries, fill_disk


def test_keys_keep_their_parts_apart():
    assert make_key("ab", "c") != make_key("a", "bc")
    assert make_key({"a": 1, "b": 2}) == make_key({"b": 2, "a": 1})


def test_an_entry_is_built_once_and_survives_a_move(tmp_path, key):
    build = Builder()
    DiskStore(tmp_path / "old").get_or_build(key, build)
    (tmp_path / "old").rename(tmp_path / "new")
    assert DiskStore(tmp_path / "new").get_or_build(key, build).read_bytes() == build.content
    assert build.runs == 1
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damaged", [b"", b"built", b"built contenT"])
def test_a_damaged_entry_is_rebuilt_with_one_warning(tmp_path, key, damaged):
    store, build = DiskStore(tmp_path), Builder()
    store.get_or_build(key, build)
    entries(tmp_path)[0].write_bytes(damaged)
    with pytest.warns(CacheWarning, match="damaged") as caught:
        contents = [store.get_or_build(key, build).read_bytes() for _ in range(2)]
    assert (contents, build.runs, len(caught)) == ([build.content] * 2, 2, 1)


def test_an_entry_under_another_key_is_not_loaded(tmp_path):
    store = DiskStore(tmp_path)
    store.get_or_build(make_key(1), Builder(b"one"))
    (first,) = entries(tmp_path)
    shutil.copytree(first.parent, first.parent.with_name(make_key(2)))
    with pytest.warns(CacheWarning, match="damaged"):
        assert store.get_or_build(make_key(2), Builder(b"two")).read_bytes() == b"two"


def test_a_failed_build_is_not_blamed_on_the_cache(tmp_path, key):
    store = DiskStore(tmp_path)
    with pytest.raises(FileNotFoundError):
        store.get_or_build(key, lambda folder: (folder / "absent").open())
    store.get_or_build(key, Builder())
    assert len(entries(tmp_path)) == 1


def test_an_unwritable_cache_warns_once_and_works(tmp_path, key):
    (tmp_path / "file").touch()  # permissions would not stop root
    store, build = DiskStore(tmp_path / "file" / "cache"), Builder()
    with pytest.warns(CacheWarning, match="cannot write to the cache") as caught:
        contents = [store.get_or_build(name, build).read_bytes() for name in (key, key, make_key(key))]
    assert (contents, build.runs, len(caught)) == ([build.content] * 3, 2, 1)


def test_a_full_disk_costs_no_second_build_and_old_entries_still_load(tmp_path, key, monkeypatch):
    store, build = DiskStore(tmp_path), Builder()
    old = store.get_or_build(make_key("old"), Builder())
    fill_disk(monkeypatch, tmp_path)
    with pytest.warns(CacheWarning, match="No space left"):
        assert store.get_or_build(key, build).read_bytes() == build.content
    assert store.get_or_build(make_key("old"), build) == old
    assert build.runs == 1
    assert not list(tmp_path.rglob(".partial"))


def test_threads_build_once(tmp_path, key):
    build = Builder()
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: DiskStore(tmp_path).get_or_build(key, build), range(8)))
    assert (len(paths), build.runs) == (1, 1)


BUILD_IN_A_PROCESS = """
import os, sys, time
from pathlib import Path
from lampwork.store import DiskStore, make_key

def build(folder):
    print("built", flush=True)
    time.sleep(0.3)
    (folder / "product.so").write_text("whole")
    return folder / "product.so"

if "killed" in sys.argv:
    Path.replace = lambda *_: os.kill(os.getpid(), 9)
assert DiskStore(Path(sys.argv[1])).get_or_build(make_key(), build).read_text() == "whole"
assert "torch" not in sys.modules
"""


def test_processes_starting_together_build_once(tmp_path):
    command = [sys.executable, "-c", BUILD_IN_A_PROCESS, tmp_path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(6)]
    assert "".join(process.communicate()[0] for process in processes) == "built\n"
    assert [process.returncode for process in processes] == [0] * 6


def test_a_writer_that_is_killed_leaves_no_entry_and_no_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    killed = subprocess.run([sys.executable, "-c", BUILD_IN_A_PROCESS, tmp_path / "cache", "killed"], check=False)
    assert killed.returncode == -9
    assert DiskStore(tmp_path / "cache").get_or_build(make_key(), Builder(b"again")).read_bytes() == b"again"
    assert not list((tmp_path / "cache").rglob(".partial"))


def test_the_scratch_folder_of_a_killed_process_is_removed_but_not_that_of_a_live_one(tmp_path):
    def start(then):
        program = "import os; from lampwork.store import private_copy; print(private_copy('a.so', b''), flush=True); "
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", program + then], env=environment, text=True, **pipes)

    (tmp_path / "lampwork-scratch-notes").mkdir()
    with start("input()") as alive:
        in_use = alive.stdout.readline().strip()
        left = start("os.kill(os.getpid(), 9)").communicate()[0].strip()
        assert os.path.lexists(left)
        start("pass").communicate()
        assert (os.path.lexists(in_use), os.path.lexists(left)) == (True, False)
        alive.communicate("\n")
    assert [path.name for path in tmp_path.iterdir()] == ["lampwork-scratch-notes"]


def test_a_hit_needs_no_room_in_the_temporary_folder(tmp_path, key, monkeypatch):
    store, build = DiskStore(tmp_path), Builder()
    store.get_or_build(key, build).unlink()
    fill_disk(monkeypatch, "/")
    assert (store.get_or_build(key, build).read_bytes(), build.runs) == (build.content, 1)
