"""C to a shared library, by way of the system's compiler and the cache."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from lampwork.store import make_key, open_store
from lampwork.support.config import Options
from lampwork.support.cores import usable_cores
from lampwork.support.counters import counters
from lampwork.support.errors import ToolchainError
from lampwork.targets.cpu import c_files, prebuilt
from lampwork.targets.cpu.instruction_sets import COMMON_FLAGS, OTHER_SYSTEM
from lampwork.targets.cpu.source import HEADERS, CSource, in_batches

LINK_FLAGS = ("-shared", "-pthread", "-lm", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))
_DROP_UNUSED = "-Wl,-dead_strip" if sys.platform == "darwin" else "-Wl,--gc-sections"
DEFAULT_COMPILERS = ("cc", "gcc", "clang")
MESSAGE_LINES = 30

_HOW_TO_INSTALL = (
    "Run `pip install 'lampwork[cc]'`, or install gcc or clang (Debian, Ubuntu: `apt install gcc`; Fedora: "
    "`dnf install gcc`; macOS: `xcode-select --install`), or name a compiler in the `cc` option or in $CC"
)


def build_library(
    units: Sequence[str], flags: Sequence[str], options: Options, *, support: Sequence[Path] = (), counted: bool = True
) -> Path:
    """A shared library made of the C texts `units` and the C files `support`, from the cache if it is there.

    `counted=False` leaves the compiler's runs out of `counters.cc_runs`.
    """
    return _Build(flags, options, counted).library(units, support)


def build_program(source: CSource, flags: Sequence[str], options: Options) -> Path:
    """As `build_library`, but a kernel that any earlier program had is not compiled again."""
    return _Build(flags, options, counted=True).program(source)


def prepare_support(support: Sequence[Path], flags: Sequence[str], options: Options) -> None:
    """Starts compiling `support` in the background. `build_library` waits for it, and reports any failure."""

    def prepare() -> None:
        with contextlib.suppress(Exception):  # a compiler that fails on one file would fail on the rest
            for source in waiting:
                build.support_object(source)

    with contextlib.suppress(ToolchainError):
        build, waiting = _Build(flags, options, counted=True), iter(tuple(support))
        for _ in range(min(len(support), max(usable_cores() - 1, 1))):  # one core is left for tracing
            threading.Thread(target=prepare, name="lampwork-cc", daemon=True).start()


@dataclass(frozen=True)
class CCompiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> list[object]:
        """Changes when the compiler does. Asking for its version would make a cache hit start a process."""
        identity: list[object] = list(self.command)
        for program in filter(None, map(shutil.which, self.command)):  # both programs of `ccache gcc`
            status = Path(program).stat()
            identity += [os.path.realpath(program), status.st_size, status.st_mtime_ns]
        return identity


def find_compiler(options: Options, flags: Sequence[str] = ()) -> CCompiler:
    """The `cc` option, else $CC, else the first of the usual names that is installed, else the `cc` extra's."""
    if any(flag.startswith(OTHER_SYSTEM) for flag in flags):
        if zig := _find_zig(flags):
            return zig
        raise ToolchainError("a package for another architecture or glibc needs zig: `pip install 'lampwork[cc]'`")
    origin, named = ("the `cc` option", options.cc) if options.cc else ("$CC", os.environ.get("CC", "").strip())
    if not named:
        if path := next(filter(None, map(shutil.which, DEFAULT_COMPILERS)), None):
            return CCompiler((str(Path(path).absolute()),))
        if zig := _find_zig(flags):
            return zig
        raise ToolchainError(f"found no C compiler (looked for {', '.join(DEFAULT_COMPILERS)}). {_HOW_TO_INSTALL}")
    with contextlib.suppress(ValueError):  # an unclosed quotation mark
        program, *arguments = [named] if shutil.which(named) else shlex.split(named)
        if path := shutil.which(program):
            return CCompiler((str(Path(path).absolute()), *arguments))
    raise ToolchainError(f"{origin} names the C compiler {named!r}, which was not found. {_HOW_TO_INSTALL}")


def _find_zig(flags: Sequence[str]) -> CCompiler | None:
    """By default it adds debugging information, and builds for this very CPU."""
    if not ((spec := importlib.util.find_spec("ziglang")) and spec.origin):
        return None
    cpu = "x86_64_v4" if "-mavx512f" in flags else "baseline"  # in some versions, only a CPU enables 512 bits
    return CCompiler((str(Path(spec.origin).with_name("zig")), "cc", "-g0", f"-mcpu={cpu}"))


