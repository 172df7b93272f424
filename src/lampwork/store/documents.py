"""Shape profiles: one small text under a key, which is never evicted.

<root>/profiles/v1/<key>.json     the text as it was given
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lampwork.store.faults import warn_unwritable
from lampwork.store.files import WRITER_PATIENCE_SECONDS, Change, file_lock, make_folder, write_by_rename
from lampwork.store.keys import KEY, checked_key
from lampwork.support.config import Options

FOLDER = Path("profiles", "v1")


class Document(Protocol):
    """No fault of the disk or of Redis raises an exception here."""

    def read(self) -> bytes | None:
        """None if there is no text, or it is out of reach. The caller checks that it makes sense."""

    def update(self, change: Change) -> bool:
        """Atomically replaces the text by `change(text)`, unless that is None, and says whether it did.

        `change` is called again whenever somebody else wrote in the meantime.
        """


def disk_document(options: Options, key: str) -> Document:
    """A document in `cache_dir`. It is kept there even with `cache=False`."""
    return DiskDocument(options.cache_dir, checked_key(key))


def remote_document(options: Options, key: str) -> Document | None:
    if options.remote is None:
        return None
    from lampwork.store.fleet import RemoteDocument

    return RemoteDocument(options.remote, checked_key(key))


def document_files(root: Path) -> list[Path]:
    return [path for path in (root / FOLDER).glob("*.json") if KEY.fullmatch(path.stem) and path.is_file()]


@dataclass(frozen=True)
class DiskDocument:
    root: Path
    key: str

    @property
    def path(self) -> Path:
        return self.root / FOLDER / f"{self.key}.json"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            return self.path.read_bytes()
        return None

    def update(self, change: Change) -> bool:
        text = self.read()
        while (changed := change(text)) is not None:  # so an update that changes nothing takes no lock
            try:
                found = self._replace(text, changed)
            except OSError as error:
                warn_unwritable(self.root, error)
                break
            if found == text:
                return True
            text = found
        return False

    def _replace(self, expected: bytes | None, changed: bytes) -> bytes | None:
        """Writes only over `expected`, and returns what was there."""
        folder = self.path.parent
        make_folder(self.root, folder)
        with file_lock(folder / ".lock", WRITER_PATIENCE_SECONDS):
            found = self.path.read_bytes() if self.path.exists() else None  # one that cannot be read is not replaced
            if found == expected:
                write_by_rename(self.path, changed, folder / ".partial", durable=True)
            return found
