"""This process's temporary folder."""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
from pathlib import Path

from lampwork.store.files import write_by_rename

PREFIX = "lampwork-scratch-"
OTHER_PLACES = ("/var/tmp", "/dev/shm")
"""Folders to try when the usual temporary folder is mounted `noexec`."""

_folder: Path | None = None
_lock = threading.Lock()


def scratch_folder() -> Path:
    """A private folder, made at first use and removed at exit. A forked child shares it for as long as it lasts."""
    global _folder
    with _lock:
        if _folder is None or not _folder.is_dir():
            place = next(filter(_can_hold_code, (tempfile.gettempdir(), *OTHER_PLACES)), None)
            _folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=place))
            atexit.register(_remove, _folder, owner=os.getpid())
            _claim(_folder)
        return _folder


def private_library(content: bytes) -> Path:
    """A file to load a shared library from. Equal libraries have one name, and so are loaded once."""
    return private_copy(f"{hashlib.sha256(content).hexdigest()}.so", content)


def private_copy(name: str, content: bytes) -> Path:
    """A file that can be linked or loaded, and that no other process will touch. `name` must identify `content`."""
    path = scratch_folder() / name
    if not path.exists():
        if not _can_hold_code(path.parent):
            raise OSError(errno.EACCES, "no temporary folder can hold code")
        write_by_rename(path, content, path.with_name(f".partial-{os.getpid()}-{threading.get_ident()}"))
    return path


def _can_hold_code(folder: str | Path) -> bool:
    return os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)


def _claim(folder: Path) -> None:
    """Locks `.claimed` for as long as this process or a child of it lives. It gets that name only once it is locked."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder / ".claiming", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        (folder / ".claiming").rename(folder / ".claimed")


def _remove(folder: Path, owner: int) -> None:
    """Also removes the folders that this user's killed processes left."""
    if os.getpid() != owner:
        return
    shutil.rmtree(folder, ignore_errors=True)
    for other in folder.parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if other.lstat().st_uid == os.getuid():
                with (other / ".claimed").open("rb+") as claim:
                    fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
