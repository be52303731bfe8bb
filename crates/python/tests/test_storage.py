import array
import ctypes
import hashlib
import mmap
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import tensalloc
from support import MIB, eventually, isolated, live_mib, python
from tensalloc import Storage
from test_cuda import simulator

GRID = np.arange(24.0).reshape(4, 6)
LAYOUTS = {
    "contiguous": GRID,
    "transposed": GRID.T,
    "sliced": GRID[1:, ::2],
    "reversed": GRID[::-1, ::-2],
    "scalar": np.array(7.0),
}
NUMBERS = ["bool", "int8", "uint16", "int32", "int64", "float16", "float32", "complex128"]

imports = pytest.mark.parametrize("take", [tensalloc.from_dlpack, tensalloc.from_buffer])
exports = pytest.mark.parametrize("give", [np.from_dlpack, np.asarray])


@imports
@exports
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_round_trip_shares_the_memory(take, give, layout):
    source = LAYOUTS[layout]
    storage = take(source)
    assert (storage.shape, storage.nbytes) == (source.shape, source.nbytes)
    result = give(storage)
    assert result.ctypes.data == storage.data_ptr() == source.ctypes.data
    assert result.strides == source.strides
    assert result.flags.writeable
    assert np.array_equal(result, source)


@imports
@exports
@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(3,), (0, 3)])
def test_types_and_shapes_survive(take, give, dtype, shape):
    storage = take(np.ones(shape, dtype))
    assert (storage.dtype, give(storage).dtype, give(storage).shape) == (dtype, dtype, shape)


@imports
@exports
def test_the_owner_lives_until_the_last_consumer_goes(take, give):
    owner = np.arange(10)
    alive = weakref.ref(owner)
    consumer = give(take(owner))
    del owner
    assert alive() is not None
    assert consumer.sum() == 45
    del consumer
    assert eventually(lambda: alive() is None)


@imports
@exports
def test_read_only_memory_stays_so(take, give):
    storage = take(np.frombuffer(b"abcd", np.uint8))
    assert storage.readonly
    assert not give(storage).flags.writeable
    with pytest.raises(BufferError):
        storage.__dlpack__()  # The old ABI cannot say read-only.


def test_a_buffer_cannot_move_while_it_is_borrowed():
    owner = bytearray(8)
    storage = tensalloc.from_buffer(owner)
    storage.__dlpack__()  # Never consumed.
    with pytest.raises(BufferError):
        owner.extend(b"more")
    del storage
    owner.extend(b"more")


@exports
def test_an_owner_can_be_closed_as_soon_as_its_last_consumer_goes(give):
    with mmap.mmap(-1, 4096) as owner:
        consumer = give(tensalloc.from_buffer(owner))
        del consumer
    assert owner.closed


@pytest.mark.parametrize("size", [3, 8])
def test_a_ctypes_union_is_a_row_of_bytes(size):
    class Union(ctypes.Union):
        _fields_ = (("text", ctypes.c_char * size), ("flag", ctypes.c_bool))

    storage = tensalloc.from_buffer((Union * 2)())
    assert (storage.dtype, storage.shape) == ("uint8", (2 * size,))


