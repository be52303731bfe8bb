"""A lock-free allocator for PyTorch tensors and NumPy arrays.

import tensalloc

print(tensalloc.install())
...
print(tensalloc.stats())
"""

from ._guards import guard_os_calls as _guard_os_calls
from ._install import Installation, InstallWarning, install
from ._memory import Stats, record, set_limit, stats, trim
from ._native import VERSION as _VERSION
from ._native import Storage, step
from ._paths import get_include, get_library_dir
from ._regions import pause, region, resume
from ._storage import from_buffer, from_dlpack

__version__ = _VERSION

_guard_os_calls()

__all__ = [
    "InstallWarning",
    "Installation",
    "Stats",
    "Storage",
    "from_buffer",
    "from_dlpack",
    "get_include",
    "get_library_dir",
    "install",
    "pause",
    "record",
    "region",
    "resume",
    "set_limit",
    "stats",
    "step",
    "trim",
]
