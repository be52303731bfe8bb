"""Threads, forks, child processes and extension modules, with results that can be compared."""

import hashlib
import json
import multiprocessing
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def work(seed: int) -> int:
    table = {str(key): [key * seed, "x" * (key % 300)] for key in range(5000)}
    text, grown = json.dumps(table).encode(), bytearray()
    for _ in range(12):
        grown += text
    return zlib.crc32(hashlib.sha256(grown).digest())


print("tensalloc" if "libtensalloc_preload" in Path("/proc/self/maps").read_text() else "glibc")
with multiprocessing.get_context("fork").Pool(2) as pool, ThreadPoolExecutor(4) as threads:
    results = threads.map(work, range(6))
    print(pool.map(work, range(3)), list(results))
    print(subprocess.check_output(["echo", "child"]))
try:
    bytearray(1 << 60)
except MemoryError:
    print("no memory")
