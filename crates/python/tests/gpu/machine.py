"""What the cases need of the GPU, and of the simulator if that is what it is."""

import ctypes
from contextlib import contextmanager

import torch

MIB = 1 << 20

driver = ctypes.CDLL("libcuda.so.1")
IS_SIMULATED = hasattr(driver, "cudasim_stat")

# Whether run.py has installed tensalloc with `share_streams`.
shares_streams = False


def block(mib, device="cuda"):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def filled(mib, byte):
    """Made by a copy, which the simulator carries out."""
    return torch.full((int(mib * MIB),), byte, dtype=torch.uint8).cuda()


def holds(tensor, byte):
    return bool((tensor.cpu() == byte).all())


def is_tensalloc():
    return torch.cuda.get_allocator_backend() == "tensalloc"


@contextmanager
def lagging(stream):
    """Work that is queued on `stream` in a `with` block starts well after the host goes on."""
    handle = ctypes.c_void_p(stream.cuda_stream)
    if IS_SIMULATED:
        driver.cudasim_hold(handle, 1)
    else:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
    yield
    if IS_SIMULATED:
        driver.cudasim_hold(handle, 0)


def violations():
    text = ctypes.create_string_buffer(MIB)
    if IS_SIMULATED:
        driver.cudasim_take_violations(text, ctypes.c_size_t(MIB))
    return text.value.decode()
