import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from lampwork import ToolchainError, counters
from lampwork.store import CacheWarning
from lampwork.support import config
from lampwork.targets.cpu import c_files, toolchain
from lampwork.targets.cpu.toolchain import build_library, find_compiler, prepare_support


def returning(expression):
    return f'int helper(void);\n__attribute__((visibility("default"))) int answer(void) {{ return {expression}; }}'


def answer(library):
    return ctypes.CDLL(library).answer()


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def options(tmp_path):
    return config.resolve(cache_dir=tmp_path / "a cache")


@pytest.fixture
def support(tmp_path):
    (tmp_path / "helper.c").write_text("int helper(void) { return 40; }")
    return [tmp_path / "helper.c"]


@pytest.fixture
def run_python(tmp_path):
    """Runs a program that has `options`, `support` and `unit`, and checks that it leaves no temporary file."""
    prelude = f"""
        import ctypes, os, signal, sys, threading, time
        from pathlib import Path
        from lampwork.support import config
        from lampwork.targets.cpu.toolchain import build_library, prepare_support
        options, support, unit = config.resolve(), [Path("helper.c").absolute()], {returning("helper() + 2")!r}
    """

    def run(program, **environment):
        temporary = Path(tempfile.mkdtemp(dir=tmp_path))
        environment = os.environ | {"TMPDIR": str(temporary), "LAMPWORK_CACHE_DIR": "cache"} | environment
        command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(program)]
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=120)
        assert not list(temporary.glob("lampwork*"))
        return output.split()

    return run


def test_units_link_together_and_only_what_is_marked_is_exported(options):
    with counters.expect(cc_runs=3):
        library = build_library([returning("helper() + TWO"), "int helper(void) { return 40; }"], ["-DTWO=2"], options)
    assert answer(library) == 42
    assert not hasattr(ctypes.CDLL(library), "helper")


def test_a_helper_may_use_the_symbols_of_python_and_goes_uncounted(options):
    with counters.expect(cc_runs=0):
        unit = "int Py_IsInitialized(void);" + returning("Py_IsInitialized()")
        assert answer(build_library([unit], [], options, counted=False)) == 1


def test_a_hit_starts_no_process(options, support, monkeypatch):
    first = build_library([returning("helper()")], [], options, support=support)
    monkeypatch.delattr(subprocess, "Popen")
    assert build_library([returning("helper()")], [], options, support=support) == first


@pytest.mark.parametrize("cache", [True, False])
def test_support_is_compiled_once(options, support, cache, tmp_path):
    options = replace(options, cache=cache, cache_tag=str(tmp_path))
    with counters.expect(cc_runs=1 + 2 + 2):
        prepare_support(support, [], options)
        libraries = [build_library([returning(f"helper() + {n}")], [], options, support=support) for n in (1, 2)]
    assert [answer(library) for library in libraries] == [41, 42]
    assert options.cache_dir.exists() == cache


def test_everything_that_shapes_the_library_is_in_its_key(options, support, tmp_path, monkeypatch):
    kernels = tmp_path / "kernels"
    kernels.mkdir()
    monkeypatch.setattr(c_files, "FOLDERS", [kernels])
    compiler = shlex.join(find_compiler(options).command)
    options = replace(options, cc=script(tmp_path / "my cc", f'exec {compiler} -DWRAPPED=0 "$@"'))

    def build(flag=0, **changes):
        unit = '#include "value.h"\n' + returning("helper() + HEADER + FLAG + WRAPPED")
        return answer(build_library([unit], [f"-DFLAG={flag}"], replace(options, **changes), support=support))

    (kernels / "value.h").write_text("#define HEADER 0\n")
    assert (build(), build(flag=1)) == (40, 41)
    (kernels / "value.h").write_text("#define HEADER 2\n")
    assert build() == 42
    support[0].write_text("int helper(void) { return 50; }")
    assert build() == 52
    script(tmp_path / "my cc", f'exec {compiler} -DWRAPPED=100 "$@"')
    assert build() == 152
    with counters.expect(cc_runs=3):
        build(cache_tag="../other")


def test_a_truncated_library_is_never_loaded(options):
    build_library([returning(7)], [], options)
    (entry,) = options.cache_dir.rglob("*.so")
    os.truncate(entry, 1000)
    with pytest.warns(CacheWarning, match="damaged"):
        assert answer(build_library([returning(7)], [], options)) == 7


