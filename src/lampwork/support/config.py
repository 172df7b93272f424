"""Options: their defaults, their checks, and the three places they come from."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import importlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any


def _user_cache_dir() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("lampwork")


@dataclass(frozen=True)
class Options:
    """The settings of one compiled function. `docs/options.md` describes each."""

    enabled: bool = True
    backend: str | Callable[..., Any] = "auto"
    strict: bool = False
    freeze: bool = False
    quantize: str | None = None
    recompile_limit: int = 8
    on_limit: str = "eager"
    cache: bool = True
    cache_dir: Path = field(default_factory=_user_cache_dir)
    cache_limit: int = 5 * 10**9
    cache_tag: str = ""
    remote: str | None = field(default=None, repr=False)  # it may hold a password
    remote_secret: bytes | None = field(default=None, repr=False)
    job_id: str | None = None
    local_profile: bool = True
    dynamic_sources: str = ""
    dynamic_parameters: bool = False
    split_ops: tuple[str, ...] = ()
    replay: str = "piecewise"
    replay_sizes: tuple[int, ...] = ()
    compile_sizes: tuple[int, ...] = ()
    cpu_target: str = "auto"
    cc: str | None = None
    glibc: str | None = None
    debug: int = 0
    recipe: Any = None
    """What `calibration` and `keep_float` have settled for each weight. Users do not give it."""
    keywords: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The options that were given as keywords."""

    @property
    def is_frozen(self) -> bool:
        return self.freeze or self.quantize is not None

    def read_again(self) -> Options:
        """The options for a trace or a load. Each late option that no keyword gave takes the value in force now."""
        return dataclasses.replace(self, **_in_force(_LATE - self.keywords))


_LATE = {"cache_tag", "remote", "remote_secret", "job_id", "local_profile", "dynamic_sources", "dynamic_parameters"}
PRIVATE = ("remote", "remote_secret")
"""The options whose values are never shown or stored."""


def resolve(**keywords: Any) -> Options:
    """The options in force: a keyword beats `options(...)`, which beats the environment."""
    return Options(**_checked(keywords), **_in_force(_PARSERS.keys() - keywords.keys()), keywords=frozenset(keywords))


def in_force(name: str) -> Any:
    """One option, or None if nothing sets it. Unlike `resolve`, it needs no other package."""
    return _in_force([name]).get(name)


def _in_force(names: Iterable[str]) -> dict[str, Any]:
    scoped, found = _scoped.get(), {}
    for name in names:
        if name in scoped:
            found[name] = scoped[name]
        elif text := os.environ.get(variable := f"LAMPWORK_{name.upper()}"):
            found[name] = _parse(name, text, origin=variable)
    return found


@contextlib.contextmanager
def options(**keywords: Any) -> Iterator[None]:
    """Sets options for what is compiled inside the block. It nests, and is local to a thread or task."""
    token = _scoped.set({**_scoped.get(), **_checked(keywords)})
    try:
        yield
    finally:
        _scoped.reset(token)


_scoped: ContextVar[Mapping[str, Any]] = ContextVar("lampwork_options", default=MappingProxyType({}))


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in keywords:
        if name in ("calibration", "keep_float"):
            raise TypeError(f"only compile, export and quantize take {name}; call lw.quantize on the model first")
        if name not in _PARSERS:
            known = [*_PARSERS, "fullgraph", "dynamic", "inplace"]
            nearest = difflib.get_close_matches(name, [other for other in known if other != name], n=1, cutoff=0.5)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"the options are {', '.join(_PARSERS)}"
            raise TypeError(f"unknown option {name!r}; {hint}")
    return {name: _parse(name, value, origin=name) for name, value in keywords.items()}


def _parse(name: str, value: Any, origin: str) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as expected:
        raise ValueError(f"{origin} must be {expected}" + ("" if name in PRIVATE else f", not {value!r}")) from None


# A parser takes a Python value or the text of an environment variable, and says in its error what it expected.

_FLAG_WORDS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def _flag(value: Any) -> bool:
    if isinstance(value, int | str) and (word := str(value).lower()) in _FLAG_WORDS:
        return _FLAG_WORDS[word]
    raise ValueError("true or false")


