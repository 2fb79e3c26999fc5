"""Builds the host library and the kernels into sageattn/_native, so that the checkout runs."""

import sys
from pathlib import Path

from native_build.errors import BuildError
from native_build.pipeline import build

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    try:
        build(ROOT, ROOT / "sageattn" / "_native")
    except BuildError as error:
        sys.exit(f"error: {error}")
