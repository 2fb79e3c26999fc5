"""The devices and precisions that tests run on. A GPU test skips, or fails, where there is none."""

import pytest
import torch

from sageattn import _ops

pytest.register_assert_rewrite("cases")
import cases  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that would skip for lack of a GPU",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU that this build has kernels for")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if not torch.cuda.is_available():
        reason = "needs a GPU, and torch sees none"
    elif not _ops.hardware_of(torch.device("cuda")).architecture:
        reason = f"this build has no kernels for {torch.cuda.get_device_name()}"
    else:
        return
    (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(reason)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On the CPU the quantized precisions run sageattn.reference; on a GPU, the kernels."""
    return request.param


@pytest.fixture(scope="module", params=["fast", "accurate"])
def precision(request):
    return request.param


@pytest.fixture(scope="module", params=["fast", "accurate", "fp8", "exact"])
def recipe(request):
    """Every kernel: "fp8" is qk_dtype="fp8", and "exact" is ours even where SDPA would serve."""
    if request.param == "fp8" and not cases.has_fp8():
        pytest.skip("this architecture has no FP8")
    return request.param
