"""Packing the ComfyUI nodes with a wheel's contents, so that unpacking is all there is to do."""

import shutil
import tempfile
from pathlib import Path

from native_build.systems import system_of

NODES = Path(__file__).resolve().parents[1] / "comfyui"
NAME = "ComfyUI-sageattn"


def pack_nodes(wheel: Path, folder: Path) -> Path:
    """Returns an archive for the wheel's system, which holds one folder for custom_nodes."""
    archive = folder / f"{NAME}-{wheel.name.split('-')[1]}-{system_of(wheel.name).name}"
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(NODES, Path(scratch, NAME), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.unpack_archive(wheel, Path(scratch, NAME, "bundled"), "zip")
        return Path(shutil.make_archive(str(archive), "zip", scratch))
