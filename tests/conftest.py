"""The devices and precisions that tests run on. A GPU test skips, or fails, where there is none."""

import random
from collections import Counter, defaultdict

import pytest
import torch

from sageattn._backends.native import library

pytest.register_assert_rewrite("support")
from support import cases  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that would skip for lack of a GPU",
    )
    parser.addoption(
        "--all-cpu-variants",
        action="store_true",
        help="run the tests marked thinned_on_cpu or sampled in full, which takes hours",
    )
    parser.addoption(
        "--fuzz-factor", type=int, default=1, help="run the fuzz test so many times as long"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU that this build has kernels for")
    config.addinivalue_line(
        "markers",
        "thinned_on_cpu: the CPU runs each value of each parameter; a GPU runs every combination",
    )
    config.addinivalue_line(
        "markers",
        "sampled(count, per, among, chosen): `count` variants run for each value of `per`, "
        "drawn from `chosen` if that is given",
    )


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    spare, thinned, sampled = set(), defaultdict(list), defaultdict(list)
    runs_all = config.getoption("--all-cpu-variants")
    for item in items:
        variant = item.callspec.params if hasattr(item, "callspec") else {}
        if mark := item.get_closest_marker("sampled"):
            chosen = None if runs_all else mark.kwargs.get("chosen")
            if mark.kwargs["among"](variant) and (chosen is None or variant in chosen):
                seed = f"{item.originalname} {variant[mark.kwargs['per']]}"
                sampled[seed, mark.args[0]].append(item)
            else:
                spare.add(item)
        elif variant.get("device") == "cpu" and item.get_closest_marker("thinned_on_cpu"):
            thinned[item.function].append(item)
    if not runs_all:
        spare.update(item for each in thinned.values() for item in spare_variants(each))
        for (seed, count), each in sampled.items():
            each.sort(key=lambda item: item.name)
            random.Random(seed).shuffle(each)
            spare.update(each[count:])
    config.hook.pytest_deselected(items=[item for item in items if item in spare])
    items[:] = [item for item in items if item not in spare]


def spare_variants(items):
    """Those left once every value has been used, taking the least used values first."""
    left = {item: [(n, repr(x)) for n, x in item.callspec.params.items()] for item in items}
    uses = Counter()
    while needed := [item for item in left if not all(uses[value] for value in left[item])]:
        uses.update(left.pop(min(needed, key=lambda item: sum(uses[x] for x in left[item]))))
    return left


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


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On the CPU the quantized precisions run sageattn.reference; on a GPU, the kernels."""
    return request.param


@pytest.fixture(scope="module", params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """The device of a test that only kernels can run, real or emulated."""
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
