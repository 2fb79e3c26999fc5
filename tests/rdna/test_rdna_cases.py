"""The cases of NVIDIA's kernels, emulated on one target of each RDNA instruction set.

Each test runs a sample of its cases. `--all-cpu-variants` runs every one.
"""

import functools
import inspect

import pytest

from api import test_sparse_calls
from numerics.dense import (
    test_accuracy,
    test_exact,
    test_hard_values,
    test_masks,
    test_nan,
    test_properties,
    test_two_calls,
    test_varlen,
    test_views,
    test_windows,
)
from numerics.sparse import (
    test_sparse_block_masks,
    test_sparse_pv_skip,
    test_sparse_regrouping,
    test_sparse_selection,
)
from rdna import machine, runtime
from rdna.marks import needs_llvm
from sageattn._core import targets

pytestmark = needs_llvm

CASES_PER_TARGET, SPARSE_CASES_PER_TARGET = 2, 1
FEWER_CASES = {  # of the slow ones
    "test_attention_sink": 1,
    "test_empty_prompt": 1,
    "test_key_padding": 1,
    "test_many_sequences_of_any_length": 1,
    "test_most_blocks_hidden": 1,
    "test_tails_after_a_call_full_of_nan": 1,
    "test_within_rounding_of_the_math_backend": 1,
}
CHOSEN_CASES = {  # of the slowest: what `auto` quantizes to on each family
    "test_any_call": [
        {"target": "gfx1100", "recipe": "accurate"},
        {"target": "gfx1201", "recipe": "fast"},
    ],
    "test_many_faint_keys_still_count": [
        {"target": "gfx1151", "recipe": "accurate", "dim": 64},
        {"target": "gfx1201", "recipe": "fast", "dim": 64},
    ],
}
PARTLY_OF_SDPA = {
    "test_auto_keeps_the_mask_where_it_does_not_quantize",
    "test_output_has_the_memory_order_of_q",
    "test_views_through_sdpa",
}


@pytest.fixture(scope="module", params=runtime.GENERATIONS)
def target(request):
    with machine.emulating(request.param, with_self_check=False):
        yield request.param


@pytest.fixture
def device(target):
    return "cpu"


@pytest.fixture
def gpu(device):
    return device


quantized = test_sparse_selection.quantized


def has_a_kernel(case):
    is_fp8 = "fp8" in (case.get("recipe"), case.get("quantized"))
    return not is_fp8 or "fp8" in targets.TARGETS[case["target"]].family.recipes


def emulated(test):
    """A copy of a test that also proves that an attention kernel ran."""

    @functools.wraps(test)
    def copy(**arguments):
        machine.kernels_run()
        test(**arguments)
        assert any(name.startswith("attend_") for name in machine.kernels_run())

    usual = SPARSE_CASES_PER_TARGET if "sparse" in test.__module__ else CASES_PER_TARGET
    count = FEWER_CASES.get(test.__name__, usual)
    chosen = CHOSEN_CASES.get(test.__name__)
    return pytest.mark.sampled(count, per="target", among=has_a_kernel, chosen=chosen)(copy)


for module in (
    *(test_accuracy, test_exact, test_hard_values, test_masks, test_nan, test_properties),
    *(test_two_calls, test_varlen, test_views, test_windows),
    *(test_sparse_block_masks, test_sparse_pv_skip, test_sparse_regrouping, test_sparse_selection),
):
    for name, test in inspect.getmembers(module, inspect.isfunction):
        takes_device = {"device", "gpu"} & inspect.signature(test).parameters.keys()
        if name.startswith("test_") and takes_device and name not in PARTLY_OF_SDPA:
            globals()[f"{module.__name__.split('.')[-1]}__{name.removeprefix('test_')}"] = emulated(
                test
            )
del test
test_sparse_calls__views = emulated(test_sparse_calls.test_views_with_tails_give_the_same_bits)
