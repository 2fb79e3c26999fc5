"""The devices and precisions that tests run on. A GPU test skips, or fails, where there is none."""

import pytest
import torch

from sageattn._backends import trial
from sageattn._backends.native import library

pytest.register_assert_rewrite("support")
from rdna import machine  # noqa: E402
from support import cases, devices, trials, witness  # noqa: E402

pytest_plugins = ["support.host_fixtures"]

MARKERS = [
    "gpu: needs a GPU that this build has kernels for",
    "rdna: a variant that runs on an emulated Radeon",
    "thinned_on_cpu: the CPU runs each value of each parameter; a GPU runs every combination",
    "emulated(count=2, on, ids, kernel='attend_'): `count` variants, or with None all, also run on "
    "each emulated Radeon, or on those in `on`. They are drawn from `ids`, if given. Each must run "
    "a kernel whose name starts with `kernel`, unless that is None.",
]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that would skip for lack of a GPU",
    )
    parser.addoption(
        "--all-cpu-variants",
        action="store_true",
        help="run the tests marked thinned_on_cpu or emulated in full, which takes hours",
    )
    parser.addoption("--comfyui", metavar="PATH", help="a checkout of ComfyUI to run the nodes in")
    parser.addoption(
        "--fuzz-factor", type=int, default=1, help="run the fuzz test so many times as long"
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    spare = devices.spare_variants(items, config.getoption("--all-cpu-variants"))
    config.hook.pytest_deselected(items=[item for item in items if item in spare])
    items[:] = [item for item in items if item not in spare]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if not torch.cuda.is_available():
        reason = "needs a GPU, and torch sees none"
    elif not library.hardware_of(torch.device("cuda")).target:
        reason = f"this build has no kernels for {torch.cuda.get_device_name()}"
    else:
        return
    (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SAGEATTN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def made_up_trial(request):
    """So that no test of something else depends on how fast a GPU is."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if "new_process" not in request.fixturenames:
            monkeypatch.setattr(
                trial, "timings", lambda gpu, *_: trials.made_up_timings(gpu.target)
            )
        yield


@pytest.fixture(autouse=True)
def emulated_radeon(request):
    if radeon := devices.radeon_of(request.node):
        with machine.emulating(radeon, with_self_check=False):
            yield
    else:
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A CPU tensor that missed the emulator would pass most tests too, so a kernel must run."""
    kernel = devices.emulation_of(item)["kernel"]
    if not devices.radeon_of(item) or kernel is None:
        return (yield)
    with witness.kernels_run("cpu") as names:
        result = yield
    assert cases.architecture_of(torch.empty(0)) and any(x.startswith(kernel) for x in names), names
    return result


new_process = trials.new_process
device = devices.fixture("cpu")  # there the quantized precisions run sageattn.reference
gpu = devices.fixture(None)  # for a test that only kernels can run, real or emulated


@pytest.fixture(scope="module", params=["fast", "accurate"])
def precision(request):
    return request.param


@pytest.fixture(scope="module", params=cases.recipes_of(None))
def recipe(request):
    """Every kernel: "fp8" is qk_dtype="fp8", and "exact" is ours even where SDPA would serve."""
    return _if_the_gpu_has(request.param)


@pytest.fixture(params=cases.quantized_recipes_of(None))
def quantized(request):
    return _if_the_gpu_has(request.param)


def _if_the_gpu_has(recipe):
    if recipe not in cases.recipes_of(cases.gpu_architecture()):
        pytest.skip(f"this architecture has no {recipe} kernels")
    return recipe
