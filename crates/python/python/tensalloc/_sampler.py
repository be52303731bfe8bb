"""Finding the lines that hold the memory."""

import html
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import _native
from ._memory import _warn_if_blind


@dataclass(frozen=True, slots=True)
class Place:
    """A line of your own code, with all that was allocated beneath it, in estimated bytes.

    Attributes:
        scope: The scope in which most of it was allocated, or empty.
        peak: Held when this kind of memory was at its peak.
        growth: Gained in a second, if it kept growing. Otherwise 0.
        live: Held when the profile was taken.
        allocated: In all allocations, freed or not.
    """

    file: str
    line: int
    function: str
    scope: str
    peak: int
    growth: int
    live: int
    allocated: int


class Profile:
    """What the sampler has seen. It displays as a summary, in a terminal and in a notebook."""

    def __init__(self, samples: _native.Samples) -> None:
        self._samples = samples

    def places(
        self, memory: str = "host", *, by: Literal["peak", "growth", "live", "allocated"] = "peak"
    ) -> list[Place]:
        """Return the places in `memory`, largest first: "host", "shared", "pinned" or "cuda:N"."""
        return [Place(*fields) for fields in self._samples.places(memory, by, False)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `tensalloc report` and `go tool pprof`, replacing any at `path`."""
        Path(path).write_bytes(self._samples.pprof())

    def __repr__(self) -> str:
        return self._samples.summary().rstrip()

    def _repr_html_(self) -> str:
        tables = [
            _table(f"{memory} memory {title}", places, by, unit)
            for memory in self._samples.memories()
            for by, title, unit in (("peak", "at the peak", ""), ("growth", "still growing", "/s"))
            if (places := [Place(*fields) for fields in self._samples.places(memory, by, True)])
        ]
        return "".join(tables) or f"<p>{html.escape(repr(self))}</p>"


def _table(title: str, places: list[Place], by: str, unit: str) -> str:
    left = 'style="text-align: left"'
    rows = []
    for place in places:
        size: int = getattr(place, by)
        where = f"{place.file}:{place.line}" if place.file else ""
        cells = (
            f'<meter value="{size}" max="{getattr(places[0], by)}"></meter>',
            f"<code>{html.escape(where)}</code>",
            html.escape(place.function),
            html.escape(place.scope),
        )
        row = "".join(f"<td {left}>{cell}</td>" for cell in cells)
        rows.append(f"<tr><td>{_native.readable_bytes(size)}{unit}</td>{row}</tr>")
    return f'<table><tr><th colspan="5" {left}>{title}</th></tr>{"".join(rows)}</table>'


def start_sampling(interval: int = 1 << 20) -> None:
    """Take the stack of one allocation in every `interval` bytes, on average, from now on.

    If nothing is installed, it sees only storages, and an `InstallWarning` says so. Under
    `tensalloc profile` the sampler is on already, and stays as it is.

    Raises:
        OSError: if sampling is on already.
    """
    if operator.index(interval) <= 0:
        raise ValueError(f"the interval must be at least one byte, not {interval}")
    _warn_if_blind("start_sampling", cuda=False, stacklevel=3)
    _native.start_sampling(interval)


def profile() -> Profile:
    """Return the profile so far, and go on sampling.

    Raises:
        RuntimeError: if sampling is off.
    """
    samples = _native.snapshot()
    if samples is None:
        raise RuntimeError("there is no profile: call tensalloc.start_sampling() first")
    return Profile(samples)


def stop_sampling() -> Profile:
    """Stop sampling, and return the last `profile()`."""
    try:
        return profile()
    finally:
        _native.stop_sampling()


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Tag what this thread allocates in a `with` block or a decorated function. Scopes nest."""
    opened = _native.Scope(name)
    try:
        yield
    finally:
        opened.close()
