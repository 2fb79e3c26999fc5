"""Finding and loading the native library, and listing the code objects beside it."""

from pathlib import Path

import torch

NATIVE = Path(__file__).with_name("_native")


def _load() -> None:
    if torch.__version__ < "2.10.0.dev0":
        raise ImportError(
            f"sageattn needs torch 2.10 or later, and this is {torch.__version__}; upgrade torch"
        )
    try:
        torch.ops.load_library(NATIVE / "libsageattn.so")
    except (OSError, RuntimeError) as error:
        raise ImportError(
            f"sageattn cannot load its native library ({error.__cause__ or error}); "
            "reinstall it, or in a checkout run `python scripts/build_in_place.py`"
        ) from error


_load()
CODE_OBJECTS = sorted(NATIVE.glob("*_d[0-9]*"))
BUILT_TARGETS = {path.name.split("_")[0] for path in CODE_OBJECTS}
