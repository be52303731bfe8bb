"""Nothing that Python can do to a PyTorch tensor frees the memory under a storage."""

import copy
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import tensalloc
from support import MIB, eventually, isolated, live_mib
from test_holds import OTHER_STATE, is_all_ones
from test_torch import megabytes

pytestmark = pytest.mark.torch

STRATEGIES = ("file_descriptor", "file_system")
BORROWS = (
    tensalloc.from_dlpack,
    lambda tensor: tensalloc.from_dlpack(tensor[1:]),
    lambda tensor: tensalloc.from_dlpack(tensor.numpy()[1:]),
    lambda tensor: tensalloc.from_buffer(tensor.numpy()),
)


def send(tensor, strategy):
    import torch.multiprocessing

    torch.multiprocessing.set_sharing_strategy(strategy)
    return pickle.loads(ForkingPickler.dumps(tensor))


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("/dev/shm/torch_")


@isolated
def test_a_borrowed_tensor_cannot_be_resized():
    import torch

    for borrow in BORROWS:
        tensor = megabytes(4)
        storage = borrow(tensor)
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.resize_(16 * MIB)
        assert is_all_ones(storage)

    negated = torch.tensor([1 + 2j]).conj().imag
    with pytest.raises(BufferError, match="resolve_neg"):
        tensalloc.from_dlpack(negated)
    assert np.asarray(tensalloc.from_dlpack(negated.resolve_neg())).tolist() == [-2]


@isolated
def test_a_borrowed_tensor_that_takes_other_memory_leaves_the_old_to_its_storage():
    import torch

    def small():
        return torch.zeros(1, dtype=torch.uint8)

    tensalloc.install(numpy=False)
    moves = [
        lambda tensor: tensor.share_memory_(),
        lambda tensor: [send(tensor, strategy) for strategy in STRATEGIES * 2],
        lambda tensor: tensor.set_(small()),
        lambda tensor: setattr(tensor, "data", small()),
        lambda tensor: tensor.__setstate__((small().untyped_storage(), 0, (1,), (1,))),
    ]
    if torch.__version__ >= "2.3":
        moves.append(lambda tensor: torch.utils.swap_tensors(tensor, small()))
    for borrow in BORROWS:
        for move in moves:
            tensor = megabytes(4)
            storage = borrow(tensor)
            tensor[-1] = 7
            move(tensor)
            del tensor
            assert live_mib() == 4
            assert np.asarray(storage)[-2:].tolist() == [1, 7]
            del storage
            assert eventually(lambda: live_mib() == 0)


@isolated
def test_a_borrowed_tensor_may_be_copied_on_write():
    import torch

    if torch.__version__ < "2.3":
        return
    tensalloc.install(numpy=False)
    tensor = megabytes(4)
    clone = torch._lazy_clone(tensor)
    storage = tensalloc.from_dlpack(tensor)
    clone = torch._lazy_clone(tensor)
    tensor.zero_()
    del clone
    assert live_mib() == 8
    assert is_all_ones(storage)
    del storage, tensor
    assert eventually(lambda: live_mib() == 0)


@isolated
def test_a_shared_tensor_stays_shared_and_may_be_sent_by_another_strategy():
    import torch.multiprocessing

    for borrow in BORROWS:
        for first, second in (STRATEGIES, STRATEGIES[::-1]):
            torch.multiprocessing.set_sharing_strategy(first)
            tensor = megabytes(4).share_memory_()
            storage = borrow(tensor)
            assert tensor.is_shared()
            send(tensor, first)[-1] = 7
            np.asarray(storage)[-2] = 5
            assert send(tensor, second)[-2:].tolist() == [5, 7]
            del tensor
            assert np.asarray(storage)[-3:].tolist() == [1, 5, 7]
            del storage
            assert eventually(lambda: shared_mappings() == 0)