def _glibc(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and re.fullmatch(r"2\.(1[7-9]|[2-9]\d)", value)):
        return value
    raise ValueError('a version of glibc as text, from "2.17" on')


def _count(value: Any) -> int:
    if isinstance(value, int | str) and str(value).isdecimal() and int(value) > 0:
        return int(value)
    raise ValueError("a whole number, at least 1")


def _debug_level(value: Any) -> int:
    if isinstance(value, int | str) and value in (0, 1, 2, 3, "0", "1", "2", "3"):
        return int(value)
    raise ValueError("0, 1 (timings), 2 (also the IR) or 3 (also the C)")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    raise ValueError("a string")


def _name(value: Any) -> str:
    if isinstance(value, str | int) and not isinstance(value, bool) and value != "":
        return str(value)
    raise ValueError("a name")


def _sources(value: Any) -> str:
    is_several = isinstance(value, list | tuple) and all(isinstance(one, str) for one in value)
    return ",".join(value) if is_several else _text(value)


_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def _bytes(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", str(value).strip().lower())
    if match and (size := int(float(match[1]) * _UNITS[match[2]])) > 0:
        return size
    raise ValueError('a size above 0, such as "500MB" or "2GiB"')


def _redis_url(value: Any) -> str:
    if isinstance(value, str) and re.match(r"rediss?://.", value):
        return value
    raise ValueError("a redis:// or rediss:// URL")


def _secret(value: Any) -> bytes:
    if isinstance(value, str | bytes) and value:
        return os.fsencode(value)
    raise ValueError("a string or bytes, and not empty")


def _or_none(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else parse(value)


def _folder(value: Any) -> Path:
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return Path(value).expanduser().absolute()
    raise ValueError("a path")


def _command(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike) and str(value).strip():
        return str(value)
    raise ValueError("a command")


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise ValueError(f"one of {', '.join(map(repr, choices))}")

    return parse


def _several(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    is_collection = isinstance(value, list | tuple | set | frozenset | range)
    return list(value) if is_collection else [value]


def _sizes(value: Any) -> tuple[int, ...]:
    try:
        return tuple(sorted(set(map(_count, _several(value)))))
    except ValueError:
        raise ValueError("whole numbers, each at least 1") from None


def _operators(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(map(_operator, _several(value)))))


def _operator(value: Any) -> str:
    """Gives `namespace::name` for that text, for `namespace.name`, or for the operator in any of torch's forms."""
    text = getattr(value, "_qualname", value if isinstance(value, str) else str(value))
    match = re.fullmatch(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.\w+)?", text)
    if not match:
        raise ValueError('operators, or their names as "namespace::name"')
    operators = importlib.import_module("torch").ops
    is_ours = f"{match[1]}::{match[2]}" == "lampwork::attention"  # it is registered when `lw.attention` is first used
    if not (is_ours or hasattr(getattr(getattr(operators, match[1]), match[2], None), "overloads")):
        raise ValueError(f"operators that are registered (there is no {match[1]}::{match[2]})")
    return f"{match[1]}::{match[2]}"


def _backend(value: Any) -> Any:
    return value if callable(value) else _one_of("auto", "native", "triton", "inductor", "eager")(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "enabled": _flag,
    "backend": _backend,
    "strict": _flag,
    "freeze": _flag,
    "quantize": _or_none(_one_of("int8", "int4")),
    "recompile_limit": _count,
    "on_limit": _one_of("eager", "error"),
    "cache": _flag,
    "cache_dir": _folder,
    "cache_limit": _bytes,
    "cache_tag": _text,
    "remote": _or_none(_redis_url),
    "remote_secret": _or_none(_secret),
    "job_id": _or_none(_name),
    "local_profile": _flag,
    "dynamic_sources": _sources,
    "dynamic_parameters": _flag,
    "split_ops": _operators,
    "replay": _one_of("piecewise", "full", "none"),
    "replay_sizes": _sizes,
    "compile_sizes": _sizes,
    "cpu_target": _one_of("auto", "avx512", "avx2", "neon", "baseline"),
    "cc": _command,
    "glibc": _glibc,
    "debug": _debug_level,
}
