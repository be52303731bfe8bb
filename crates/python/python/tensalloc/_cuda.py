"""Taking over CuPy's GPU memory."""

import functools
import gc
import importlib
from typing import Any

from . import _native

_is_installed = False


def is_installed() -> bool:
    return _is_installed


def install_cupy() -> str:
    """Return CuPy's version, or raise with the reason."""
    global _is_installed
    _native.cuda_driver_version()
    cupy = importlib.import_module("cupy")
    if cupy.cuda.runtime.is_hip:
        raise RuntimeError("it was built for ROCm")
    # CuPy's hook for C functions passes no stream and cannot fail, so these are Python's.
    malloc = functools.partial(_malloc, cupy.cuda)
    cupy.cuda.set_allocator(cupy.cuda.PythonFunctionAllocator(malloc, _native.cuda_free).malloc)
    _is_installed = True
    return str(cupy.__version__)


def _malloc(cuda: Any, size: int, device: int) -> int:
    stream = cuda.get_current_stream()
    try:
        return _native.cuda_allocate(size, device, stream.ptr)
    except MemoryError:
        gc.collect()
    try:
        return _native.cuda_allocate(size, device, stream.ptr)
    except MemoryError as error:
        live, *_ = _native.stats(f"cuda:{device}")
        raise cuda.memory.OutOfMemoryError(size, live) from error
