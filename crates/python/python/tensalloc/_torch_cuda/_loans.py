"""A DataLoader's batches, pinned in the shared blocks that they came in.

The loader's pinning thread replaces each tensor of a batch by a pinned copy, drops the batch, and
queues the result. Here the replacement is a loan of the tensor's own block. By the time that the
result is queued, the loan must be the block's only holder in any process, or it is copied after
all. So it is as private as PyTorch's copy, and `is_shared()` is false. The worker gets the block
back when the tensor is gone and its copies to the GPU are complete.

Unpinning waits for the device, and other threads' launches can wait behind it. If it came between
two launches whose kernels wait for each other, as NCCL's do, it would never end. So no thread
unpins in the background: the one that takes the batches does, at that point in its own work.

A block is unpinned once its worker has ended, a newer pinned range overlaps it, or it has been
unused for the decay time. Until overlapping ranges are unpinned, `host_memory_stats` counts their
pages twice.

A batch is also copied while PyTorch's own allocator serves pinned tensors, since tensalloc would
not see the copies from the block; when 1,024 blocks are pinned already; and for ten seconds after
the driver has refused to pin one.
"""

import ctypes
import functools
import queue
import threading
from typing import Any

# Smaller blocks share their pages with others, and cost little to copy.
_LEAST_BYTES = 256 << 10


class _Batch(threading.local):
    # The storages that were lent to it so far. Only a pinning thread has a list.
    lent: list[Any] | None = None


class _Lender:
    def __init__(self, torch: Any, library: ctypes.CDLL) -> None:
        def entry(name: str, pointers: int) -> Any:
            return ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * pointers)((name, library))

        self._torch, self._batch = torch, _Batch()
        self._lend = entry("tensalloc_lend", 2)
        self._make_private = entry("tensalloc_make_private", 1)
        self.decay = entry("tensalloc_decay_loans", 0)

    def serve_this_thread(self) -> None:
        self._batch.lent = []

    def lend(self, data: Any) -> Any | None:
        """Return a pinned tensor in the memory of `data`, if there can be one."""
        if self._batch.lent is None or not self._is_whole_tensor(data):
            return None
        # An empty one has the allocator and the flags that PyTorch would give its copy.
        pinned = data.new_empty(0).pin_memory()
        shared, storage = data.untyped_storage(), pinned.untyped_storage()
        if not self._lend(shared._cdata, storage._cdata):
            return None
        self._batch.lent.append(storage)
        # Taking `data` leaves behind the version counter, which `set_` has raised.
        return pinned.set_(storage, 0, data.shape, data.stride()).data

    def finish_batch(self) -> None:
        """Copy each loan whose memory something else still has."""
        if not (lent := self._batch.lent):
            return
        self._batch.lent = []
        if not all(self._make_private(storage._cdata) for storage in lent):
            raise MemoryError("tensalloc cannot allocate pinned memory for a copy of the batch")

    def _is_whole_tensor(self, data: Any) -> bool:
        """Whether it is a large, plain tensor that has each byte of its storage once."""
        if type(data) is not self._torch.Tensor or data.layout != self._torch.strided:
            return False
        if not data.is_cpu or data.is_nested or data.is_quantized or data.requires_grad:
            return False
        if data.nbytes < _LEAST_BYTES or data.is_conj() or data.is_neg():
            return False
        by_stride = sorted(range(data.dim()), key=data.stride, reverse=True)
        is_dense: bool = data.permute(by_stride).is_contiguous()
        return is_dense and data.nbytes == data.untyped_storage().nbytes()


def _results_class(torch: Any, lender: _Lender) -> type[queue.Queue[Any]]:
    class Results(queue.Queue[Any]):
        """A pinning thread's queue of results, which takes only batches that are private."""

        def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
            try:
                lender.finish_batch()
            except MemoryError:
                item = item[0], torch._utils.ExceptionWrapper(where="in pin memory thread")
            super().put(item, block, timeout)

        def get(self, block: bool = True, timeout: float | None = None) -> Any:
            lender.decay()
            return super().get(block, timeout)

    return Results


def wrap_pinning(torch: Any, library: ctypes.CDLL) -> None:
    """Make the loaders that start from now on lend. `library` has installed its host allocator."""
    module, lender = torch.utils.data._utils.pin_memory, _Lender(torch, library)
    loop, pin = module._pin_memory_loop, module.pin_memory
    results_class = _results_class(torch, lender)

    @functools.wraps(loop)
    def wrapped_loop(batches: Any, results: Any, *args: Any, **kwargs: Any) -> None:
        # The loader has this very queue. Other libraries' loaders run the loop too.
        if type(results) is queue.Queue:
            results.__class__ = results_class
            lender.serve_this_thread()
        loop(batches, results, *args, **kwargs)

    # PyTorch's function calls this one for each item of a container. It may pass no device.
    @functools.wraps(pin)
    def wrapped_pin(data: Any, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        loan = lender.lend(data) if str(device or "cuda").startswith("cuda") else None
        return pin(data, *args, **kwargs) if loan is None else loan

    module._pin_memory_loop, module.pin_memory = wrapped_loop, wrapped_pin
