"""Making storages of other objects' memory."""

import atexit
from typing import TYPE_CHECKING, Any, Protocol

from . import _holds, _native, _torch_holds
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


def shared_storage(nbytes: int) -> Storage:
    """Return a storage of `nbytes` zero bytes that `multiprocessing` sends without a copy.

    So does it send the storage's views, and NumPy arrays over it. Every process then sees the same
    memory, which is freed or reused when the last of them lets go.

    PyTorch tensors over it are sent without a copy too. Subclasses of `ndarray`, and `pickle`
    outside `multiprocessing`, copy as usual.

    A child that has sent one waits up to two seconds at its exit for the receiver, so get from a
    queue before you join its sender.
    """
    # Not at the top, since it imports much of `multiprocessing`.
    from ._sharing import storages

    return storages.make(nbytes)


def from_dlpack(tensor: _Producer, /) -> Storage:
    """Return a storage that shares the memory of a tensor or array, and keeps it alive.

    The memory stays valid, whatever is later done to the object that lent it. An operation that
    would free the memory is refused, or else moves the object to new memory, after which the object
    and the storage no longer see each other's writes:

    - A NumPy array refuses `resize` while it is borrowed, even with `refcheck=False`. It moves at
      `__setstate__`.
    - A PyTorch tensor on the CPU can never again grow in place, as after `Tensor.numpy`. It moves
      at `set_`, `.data =`, `swap_tensors` and `share_memory_()`, and when it is sent to another
      process.
    - A PyTorch tensor on a GPU refuses to grow in place or resize its storage while it is borrowed.
      It moves at `set_`, `.data =` and `swap_tensors`.

    A view is followed to the memory's real owner, such as a `np.memmap` to its `mmap`. That reads
    private fields of NumPy, PyTorch and ctypes, which must be verified first. An object made from a
    bare address, or by another library's `from_dlpack`, cannot be followed, and the storage is then
    only as valid as that object. A tensor in PyTorch's own shared memory is held by mapping its
    pages again, so the storage's `data_ptr()` differs from the tensor's.

    Dropping a storage's last reference never takes the GIL. If the dropping thread does not hold it
    already, as when PyTorch frees a tensor, the owner is released later: when the main thread next
    runs pending calls, or any thread makes or drops a storage or calls `trim()`. So call `trim()`
    between dropping a tensor and closing the `mmap` behind it. Owners are not released once Python
    has begun to exit. An owner that refers to its own storage is never freed, as the garbage
    collector cannot see that cycle.

    Raises:
        BufferError: if the memory cannot be shared, or cannot be kept from being freed.
    """
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"{type(tensor).__name__} has no __dlpack__; try from_buffer")
    try:
        return _borrow(tensor)
    except _torch_holds.MovedError:  # A queue's thread has just moved it to shared memory.
        return _borrow(tensor)


def _borrow(tensor: Any) -> Storage:
    # First of the tensor itself, so that its producer refuses what it would.
    capsule = _export(tensor)
    if _holds.is_instance(tensor, "torch", "Tensor"):
        if tensor.is_neg():
            raise BufferError("the tensor's memory holds its values negated: call resolve_neg()")
        # A reference to the tensor itself would keep `swap_tensors` from working.
        tensor = tensor.detach()
        capsule = _export(tensor)
    return _holds.secure(_native.from_capsule(capsule), tensor)


def _export(tensor: _Producer) -> object:
    on_gpu = tensor.__dlpack_device__()[0] == _DLPACK_CUDA
    stream = {"stream": _LEGACY_DEFAULT_STREAM} if on_gpu else {}
    try:
        return tensor.__dlpack__(**stream, max_version=_DLPACK_VERSION, copy=False)
    except TypeError:  # A producer from before DLPack 1.0.
        return tensor.__dlpack__(**stream)


def from_buffer(buffer: "Buffer", /) -> Storage:
    """Return a storage that shares the memory of a buffer, and keeps it alive and in place.

    Items that are not plain numbers, such as records, become a row of bytes.

    While it is borrowed, a `bytearray`, `mmap`, `array`, `BytesIO` or ctypes object refuses to be
    resized or closed. What `from_dlpack` says of owners, and of when they are released, holds here
    too.
    """
    view = memoryview(buffer)
    return _holds.secure(_native.from_buffer(view), view.obj)
