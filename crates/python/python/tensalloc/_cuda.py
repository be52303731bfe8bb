"""Taking over GPU memory. Each installer returns the framework's version, or raises."""

import functools
import gc
import importlib
from typing import Any

from . import _native
from ._host import check_torch_version


def _require_gpu() -> None:
    if _native.cuda_device_count() == 0:
        raise RuntimeError("there is no GPU")


@functools.cache
def install_torch() -> str:
    _require_gpu()
    torch = importlib.import_module("torch")
    version = check_torch_version(str(torch.__version__))
    if torch.version.cuda is None:
        raise RuntimeError("it was built without CUDA")
    if torch.cuda.is_initialized():
        raise RuntimeError("it has used a GPU already: call install(cuda=True) before that")
    # The public CUDAPluggableAllocator would load a second copy of the pools from a file, and has
    # no way to pass on record_stream.
    hooks = _native.torch_cuda_hooks()
    allocator = torch._C._cuda_customAllocator(hooks["alloc"], hooks["free"])
    allocator.set_record_stream_fn(hooks["record_stream"])
    allocator.set_reset_fn(hooks["empty_cache"])
    torch._C._cuda_changeCurrentAllocator(allocator)
    return version


def install_cupy() -> str:
    _require_gpu()
    cupy = importlib.import_module("cupy")
    if cupy.cuda.runtime.is_hip:
        raise RuntimeError("it was built for ROCm")
    hooks = _CupyHooks(cupy.cuda)
    cupy.cuda.set_allocator(cupy.cuda.PythonFunctionAllocator(hooks.malloc, hooks.free).malloc)
    return str(cupy.__version__)


class _CupyHooks:
    """CuPy's hook for C functions passes no stream and cannot fail, so these are Python's."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        # Held here, since arrays can outlive this module's globals at exit.
        self._free = _native.cuda_free
        # A block is freed on the stream that it was allocated on, which must still exist.
        self._streams: dict[int, object] = {}

    def malloc(self, size: int, device: int) -> int:
        stream = self._cuda.get_current_stream()
        try:
            address = _native.cuda_allocate(size, device, stream.ptr)
        except MemoryError:
            address = self._malloc_after_collecting(size, device, stream.ptr)
        self._streams[address] = stream
        return address

    def _malloc_after_collecting(self, size: int, device: int, stream: int) -> int:
        gc.collect()
        try:
            return _native.cuda_allocate(size, device, stream)
        except MemoryError as error:
            live, *_ = _native.stats(f"cuda:{device}")
            raise self._cuda.memory.OutOfMemoryError(size, live) from error

    def free(self, address: int, device: int) -> None:
        # First, because another thread may get this address as soon as it is free.
        stream = self._streams.pop(address, None)
        self._free(address, device)
        del stream
