"""The heap's settings. Each call overrides the `TENSALLOC_*` variable of the same name."""

import math
from datetime import timedelta
from typing import Literal

from . import _native


def set_huge_pages(when: Literal["auto", "never", "always"]) -> None:
    """Choose when the heap asks for transparent huge pages, for the memory it takes from now on."""
    _native.set_huge_pages(when)


def set_move_pages(enabled: bool) -> None:
    """Choose whether idle pages are moved under new blocks, and when a block is resized."""
    _native.set_move_pages(enabled)


def set_reclaim(enabled: bool) -> None:
    """Choose whether a large heap has the thread that gives unused memory back.

    After False that thread has gone, and it is for the program to call `trim`.
    """
    _native.set_reclaim(enabled)


def set_decay_time(seconds: float | timedelta | None) -> None:
    """Choose the time within which unused memory goes back: 10 seconds at first. None is never."""
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    _native.set_decay_time(math.inf if seconds is None else seconds)
