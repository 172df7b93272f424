"""What a trace may assume of `torch.distributed`. Dynamo builds ranks and group sizes into a graph, with no guard."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import distributed

_Groups = tuple[tuple[str, str, tuple[int, ...]], ...]

_QUESTIONS = {"is_initialized", "get_rank", "get_world_size"}


def is_group(value: Any) -> bool:
    return distributed.is_available() and issubclass(type(value), distributed.ProcessGroup)


def assumed(traced: Iterable[CodeType], guarded: Iterable[Any]) -> tuple[int | None, _Groups] | None:
    """Arguments for `still_hold`, unless the trace has nothing to do with processes.

    The rank is left open, so that ranks share the graph, unless a name in the code could be a way of asking for it.
    A `DeviceMesh` has other ways, but no entry can express one.
    """
    values = list(guarded)
    functions = [one for one in values if type(one) is FunctionType and _is_distributed(one.__module__)]
    names = {one.__name__ for one in functions}
    for code in traced:
        names.update(code.co_names, (one for one in code.co_consts if type(one) is str and one.isidentifier()))
    if not (functions or names & _QUESTIONS or any(map(is_group, values))):
        return None
    return _rank() if names & {"rank", "get_rank"} else None, _groups()


def still_hold(rank: int | None, groups: _Groups) -> bool:
    """Groups that have been made since do not matter."""
    now = _groups()
    return rank in (None, _rank()) and (now == groups or (bool(groups) and set(groups) <= set(now)))


def _is_distributed(module: str | None) -> bool:
    return f"{module}.".startswith("torch.distributed.")


def _is_initialized() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _rank() -> int:
    return distributed.get_rank() if _is_initialized() else -1


def _groups() -> _Groups:
    """The name, backend and members of each."""
    if not _is_initialized():
        return ()
    world = distributed.distributed_c10d._world
    return tuple(
        (str(name), str(world.pg_map[group][0]), tuple(world.pg_group_ranks[group]))
        for group, name in world.pg_names.items()
    )
