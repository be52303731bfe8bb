"""PyTorch's GPU allocators side by side: its own in both modes, tensalloc, and tensalloc's C hooks.

    python benches/cuda/pytorch.py TRACE...

"Sharing" is tensalloc with `share_streams`.
It runs on a card, or under crates/cuda-sim/runtime/run.sh, where the expandable mode crashes.
Every run is a fork of its own. A cell of the table has that run's figures, or its error.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import tensalloc
from tensalloc._torch_cuda import _build

MIB = 1 << 20

Peak = Callable[[], int]


def use_default() -> Peak:
    return torch.cuda.max_memory_reserved


def use_expandable() -> Peak:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    return torch.cuda.max_memory_reserved


def use_tensalloc(share_streams: bool = False) -> Peak:
    assert "torch.cuda" in tensalloc.install(cuda=True, share_streams=share_streams).taken
    return torch.cuda.max_memory_reserved


def use_c_hooks() -> Peak:
    path = f"{tensalloc.get_library_dir()}/libtensalloc.so"
    library = ctypes.CDLL(path)
    hooks = torch.cuda.CUDAPluggableAllocator(path, "tensalloc_torch_alloc", "tensalloc_torch_free")
    record = ctypes.cast(library.tensalloc_torch_record_stream, ctypes.c_void_p).value
    hooks.allocator().set_record_stream_fn(record)
    torch.cuda.change_current_allocator(hooks)

    def peak() -> int:
        live_cached_resident_peak = (ctypes.c_size_t * 4)()
        first_gpu, size = 1 << 16, ctypes.c_size_t(ctypes.sizeof(live_cached_resident_peak))
        assert library.tensalloc_get_stats(first_gpu, live_cached_resident_peak, size) == 0
        return live_cached_resident_peak[3]

    return peak


ALLOCATORS: dict[str, Callable[[], Peak]] = {
    "PyTorch": use_default,
    "Expandable": use_expandable,
    "tensalloc": use_tensalloc,
    "Sharing": partial(use_tensalloc, share_streams=True),
    "C hooks": use_c_hooks,
}


def read_trace(path: Path, first_stream: int) -> tuple[array[int], int]:
    """The calls for replay.cpp, which end by freeing all that is live, and the most bytes live."""
    calls, live, streams, spare, now, most = array("q"), {}, {}, [], 0, 0
    for kind, *fields in filter(None, map(str.split, path.read_text().splitlines())):
        if kind == "a" and (size := int(fields[1])):
            slot = spare.pop() if spare else len(live)
            live[fields[0]], now = (slot, size), now + size
            calls.extend((slot, size, streams.setdefault(fields[2], first_stream + len(streams))))
            most = max(most, now)
        elif kind == "f" and fields[0] in live:
            slot, size = live.pop(fields[0])
            calls.extend((slot, 0, 0))
            spare.append(slot)
            now -= size
    for slot, _ in live.values():
        calls.extend((slot, 0, 0))
    return calls, most


def run_trace(library: Path, path: Path, use: Callable[[], Peak]) -> str:
    """Reserved over requested, and the time to allocate and free: on stream 0, then on another."""
    peak, replay = use(), ctypes.CDLL(str(library)).replay
    replay.restype = ctypes.c_double
    torch.cuda.init()

    def run(calls: array[int], passes: int, writes: bool) -> float:
        address, count = ctypes.c_void_p(calls.buffer_info()[0]), len(calls) // 3
        return (
            replay(address, ctypes.c_size_t(count), max(calls[2::3]) + 1, passes, writes)
            / count
            * 2
        )

    calls, requested = read_trace(path, 0)
    run(calls, 1, True)
    ratio, times = peak() / requested, []
    for first_stream in (0, 1):
        torch.cuda.synchronize()
        calls = read_trace(path, first_stream)[0]
        # Each replay takes new side streams, so it starts with passes that warm them.
        times.append(statistics.median(run(calls, 3, False) for _ in range(3)))
    return f"{ratio:.3f}, {times[0]:.0f} and {times[1]:.0f} ns"


def print_table(rows: dict[str, Callable[[Callable[[], Peak]], str]]) -> None:
    print("| |", " | ".join(ALLOCATORS), "|")
    for name, run in rows.items():
        cells = []
        for use in ALLOCATORS.values():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
                result = fork.submit(run, use)
                cells.append(
                    repr(error)[:200] if (error := result.exception()) else result.result()
                )
        print("|", name, "|", " | ".join(cells), "|", flush=True)


def main(*paths: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "replay.so"), Path(__file__).with_name("replay.cpp")
        subprocess.run(["c++", source, *_build._flags(torch), "-o", library], check=True)
        print_table({Path(path).stem: partial(run_trace, library, Path(path)) for path in paths})


if __name__ == "__main__":
    main(*sys.argv[1:])
