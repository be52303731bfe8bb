"""NumPy programs. Each yields a result after every step."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def k_means() -> Iterator[object]:
    """Lloyd's algorithm by broadcasting, on data sets of varying size."""
    random = np.random.default_rng(0)
    for _ in range(4):
        points = random.random((random.integers(20_000, 120_000), 16))
        centres = points[:24]
        for _ in range(3):
            nearest = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
            centres = np.stack([points[nearest == k].mean(0) for k in range(len(centres))])
            yield centres.tolist()


def diffusion() -> Iterator[object]:
    """A reaction-diffusion stencil on a fixed grid, with a temporary for every term."""
    u, v = np.random.default_rng(0).random((2, 1500, 1500)) / 2

    def laplacian(field: np.ndarray) -> np.ndarray:
        around = (np.roll(field, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        return sum(around, -4 * field)

    for _ in range(24):
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v = v + 0.08 * laplacian(v) + reaction - 0.1 * v
        yield float(v.sum())


def tables() -> Iterator[object]:
    """Filtering, joining and grouping columns of varying length, in a pool of two threads."""

    def query(seed: int) -> list[float]:
        random = np.random.default_rng(seed)
        rows = int(10 ** random.uniform(4, 6.7))
        keys, values = random.integers(50_000, size=rows), random.random(rows)
        kept = values > 0.3
        keys, prices = keys[kept], values[kept] * random.random(50_000)[keys[kept]]
        totals = np.bincount(keys, np.where(prices > 0.5, prices * 0.9, prices))
        running = np.cumsum(np.concatenate([np.sort(prices), totals]))
        return [float(running[-1]), float(totals.std())]

    with ThreadPoolExecutor(2) as pool:
        for first in range(0, 64, 4):
            yield list(pool.map(query, range(first, first + 4)))
