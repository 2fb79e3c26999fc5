"""What a test that needs LLVM does without it: skip, or under SAGEATTN_REQUIRE_RDNA=1 fail."""

import os

import pytest

from . import toolchain


def _reason_to_skip() -> str:
    try:
        toolchain.find_llvm()
    except toolchain.MissingToolError as error:
        return "" if os.environ.get("SAGEATTN_REQUIRE_RDNA") == "1" else str(error)
    return ""


needs_llvm = pytest.mark.skipif(bool(_reason_to_skip()), reason=_reason_to_skip())
