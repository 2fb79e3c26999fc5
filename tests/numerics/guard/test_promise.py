"""On inputs that ruin 8 bits, each head is within 8%, and at most 0.1% of its rows 25% off."""

import pytest
import torch

from sageattn import watch_guard
from support.cases import attend
from support.hard_inputs import KINDS, Case, assert_promise, mixed_case

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]

CASES_AT_A_TIME = 100


def has_tripped(case, recipe, dtype=torch.bfloat16):
    with watch_guard() as report:
        out, _ = attend(*case.tensors(dtype), recipe, **case.options)
    assert_promise(out, case, dtype)
    return bool(report[0].any())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.emulated(count=3)
def test_each_kind_swept_through_the_threshold(device, precision, kind):
    """Bisection ends at the strongest input that stays in 8 bits, where the error is largest."""
    is_real = device == "cuda"

    def trips_at(level, dim):
        size = 2000 if is_real else 300
        return has_tripped(
            Case(device, 5, size, size, dim, 1 + is_real).add(kind, level), precision
        )

    for dim in (32, 64, 128) if is_real else (64,):
        low, high = 0, 1
        for _ in range(7 if is_real else 4):
            middle = (low + high) / 2
            low, high = (low, middle) if trips_at(middle, dim) else (middle, high)
        trips_at(1, dim)


@pytest.mark.parametrize("first", range(0, 2000, CASES_AT_A_TIME))
@pytest.mark.emulated(count=1)
def test_mixed_kinds(device, first):
    """A GPU runs each seed with `fast`, and every fourth with `accurate` too."""
    count, most_tokens = (CASES_AT_A_TIME, 2048) if device == "cuda" else (4, 320)
    outcomes = []
    for seed in range(first, first + count):
        case = mixed_case(device, seed, most_tokens)
        recipes = ["fast"] if seed % 4 else ["fast", "accurate"]
        outcomes += (has_tripped(case, recipe) for recipe in recipes)
    assert device != "cuda" or 0.2 < sum(outcomes) / len(outcomes) < 0.8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["ignored_keys", "rotary_offsets", "shared_query_direction"])
def test_the_strongest_inputs_trip_every_recipe(device, quantized, kind, dtype):
    assert has_tripped(Case(device, 0, 200, 300, 128).add(kind, 1), quantized, dtype)


@pytest.mark.parametrize(("channels", "keys"), [(4, 30), (5, 100)])
@pytest.mark.emulated(count=0)
def test_sharp_scores_on_values_with_few_channels(device, channels, keys):
    """The large channels of two heavy keys cancel by chance, in about one row of a thousand."""
    case = Case(device, channels - 3, 8192, keys, 128, 1)
    case.v[..., :channels] *= 50
    has_tripped(case.add("sharp_scores", 0.4), "fast")
