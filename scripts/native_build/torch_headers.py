"""Finds the headers of torch's stable ABI, without importing or installing torch."""

import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from .errors import BuildError

OLDEST_TORCH = (2, 10)
OLDEST_TORCH_NAME = "{}.{}".format(*OLDEST_TORCH)

DOWNLOAD_DIR = f"build/torch_{OLDEST_TORCH_NAME}"

_NEEDED_FILES = (
    "torch/include/torch/headeronly/",
    "torch/include/torch/csrc/stable/",
    "torch/include/torch/csrc/inductor/aoti_torch/",
    "torch/lib/torch_cpu.lib",
)


def fetch_oldest_torch(root: Path) -> Path:
    """Returns a folder laid out as torch's, with only its stable headers and import library."""
    folder = root / DOWNLOAD_DIR
    if not folder.exists():
        _download(folder)
    return folder


def find_installed_torch() -> Path | None:
    """Returns the folder of this interpreter's torch, if it has one. Refuses an old one."""
    # pip's build isolation takes site-packages off sys.path, but sysconfig still names it.
    for folder in [*sys.path, sysconfig.get_path("platlib")]:
        version_file = Path(folder, "torch", "version.py")
        if version_file.is_file():
            _require_stable_abi(version_file)
            return version_file.parent
    return None


def _require_stable_abi(version_file: Path) -> None:
    version = re.search(r"__version__ = .(\d+)\.(\d+)", version_file.read_text())
    if version and (int(version[1]), int(version[2])) < OLDEST_TORCH:
        raise BuildError(
            f"sageattn needs torch {OLDEST_TORCH_NAME} or later, but {version_file.parent} is "
            f"torch {version[1]}.{version[2]}. Upgrade it, or use another Python environment."
        )


def _download(folder: Path) -> None:
    # On PyPI the Windows wheel is the small one (no CUDA), and its headers serve every system.
    print(f"Downloading the headers of torch {OLDEST_TORCH_NAME}.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download = [sys.executable, "-m", "pip", "download", f"torch=={OLDEST_TORCH_NAME}.0"]
        options = ["--no-deps", "--platform=win_amd64", "--python-version=3.12", "--dest", scratch]
        if subprocess.run([*download, *options]).returncode != 0:
            raise BuildError(
                "could not download torch's headers. "
                f"Install torch {OLDEST_TORCH_NAME} or later, then build again."
            )
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            needed = [name for name in wheel.namelist() if name.startswith(_NEEDED_FILES)]
            wheel.extractall(scratch, needed)
        Path(scratch, "torch").rename(folder)
