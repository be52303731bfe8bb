"""Ends the reclaimer thread around the functions of `os` that must not find it running.

`unshare` and `setns` need a process of one thread. The others give up a privilege, and would leave
it with a thread that libc does not know, until that thread next looks. The preloaded library wraps
libc's own functions, which an extension module cannot do.
"""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import _native

_P = ParamSpec("_P")
_R = TypeVar("_R")

_NAMES = (
    *("unshare", "setns", "setgroups", "initgroups"),
    *(f"set{which}{kind}id" for which in ("", "e", "re", "res") for kind in "ug"),
)


def _guarded(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with _native.NoReclaimer():
            return function(*args, **kwargs)

    # So that `pickle` finds it again.
    wrapper.__module__ = "os"
    return wrapper


def guard_os_calls() -> None:
    """Wrap those of the functions that this version of Python has."""
    if not _native.is_preloaded():
        for name in _NAMES:
            if hasattr(os, name):
                setattr(os, name, _guarded(getattr(os, name)))
