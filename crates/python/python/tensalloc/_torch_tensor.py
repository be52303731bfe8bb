"""Keeping a borrowed PyTorch tensor's memory alive.

PyTorch's DLPack capsule holds the tensor. But a tensor can be given another storage (`set_`,
`.data =`), and a storage other memory (`resize_`, `share_memory_`), and either frees the old.
"""

import weakref
from contextlib import suppress
from typing import Any


def lasting_alias(torch: Any, tensor: Any) -> Any:
    """Return a private tensor of the same elements, whose memory `tensor` cannot take away."""
    if tensor.is_neg():
        raise BufferError("the tensor's memory holds its values negated: call resolve_neg() first")
    if not tensor.is_cpu:
        return tensor.detach()
    storage = tensor.untyped_storage()
    # Only `numpy` can forbid resizing from Python, and it raises where there is no NumPy.
    with suppress(RuntimeError):
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    # PyTorch knows shared and pinned memory by its deleter, which must therefore stay.
    is_plain = storage.nbytes() > 0 and not storage.is_shared() and not tensor.is_pinned()
    if is_plain and hasattr(storage, "_swap_data_ptr_"):
        storage = _owner(torch, storage)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _owner(torch: Any, storage: Any) -> Any:
    """Hand the memory of `storage` to a private one, to which it keeps only a reference."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    # Or each loan would add a link to a chain of owners.
    owner = getattr(storage, "_tensalloc_owner", lambda: None)()
    if owner is not None and (owner.data_ptr(), owner.nbytes()) == (address, nbytes):
        return owner
    owner = torch._C._construct_storage_from_data_pointer(address, storage.device, nbytes)
    # A slice's memory is a reference to its parent. So the second swap alone changes `storage`, and
    # leaves its address as it was for any thread that is using it.
    owner._swap_data_ptr_(owner[:nbytes])
    owner._swap_data_ptr_(storage)
    storage._tensalloc_owner = weakref.ref(owner)
    return owner
