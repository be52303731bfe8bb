"""CuPy's hooks, called by a stand-in, and GPU storages, on the simulated driver."""

import ctypes
import ctypes.util
import os
import sys
from contextlib import contextmanager
from ctypes import c_size_t, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import tensalloc
from support import MIB, allocation_sizes, isolated, live_mib

GPU = "cuda:0"
NON_BLOCKING = 1


class Driver:
    def __init__(self, library):
        self.library = library
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name, *args):
        assert getattr(self.library, name)(*args) == 0, name

    def new_stream(self):
        stream = c_void_p()
        self.call("cuStreamCreate", ctypes.byref(stream), NON_BLOCKING)
        return stream.value

    def fill(self, address, size, stream):
        self.call("cuMemsetD8Async", c_uint64(address), 1, c_size_t(size), c_void_p(stream))


@contextmanager
def simulator(devices=1):
    """Load the simulator as the driver, and fail if it sees a race or any other misuse."""
    link = Path("libcuda.so").absolute()
    link.symlink_to(os.environ["CUDA_SIM_LIBRARY"])
    library = ctypes.CDLL(str(link))
    config = f"devices={devices} capacity={256 * MIB} schedule=manual"
    assert library.cudasim_reset(config.encode()) == 0
    yield Driver(library) if devices else None
    violations = ctypes.create_string_buffer(1 << 16)
    assert library.cudasim_take_violations(violations, c_size_t(1 << 16)) == 0, violations.value


def stand_in(name, **attributes):
    sys.modules.setdefault("torch", None)
    sys.modules.setdefault("cupy", None)
    sys.modules[name] = module = Mock(__version__="2.11.0", **attributes)
    return module


@isolated
def test_without_a_driver_nothing_is_taken():
    if ctypes.util.find_library("cuda"):
        return
    cupy = stand_in("cupy")
    with pytest.warns(tensalloc.InstallWarning, match="no CUDA driver"):
        assert not tensalloc.install(numpy=False, cuda=True).taken
    cupy.cuda.set_allocator.assert_not_called()


@isolated
def test_without_a_gpu_a_storage_is_refused():
    with simulator(devices=0), pytest.raises(RuntimeError, match="no GPU"):
        tensalloc.Storage(1, GPU)


def cupys_hooks(current_stream):
    cuda = stand_in("cupy").cuda
    cuda.runtime.is_hip = False
    cuda.memory.OutOfMemoryError = OutOfMemoryError
    cuda.PythonFunctionAllocator = lambda *hooks: SimpleNamespace(malloc=hooks)
    cuda.get_current_stream = lambda: SimpleNamespace(ptr=current_stream())
    assert list(tensalloc.install(numpy=False, cuda=True).taken) == ["cupy"]
    return cuda.set_allocator.call_args.args[0]


class OutOfMemoryError(MemoryError):
    pass


@isolated
def test_cupys_blocks_stay_with_their_stream_while_another_may_use_them():
    with simulator() as driver:
        home, reader, third = (driver.new_stream() for _ in range(3))
        malloc, free = cupys_hooks(Mock(side_effect=[home, third]))
        with tensalloc.record("gpu.trace", cuda=True):
            block = malloc(64 * MIB, 0)
            driver.fill(block, 64 * MIB, reader)
            free(block, 0)
            driver.fill(malloc(64 * MIB, 0), 64 * MIB, third)
        assert allocation_sizes("gpu.trace") == [64 * MIB] * 2
        assert tensalloc.trim(GPU) >= 64 * MIB


@isolated
def test_cupys_blocks_outlive_their_streams_and_a_shortage_raises_its_error():
    with simulator() as driver:
        streams = [driver.new_stream() for _ in range(5)]
        malloc, free = cupys_hooks(lambda: streams[-1])
        tensalloc.set_limit(128 * MIB, GPU)
        for _ in range(4):
            block = malloc(96 * MIB, 0)
            driver.fill(block, 96 * MIB, streams[-1])
            driver.call("cuStreamDestroy_v2", c_void_p(streams.pop()))
            with pytest.raises(OutOfMemoryError):
                malloc(96 * MIB, 0)
            free(block, 0)
        assert tensalloc.trim(GPU) >= 96 * MIB


@isolated
def test_a_gpu_storage_is_ready_on_its_consumers_stream():
    with simulator() as driver:
        storage, stream = tensalloc.Storage(8 * MIB, GPU), driver.new_stream()
        assert (storage.device, storage.__dlpack_device__(), live_mib(GPU)) == (GPU, (2, 0), 8)
        storage.__dlpack__(stream=stream)
        driver.fill(storage.data_ptr(), 8 * MIB, stream)
        driver.call("cuStreamSynchronize", c_void_p(stream))
        with pytest.raises(BufferError, match="GPU"):
            memoryview(storage)
        imported = tensalloc.from_dlpack(storage)
        assert (imported.device, imported.data_ptr()) == (GPU, storage.data_ptr())
        del storage, imported
        assert live_mib(GPU) == 0
