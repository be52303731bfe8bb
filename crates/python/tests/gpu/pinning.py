"""Cases about pinned memory, for a card and for the simulator."""

import os

import pytest
import torch
from machine import IS_SIMULATED, MIB, block, filled, holds, is_tensalloc, lagging


def pinned(mib, byte):
    return torch.full((int(mib * MIB),), byte, dtype=torch.uint8, pin_memory=True)


def stats(*names):
    return [torch.cuda.host_memory_stats()[name] for name in names]


def case_pinned_memory_has_its_real_size():
    torch.cuda.init()
    batch, tiny = torch.ones(65 * MIB, dtype=torch.uint8).pin_memory(), pinned(1 / MIB, 1)
    assert [batch.is_pinned(), tiny.is_pinned(), batch.clone().is_pinned()] == [True, True, False]
    assert batch.data_ptr() % 4096 == 0
    held = stats("allocated_bytes.current", "active_bytes.current")
    assert held == ([68 * MIB, 65 * MIB + 1] if is_tensalloc() else [128 * MIB + 1] * 2)
    assert pinned(0, 0).numel() == 0


def case_pinned_statistics_and_empty_cache():
    # Until a GPU tensor has been made, emptying the host's cache does nothing.
    block(1)
    kept = pinned(8, 1)
    pinned(32, 2)
    assert stats("active_requests.allocated", "allocated_bytes.current") == [2, 40 * MIB]
    torch.accelerator.empty_host_cache()
    assert stats("allocated_bytes.current", "allocated_bytes.peak") == [8 * MIB, 40 * MIB]
    assert stats("num_host_alloc", "num_host_free", "allocations.current") == [2, 1, 1]
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    assert stats("allocated_bytes.peak", "active_requests.allocated") == [8 * MIB, 0]
    assert holds(kept, 1)


def case_a_pinned_buffer_that_grows_leaves_few_behind():
    torch.cuda.init()
    for mib in range(66, 128, 2):
        torch.empty(mib * MIB, dtype=torch.uint8, pin_memory=True)
    assert stats("allocated_bytes.peak")[0] <= 200 * MIB


def case_a_pinned_block_is_reused_only_after_its_copies():
    streams, batch = [torch.cuda.Stream(), torch.cuda.default_stream()], pinned(4, 1)
    address, copies = batch.data_ptr(), [block(4), block(3)]
    with lagging(streams[0]):
        with torch.cuda.stream(streams[0]):
            copies[0].copy_(batch, non_blocking=True)
        copies[1].copy_(batch[MIB:], non_blocking=True)
        del batch
        # No stream waits for another, and the host waits for neither.
        streams[1].synchronize()
        other = pinned(4, 2)
        assert other.data_ptr() != address
        assert not streams[0].query()
    torch.cuda.synchronize()
    assert [holds(it, 1) for it in copies] == [True] * 2
    assert pinned(4, 3).data_ptr() == address


def case_a_pinned_block_is_safe_from_empty_cache_and_under_another_name():
    copy, stream = block(4), torch.cuda.default_stream()
    with lagging(stream):
        copy.copy_(torch.from_numpy(pinned(4, 1).numpy()), non_blocking=True)
        pinned(4, 2)
    torch.accelerator.empty_host_cache()
    assert holds(copy, 1)


def case_a_download_does_not_land_in_a_reused_pinned_block():
    source, stream = filled(4, 1), torch.cuda.default_stream()
    with lagging(stream):
        source.to("cpu", non_blocking=True)
        other = pinned(4, 2)
    torch.cuda.synchronize()
    assert holds(other, 2)


def case_a_graph_keeps_the_pinned_memory_that_it_copies():
    graph, before, results = torch.cuda.CUDAGraph(), pinned(4, 1), [block(4), block(4)]
    with torch.cuda.graph(graph):
        results[0].copy_(before, non_blocking=True)
        results[1].copy_(pinned(4, 2), non_blocking=True)
    # PyTorch's own allocator keeps only what was allocated in the capture.
    if is_tensalloc():
        del before
    torch.accelerator.empty_host_cache()
    others = [pinned(4, 3), pinned(4, 3)]
    graph.replay()
    assert [holds(results[0], 1), holds(results[1], 2), holds(others[0], 3)] == [True] * 3


def case_host_pools_and_snapshots_of_pinned_memory():
    torch.cuda.init()
    pool, early = torch.cuda.HostMemPool(), pinned(2, 1)
    with torch.cuda.use_mem_pool(pool):
        private = pinned(4, 2)
    torch.cuda.memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    late = pinned(8, 3)
    snapshot = torch.cuda.memory._snapshot()
    pools = {it["address"]: tuple(it["segment_pool_id"]) for it in snapshot["host_segments"]}
    assert [pools[it.data_ptr()] for it in (early, private, late)] == [(0, 0), pool.id, (0, 0)]
    assert [it["size"] for it in snapshot["host_traces"] if it["action"] == "alloc"] == [8 * MIB]


def case_a_small_pinned_tensor_keeps_no_large_one_pinned():
    block(1)
    pinned(256, 1)
    small = pinned(1 / 1024, 2)
    torch.accelerator.empty_host_cache()
    assert stats("allocated_bytes.current")[0] <= 2 * MIB
    assert holds(small, 2)


def case_emptying_the_hosts_cache_does_not_wait_for_a_copy():
    copy, stream = block(4), torch.cuda.Stream()
    with lagging(stream):
        with torch.cuda.stream(stream):
            copy.copy_(pinned(4, 1), non_blocking=True)
        torch.accelerator.empty_host_cache()
        assert not stream.query()
    torch.cuda.synchronize()


def case_a_fork_does_not_copy_pinned_memory():
    tensor = pinned(1, 1)
    if not is_tensalloc() and IS_SIMULATED:
        return  # The simulator's own pinned memory is private.
    if (child := os.fork()) == 0:
        tensor.numpy()[:] = 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert holds(tensor.cuda(), 2)


def case_too_much_pinned_memory_is_an_error():
    with pytest.raises(torch.AcceleratorError, match="out of memory"):
        torch.empty(1 << 50, dtype=torch.uint8, pin_memory=True)
    assert holds(pinned(1, 1), 1)


def case_a_loader_pins_batches_beside_forked_workers():
    inherited, data = pinned(1, 7), torch.arange(64.0).reshape(16, 4)
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, pin_memory=True)
    batches = [batch.cuda(non_blocking=True) for batch in loader if batch.is_pinned()]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(batches, data.split(4), strict=True))
    if (child := os.fork()) == 0:
        del inherited
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
