"""Compiling the allocator against the PyTorch that is in use, once.

The class that it derives from changes in nearly every release, so no binary could be shipped.
"""

import ctypes
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

_SOURCES = Path(__file__).parent

# The releases of PyTorch 2 whose virtual functions forwarder.h lists.
_MINORS = range(8, 17)


def load(torch: Any) -> ctypes.CDLL:
    """Return the library, from the user's cache if it is there, or raise with the reason."""
    flags = _flags(torch)
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    identity = [torch.__version__, torch.version.git_version, flags, *map(Path.read_bytes, sources)]
    name = f"torch-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
    cache = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tensalloc")  # noqa: PTH111
    with suppress(OSError):
        return ctypes.CDLL(str(cache / name))
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache)
    except OSError:
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        built = Path(folder, name)
        _compile(flags, built)
        library = ctypes.CDLL(str(built))
        # Other ranks may be doing the same, and each must find a whole file or none.
        with suppress(OSError):
            built.replace(cache / name)
        return library


def _flags(torch: Any) -> list[str]:
    version = re.match(r"2\.(\d+)", torch.__version__)
    if not version or int(version[1]) not in _MINORS:
        known = f"2.{_MINORS[0]} to 2.{_MINORS[-1]}"
        raise RuntimeError(
            f"its GPU allocator is known in versions {known}, and not in {torch.__version__}"
        )
    package = Path(torch.__file__).parent
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        "-fno-plt",
        f"-DTORCH_MINOR={version[1]}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-isystem{package / 'include'}",
        *(f"-isystem{folder}" for folder in _cuda_headers(torch.version.cuda)),
        *(f"-L{package / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"),
    ]


def _cuda_headers(cuda: str) -> list[Path]:
    """The wheels that PyTorch depends on have them. A toolkit serves a PyTorch from elsewhere."""
    folders = [
        *_in_package("nvidia", f"cu{cuda.partition('.')[0]}/include"),
        *_in_package("nvidia", "cuda_runtime/include"),
        # The runtime's wheel lacks the headers in crt/.
        *_in_package("triton", "backends/nvidia/include"),
        Path(os.getenv("CUDA_HOME", "/usr/local/cuda"), "include"),
    ]
    return [folder for folder in folders if folder.is_dir()]


def _in_package(package: str, path: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(root, path) for root in (spec and spec.submodule_search_locations) or []]


def _compile(flags: list[str], output: Path) -> None:
    compiler = shlex.split(os.getenv("CXX") or "c++")
    command = [*compiler, str(_SOURCES / "install.cpp"), *flags, "-o", str(output)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(
            f"it needs a C++20 compiler: install g++, or set CXX ({error})"
        ) from error
    if done.returncode != 0:
        lines = done.stderr.splitlines()
        reason = next((line for line in lines if "error" in line), f"status {done.returncode}")
        raise RuntimeError(f"{compiler[0]} cannot compile its allocator: {reason}")
