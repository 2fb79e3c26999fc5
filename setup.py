"""Hooks the native build (scripts/native_build) into setuptools. Metadata is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "scripts"))

from native_build.errors import BuildError  # noqa: E402
from native_build.pipeline import build  # noqa: E402


class NativeDistribution(Distribution):
    """Specific to a platform, although it has no Python extension module."""

    def has_ext_modules(self) -> bool:
        return True


class BuildNative(build_ext):
    def run(self) -> None:
        package_parent = ROOT if self.inplace else Path(self.build_lib)
        try:
            build(ROOT, package_parent / "sageattn" / "_native")
        except BuildError as error:
            sys.exit(f"error: {error}")


class AnyPythonWheel(bdist_wheel):
    def run(self) -> None:
        # setuptools packs whatever an earlier build staged, deleted modules included.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()

    def get_tag(self) -> tuple[str, str, str]:
        # The library uses no Python C API, so one wheel serves every interpreter.
        _, _, platform = super().get_tag()
        return "py3", "none", platform


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
