"""Compares allocators on PyTorch and NumPy programs: CPU time, peak RSS, and RSS once idle.

Each allocator gets a process of its own. The processes take turns, one step of the program at a
time and in a shuffled order, so that a machine whose speed drifts slows them all alike.
"""

import argparse
import ctypes.util
import json
import mmap
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

PROGRAMS = {
    **dict.fromkeys(["train_text", "train_images", "infer_text", "infer_images"], "torch_programs"),
    **dict.fromkeys(["k_means", "diffusion", "tables"], "numpy_programs"),
}
IDLE_SECONDS = 12
# Every program has far more than this alive in tensors or arrays.
LEAST_HEAP = 16 << 20
# No step makes a process grow by more, on an allocator that uses huge pages.
PRIMED_BYTES = 384 << 20


@dataclass(frozen=True)
class Allocator:
    name: str
    malloc: str
    """How the name of the library that serves `malloc` must start."""
    launcher: Sequence[str] = ()
    environment: dict[str, str] = field(default_factory=dict)
    install: bool = False


def allocators() -> list[Allocator]:
    def preload(library: str) -> dict[str, str]:
        found = ctypes.util.find_library(library)
        return {"LD_PRELOAD": found or sys.exit(f"error: lib{library} is not installed")}

    from tensalloc import get_library_dir

    # The executable itself: the console script would add a start of Python to the time.
    command = str(Path(get_library_dir()).parent / "bin" / "tensalloc")
    # Without its thread, jemalloc gives less back while the program is idle.
    jemalloc = {**preload("jemalloc"), "MALLOC_CONF": "background_thread:true"}
    return [
        Allocator("glibc", "libc."),
        Allocator("jemalloc", "libjemalloc", environment=jemalloc),
        Allocator("tcmalloc", "libtcmalloc", environment=preload("tcmalloc_minimal")),
        Allocator("tensalloc run", "libtensalloc_preload", launcher=[command, "run", "--"]),
        Allocator("install()", "libc.", install=True),
    ]


@dataclass(frozen=True)
class Sample:
    process_cpu: float
    """Seconds, user and system, on all threads, from the start of the process."""
    work_cpu: float
    """The same, from the end of the imports."""
    peak_rss: float
    idle_rss: float


Round = dict[str, Sample]
"""One run of a program, by allocator."""


