"""Counting, trimming, limiting and recording memory."""

import operator
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import _native
from ._install import serves_only_storages
from ._warning import InstallWarning


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """What the heap, or one GPU's pool, holds in bytes; and what the heap has done.

    Attributes:
        live: In blocks that have not been freed.
        cached: Free, and kept for reuse.
        resident: Both together, which is what the limit counts.
        peak: The most that `resident` has been.
        purges: The times that the heap has given pages back to the kernel.
        purged: The bytes in those pages.
        moves: The times that it has moved pages to another address, which spares a fault or a copy.
        moved: The bytes in those pages.
    """

    live: int
    cached: int
    resident: int
    peak: int
    purges: int = 0
    purged: int = 0
    moves: int = 0
    moved: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadStats:
    """What one thread has done with the heap, in usable bytes.

    Attributes:
        allocated: In the blocks that it has allocated. Resizing frees the old block and allocates
            the new.
        freed: In the blocks that it has freed, whichever thread allocated them.
    """

    allocated: int
    freed: int


def stats(device: str = "cpu") -> Stats:
    """Return what tensalloc holds now on `device`: "cpu", or "cuda:N"."""
    live, cached, resident, peak, purges, purged, moves, moved = _native.stats(device)
    return Stats(
        live=live,
        cached=cached,
        resident=resident,
        peak=peak,
        purges=purges,
        purged=purged,
        moves=moves,
        moved=moved,
    )


def reset_peak() -> None:
    """Make the heap's `Stats.peak` what is resident now, so that it shows the most from here on."""
    _native.reset_peak()


def thread_stats() -> ThreadStats:
    """Return the bytes that the calling thread has allocated and freed since it first called this.

    From that first call on, the thread's calls for small blocks take a few times as long.
    """
    allocated, freed = _native.thread_stats()
    return ThreadStats(allocated=allocated, freed=freed)


def trim(device: str = "cpu") -> int:
    """Give the free memory of `device` back now, and return how many bytes that was."""
    return _native.trim(device)


def set_limit(nbytes: int | None, device: str = "cpu") -> None:
    """Cap `Stats.resident` on `device`. None lifts the cap.

    A request that would pass it raises MemoryError, or RuntimeError in PyTorch. If nothing is
    installed, the cap covers only storages, and an `InstallWarning` says so.

    After `install()`, both errors carry tensalloc's message, NumPy's as a note. PyTorch's is
    `torch.OutOfMemoryError` in recent releases, and starts with PyTorch's usual words so that
    accelerate's `find_executable_batch_size` retries.

    A forked child gets a limit of the same size for itself. Under `tensalloc run` the limit covers
    every `malloc`, and a library that does not handle a failed `malloc` may end the process.
    """
    if nbytes is not None:
        nbytes = min(operator.index(nbytes), sys.maxsize)
        if nbytes < 0:
            raise ValueError(f"the limit is negative: {nbytes}")
        _warn_if_blind("set_limit", cuda=device.startswith("cuda"), stacklevel=3)
    _native.set_limit(nbytes, device)


@contextmanager
def record(path: str | os.PathLike[str], *, cuda: bool = False) -> Iterator[None]:
    """Write the heap's calls during a `with` block to a trace, for `tensalloc report`.

    With `cuda`, write those of the GPUs' pools instead, which are kept in memory until the block
    ends. Any file at `path` is replaced.

    If nothing is installed, the trace has only storages, and an `InstallWarning` says so. A trace
    that ends early, as when the disk fills or the file is truncated, gives a `RuntimeWarning`.

    Raises:
        OSError: if the file cannot be made, or such a recording is already under way.
    """
    _warn_if_blind("record", cuda=cuda, stacklevel=4)
    recording = _native.Recording(os.fspath(path), cuda)
    try:
        yield
    finally:
        try:
            recording.stop()
        # An exception would end the program that was only being watched, and lose its work.
        except OSError as error:
            message = f"the recording to {os.fspath(path)} is incomplete: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _warn_if_blind(call: str, *, cuda: bool, stacklevel: int) -> None:
    if serves_only_storages(cuda=cuda):
        remedy = "call install(cuda=True)" if cuda else "use `tensalloc run`, or call install()"
        message = (
            f"tensalloc.{call} sees only storages, and no tensors or arrays, as nothing is "
            f"installed: {remedy} first"
        )
        warnings.warn(message, InstallWarning, stacklevel=stacklevel)
