"""Cases that need the simulator's second GPU, or a process that can send to itself."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing.reductions
from machine import block, driver, filled, holds, is_tensalloc, lagging


def case_a_copy_between_gpus():
    assert holds(filled(8, 4).to("cuda:1"), 4)


def case_a_copy_between_gpus_that_are_no_peers():
    assert driver.cudasim_configure(b"peer_access=0") == 0
    # On a card, the runtime copies between cudaMalloc's blocks through the host. This one cannot.
    if is_tensalloc():
        assert holds(filled(8, 4).to("cuda:1"), 4)


def case_another_gpus_default_stream_is_recorded():
    torch.cuda.set_stream(torch.cuda.Stream())
    source, copy, theirs = filled(8, 4), block(8, "cuda:1"), torch.cuda.default_stream(1)
    with torch.cuda.device(1), lagging(theirs):
        copy.zero_()
        source.record_stream(theirs)
        address = source.data_ptr()
        del source
        assert block(8, "cuda:0").data_ptr() != address


def case_a_pinned_block_waits_for_another_gpus_default_stream():
    batch, theirs = torch.ones(1 << 20).pin_memory(), torch.cuda.default_stream(1)
    with torch.cuda.device(1), lagging(theirs):
        copy = batch.to("cuda:1", non_blocking=True)
        del batch
        torch.zeros(1 << 20).pin_memory()
    assert holds(copy, 1)


def case_a_sent_tensor_is_the_same_memory():
    # CUDA's own handles cannot be opened in the process that made them.
    if not is_tensalloc():
        return
    _before, tensor = block(3), filled(9, 4)
    message = ForkingPickler.dumps(tensor)
    torch.multiprocessing.reductions.shared_cache.clear()
    received = pickle.loads(message)
    assert received.data_ptr() != tensor.data_ptr()
    assert holds(received, 4)
    received.zero_()
    assert holds(tensor, 0)

    rebuild, arguments = torch.multiprocessing.reductions.reduce_tensor(tensor)
    handle = next(it for it in arguments if isinstance(it, bytes))
    wrong_secret = handle[:20] + bytes([handle[20] ^ 1]) + handle[21:]
    with pytest.raises(RuntimeError, match="cannot receive"):
        rebuild(*(wrong_secret if it is handle else it for it in arguments))
