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

_STABLE_HEADER_DIRS = tuple(
    f"torch/include/torch/{folder}/"
    for folder in ("headeronly", "csrc/stable", "csrc/inductor/aoti_torch")
)


def find_torch_headers(download_dir: Path) -> Path:
    """Returns the include folder of the installed torch, or else of a downloaded copy."""
    if torch_dir := find_installed_torch():
        return torch_dir / "include"
    if not download_dir.exists():
        _download_headers(download_dir)
    return download_dir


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
    # Stopping here also keeps pip from upgrading the user's torch to satisfy our requirement.
    version = re.search(r"__version__ = .(\d+)\.(\d+)", version_file.read_text())
    if version and (int(version[1]), int(version[2])) < OLDEST_TORCH:
        raise BuildError(
            f"sageattn needs torch {OLDEST_TORCH_NAME} or later, but {version_file.parent} is "
            f"torch {version[1]}.{version[2]}. Upgrade it, or use another Python environment."
        )


def _download_headers(include_dir: Path) -> None:
    # On PyPI the Windows wheel is the small one (no CUDA), and its headers serve every system.
    print(f"No torch is installed; downloading the headers of torch {OLDEST_TORCH_NAME}.")
    include_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=include_dir.parent) as scratch:
        download = [sys.executable, "-m", "pip", "download", f"torch=={OLDEST_TORCH_NAME}.0"]
        options = ["--no-deps", "--platform=win_amd64", "--python-version=3.12", "--dest", scratch]
        if subprocess.run([*download, *options]).returncode != 0:
            raise BuildError(
                "could not download torch's headers. "
                f"Install torch {OLDEST_TORCH_NAME} or later, then build again."
            )
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            headers = [name for name in wheel.namelist() if name.startswith(_STABLE_HEADER_DIRS)]
            wheel.extractall(scratch, headers)
        Path(scratch, "torch", "include").rename(include_dir)
