"""Cases that need real kernels, or a second process. They need CuPy too."""

import pytest
import torch
import torch.multiprocessing
from machine import MIB, block, filled, holds, is_tensalloc
from on_any import loaded_model

import tensalloc


def case_cudnn_searches_for_its_fastest_convolution():
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    layer, images = torch.nn.Conv2d(16, 32, 3), torch.randn(8, 16, 64, 64)
    expected = layer(images)
    torch.testing.assert_close(layer.cuda()(images.cuda()).cpu(), expected, atol=1e-4, rtol=1e-4)


def case_a_loaded_model_generates():
    prompt = torch.tensor([[1, 2]]).cuda()
    assert loaded_model().generate(prompt, min_length=6, max_length=6).shape == (1, 6)


def case_inductors_graphs_compute_what_eager_mode_does():
    def model(x):
        return (x.sin() + 1).cumsum(0)

    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(64, 64, device="cuda")
        torch.testing.assert_close(compiled(x), model(x))


def case_nccl_reduces_a_tensor():
    import torch.distributed as dist

    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    ones, gathered = filled(64, 1), block(64)
    dist.all_gather_into_tensor(gathered, ones)
    dist.all_reduce(gathered)
    assert holds(gathered, 1)
    dist.destroy_process_group()


def add_one(first, queue):
    """A worker that has never called `install`."""
    for tensor in (first, queue.get()):
        tensor += 1
    torch.cuda.synchronize()
    assert not is_tensalloc()


def case_another_process_writes_tensors_that_it_is_sent():
    context = torch.multiprocessing.get_context("spawn")
    neighbour, large, small, queue = filled(3, 9), filled(300, 1), filled(0.01, 5), context.Queue()
    worker = context.Process(target=add_one, args=(large[100:], queue))
    worker.start()
    queue.put(small)
    worker.join()
    assert worker.exitcode == 0
    assert [holds(large[:100], 1), holds(large[100:], 2), holds(small, 6)] == [True] * 3
    assert holds(neighbour, 9)


def case_cupy_computes_on_several_streams_and_runs_out():
    import cupy

    streams, sums = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    for count in range(1, 60):
        with streams[count % 3]:
            sums.append((cupy.full(count << 18, count) * 2).sum())
    cupy.cuda.Device().synchronize()
    assert [int(it) for it in sums] == [2 * count * (count << 18) for count in range(1, 60)]
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40, cupy.uint8)
    kept = cupy.ones(64 * MIB, cupy.uint8)
    assert holds(torch.from_dlpack(kept), 1)
    assert (tensalloc.stats("cuda:0").live >= kept.nbytes) == is_tensalloc()
