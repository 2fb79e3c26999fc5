"""Loading the native library, and finding which of its code objects serve a GPU."""

import functools
import sys
from pathlib import Path

import torch

from ..._core import settings, targets, torch_private
from ..._core.types import Hardware
from ..._core.version import VERSION

NATIVE = Path(__file__).parents[2] / "_native"
_LIBRARY = NATIVE / ("sageattn.dll" if sys.platform == "win32" else "libsageattn.so")


def _load() -> None:
    if torch.__version__ < "2.9.0.dev0":
        raise ImportError(
            f"sageattn needs torch 2.9 or later, and this is {torch.__version__}; upgrade torch"
        )
    for loaded in map(Path, torch.ops.loaded_libraries):
        # Registering the ops twice would abort the process.
        if loaded.name == _LIBRARY.name and loaded != _LIBRARY.resolve():
            raise ImportError(f"another sageattn is already loaded, from {loaded}; keep only one")
    try:
        torch.ops.load_library(_LIBRARY)
    except (OSError, RuntimeError) as error:
        raise ImportError(
            f"sageattn cannot load its native library ({error.__cause__ or error}); reinstall "
            "the wheel for this system with `pip install --force-reinstall --no-deps`, "
            "or in a checkout run `python scripts/build_in_place.py`"
        ) from error


_load()
CODE_OBJECTS = sorted(NATIVE.glob("*_d*"))  # as in sm90_d128 and sm90_decode
BUILT_TARGETS = {path.name.split("_")[0] for path in CODE_OBJECTS}
TARGET_NUMBERS = {name: target.number for name, target in targets.TARGETS.items()}
ops = torch.ops.sageattn


def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":  # the reference runs Hopper's `fast`, or that of an imitated target
        fast = (settings.imitated_target() or targets.TARGETS["sm90"]).family.recipes[0]
        return Hardware(device.type, None, 0, (fast, *targets.TARGETS["sm90"].family.recipes))
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # ROCm's torch reports a capability too, and it is not NVIDIA's
        name = gpu.gcnArchName.split(":")[0]
        target = targets.TARGETS.get(name)
    else:
        name, target = f"sm{gpu.major}{gpu.minor}", targets.of_capability(gpu.major, gpu.minor)
        # The PTX needs fp8 instructions, and older GPUs run the warp-level loop anyway.
        if target and "fp8" in target.family.recipes and (imitated := settings.imitated_target()):
            target = imitated._replace(needs_self_check=target.needs_self_check)
    if target is None or target.name not in BUILT_TARGETS:
        return Hardware(name, None)
    return Hardware(name, target, gpu.multi_processor_count, target.family.recipes)


@functools.cache
def identity_of(device: torch.device) -> tuple[str, ...]:
    """All that a measurement on a GPU with kernels depends on."""
    gpu, target = torch.cuda.get_device_properties(device), hardware_of(device).target
    assert target
    with torch_private.without_dispatch_modes():
        driver = ops._driver_version(target.number, device.index or 0)
    card = f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"
    build = sum(path.stat().st_size for path in CODE_OBJECTS)  # tells a checkout's builds apart
    return f"{VERSION}+{build:x}", str(torch.__version__), card, str(driver)
