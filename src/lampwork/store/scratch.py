"""This process's temporary folder."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import threading
from pathlib import Path

_folder: Path | None = None
_lock = threading.Lock()


def scratch_folder() -> Path:
    """A private folder, made at first use and removed at exit. A forked child shares it for as long as it lasts."""
    global _folder
    with _lock:
        if _folder is None or not _folder.is_dir():
            _folder = Path(tempfile.mkdtemp(prefix="lampwork-"))
            atexit.register(_remove, _folder, owner=os.getpid())
        return _folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
