"""`lampwork profile` and `lampwork cache`."""

from __future__ import annotations

import lampwork as lw
from lampwork import store
from lampwork.cli.terminal import BadInput, Outcome, Row, in_bytes
from lampwork.support import config


def profile(job_id: str | None) -> Outcome:
    options = config.resolve()
    if not (job_id := job_id or options.job_id):
        raise BadInput("name the job, as in `lampwork profile nightly`, or set LAMPWORK_JOB_ID")
    if not (found := lw.profile(job_id)).functions:
        places = f"{options.cache_dir}" + " or in `remote`" * bool(options.remote)
        raise BadInput(f"no profile is stored for the job {job_id!r} in {places}; a run with that `job_id` writes one")
    functions = [
        {
            "name": function.name,
            "file": function.file,
            "line": function.line,
            "sources": {
                name: {"size": sizes.size, "stride": sizes.stride, "scalar": _finite_or_text(sizes.scalar)}
                for name, sizes in function.sources.items()
            },
        }
        for function in found.functions
    ]
    data = {"job_id": job_id, "functions": functions, "dynamic_sources": found.dynamic_sources()}
    return Outcome(data, text=str(found))


def _finite_or_text(number: float | None) -> float | str | None:
    """JSON has no infinity."""
    return number if number is None or number - number == 0 else str(number)


def cache(clear: bool, profiles: bool) -> Outcome:
    if profiles and not clear:
        raise BadInput("--profiles goes with `lampwork cache clear`")
    options = config.resolve()
    before = usage = store.cache_usage(options.cache_dir)
    if clear:
        store.clear_cache(options.cache_dir, profiles=profiles)
        usage = store.cache_usage(options.cache_dir)
    freed = sum(before[kind].bytes - usage[kind].bytes for kind in usage)
    rows: list[Row] = [("Folder", str(options.cache_dir)), ("Limit", in_bytes(options.cache_limit))]
    rows += [(kind.capitalize(), f"{used.files} files, {in_bytes(used.bytes)}") for kind, used in usage.items()]
    rows += [("Freed", in_bytes(freed))] if clear else []
    kinds = {kind: vars(used) for kind, used in usage.items()}
    return Outcome({"folder": options.cache_dir, "limit": options.cache_limit, "usage": kinds, "freed": freed}, rows)
