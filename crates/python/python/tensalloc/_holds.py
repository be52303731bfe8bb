"""Keeping borrowed memory in place.

A buffer or a DLPack capsule keeps an object alive, which is not enough: an array, a tensor or a
ctypes object can free its memory and live on, and a view can let go of what it is a view of. So a
borrow walks from its lender to the memory's owner, and takes a hold on each object on the way.
"""

import sys
import weakref
from typing import Any

from . import _native, _torch_holds
from ._native import Storage

_KNOWN_NUMPY = ("1.", "2.")


def secure(storage: Storage, lender: object) -> Storage:
    """Return `storage` in a form whose memory `lender`, and those behind it, cannot take away."""
    if storage.nbytes == 0:
        return storage
    holds: list[object] = []
    seen: dict[int, object] = {}
    owners = [lender]
    while owners:
        owner: Any = owners.pop()
        if owner is None or id(owner) in seen or isinstance(owner, Storage):
            continue
        seen[id(owner)] = owner
        if is_instance(owner, "torch", "Tensor"):
            owners.append(owner.untyped_storage())
        elif is_instance(owner, "torch", "UntypedStorage"):
            storage, source = _torch_holds.secure(storage, owner)
            owners.append(source)
        elif isinstance(owner, memoryview):
            holds.append(_export(owner))
            owners.append(owner.obj)
        elif is_instance(owner, "numpy", "ndarray"):
            holds += _hold_array(owner)
            owners.append(sys.modules["numpy"].ndarray.base.__get__(owner))
        elif _is_ctypes(owner):
            holds.append(_native.hold_ctypes(owner, sys.modules["ctypes"].addressof(owner)))
            owners += [owner._b_base_, *_kept_by(owner)]
        elif is_instance(owner, "cupy", "ndarray"):
            holds.append(owner.data)
        else:
            # An array over an mmap or a bytearray refers to it, but does not keep it from closing.
            holds += [owner, _export(owner)]
            # NumPy's records and strided views, and Cython's, name their source as arrays do.
            owners.append(getattr(owner, "base", None))
    return _native.holding(storage, holds) if holds else storage


def is_instance(candidate: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a module that the program does not use."""
    return issubclass(type(candidate), getattr(sys.modules.get(module), name, ()))


def _export(owner: Any) -> memoryview | None:
    try:
        return memoryview(owner)
    except (TypeError, BufferError):
        return None
    except ValueError as error:
        raise BufferError(f"the memory has been released: {error}") from None


def _hold_array(array: Any) -> list[object]:
    version = sys.modules["numpy"].__version__
    if not version.startswith(_KNOWN_NUMPY):
        raise BufferError(f"the memory of NumPy {version}'s arrays cannot be held")
    # An array that has a weak reference refuses to be resized, even with `refcheck=False`.
    return [weakref.ref(array), array, _native.hold_array(array)]


def _is_ctypes(candidate: object) -> bool:
    ctypes = sys.modules.get("ctypes")
    # The class that all of its types derive from has no name in the module.
    return ctypes is not None and issubclass(type(candidate), ctypes.Array.__base__)


def _kept_by(data: Any) -> list[object]:
    """The buffer that a ctypes object was made over, or the objects that it points to."""
    kept = data._objects.values() if isinstance(data._objects, dict) else [data._objects]
    return [each for each in kept if isinstance(each, memoryview) or _is_ctypes(each)]
