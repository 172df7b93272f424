"""What the `debug` option shows: timings, then the IR, then the C. Each has a logger, which may be enabled instead."""

from __future__ import annotations

import logging
from collections.abc import Callable

TIMINGS, IR, C = 1, 2, 3
_LOGGERS = {TIMINGS: "lampwork.timings", IR: "lampwork.ir", C: "lampwork.c"}


def show(level: int, debug: int, describe: Callable[[], str]) -> None:
    """`debug` is the option's value. It changes no logger's level, since it belongs to one compiled function."""
    logger = logging.getLogger(_LOGGERS[level])
    if debug >= level or logger.isEnabledFor(logging.DEBUG):
        record = logger.makeRecord(logger.name, logging.DEBUG, __file__, 0, "%s", (describe(),), None)
        (logger if logger.hasHandlers() else logging.StreamHandler()).handle(record)
