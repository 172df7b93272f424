"""The CPU quota, as Python and the C loader read it from made-up control groups, and the threads that it leaves."""

import os
import subprocess
import sys

import pytest

from lampwork.support import cores
from lampwork.targets.cpu import c_files

V2 = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "41 36 0:37 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "37 36 0:33 {} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
IN_V1 = "3:cpuset:/other\n2:cpu,cpuacct:/pod/box\n0::/\n"


def v1(folder, allowed, period=100_000):
    return {f"cpu/{folder}/cpu.cfs_quota_us": allowed, f"cpu/{folder}/cpu.cfs_period_us": period}


CASES = {
    "v2, the container's own": ("0::/\n", V2, {"cpu.max": "300000 100000"}, 3),
    "v2, no limit": ("0::/\n", V2, {"cpu.max": "max 100000"}, None),
    "v2, a fraction": ("0::/\n", V2, {"cpu.max": "125000 50000"}, 3),
    "v2, less than one": ("0::/\n", V2, {"cpu.max": "1000 100000"}, 1),
    "v2, nested": ("0::/a/b\n", V2, {"a/cpu.max": "800000 100000", "a/b/cpu.max": "200000 100000"}, 2),
    "v2, a parent's": ("0::/a/b/c\n", V2, {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
    "v2, a tighter parent": ("0::/a/b\n", V2, {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
    "v2, a sibling's": ("0::/a/b\n", V2, {"a/c/cpu.max": "100000 100000"}, None),
    "v2, a colon in the name": ("0::/a:b\n", V2, {"a:b/cpu.max": "500000 100000"}, 5),
    "v2, nonsense": ("0::/a/b\n", V2, {"cpu.max": "", "a/cpu.max": "100000 0", "a/b/cpu.max": "1"}, None),
    "v1, nested": (IN_V1, V1.format("/"), v1(".", -1) | v1("pod", 250_000) | v1("pod/box", -1) | v1("other", 1), 3),
    "v1, mounted at the group": (IN_V1, V1.format("/pod/box"), v1(".", 150_000), 2),
    "v1, no limit": (IN_V1, V1.format("/"), v1("pod/box", -1), None),
    "no control groups": (None, None, {}, None),
}


@pytest.fixture(params=CASES)
def expected(request, tmp_path):
    membership, mounts, files, quota = CASES[request.param]
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        files |= {"proc/self/cgroup": membership, "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/a rw\n{mounts}"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
    return quota


def test_python_reads_the_quota(expected, tmp_path):
    assert cores.quota(tmp_path) == expected


@pytest.fixture(scope="module")
def c_reader(tmp_path_factory):
    program = tmp_path_factory.mktemp("loader") / "reader"
    source = '#include "loader.c"\nint main(int n, char **words) { return within_quota(64, words[1], words[2]); }'
    subprocess.run(
        ["cc", f"-I{c_files.FOLDERS[0]}", "-xc", "-", "-ldl", "-pthread", "-o", program],
        input=source.encode(),
        check=True,
    )
    return program


@pytest.mark.skipif(sys.platform != "linux", reason="the loader is for Linux")
def test_the_c_loader_reads_the_quota(expected, c_reader, tmp_path):
    assert subprocess.call([c_reader, tmp_path / "proc/self/cgroup", tmp_path / "sys/fs/cgroup"]) == (expected or 64)


@pytest.mark.parametrize(
    ("quota", "environment", "usable", "most"),
    [
        (None, {}, 16, 16),
        (40, {}, 16, 16),
        (3, {}, 3, 3),
        (3, {"OMP_NUM_THREADS": "8"}, 3, 16),
        (3, {"MKL_NUM_THREADS": "8"}, 3, 16),
        (None, {"OMP_PROC_BIND": "close"}, 64, 64),
        (None, {"OMP_PROC_BIND": "FALSE"}, 16, 16),
        (3, {"OMP_PLACES": "cores"}, 3, 3),
    ],
)
def test_the_quota_limits_threads_unless_the_environment_chooses_them(monkeypatch, quota, environment, usable, most):
    monkeypatch.setattr(cores, "quota", lambda: quota)
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert (cores.usable_cores(), cores.most_threads()) == (usable, most)


def test_the_quota_becomes_the_limit_that_programs_read():
    script = "from lampwork.support import cores; cores.quota = lambda: 1\n"
    script += "from lampwork.runtime import library; print(library.thread_limit.threads)"
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True) == "1\n"
