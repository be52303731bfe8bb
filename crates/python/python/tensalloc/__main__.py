"""The `tensalloc` command: becomes the executable that the wheel holds."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from ._paths import COMMAND


def _environment_at_start() -> dict[bytes, bytes]:
    """Python sets LC_CTYPE in the C locale, which the program under `run` must not inherit."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    parts = (entry.partition(b"=") for entry in entries)
    return {name: value for name, equals, value in parts if name and equals}


def main() -> NoReturn:
    """Run the command with this process's arguments."""
    # Python ignores these two, and an ignored signal stays so across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(COMMAND, ["tensalloc", *sys.argv[1:]], _environment_at_start())
    except OSError as error:
        sys.exit(f"error: cannot start {COMMAND}: {error.strerror}")


if __name__ == "__main__":
    main()