@isolated
def test_a_tensor_of_a_mapped_file_may_be_sent():
    import torch

    for shared in (False, True):
        Path("file").write_bytes(b"\1" * MIB)
        tensor = torch.from_file("file", shared=shared, size=MIB, dtype=torch.uint8)
        storage = tensalloc.from_dlpack(tensor)
        tensor[0] = 7
        send(tensor, "file_system")
        assert np.asarray(storage)[:2].tolist() == [7, 1]
        del storage
        assert eventually(lambda: "/file\n" not in Path("/proc/self/maps").read_text())


@isolated
def test_slices_of_one_storage_keep_it_until_the_last_goes():
    import torch

    tensalloc.install(numpy=False)
    whole = megabytes(4).untyped_storage()
    parts = [torch.empty(0, dtype=torch.uint8).set_(whole[at : at + 8]) for at in (0, 0, 8)]
    storages = [tensalloc.from_dlpack(part) for part in parts]
    del whole
    while parts:
        parts.pop().share_memory_()
        assert live_mib() == 4
        assert is_all_ones(storages.pop())
    assert eventually(lambda: live_mib() == 0)


@isolated
def test_memory_that_a_tensor_has_itself_borrowed_stays_in_place():
    import torch

    array, growing, whole = np.ones(MIB, np.uint8), bytearray(b"\1" * MIB), megabytes(1)
    lenders = [
        (torch.from_numpy(array[1:]), lambda: array.resize(2 * MIB, refcheck=False)),
        (torch.frombuffer(growing, dtype=torch.uint8), growing.clear),
        (whole.new().set_(whole.untyped_storage()[8:]), lambda: whole.untyped_storage().resize_(0)),
    ]
    storages = [borrow(tensor) for tensor, _ in lenders for borrow in BORROWS]
    for _, free in lenders:
        with pytest.raises((ValueError, BufferError, RuntimeError), match=r"re-?siz"):
            free()
    array.__setstate__(OTHER_STATE)
    whole.share_memory_()
    assert all(map(is_all_ones, storages))
    storages.clear()
    growing.clear()


@isolated
def test_a_tensor_may_be_borrowed_while_a_queue_is_sending_it():
    queue = multiprocessing.Queue()
    for _ in range(50):
        tensor = megabytes(1)
        queue.put(tensor)
        storages = []
        while not tensor.is_shared():
            storages.append(tensalloc.from_dlpack(tensor))
        storages.append(tensalloc.from_dlpack(tensor))
        assert queue.get().all()
        del tensor
        assert all(map(is_all_ones, storages[:1] + storages[-3:]))


@isolated
def test_an_array_over_memory_that_its_tensor_has_freed_is_refused():
    tensor = megabytes(1)
    array = tensor.numpy()
    tensor.share_memory_()
    with pytest.raises(BufferError, match="has freed it"):
        tensalloc.from_buffer(array)


@isolated
def test_a_tensor_may_be_borrowed_again_and_again_and_is_none_the_worse():
    import torch

    tensalloc.install()
    tensor = torch.arange(MIB, dtype=torch.float32).view(1024, 1024)
    address, part = tensor.data_ptr(), tensor.T[3:, ::2]
    assert np.array_equal(np.asarray(tensalloc.from_dlpack(part)), part.numpy())
    assert tensalloc.from_dlpack(tensor).data_ptr() == tensor.data_ptr() == address
    assert copy.deepcopy(tensor).equal(pickle.loads(pickle.dumps(tensor)))
    del tensor, part
    assert eventually(lambda: live_mib() == 0)
    assert tensalloc.from_dlpack(torch.ones(0, 3)).shape == (0, 3)
    with pytest.raises((BufferError, RuntimeError), match="detach"):
        tensalloc.from_dlpack(torch.ones(4, requires_grad=True))


@isolated
def test_the_hold_for_a_gpu_forbids_resizing_until_the_last_one_goes():
    # Without a GPU, on the host: a storage has the same fields on every device.
    memory = megabytes(1).untyped_storage()
    holds = [tensalloc._native.hold_torch_gpu(memory, memory.data_ptr(), MIB) for _ in range(2)]
    while holds:
        with pytest.raises(RuntimeError, match="not resizable"):
            memory.resize_(0)
        holds.pop()
    assert memory.resize_(0).nbytes() == 0
