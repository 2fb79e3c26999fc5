"""The operating systems that the host library is built for. The build itself runs on Linux."""

from typing import NamedTuple


class System(NamedTuple):
    name: str
    library: str  # As in sageattn/_backends/native/library.py.


LINUX = System("linux", "libsageattn.so")
WINDOWS = System("windows", "sageattn.dll")