def test_other_buffers_come_in():
    assert tensalloc.from_buffer(array.array("f", [1, 2])).dtype == "float32"
    assert tensalloc.from_buffer((ctypes.c_int16 * 3 * 2)()).shape == (2, 3)
    assert tensalloc.from_buffer(mmap.mmap(-1, 4096)).nbytes == 4096
    assert tensalloc.from_buffer(np.zeros(2, [("One", "i4"), ("b", "f8")])).shape == (24,)
    assert tensalloc.from_buffer(np.zeros(2, ">i4")).dtype == "uint8"


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(BufferError, match="Python objects"):
        tensalloc.from_buffer(np.array([object()]))
    with pytest.raises(BufferError, match="contiguous"):
        tensalloc.from_buffer(np.zeros(4, [("a", "i4"), ("b", "i1")])["a"])
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(tensalloc.from_buffer(GRID.T))
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(Storage(4).view("bfloat16"))
    with pytest.raises(TypeError, match="__dlpack__"):
        tensalloc.from_dlpack([1, 2])
    with pytest.raises(ValueError, match="negative"):
        Storage(-1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_refuses_a_type_that_it_lacks(dtype):
    storage = Storage(4).view(dtype)
    for convert in (np.asarray, np.array, np.sum, lambda storage: np.array([storage, storage])):
        with pytest.raises(TypeError, match=dtype):
            convert(storage)


@isolated
def test_numpy_refuses_memory_on_a_gpu():
    with simulator(), pytest.raises(TypeError, match="GPU"):
        np.asarray(Storage(8, "cuda:0"))


def test_the_array_method_shares_unless_it_is_asked_to_copy():
    storage = Storage(8).view("int32")
    assert storage.__array__().ctypes.data == storage.data_ptr()
    assert storage.__array__(copy=True).ctypes.data != storage.data_ptr()
    assert storage.__array__(np.float64).tolist() == [0.0, 0.0]


def test_a_producer_of_the_old_abi_is_taken():
    class Old:
        def __dlpack__(self, stream=None):
            return GRID.__dlpack__()

        def __dlpack_device__(self):
            return GRID.__dlpack_device__()

    assert tensalloc.from_dlpack(Old()).data_ptr() == GRID.ctypes.data


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_is_taken_once(version):
    capsule = Storage(8).__dlpack__(max_version=version)

    class Producer:
        def __dlpack__(self, **_):
            return capsule

        def __dlpack_device__(self):
            return 1, 0

    assert tensalloc.from_dlpack(Producer()).nbytes == 8
    with pytest.raises(BufferError, match="no unused"):
        tensalloc.from_dlpack(Producer())


def test_a_copy_or_a_stream_is_refused_on_the_host():
    for request in ({"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError, match="never copied"):
            Storage(8).__dlpack__(**request)
    with pytest.raises(ValueError, match="not a stream"):
        Storage(8).__dlpack__(stream=7)


def test_views_give_bytes_a_type_and_a_shape():
    storage = Storage(32)
    assert bytes(storage) == bytes(32)
    np.from_dlpack(storage.view("int32", (2, 3), offset=8))[1, 2] = -1
    assert np.asarray(storage.view("int32")).tolist() == [0] * 7 + [-1]
    assert (
        hashlib.sha256(storage.view("int32", (2, 4))).digest() == hashlib.sha256(storage).digest()
    )


@pytest.mark.parametrize(
    ("dtype", "shape", "offset", "why"),
    [
        ("float", None, 0, "not an element type"),
        ("int32", (3,), 0, "reaches bytes"),
        ("int32", (-1,), 0, "negative"),
        ("int32", None, 0, "whole number"),
        ("int32", (1,), 1, "aligned"),
        ("uint8", None, 11, "outside"),
        ("uint8", None, -1, "outside"),
    ],
)
def test_a_bad_view_is_refused(dtype, shape, offset, why):
    with pytest.raises(ValueError, match=why):
        Storage(10).view(dtype, shape, offset=offset)


@isolated
def test_memory_outlives_its_storage_in_a_consumer():
    consumer = np.from_dlpack(Storage(8 * MIB))
    assert live_mib() == 8
    del consumer
    assert live_mib() == 0


@isolated
def test_a_long_chain_of_owners_is_released_without_recursion():
    owner = bytearray(8)
    storage = tensalloc.from_buffer(owner)
    for _ in range(100_000):
        storage = tensalloc.from_buffer(storage)
    del storage
    owner.clear()


def consume(storage):
    """Take a tensor as C code would. Return the addresses of its deleter and of itself."""
    capsule = storage.__dlpack__(max_version=(1, 0))
    api = ctypes.pythonapi
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    tensor = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    api.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor_versioned")
    return ctypes.c_void_p.from_address(tensor + 16), ctypes.c_void_p(tensor)


@isolated
def test_a_foreign_thread_may_free_while_the_holder_of_the_gil_waits_for_it():
    holding_the_gil = ctypes.PyDLL(None)
    for take in (tensalloc.from_dlpack, tensalloc.from_buffer):
        owner = np.ones(4)
        alive = weakref.ref(owner)
        deleter, tensor = consume(take(owner))
        del owner
        thread = ctypes.c_void_p()
        assert holding_the_gil.pthread_create(ctypes.byref(thread), None, deleter, tensor) == 0
        assert holding_the_gil.pthread_join(thread, None) == 0
        assert eventually(lambda alive=alive: alive() is None)


def test_owners_do_not_pile_up_while_the_main_thread_is_blocked():
    owners, most = weakref.WeakValueDictionary(), []

    def work():
        for index in range(200):
            owners[index] = owner = np.ones(4)
            np.from_dlpack(tensalloc.from_dlpack(owner))
            most.append(len(owners))

    worker = threading.Thread(target=work)
    worker.start()
    worker.join()
    assert max(most) <= 2


@isolated
def test_a_waiting_owner_makes_room_for_a_new_storage():
    tensalloc.install(torch=False)

    def work():
        tensalloc.set_limit(24 * MIB)
        deleter, tensor = consume(tensalloc.from_buffer(Storage(16 * MIB)))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter.value)(tensor)  # Without the GIL.
        Storage(16 * MIB)

    worker = threading.Thread(target=work)
    worker.start()
    worker.join()


def leave_work_for_the_exit():
    """Storages in globals and cycles, on busy daemon threads, and freed after Python has gone."""

    class SlowToDie(bytearray):
        def __del__(self):
            threading.Event().wait(0.001)

    def churn():
        while True:
            np.from_dlpack(tensalloc.from_buffer(SlowToDie(8)))
            tensalloc.from_dlpack(np.zeros(MIB))
            Storage(MIB)

    tensalloc.install(torch=False)
    cycle = [np.from_dlpack(tensalloc.from_dlpack(np.ones(4))), tensalloc.from_buffer(b"abc")]
    cycle.append(cycle)
    for take in (tensalloc.from_dlpack, tensalloc.from_buffer):
        ctypes.CDLL(None).__cxa_atexit(*consume(take(np.ones(4))), None)
    for _ in range(3):
        threading.Thread(target=churn, daemon=True).start()
    threading.Event().wait(0.05)
    return cycle


@pytest.mark.parametrize("attempt", range(3))
def test_the_exit_is_clean(attempt):
    code = "import test_storage; kept = test_storage.leave_work_for_the_exit(); print(len(kept))"
    assert python(code) == "3\n"


@isolated
def test_the_exit_is_clean_while_daemon_threads_are_stuck_in_owners_finalizers():
    stuck = threading.Semaphore(0)

    class NeverDies(np.ndarray):
        def __del__(self, sleep=time.sleep):
            stuck.release()
            while True:
                sleep(0.001)

    class DelaysTheExit:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    def drop(take):
        take(NeverDies(4))

    for take in (tensalloc.from_dlpack, tensalloc.from_buffer):
        threading.Thread(target=drop, args=[take], daemon=True).start()
        stuck.acquire()
    sys.kept = DelaysTheExit()
