"""Where profiles are kept, and what their faults cost. `lw.reset()` stands for a new process."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import lampwork as lw
from lampwork.dispatch.profiles.jobs import Job
from lampwork.dispatch.profiles.profile import FunctionProfile
from lampwork.frontend.dynamo.size_records import Sizes
from lampwork.store import CacheWarning
from lampwork.support.config import resolve
from tests.dispatch.profiles.profiles import imported, run_job

VERSION_1 = Path(__file__).with_name("profile_v1.json")
VERSION_1_NAME = "3855cb28de98fad33bf535dc68e25b7afaafb281.json"
VERSION_1_CODE = "def scaled(x, y, steps, gain):\n    return x * steps * gain, y + 1\n"


@pytest.fixture(autouse=True)
def _plain_options(tmp_path):
    with lw.options(backend="eager", cache=False, cache_dir=tmp_path / "cache"):
        yield


@pytest.fixture
def stored(tmp_path):
    return lambda: list(tmp_path.rglob("*.json"))


def size_of_x(profile):
    (function,) = profile.functions
    return function.sources["x"].size


def test_redis_alone(redis_url, stored, device):
    def traffic():
        return [getattr(lw.counters, f"remote_profile_{name}") for name in ("writes", "hits", "misses")]

    start, totals = traffic(), []
    with lw.options(job_id="job", remote=redis_url, local_profile=False):
        for tag, length, expected in [("", 3, 2), ("", 5, 1), ("new", 7, 2)]:
            assert run_job((2, length), (2, length + 1), cache_tag=tag, device=device) == expected
            assert size_of_x(lw.profile("job")) == (2, None)
            totals.append(tuple(now - then for now, then in zip(traffic(), start, strict=True)))
    assert totals == [(2, 0, 1), (2, 1, 1), (4, 1, 2)]
    assert stored() == []


def test_disk_and_redis_fill_each_other(redis_url, tmp_path):
    run_job((2, 3), (2, 4), job_id="job")
    assert run_job((2, 5), (2, 6), job_id="job", remote=redis_url) == 1
    assert run_job((2, 5), (2, 6), job_id="job", remote=redis_url, cache_dir=tmp_path / "other") == 1
    assert size_of_x(lw.profile("job", cache_dir=tmp_path / "other")) == (2, None)


def test_a_job_merges_with_what_another_wrote_meanwhile():
    other = Job(resolve(job_id="job"))
    run_job((2, 3), job_id="job")
    (function,) = lw.profile().functions
    records = {"x": Sizes(True, (2, 4), (4, 1))}
    other.add(
        FunctionProfile(function.name, "moved.py", function.line, function.content_hash, records), replacing=False
    )
    assert size_of_x(lw.profile("job")) == (2, None)


@pytest.mark.parametrize("in_redis", [False, True])
def test_jobs_that_run_at_once(in_redis, request):
    place = {"remote": request.getfixturevalue("redis_url"), "local_profile": False} if in_redis else {}
    jobs, barrier = [Job(resolve(job_id="job", **place)) for _ in range(4)], threading.Barrier(4)

    def work(n):
        barrier.wait()
        for name in ("shared", f"own{n}"):
            jobs[n].add(FunctionProfile(name, "", 1, "", {"n": Sizes(False, scalar=n)}), replacing=False)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    scalars = {function.name: function.sources["n"].scalar for function in lw.profile("job", **place).functions}
    assert scalars == {"shared": None, "own0": 0, "own1": 1, "own2": 2, "own3": 3}


def test_an_unchanged_profile_is_not_written(stored):
    run_job((2, 3), (2, 4), job_id="job")
    (path,) = stored()
    before = path.stat()
    run_job((2, 5), job_id="job")
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_nothing_is_kept_without_a_job(redis_server, redis_url, tmp_path):
    with lw.counters.expect(remote_profile_writes=0, remote_profile_hits=0, remote_profile_misses=0):
        run_job((2, 3), remote=redis_url)
    assert list(tmp_path.iterdir()) == redis_server.client(redis_url).keys() == []


@pytest.mark.parametrize("name", ["../x", "/a b\n*"])
def test_a_name_stays_a_name(name, stored, tmp_path):
    run_job((2, 3), job_id=name, cache_tag=name)
    assert [path.parent for path in stored()] == [tmp_path / "cache/profiles/v1"]
    assert size_of_x(lw.profile(name, cache_tag=name)) == (2, 3)


def with_x(record):
    def damage(text):
        document = json.loads(text)
        document["functions"][0]["sources"]["x"] = record
        return json.dumps(document)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        with_x({"size": [2, "3"], "stride": [3, 1]}),
        with_x({"size": [2, 3], "stride": [1]}),
        with_x({"size": None, "stride": [1]}),
        with_x({"size": [2, 3], "stride": [{"outside": 1}, {"outside": 0}]}),
        with_x({"size": [2, 3], "stride": [{"outside": 2}, 1]}),
    ],
)
def test_a_damaged_profile_starts_afresh(damage, stored):
    run_job((2, 3), job_id="job")
    (path,) = stored()
    path.write_text(damage(path.read_text()))
    with pytest.warns(CacheWarning, match="is damaged") as warned:
        assert run_job((2, 4), job_id="job") == 1
    assert len(warned) == 1
    assert size_of_x(lw.profile("job")) == (2, 4)


def test_a_newer_profile_is_left_alone(stored):
    run_job((2, 3), job_id="job")
    (path,) = stored()
    path.write_text(newer := '{"version": 2, "frames": {}}')
    with pytest.warns(CacheWarning, match="newer Lampwork") as warned:
        assert [run_job((2, 3), (2, 4), job_id="job") for _ in range(2)] == [2, 2]
    assert len(warned) == 1
    assert path.read_text() == newer


def test_version_1_opens(tmp_path):
    (folder := tmp_path / "cache/profiles/v1").mkdir(parents=True)
    (folder / VERSION_1_NAME).write_bytes(VERSION_1.read_bytes())
    assert str(lw.profile("nightly")).splitlines() == [
        "/srv/app/model.py:1: scaled (content hash 7bc4f3bb34d9dfe9)",
        "  x: size=[2, ?] stride=[?, 1]",
        "  steps: scalar=?",
        "  gain: scalar=0.5",
        "  y: size=? stride=?",
        'LAMPWORK_DYNAMIC_SOURCES="x,steps,y"',
    ]
    fast = lw.compile(imported(tmp_path / "model.py", VERSION_1_CODE)["scaled"], job_id="nightly")
    with lw.counters.expect(graphs=1):
        for n in (5, 6):
            fast(torch.ones(2, n), torch.ones(n), n, 0.5)


@pytest.fixture
def _stored_graphs():
    with lw.options(cache=True, cache_dir=os.environ["LAMPWORK_CACHE_DIR"]), torch.no_grad():
        yield


@pytest.mark.usefixtures("_stored_graphs")
def test_a_loaded_graph_records_its_sizes(device):
    run_job((2, 3), device=device)
    with lw.counters.expect(traces=0):
        run_job((2, 3), job_id="loads static", device=device)
    assert size_of_x(lw.profile()) == size_of_x(lw.profile("loads static")) == (2, 3)
    with lw.counters.expect(traces=1):
        assert run_job((2, 3), (2, 4), (2, 5), device=device) == 2
    with lw.counters.expect(traces=0):
        run_job((2, 9), job_id="loads dynamic", device=device)
    assert size_of_x(lw.profile("loads dynamic")) == (2, None)


@pytest.mark.usefixtures("_stored_graphs")
def test_a_new_argument_takes_after_those_of_a_loaded_graph():
    def step(x, past=None):
        return x.shape[0], None if past is None else past.shape[0]

    lw.compile(step, backend="native")(torch.ones(7))
    lw.reset()
    fast = lw.compile(step, backend="native")
    with lw.counters.expect(traces=0):
        fast(torch.ones(7))
    assert fast(torch.ones(1), torch.ones(7)) == (1, 7)
    assert lw.profile().functions[0].sources["past"].size == (None,)


def test_a_profile_is_read_without_dynamo(tmp_path):
    run_job((2, 3), (2, 4), job_id="job")
    code = "import sys, lampwork as lw; print(lw.profile('job', cache_dir=sys.argv[1]), 'torch._dynamo' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "cache"], text=True)
    assert output.endswith('LAMPWORK_DYNAMIC_SOURCES="x" False\n')
