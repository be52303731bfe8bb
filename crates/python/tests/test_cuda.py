"""The GPU hooks, on the simulated driver.

Neither framework's runtime starts on it. So the hooks are called as the frameworks call them: by
stand-ins, and in one test by PyTorch's own pluggable allocator.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint64, c_void_p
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


def stand_in_torch():
    return stand_in("torch", **{"cuda.is_initialized.return_value": False})


def install():
    # The stand-in has no CPU allocator to take over.
    with pytest.warns(tensalloc.InstallWarning):
        return tensalloc.install(numpy=False, cuda=True)


def use_on_two_streams(driver, allocate, free, record_stream):
    """A block that is reused before its second stream is done makes a race in the simulator."""
    main, side = driver.new_stream(), driver.new_stream()
    for _ in range(8):
        block = allocate(64 * MIB, 0, main)
        assert live_mib(GPU) == 64
        driver.fill(block, 64 * MIB, main)
        driver.call("cuStreamSynchronize", c_void_p(main))
        record_stream(block, side)
        driver.fill(block, 64 * MIB, side)
        free(block, 64 * MIB, 0, main)
    assert tensalloc.stats(GPU).resident >= 64 * MIB


def torchs_hooks(torch):
    make = torch._C._cuda_customAllocator
    allocate, free = make.call_args.args
    (record_stream,) = make.return_value.set_record_stream_fn.call_args.args
    return (
        CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(allocate),
        CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(free),
        CFUNCTYPE(None, c_void_p, c_void_p)(record_stream),
    )


@isolated
def test_the_simulator_sees_a_stream_that_was_not_recorded():
    def work():
        with simulator() as driver:
            torch = stand_in_torch()
            install()
            allocate, free, _ = torchs_hooks(torch)
            use_on_two_streams(driver, allocate, free, record_stream=Mock())

    with pytest.raises(AssertionError, match=r"(?i)race"):
        work()


@isolated
def test_torchs_hooks_order_streams_and_empty_the_cache():
    with simulator() as driver:
        torch = stand_in_torch()
        assert install().taken == install().taken == {"torch.cuda": "2.11.0"}
        allocator = torch._C._cuda_customAllocator.return_value
        torch._C._cuda_changeCurrentAllocator.assert_called_once_with(allocator)
        with tensalloc.record("gpu.trace", cuda=True):
            use_on_two_streams(driver, *torchs_hooks(torch))
        assert allocation_sizes("gpu.trace") == [64 * MIB] * 8
        CFUNCTYPE(None)(*allocator.set_reset_fn.call_args.args)()
        assert tensalloc.stats(GPU).resident == 0


@isolated
def test_torch_is_refused_once_it_has_used_a_gpu_or_if_it_has_no_cuda():
    with simulator():
        torch = stand_in("torch")
        assert "used a GPU already" in install().skipped["torch.cuda"]
        torch.version.cuda = None
        assert "without CUDA" in install().skipped["torch.cuda"]
        torch._C._cuda_changeCurrentAllocator.assert_not_called()


@isolated
def test_without_a_gpu_nothing_is_taken():
    with simulator(devices=0):
        stand_in_torch()
        cupy = stand_in("cupy")
        assert {"torch.cuda", "cupy"} <= set(install().skipped)
        cupy.cuda.set_allocator.assert_not_called()
        with pytest.raises(RuntimeError):
            tensalloc.Storage(1, GPU)


@isolated
def test_cupys_hooks_keep_their_stream_alive_and_raise_its_error():
    class OutOfMemoryError(MemoryError):
        pass

    class Stream:
        def __init__(self):
            self.ptr = driver.new_stream()

        def __del__(self):
            driver.call("cuStreamDestroy_v2", c_void_p(self.ptr))

    with simulator() as driver:
        cuda = stand_in("cupy").cuda
        cuda.runtime.is_hip = False
        cuda.memory.OutOfMemoryError = OutOfMemoryError
        cuda.PythonFunctionAllocator = lambda *hooks: SimpleNamespace(malloc=hooks)
        current = [Stream()]
        cuda.get_current_stream = lambda: current[0]
        assert list(tensalloc.install(numpy=False, cuda=True).taken) == ["cupy"]
        ((malloc, free),) = cuda.set_allocator.call_args.args

        tensalloc.set_limit(128 * MIB, GPU)
        for _ in range(4):
            block = malloc(96 * MIB, 0)
            driver.fill(block, 96 * MIB, current[0].ptr)
            current[0] = Stream()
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


@pytest.mark.torch
@isolated
def test_pytorchs_pluggable_allocator_calls_the_hooks():
    import torch

    def method(name, *signature):
        prefix = "_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
        return CFUNCTYPE(*signature)((prefix + name, ctypes.CDLL("libtorch_cuda.so")))

    with simulator() as driver:
        sys.modules["cupy"] = None
        assert tensalloc.install(cuda=True).taken["torch.cuda"] == torch.__version__
        assert torch.cuda.get_allocator_backend() == "pluggable"
        current = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
        this = c_void_p.in_dll(ctypes.CDLL("libc10_cuda.so"), current)
        malloc = method("6mallocEmaP11CUstream_st", c_void_p, c_void_p, c_size_t, c_int, c_void_p)
        stream = driver.new_stream()
        block = malloc(this, 8 * MIB, 0, stream)
        assert live_mib(GPU) == 8
        driver.fill(block, 8 * MIB, stream)
        method("10raw_deleteEPv", None, c_void_p, c_void_p)(this, block)
        assert live_mib(GPU) == 0