class _Build:
    """One request's compiler, flags and cache, and the compiler processes that it has started."""

    def __init__(self, flags: Sequence[str], options: Options, counted: bool) -> None:
        self.compiler = find_compiler(options, flags)
        self.flags = (*COMMON_FLAGS, *flags)
        self.store = open_store(options)
        self.counted, self.compiler_was_named = counted, bool(options.cc)
        self.key = make_key(self.compiler.identity, self.flags, _headers(*c_files.FOLDERS), options.cache_tag)
        self.abandoned = False

    def library(self, units: Sequence[str], support: Sequence[Path]) -> Path:
        key = make_key(self.key, LINK_FLAGS, list(units), [self._support_key(source) for source in support])
        return self.store.get_or_build(key, functools.partial(self._compile_and_link, units, support))

    def program(self, source: CSource) -> Path:
        key = make_key(self.key, LINK_FLAGS, source.anonymous_tables, list(map(self._support_key, source.support)))
        return self.store.get_or_build(key, functools.partial(self._link_program, source))

    def _link_program(self, source: CSource, folder: Path) -> Path:
        """Kernels are compiled in batches, since the compiler is slow to start. The cache says where each is."""
        keys = {name: make_key(self.key, name) for name in source.anonymous_kernels}
        found = {name: self.store.follow(key) for name, key in keys.items()}
        batches = in_batches(
            {name: text for name, text in source.anonymous_kernels.items() if not found[name]}, usable_cores()
        )
        jobs = [functools.partial(self._batch, batch, [keys[name] for name in batch]) for batch in batches]
        known = dict.fromkeys(filter(None, found.values()))
        return self._compile_and_link([source.anonymous_tables], source.support, folder, jobs, [*known, _DROP_UNUSED])

    def _batch(self, kernels: dict[str, str], keys: Sequence[str]) -> Path:
        def compile_batch(folder: Path) -> Path:
            (folder / "kernels.c").write_text("\n".join((HEADERS, *kernels.values())), "utf-8")
            return self._compile(folder / "kernels.c", folder)

        path = self.store.get_or_build(key := make_key(self.key, list(kernels)), compile_batch)
        self.store.refer(keys, key)
        return path

    def support_object(self, source: Path) -> Path:
        if not self.compiler_was_named and (found := prebuilt.find(source, self.flags)):
            return found
        return self.store.get_or_build(self._support_key(source), functools.partial(self._compile, source))

    def _support_key(self, source: Path) -> str:
        return make_key(self.key, source.read_text("utf-8"), _headers(source.parent))

    def _compile_and_link(
        self,
        units: Sequence[str],
        support: Sequence[Path],
        folder: Path,
        objects: Sequence[Callable[[], Path]] = (),
        more: Sequence[str | Path] = (),
    ) -> Path:
        sources = [folder / f"unit{number}.c" for number in range(len(units))]
        for source, text in zip(sources, units, strict=True):
            source.write_text(text, "utf-8")

        pool = ThreadPoolExecutor(usable_cores(), "lampwork-cc")
        try:
            jobs = [*map(pool.submit, objects), *(pool.submit(self._compile, source, folder) for source in sources)]
            jobs += [pool.submit(self.support_object, source) for source in support]
            for job in as_completed(jobs):
                job.result()
        except BaseException:  # the first failure, or Ctrl-C
            _processes.stop(self)
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return self._run([*(job.result() for job in jobs), *more, *LINK_FLAGS], folder / "library.so", sources)

    def _compile(self, source: Path, folder: Path) -> Path:
        return self._run(
            [*(f"-I{one}" for one in c_files.FOLDERS), "-c", source], folder / f"{source.stem}.o", [source]
        )

    def _run(self, arguments: Sequence[str | Path], output: Path, sources: Sequence[Path]) -> Path:
        command = [*self.compiler.command, *self.flags, *map(str, arguments), "-o", str(output)]
        try:
            status, message = _processes.run(command, self)
        except OSError as error:
            raise ToolchainError(f"cannot run the C compiler {command[0]}: {error}. {_HOW_TO_INSTALL}") from error
        if self.abandoned:
            raise _Abandoned
        if status == 0 and output.exists():
            return output
        outcome = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        lines = [
            f"the C compiler {outcome if status else 'wrote no output'}:",
            *message.splitlines()[:MESSAGE_LINES],
            f"The command was: {shlex.join(command)}",
            f"The source was kept at {_keep(sources, output.parent)}",
        ]
        raise ToolchainError("\n".join(lines))


class _Abandoned(Exception):
    """Nobody waits for this result any more."""


class _Processes:
    """The compilers that are running: at most one for each core, and none after their build or Python ends."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.cores = threading.Semaphore(usable_cores())
        self.running: dict[subprocess.Popen[bytes], _Build] = {}
        self.exiting = False

    def run(self, command: Sequence[str], build: _Build) -> tuple[int, str]:
        # A file, because a child forked meanwhile would hold a pipe open. A session, so that cc1 and as can be stopped.
        with self.cores, tempfile.TemporaryFile() as log:
            with self.lock:
                if build.abandoned or self.exiting:
                    raise _Abandoned
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
                self.running[process] = build
            try:
                if build.counted:
                    counters.add("cc_runs")
                status = process.wait()
            except BaseException:
                self.stop(build)
                raise
            finally:
                with self.lock:
                    del self.running[process]
            log.seek(0)
            return status, log.read().decode(errors="replace")

    def stop(self, build: _Build) -> None:
        with self.lock:
            build.abandoned = True
            for process, owner in self.running.items():
                if owner is build and process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)

    def stop_all(self) -> None:
        with self.lock:
            self.exiting = True
            builds = set(self.running.values())
        for build in builds:
            self.stop(build)


_processes = _Processes()
os.register_at_fork(after_in_child=_processes.forget)
atexit.register(_processes.stop_all)


def _headers(*folders: Path) -> dict[str, str]:
    return {header.name: header.read_text("utf-8") for folder in folders for header in sorted(folder.glob("*.h"))}


def _keep(sources: Sequence[Path], workspace: Path) -> Path:
    """Where `sources` can be read once `workspace` is gone."""
    if len(sources) == 1 and sources[0].parent != workspace:
        return sources[0]
    folder = Path(tempfile.mkdtemp(prefix="lampwork-failed-"))
    copies = [Path(shutil.copy(source, folder)) for source in sources]
    return copies[0] if len(copies) == 1 else folder
