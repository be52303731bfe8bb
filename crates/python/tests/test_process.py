"""The package's heap, as a guest in the process."""

import mmap
import os
import pickle
import resource
from pathlib import Path

import pytest

import tensalloc
from support import MIB, isolated


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


@isolated
def test_one_thread_on_both_sides_of_a_fork():
    _kept = tensalloc.Storage(32 * MIB)
    assert threads() == 2
    if (child := os.fork()) == 0:
        os._exit(threads())
    assert threads() == 1
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@isolated
def test_free_addresses_make_way_for_a_new_limit():
    tensalloc.Storage(600 * MIB)
    resource.setrlimit(resource.RLIMIT_AS, (400 * MIB, 400 * MIB))
    mmap.mmap(-1, 200 * MIB)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to drop it")
@isolated
def test_no_thread_keeps_root():
    _kept = tensalloc.Storage(32 * MIB)
    assert threads() == 2
    pickle.loads(pickle.dumps(os.setuid))(65534)
    assert threads() == 1
    with pytest.raises(PermissionError):
        os.setuid(0)
    _more = tensalloc.Storage(32 * MIB)
    assert threads() == 2
