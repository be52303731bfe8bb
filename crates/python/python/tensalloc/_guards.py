"""Wraps the functions of `os` and `resource` that the heap must know of.

`unshare` and `setns` need a process of one thread. The `setuid` family gives up a privilege, and
would leave it with the reclaimer thread until that next looks. A new resource limit may leave no
room for the heap's free addresses. The preloaded library wraps libc's own functions instead, which
an extension module cannot do.
"""

import functools
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType

from . import _native

_NAMES = (
    *("unshare", "setns", "setgroups", "initgroups"),
    *(f"set{which}{kind}id" for which in ("", "e", "re", "res") for kind in "ug"),
)


@contextmanager
def _heeding_limits() -> Iterator[None]:
    yield
    _native.heed_address_limit()


def _wrap(module: ModuleType, name: str, guard: Callable[[], AbstractContextManager[None]]) -> None:
    function = getattr(module, name)

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        with guard():
            return function(*args, **kwargs)

    # So that `pickle` finds it again.
    wrapper.__module__ = module.__name__
    setattr(module, name, wrapper)


def guard_os_calls() -> None:
    """Wrap those of the functions that this version of Python has."""
    if _native.is_preloaded():
        return
    for name in _NAMES:
        if hasattr(os, name):
            _wrap(os, name, _native.NoReclaimer)
    for name in ("setrlimit", "prlimit"):
        _wrap(resource, name, _heeding_limits)