class Worker:
    """A process of worker.py."""

    def __init__(self, allocator: Allocator, program: str, threads: int) -> None:
        self.allocator = allocator
        script = [str(Path(__file__).with_name("worker.py")), PROGRAMS[program], program]
        settings = {
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": str(threads),
            # A thread that spins would take time from the process whose turn it is.
            "OMP_WAIT_POLICY": "passive",
        }
        self.process = subprocess.Popen(
            [*allocator.launcher, sys.executable, *script, *["--install"] * allocator.install],
            env={**os.environ, **settings, **allocator.environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.answers: list[dict[str, Any]] = []

    def listen(self) -> None:
        assert self.process.stdout
        line = self.process.stdout.readline()
        self.answers.append(json.loads(line or sys.exit(f"error: {self.allocator.name} died")))

    def step(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.listen()

    def check_allocator(self) -> None:
        last, allocator = self.answers[-1], self.allocator
        if not last["malloc"].startswith(allocator.malloc):
            sys.exit(f"error: {allocator.name} ran on the malloc of {last['malloc']}")
        if allocator.install and last["heap"] < LEAST_HEAP:
            sys.exit("error: install() did not take the program's memory")

    def finish(self) -> Sample:
        status = Path(f"/proc/{self.answers[-1]['pid']}/status").read_text()
        mib = {key: int(kib) / 1024 for key, kib in re.findall(r"(Vm\w+):\s+(\d+)", status)}
        self.process.communicate()
        start, end = self.answers[0]["cpu"], self.answers[-1]["cpu"]
        return Sample(end, end - start, mib["VmHWM"], mib["VmRSS"])


def prime_memory() -> None:
    """Write memory and free it, so that the next step finds it backed.

    A virtual machine may hand its free huge pages to its host within seconds, and keep the
    scattered small ones. A process's first touch of each huge page then waits for the host.
    """
    with mmap.mmap(-1, PRIMED_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(PRIMED_BYTES // mmap.PAGESIZE)


def work(
    contestants: Sequence[Allocator], program: str, threads: int, *, primes: bool
) -> list[Worker]:
    """Run `program` to its end on every allocator, and leave the processes idle."""
    shuffled = random.sample(contestants, len(contestants))
    workers = [Worker(allocator, program, threads) for allocator in shuffled]
    for worker in workers:
        worker.listen()
    while "digest" not in workers[0].answers[-1]:
        for worker in random.sample(workers, len(workers)):
            if primes:
                prime_memory()
            worker.step()
    for worker in workers:
        worker.check_allocator()
    digests = {worker.allocator.name: worker.answers[-1]["digest"] for worker in workers}
    if len(set(digests.values())) > 1:
        sys.exit(f"error: the results of {program} differ: {digests}")
    return workers


def idle(workers: Sequence[Worker]) -> Round:
    time.sleep(IDLE_SECONDS)
    return {worker.allocator.name: worker.finish() for worker in workers}


def table(
    results: dict[str, list[Round]],
    names: Sequence[str],
    title: str,
    value: Callable[[Sample], float],
    base: str,
) -> str:
    """The base's median, and for the others the median of their ratio to it, round by round."""
    others = [name for name in names if name != base]
    ratios = {
        program: [median(value(r[name]) / value(r[base]) for r in rounds) for name in others]
        for program, rounds in results.items()
    }
    rows = [[title, base, *others], ["---"] * (len(names) + 1)]
    for program, rounds in results.items():
        figure = f"{median(value(r[base]) for r in rounds):.1f}"
        rows.append([program, figure, *(f"{ratio:.2f}" for ratio in ratios[program])])
    means = (geometric_mean(column) for column in zip(*ratios.values(), strict=True))
    rows.append(["Geometric mean", "", *(f"{mean:.3f}" for mean in means)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"any of {', '.join(PROGRAMS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="for PyTorch and BLAS")
    parser.add_argument("--log", type=Path, help="add the rounds to this file, and report them all")
    parser.add_argument(
        "--prime",
        action="store_true",
        help="write and free memory before each step, in case a virtual machine gave it away",
    )
    args = parser.parse_args()
    if unknown := set(args.programs) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")

    contestants = allocators()
    with ThreadPoolExecutor(len(PROGRAMS)) as waiting:
        pending = []
        for program in (args.programs or list(PROGRAMS)) * args.rounds:
            workers = work(contestants, program, args.threads, primes=args.prime)
            pending.append((program, waiting.submit(idle, workers)))
    runs = [(program, {k: asdict(v) for k, v in run.result().items()}) for program, run in pending]
    if args.log:
        with args.log.open("a") as log:
            log.writelines(f"{json.dumps(run)}\n" for run in runs)
        runs = [json.loads(line) for line in args.log.read_text().splitlines()]
    results: dict[str, list[Round]] = {}
    for program, samples in runs:
        results.setdefault(program, []).append({k: Sample(**v) for k, v in samples.items()})
    if not results:
        parser.error("there is no round to report")

    names = [allocator.name for allocator in contestants]
    for report in [
        table(results, names, "CPU time of the work, s", lambda s: s.work_cpu, "tcmalloc"),
        table(results, names, "CPU time with start-up, s", lambda s: s.process_cpu, "tcmalloc"),
        table(results, names, "Peak RSS, MiB", lambda s: s.peak_rss, "glibc"),
        table(results, names, "Idle RSS, MiB", lambda s: s.idle_rss, "jemalloc"),
    ]:
        print(report, end="\n\n")


if __name__ == "__main__":
    main()
