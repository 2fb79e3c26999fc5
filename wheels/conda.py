"""Installs conda-forge packages into a folder, with no conda on the machine."""

import asyncio
import shutil
from pathlib import Path

import rattler


def install(folder: Path, packages: list[str], platform: str = "linux-64") -> Path:
    """Returns the folder. Needs no network if it already holds these packages."""
    receipt, wanted = folder / "requested.txt", "\n".join([str(folder), platform, *packages])
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"Installing {', '.join(packages)} into {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        asyncio.run(_install(folder, packages, rattler.Subdir(platform)))
        receipt.write_text(wanted)
    return folder


async def _install(folder: Path, packages: list[str], platform: rattler.Subdir) -> None:
    windows = rattler.GenericVirtualPackage(
        rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0")
    )
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        platforms=[platform, "noarch"],
        virtual_packages=[windows] if platform.is_windows else rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, folder, platform=platform, show_progress=False)
