"""The heap's settings, and the counts that a service exports."""

import contextlib
import math
import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import tensalloc
from support import COMMAND, MIB, eventually, python


def on_either_heap(test):
    """Run a test in a new interpreter, where `install()` or else `tensalloc run` serves NumPy."""

    @pytest.mark.parametrize("preloaded", [False, True], ids=["installed", "preloaded"])
    def run(preloaded):
        setup = "" if preloaded else "import tensalloc; tensalloc.install(torch=False); "
        code = f"{setup}import {__name__}; {__name__}.{test.__name__}.body()"
        launcher = [COMMAND, "run", "--"] if preloaded else []
        python(code, launcher, env={"TENSALLOC_DECAY_TIME": "never"})

    run.body = test
    return run


def written(nbytes):
    return np.ones(nbytes, np.uint8)


def field(path, key):
    return int(Path(path).read_text().split(f"\n{key}:")[1].split()[0])


@on_either_heap
def test_a_leak_of_small_blocks_shows_in_live():
    blocks = [None] * 100
    before = tensalloc.stats().live
    for index in range(200):
        blocks[index // 2] = written(1024)
    # Under `tensalloc run`, each array's shape comes from the heap too.
    assert tensalloc.stats().live - before == pytest.approx(100 * 1024, abs=4096)


@on_either_heap
def test_the_peak_is_reset_and_purges_are_counted():
    written(64 * MIB)
    before = tensalloc.stats()
    tensalloc.trim()
    tensalloc.reset_peak()
    after = tensalloc.stats()
    assert after.peak <= before.peak - 60 * MIB
    assert after.purged - before.purged >= 64 * MIB > after.purges > before.purges


@on_either_heap
def test_pages_move_unless_told_not_to():
    def moves_under_a_new_block():
        _kept = [written(8 * MIB) for _ in range(16)][::2]
        before = tensalloc.stats()
        written(48 * MIB)
        after = tensalloc.stats()
        return after.moves - before.moves, after.moved - before.moved

    tensalloc.set_move_pages(False)
    assert moves_under_a_new_block() == (0, 0)
    tensalloc.trim()
    tensalloc.set_move_pages(True)
    moves, moved = moves_under_a_new_block()
    assert 0 < moves < 8 * MIB <= moved


@on_either_heap
def test_huge_pages_always_and_then_never():
    kept = []

    def gets_huge_pages(memory):
        before = field("/proc/self/smaps_rollup", "AnonHugePages")
        kept.append(memory)
        np.frombuffer(memory, np.uint8).fill(1)
        return field("/proc/self/smaps_rollup", "AnonHugePages") > before

    probe = mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        probe.madvise(mmap.MADV_HUGEPAGE)
    are_available = gets_huge_pages(probe)
    tensalloc.set_huge_pages("always")
    # Under 4 MiB, NumPy gives no advice of its own.
    assert any(gets_huge_pages(np.empty(3 * MIB, np.uint8)) for _ in range(2)) or not are_available
    tensalloc.set_huge_pages("never")
    assert not any(gets_huge_pages(np.empty(3 * MIB, np.uint8)) for _ in range(64))


@on_either_heap
def test_each_thread_counts_its_own_bytes():
    def free_one_and_allocate_two(blocks):
        assert tensalloc.thread_stats() == tensalloc.ThreadStats(allocated=0, freed=0)
        blocks[:] = written(MIB), written(MIB)
        return tensalloc.thread_stats()

    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            counts = pool.submit(free_one_and_allocate_two, [written(MIB)]).result()
        assert (counts.allocated // MIB, counts.freed // MIB) == (2, 1)


@on_either_heap
def test_decay_time_short_and_then_never():
    written(64 * MIB)
    tensalloc.set_decay_time(timedelta(milliseconds=100))
    assert eventually(lambda: tensalloc.stats().cached < 16 * MIB)
    tensalloc.set_decay_time(None)
    written(64 * MIB)
    time.sleep(1)
    assert tensalloc.stats().cached >= 63 * MIB


@on_either_heap
def test_the_reclaimer_goes_and_comes_back():
    _kept = written(32 * MIB)
    with_it = field("/proc/self/status", "Threads")
    tensalloc.set_reclaim(False)
    _more = written(32 * MIB)
    assert field("/proc/self/status", "Threads") == with_it - 1
    tensalloc.set_reclaim(True)
    assert field("/proc/self/status", "Threads") == with_it


def test_bad_values_are_refused():
    with pytest.raises(ValueError, match='"allways" is not "auto", "never" or "always"'):
        tensalloc.set_huge_pages("allways")
    for seconds in (-1, math.nan, timedelta(seconds=-1)):
        with pytest.raises(ValueError, match="pass 0 or more, or None"):
            tensalloc.set_decay_time(seconds)
    # The variables' words must not pass for true.
    for call in (tensalloc.set_move_pages, tensalloc.set_reclaim, tensalloc.set_decay_time):
        with pytest.raises(TypeError):
            call("off")


def test_stats_can_be_made_from_its_first_four_fields():
    assert tensalloc.Stats(live=1, cached=2, resident=3, peak=4).moves == 0
