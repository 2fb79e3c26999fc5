"""Finds the headers of torch's stable ABI, without importing or installing torch."""

import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from .errors import BuildError

# The headers can target an older torch, but those of 2.9 itself lack the wrappers that we use.
OLDEST_TORCH, OLDEST_HEADERS = (2, 9), (2, 10)
OLDEST_TORCH_NAME, _HEADERS_NAME = ("{}.{}".format(*x) for x in (OLDEST_TORCH, OLDEST_HEADERS))

DOWNLOAD_DIR = f"build/torch_{_HEADERS_NAME}"

_NEEDED_FILES = (
    "torch/include/torch/headeronly/",
    "torch/include/torch/csrc/stable/",
    "torch/include/torch/csrc/inductor/aoti_torch/",
    "torch/lib/torch_cpu.lib",
)


def find_headers(root: Path) -> Path:
    """Returns the installed torch's folder, if its headers will do, or else downloaded ones."""
    installed = find_installed_torch()
    if installed and _version_of(installed) >= OLDEST_HEADERS:
        return installed
    return fetch_oldest_headers(root)


def fetch_oldest_headers(root: Path) -> Path:
    """Returns a folder laid out as torch's, with only its stable headers and import library."""
    folder = root / DOWNLOAD_DIR
    if not folder.exists():
        _download(folder)
    return folder


def find_installed_torch() -> Path | None:
    """Returns the folder of this interpreter's torch, if it has one. Refuses an old one."""
    # pip's build isolation takes site-packages off sys.path, but sysconfig still names it.
    for folder in [*sys.path, sysconfig.get_path("platlib")]:
        torch = Path(folder, "torch")
        if not (torch / "version.py").is_file():
            continue
        if (version := _version_of(torch)) < OLDEST_TORCH:
            raise BuildError(
                f"sageattn needs torch {OLDEST_TORCH_NAME} or later, but {torch} is torch "
                f"{version[0]}.{version[1]}. Upgrade it, or use another Python environment."
            )
        return torch
    return None


def _version_of(torch: Path) -> tuple[int, int]:
    found = re.search(r"__version__ = .(\d+)\.(\d+)", (torch / "version.py").read_text())
    return (int(found[1]), int(found[2])) if found else OLDEST_HEADERS


def _download(folder: Path) -> None:
    # On PyPI the Windows wheel is the small one (no CUDA), and its headers serve every system.
    print(f"Downloading the headers of torch {_HEADERS_NAME}.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download = [sys.executable, "-m", "pip", "download", f"torch=={_HEADERS_NAME}.0"]
        options = ["--no-deps", "--platform=win_amd64", "--python-version=3.12", "--dest", scratch]
        if subprocess.run([*download, *options]).returncode != 0:
            raise BuildError(
                "could not download torch's headers. "
                f"Install torch {_HEADERS_NAME} or later, then build again."
            )
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            needed = [name for name in wheel.namelist() if name.startswith(_NEEDED_FILES)]
            wheel.extractall(scratch, needed)
        Path(scratch, "torch").rename(folder)
