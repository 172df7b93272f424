"""Takes the sizes that each trace or load shows, to the function's own history, the process's profile and the job's.

What a warm start without a job has no use for is imported late.
"""

from __future__ import annotations

import hashlib
import types
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lampwork.dispatch.entries.fingerprints import fingerprint
from lampwork.dispatch.profiles.json_sizes import decode_seen, encode_seen
from lampwork.frontend.dynamo.size_records import Guidance, Sizes, combined
from lampwork.frontend.dynamo.source_names import SourceNames, function_name
from lampwork.support import config

if TYPE_CHECKING:
    from lampwork.dispatch.profiles.jobs import Job
    from lampwork.dispatch.profiles.profile import FunctionProfile, Profile


class _Place(NamedTuple):
    """Tells functions apart in one process, without reading their files."""

    name: str
    file: str
    line: int
    code: str

    @classmethod
    def of(cls, code: types.CodeType) -> _Place:
        return cls(function_name(code), code.co_filename, code.co_firstlineno, fingerprint(code))

    def function(self) -> FunctionProfile:
        from lampwork.dispatch.profiles.profile import FunctionProfile

        try:
            content = Path(self.file).read_bytes()
        except (OSError, ValueError):  # typed at a prompt, or built in
            content = self.code.encode()
        return FunctionProfile(self.name, self.file, self.line, hashlib.sha256(content).hexdigest()[:16])


_process: dict[_Place, dict[str, Sizes]] = {}
_jobs: dict[tuple[object, ...], Job] = {}


def profile(job_id: str | None = None, **options: Any) -> Profile:
    """The sizes that this process knows of, or those that are stored for a job.

    options: where to look for the job, if not where the options in force say: `cache_dir`, `cache_tag`, `remote` and
        `local_profile`.
    """
    from lampwork.dispatch.profiles.jobs import Job
    from lampwork.dispatch.profiles.profile import Profile

    resolved = config.resolve(job_id=job_id, **options)
    if job_id is not None:
        return Job(resolved).profile
    return Profile().updated(replace(place.function(), records=seen) for place, seen in list(_process.items()))


def forget_profiles() -> None:
    _process.clear()
    _jobs.clear()


def _job_in_force(options: config.Options) -> Job | None:
    if options.job_id is None:
        return None
    from lampwork.dispatch.profiles.jobs import Job

    where = options.job_id, options.cache_tag, options.local_profile and options.cache_dir, options.remote
    return _jobs.get(where) or _jobs.setdefault(where, Job(options, counted=True))


class ProfileKeeper:
    """Records the sizes of one compiled function. Other functions learn of them only through a job."""

    def __init__(
        self, name: str, names: SourceNames, options: config.Options, varying: Sequence[str], *, static: bool
    ) -> None:
        """`varying` are sources that are dynamic from the start, and `static` stands for `dynamic=False`."""
        self._name, self._names, self._options, self._static = name, names, options, static
        self._varying = () if static else varying
        self.asked = ""
        """More `dynamic_sources`, for the next trace."""
        self._history: dict[_Place, dict[str, Sizes]] = {}
        self._latest: Mapping[str, Sizes] = {}

    def guidance(self, frame: types.CodeType | None) -> Guidance:
        from lampwork.dispatch.profiles.patterns import AskedSources

        options, place = self._options.read_again(), self._place(frame)
        known = self._history.get(place, {})
        if job := _job_in_force(options):
            known = combined(known, job.known(place.function()))
        asked = ",".join(filter(None, (options.dynamic_sources, "" if self._static else self.asked)))
        return Guidance(
            self._names if frame is None else SourceNames(frame),
            known,
            AskedSources(asked, self._varying),
            bool(asked),
            options.dynamic_parameters,
            bool(self.asked) and not self._static,
        )

    def record(self, frame: types.CodeType | None, seen: Mapping[str, Sizes]) -> None:
        self._latest = seen
        if not seen:
            return
        place, replacing = self._place(frame), self._static
        known = self._history[place] = combined(self._history.get(place, {}), seen, replacing=replacing)
        if job := _job_in_force(self._options.read_again()):
            function = replace(place.function(), records=known)
            job.add(function, replacing=replacing)
            known = combined(job.known(function), known, replacing=replacing)
        _process[place] = combined(_process.get(place, {}), known, replacing=replacing)

    def for_archive(self) -> Any:
        """What the last trace saw, as JSON."""
        return encode_seen(self._latest)

    def record_loaded(self, archived: Any, frame: types.CodeType | None = None) -> None:
        self.record(frame, decode_seen(archived))

    def _place(self, frame: types.CodeType | None) -> _Place:
        code = frame or self._names.code
        return _Place.of(code) if code else _Place(self._name, "<built-in>", 0, self._name)
