"""Making storages of other objects' memory."""

import atexit
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from . import _native
from ._native import Storage

if TYPE_CHECKING:
    from typing_extensions import Buffer

_DLPACK_VERSION = (1, 0)
_DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1

atexit.register(_native.close)


class _Producer(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def from_dlpack(tensor: _Producer, /) -> Storage:
    """Return a storage that shares the memory of a tensor or array, and keeps it alive.

    As after `Tensor.numpy`, a PyTorch tensor on the CPU can no longer grow in place.
    """
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"{type(tensor).__name__} has no __dlpack__; try from_buffer")
    on_gpu = tensor.__dlpack_device__()[0] == _DLPACK_CUDA
    stream = {"stream": _LEGACY_DEFAULT_STREAM} if on_gpu else {}
    try:
        capsule = tensor.__dlpack__(**stream, max_version=_DLPACK_VERSION, copy=False)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = tensor.__dlpack__(**stream)
    torch = sys.modules.get("torch")
    if isinstance(tensor, getattr(torch, "Tensor", ())):
        _secure_torch_tensor(torch, tensor)
    return _native.from_capsule(capsule)


def _secure_torch_tensor(torch: Any, tensor: Any) -> None:
    """Make the checks of `Tensor.numpy` that PyTorch's DLPack export leaves out."""
    if tensor.is_neg():
        raise BufferError("the tensor's memory holds its values negated: call resolve_neg() first")
    if tensor.is_cpu:
        # The capsule holds the tensor and not its memory, which `resize_` would free. Only `numpy`
        # can forbid that from Python, and it raises where there is no NumPy.
        alias = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        with suppress(RuntimeError):
            alias.numpy()


def from_buffer(buffer: "Buffer", /) -> Storage:
    """Return a storage that shares the memory of a buffer, and keeps it alive and in place.

    Items that are not plain numbers, such as records, become a row of bytes.
    """
    return _native.from_buffer(memoryview(buffer))
