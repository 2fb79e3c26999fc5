"""The systems that the host library is built for. The build itself runs on Linux."""

from typing import NamedTuple


class System(NamedTuple):
    name: str
    library: str  # As in sageattn/_backends/native/library.py.
    tag: str  # Of a release's wheel.
    triple: str  # Of a release's compiler.


# A build from source uses LINUX on any processor: it needs neither the tag nor the triple.
LINUX = System("linux", "libsageattn.so", "manylinux_2_28_x86_64", "x86_64-conda-linux-gnu")
LINUX_ARM = System(
    "linux-aarch64", "libsageattn.so", "manylinux_2_28_aarch64", "aarch64-conda-linux-gnu"
)
WINDOWS = System("windows", "sageattn.dll", "win_amd64", "x86_64-w64-mingw32")
SYSTEMS = (LINUX, LINUX_ARM, WINDOWS)


def system_of(wheel_name: str) -> System:
    return next(system for system in SYSTEMS if wheel_name.endswith(f"-{system.tag}.whl"))
