"""`install`, and its report."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from . import _cuda, _host, _native, _torch_cuda
from ._sharing import switch
from ._warning import InstallWarning

_ON_GPU = {"torch.cuda", "cupy"}
_ever_taken: set[str] = set()


@dataclass(frozen=True, slots=True, kw_only=True)
class Installation:
    """What `install` did, for each of "torch", "numpy", "torch.cuda" and "cupy" that it tried."""

    taken: Mapping[str, str]
    """Those that now allocate from tensalloc, each with its version."""
    skipped: Mapping[str, str]
    """Those that were left as they were, each with the reason."""
    preloaded: bool
    """Whether tensalloc is also the process's malloc, as under `tensalloc run`."""
    sharing: bool = False
    """Whether the tensors that PyTorch sends between processes go in recycled shared memory."""

    def __str__(self) -> str:
        lines = [f"{name}: taken over, version {version}" for name, version in self.taken.items()]
        lines += [f"{name}: left alone, as {reason}" for name, reason in self.skipped.items()]
        if self.sharing:
            lines.append("torch.multiprocessing: sends tensors in recycled shared memory")
        if self.preloaded:
            lines.append("malloc: preloaded, and the same heap")
        return "\n".join(lines)


def install(
    *, torch: bool = True, numpy: bool = True, cuda: bool = False, share_streams: bool = False
) -> Installation:
    """Make PyTorch's CPU tensors and NumPy's arrays come from tensalloc, on every thread.

    Call it at any time, before or after importing them. What exists already stays valid. It cannot
    be undone, and calling it again does no harm.

    It imports NumPy, but loads only one small library of PyTorch's. `torch.profiler` shows memory
    as before. File-mapped tensors, those from `share_memory_()`, and what BLAS allocates for itself
    are not taken over.

    Batches from a DataLoader's workers, and other tensors that PyTorch sends between processes,
    then go in shared memory that is reused. `TENSALLOC_SHARING=off` leaves those to PyTorch.

    With `cuda`, it also takes PyTorch's and CuPy's GPU memory. That must come before PyTorch first
    uses a GPU, and needs a C++ compiler the first time. `share_streams` lets freed memory pass
    between PyTorch's streams, which is safe only if no other library captures a CUDA graph on one
    thread while PyTorch allocates on another.

    With `share_streams`, tensalloc polls the GPU to learn when its queued work is done, and never
    waits. So memory still stays with its stream while the GPU lags, before CUDA 12.5, and in a
    process that uses several peer GPUs. Like `torch.cuda.synchronize()`, the poll breaks a graph
    capture that is under way, and the driver cannot be asked whether there is one. tensalloc does
    not poll during PyTorch's own captures, or any in which a tensor is allocated.

    A framework that is not installed is skipped. One that does not have the binary interface that
    tensalloc expects, or has another custom allocator, is skipped with an `InstallWarning`.
    """
    installers: dict[str, tuple[bool, Callable[[], str]]] = {
        "torch": (torch, _host.install_torch),
        "numpy": (numpy, _host.install_numpy),
        "torch.cuda": (torch and cuda, partial(_torch_cuda.install, share_streams=share_streams)),
        "cupy": (cuda, _cuda.install_cupy),
    }
    taken, skipped, refused = {}, {}, []
    for name, (wanted, installer) in installers.items():
        if not wanted:
            continue
        if not _is_installed(name.partition(".")[0]):
            skipped[name] = "it is not installed"
            continue
        try:
            taken[name] = installer()
        # Importing a broken framework can raise anything, and must not stop a program that does
        # not use it.
        except Exception as error:
            skipped[name] = str(error)
            refused.append(name)
    _ever_taken.update(taken)
    sharing = False
    if "torch" in taken:
        try:
            sharing = switch.turn_on()
        except Exception as error:
            skipped[switch.NAME] = str(error)
            refused.append(switch.NAME)
    # Last, since a filter may turn a warning into an exception.
    for name in refused:
        message = f"tensalloc left {name} alone, as {skipped[name]}"
        warnings.warn(message, InstallWarning, stacklevel=2)
    preloaded = _native.is_preloaded()
    return Installation(taken=taken, skipped=skipped, preloaded=preloaded, sharing=sharing)


def serves_only_storages(*, cuda: bool) -> bool:
    """Whether nothing else allocates from the GPUs' pools, or from the heap."""
    if cuda:
        return not _ever_taken & _ON_GPU
    return not _ever_taken - _ON_GPU and not _native.is_preloaded()


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    spec = importlib.util.find_spec(package)
    # A bare directory of that name has no origin.
    return spec is not None and spec.origin is not None
