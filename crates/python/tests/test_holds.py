"""Nothing that Python can do to a lender frees the memory under a storage.

Freed memory often reads as it did. So a test fills the heap with zeros before it looks, or counts
the heap's live bytes.
"""

import ctypes
import gc
import io
import mmap
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tensalloc
from support import MIB, isolated, live_mib

IMPORTS = (tensalloc.from_dlpack, tensalloc.from_buffer)
VIEWS = (
    lambda array: array,
    lambda array: array[1:][::2],
    lambda array: np.frombuffer(memoryview(array)[1:], np.uint8),
    lambda array: sliding_window_view(array, 2, writeable=True),
    lambda array: np.ctypeslib.as_array((ctypes.c_uint8 * MIB).from_buffer(array)),
)
OTHER_STATE = np.zeros(2).__reduce__()[2]


def is_all_ones(storage):
    zeros = [np.full(size * MIB, 0, np.uint8) for size in (1, 4, 4)]
    return np.asarray(storage).all() and not any(map(np.any, zeros))


@pytest.mark.parametrize("take", IMPORTS)
@pytest.mark.parametrize("view", VIEWS)
def test_an_array_cannot_be_resized_until_its_last_storage_goes(take, view):
    array = np.ones(MIB, np.uint8)
    storages = [take(view(array)), take(array)]
    while storages:
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(64 * MIB, refcheck=False)
        assert is_all_ones(storages.pop())
    array.resize(4 * MIB, refcheck=False)
    assert (array.flags.owndata, array.sum()) == (True, MIB)


@isolated
def test_an_array_that_takes_other_memory_leaves_the_old_to_its_storage():
    tensalloc.install(torch=False)
    for take in IMPORTS:
        for view in VIEWS:
            array = np.ones(MIB, np.uint8)
            take(array)
            array.resize(4 * MIB, refcheck=False)
            array.fill(1)
            lender = view(array)
            storage = take(lender)
            array.__setstate__(OTHER_STATE)
            lender.__setstate__(OTHER_STATE)
            del array, lender
            assert live_mib() == 4
            assert is_all_ones(storage)
            del storage
            gc.collect()
            assert live_mib() == 0


@isolated
def test_a_borrowed_array_is_none_the_worse():
    older = np.ones(4 * MIB, np.uint8)
    tensalloc.from_buffer(older)
    tensalloc.install(torch=False)
    array = np.arange(MIB, dtype=np.int32)[::-1].copy()
    for _ in range(100_000):
        storage = tensalloc.from_buffer(array)
    array.reshape(1024, 1024).sort(axis=0)
    assert pickle.loads(pickle.dumps(array))[0] == np.asarray(storage)[0] == 1023
    del storage
    older.resize(8 * MIB, refcheck=False)
    del array, older
    assert live_mib() == 0


@pytest.mark.parametrize("take", IMPORTS)
def test_a_buffer_under_an_array_stays_in_place(take, tmp_path):
    mapped = np.memmap(tmp_path / "file", mode="w+", shape=4096)
    growing, stream = bytearray(4096), io.BytesIO(bytes(4096))
    viewed = np.frombuffer(stream.getbuffer(), np.uint8)
    storages = [take(each) for each in (mapped[1:], np.ndarray(8, "u1", growing), viewed)]
    viewed.base.release()
    frees = [mapped.base.close, growing.clear, stream.close]
    for free in frees:
        with pytest.raises(BufferError):
            free()
    storages.clear()
    for free in frees:
        free()


@pytest.mark.parametrize("take", IMPORTS)
def test_an_array_whose_memory_is_gone_already_is_refused(take):
    with mmap.mmap(-1, 4096) as owner:
        array = np.ndarray(8, np.uint8, owner)
    with pytest.raises(BufferError, match="released"):
        take(array)


def test_a_ctypes_object_cannot_be_resized_until_its_last_storage_goes():
    class Pair(ctypes.Structure):
        _fields_ = (("first", ctypes.c_uint8 * 64), ("second", ctypes.c_uint8 * 64))

    pair = Pair()
    for lender in (pair, pair.second, np.asarray(pair.first), ctypes.pointer(pair).contents):
        storages = [tensalloc.from_buffer(lender), tensalloc.from_buffer(lender)]
        while storages:
            with pytest.raises(ValueError, match="cannot be resized"):
                ctypes.resize(pair, MIB)
            storages.pop()
    ctypes.resize(pair, MIB)
    assert ctypes.sizeof(pair) == MIB
