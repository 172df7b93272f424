"""The stored profile of a job. A process reads it once, and writes what it adds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lampwork.dispatch.profiles.json_format import DamagedProfile, NewerProfile, decode_profile, encode_profile
from lampwork.dispatch.profiles.profile import FunctionProfile, Profile
from lampwork.frontend.dynamo.size_records import Sizes, combined
from lampwork.store import Document, disk_document, make_key, remote_document
from lampwork.store.faults import warn_once
from lampwork.support.config import Options
from lampwork.support.counters import counters


@dataclass
class _Copy:
    document: Document
    is_remote: bool
    profile: Profile
    """What this process last knew it to hold, or meant it to."""


class Job:
    def __init__(self, options: Options, *, counted: bool = False) -> None:
        key = make_key("profile", options.job_id, options.cache_tag)
        self._name, self._identity = options.job_id, (key, options.cache_dir)
        self._copies: list[_Copy] = []
        if options.local_profile:
            self._open(disk_document(options, key), is_remote=False)
        if remote := remote_document(options, key):
            found = self._open(remote, is_remote=True)
            if counted:
                counters.add("remote_profile_hits" if found else "remote_profile_misses")

    @property
    def profile(self) -> Profile:
        return Profile().updated(function for copy in self._copies for function in copy.profile.records.values())

    def known(self, function: FunctionProfile) -> Mapping[str, Sizes]:
        known: Mapping[str, Sizes] = {}
        for copy in self._copies:
            if held := copy.profile.records.get(function.key):
                known = combined(known, held.records)
        return known

    def add(self, function: FunctionProfile, *, replacing: bool) -> None:
        for copy in self._copies:
            if (meant := copy.profile.updated([function], replacing=replacing)) != copy.profile:
                copy.profile = meant
                self._write(copy, function, replacing)

    def _open(self, document: Document, *, is_remote: bool) -> bool:
        """Returns whether it held a profile."""
        stored = self._decode(document.read()) or Profile()
        self._copies.append(_Copy(document, is_remote, stored))
        return bool(stored.records)

    def _write(self, copy: _Copy, function: FunctionProfile, replacing: bool) -> None:
        meant = copy.profile

        def merge(text: bytes | None) -> bytes | None:
            if (stored := self._decode(text)) is None:
                return None
            # An earlier write may have failed, or the store may have lost it.
            missing = [one for one in meant.records.values() if one.key not in stored.records]
            copy.profile = merged = stored.updated(missing).updated([function], replacing=replacing)
            return None if merged == stored else encode_profile(merged)

        if copy.document.update(merge) and copy.is_remote:
            counters.add("remote_profile_writes")

    def _decode(self, text: bytes | None) -> Profile | None:
        """Returns None for a profile that must be neither used nor replaced, such as one of a newer version."""
        try:
            return Profile() if text is None else decode_profile(text)
        except DamagedProfile:
            self._warn("is damaged, and starts afresh")
            return Profile()
        except NewerProfile:
            self._warn("was written by a newer Lampwork, and is neither used nor changed")
            return None

    def _warn(self, fault: str) -> None:
        warn_once(("profile", self._identity), f"the shape profile of the job {self._name!r} {fault}")
