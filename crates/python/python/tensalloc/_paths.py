"""Where the wheel keeps its command, its libraries and its header."""

from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent

COMMAND = _PACKAGE / "bin" / "tensalloc"


def get_include() -> str:
    """Return the directory of `tensalloc.h`."""
    return str(_PACKAGE / "include")


def get_library_dir() -> str:
    """Return the directory of `libtensalloc.so` and `libtensalloc_preload.so`.

    An extension that links `libtensalloc.so` shares this package's heap only under `tensalloc run`,
    and has GPU pools of its own.
    """
    return str(_PACKAGE / "lib")
