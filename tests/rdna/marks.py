"""What a test does without LLVM or kernels: skip, or under SAGEATTN_REQUIRE_RDNA=1 fail."""

import os

import pytest

from . import toolchain

_IS_REQUIRED = os.environ.get("SAGEATTN_REQUIRE_RDNA") == "1"


def skip_unless_required(reason: str) -> None:
    (pytest.fail if _IS_REQUIRED else pytest.skip)(reason)


def _reason_to_skip() -> str:
    try:
        toolchain.find_llvm()
    except toolchain.MissingToolError as error:
        return "" if _IS_REQUIRED else str(error)
    return ""


needs_llvm = pytest.mark.skipif(bool(_reason_to_skip()), reason=_reason_to_skip())
