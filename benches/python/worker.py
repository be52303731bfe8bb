"""Runs one program on one allocator, a step for each line that it reads.

It answers each line with one of JSON, and after the last step sits idle until its input closes.
"""

import ctypes
import gc
import hashlib
import importlib
import json
import os
import sys
import time
from pathlib import Path


def malloc_library() -> str:
    """Name the file that the process's `malloc` lies in."""
    address = ctypes.cast(ctypes.CDLL(None).malloc, ctypes.c_void_p).value or 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return Path(line.split()[-1]).name
    raise RuntimeError("malloc is in no mapping")


def answer(**fields: object) -> bool:
    """Report, and wait to be told to go on."""
    print(json.dumps({"cpu": time.process_time(), **fields}), flush=True)
    return bool(sys.stdin.readline())


def main(module: str, program: str, install: bool) -> None:
    if install:
        import tensalloc

        # As on a machine that has only what the program needs.
        tensalloc.install(torch=module == "torch_programs")
    steps = getattr(importlib.import_module(module), program)()
    if program.startswith("train"):
        # The first optimizer imports it, which takes longer than the training.
        importlib.import_module("torch._dynamo")
    digest = hashlib.sha256()
    if not answer():
        return
    for result in steps:
        digest.update(repr(result).encode())
        if not answer():
            return
    gc.collect()
    heap = tensalloc.stats().peak if install else None
    answer(digest=digest.hexdigest(), malloc=malloc_library(), heap=heap, pid=os.getpid())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], "--install" in sys.argv)
