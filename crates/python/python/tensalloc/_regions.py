"""Tagging GPU memory, and giving it back to the device for a while."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from . import _cuda, _native, _torch_cuda


@contextmanager
def region(tag: str) -> Iterator[None]:
    """Tag the GPU tensors and arrays that this thread makes in a `with` block.

    What a graph capture or a MemPool allocates is not tagged.

    Warm a model up outside its regions: cuBLAS allocates its workspace at its first call, and that
    would be paused too.

    Raises:
        RuntimeError: unless `install(cuda=True)` has taken over PyTorch or CuPy.
    """
    if not _torch_cuda.is_installed() and not _cuda.is_installed():
        raise RuntimeError("no GPU memory comes from tensalloc: call install(cuda=True) first")
    outer = _native.set_region(tag)
    try:
        yield
    finally:
        _native.set_region(outer)


def pause(tag: str, *, keep: bool = True) -> None:
    """Wait for the GPUs, and give them all the memory that has this tag.

    With `keep`, the contents wait in the host's memory, and without it they are lost. Until
    `resume`, the tensors may be deleted, but using one is an illegal access on the GPU.

    A paused tensor counts as allocated, and not as reserved.

    Raises:
        MemoryError: if the host has no room for the contents, which then stay on the GPU.
    """
    _native.pause(tag, keep)


def resume(tag: str) -> None:
    """Put memory behind the tag's tensors again, at the same addresses, so that graphs still run.

    Raises:
        MemoryError: if it does not fit. It then stays paused, and loses nothing.
    """
    try:
        _native.resume(tag)
    except MemoryError:
        if not _torch_cuda.is_installed():
            raise
        # Graphs and MemPools that are gone may have left memory with PyTorch's own allocator.
        sys.modules["torch"].cuda.empty_cache()
        _native.resume(tag)