def test_threads_share_one_build(options, support):
    with counters.expect(cc_runs=3), ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(build_library, [returning("helper()")], [], options, support=support) for _ in range(6)]
    assert [answer(job.result()) for job in jobs] == [40] * 6


def test_the_option_beats_the_environment_and_may_carry_arguments(options, monkeypatch):
    compiler = shlex.join(find_compiler(options).command)
    monkeypatch.setenv("CC", f"{compiler} -DORIGIN=1")
    assert answer(build_library([returning("ORIGIN")], [], replace(options, cc=None))) == 1
    assert answer(build_library([returning("ORIGIN")], [], replace(options, cc=f"{compiler} -DORIGIN=2"))) == 2


def test_no_compiler_says_what_to_install(options, support, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    options = replace(options, cc=None)
    prepare_support(support, [], options)
    with pytest.raises(ToolchainError, match="found no C compiler.*apt install gcc"):
        build_library([returning(1)], [], options)


@pytest.mark.parametrize("name", ["no-such-cc", "'unclosed"])
def test_a_named_compiler_that_is_missing_is_not_replaced(options, name):
    with pytest.raises(ToolchainError, match=f"`cc` option names.*{name}.*not found"):
        build_library([returning(1)], [], replace(options, cc=name))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('echo "out of luck" >&2; exit 3', "status 3:\nout of luck"),
        ("exit 0", "wrote no output"),
        ("kill -9 $$", "killed by signal 9"),
    ],
)
def test_a_failing_compiler_is_quoted_and_the_source_kept(options, tmp_path, body, message):
    with pytest.raises(ToolchainError, match=message) as caught:
        build_library([returning(1)], [], replace(options, cc=script(tmp_path / "cc", body)))
    kept = Path(re.search("kept at (.*)", str(caught.value))[1])
    assert kept.read_text() == returning(1)
    shutil.rmtree(kept.parent)


@pytest.mark.filterwarnings("error")
def test_a_failure_in_the_background_is_reported_by_the_build(options, support):
    support[0].write_text("#error broken helper\n")
    prepare_support(support, [], options)
    with pytest.raises(ToolchainError, match=f"(?s)broken helper.*kept at {re.escape(str(support[0]))}"):
        build_library([returning("helper()")], [], options, support=support)


def test_the_background_build_ends_at_its_first_failure(options, support, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "usable_cores", lambda: 1)
    failing = script(tmp_path / "cc", f"echo ran >> {shlex.quote(str(tmp_path / 'runs'))}; exit 1")
    before = set(threading.enumerate())
    prepare_support(support * 3, [], replace(options, cc=failing))
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_without_the_cache_nothing_is_left_behind(run_python, support, tmp_path):
    program = "print(ctypes.CDLL(build_library([unit], [], options, support=support)).answer(), 'torch' in sys.modules)"
    assert run_python(program, LAMPWORK_CACHE="0") == ["42", "False"]
    assert not (tmp_path / "cache").exists()


def test_a_child_forked_during_a_build_can_build(run_python, options, support, tmp_path):
    compiler = shlex.join(find_compiler(options).command)
    held = script(tmp_path / "cc", f'touch started; while [ ! -e forked ]; do sleep 0.01; done; exec {compiler} "$@"')
    program = """
        prepare_support(support, [], options)
        while not Path("started").exists():
            time.sleep(0.01)
        if os.fork():
            os.wait()
        else:
            Path("forked").touch()
        print(ctypes.CDLL(build_library([unit], [], options, support=support)).answer())
    """
    assert run_python(program, LAMPWORK_CC=held, LAMPWORK_CACHE="0") == ["42", "42"]


def test_ctrl_c_stops_the_compiler_and_the_next_build_works(run_python, options, support, tmp_path):
    compiler = shlex.join(find_compiler(options).command)
    stuck = script(
        tmp_path / "cc",
        f"""[ -e stopped ] && exec {compiler} "$@"
        trap 'touch stopped; exit 1' TERM
        sleep 200 & touch started; wait""",
    )
    program = """
        def wait_for(name):
            while not Path(name).exists():
                time.sleep(0.01)

        def press_ctrl_c():
            wait_for("started")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press_ctrl_c).start()
        try:
            build_library([unit], [], options, support=support)
        except KeyboardInterrupt:
            wait_for("stopped")
            print(ctypes.CDLL(build_library([unit], [], options, support=support)).answer())
    """
    assert run_python(program, LAMPWORK_CC=stuck) == ["42"]
