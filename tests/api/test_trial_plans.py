"""What `auto` makes of a trial's timings, and how a trial's times become timings."""

import pytest
import torch

from sageattn._backends import trial
from sageattn._core.targets import TARGETS
from sageattn._core.types import SDPA, Hardware, Options, Problem, SparseCall, Timing
from sageattn._plan import attention as planner
from sageattn._plan import cost
from support.trials import timing

LONG = (1, 12, 8192, 128)
RTX = Hardware("sm89", TARGETS["sm89"], 128, TARGETS["sm89"].family.recipes)
TIMES = {SDPA: 1, "exact": 3, "accurate": 3, "accurate_fp16_sums": 3, "fast_int8": 3}


def problem(q=LONG, k=LONG, **more):
    return Problem(torch.bfloat16, q, k, q[3], **more)


def choose(times, options=None, **more):
    timings = {
        name: each if isinstance(each, Timing) else timing(each)
        for name, each in (TIMES | times).items()
        if each
    }
    return planner.choose(options or Options(), RTX._replace(timings=timings), problem(**more))


@pytest.mark.parametrize(
    ("times", "recipe", "backend"),
    [
        ({}, "exact", "sdpa"),
        ({"fast_int8": 0.975}, "exact", "sdpa"),
        ({"fast_int8": 0.95}, "fast_int8", "sm89"),
        ({"fast_int8": 0.5, "accurate": 0.504}, "accurate", "sm89"),
        ({"fast_int8": 0.5, "accurate": 0.51}, "fast_int8", "sm89"),
        ({"fast_int8": 0.6, "accurate_fp16_sums": 0.5}, "accurate_fp16_sums", "sm89"),
        ({"exact": 0.9, "fast_int8": 0.89}, "exact", "sm89"),
        ({SDPA: None}, "exact", "sm89"),
        ({"fast_int8": None, "accurate": 0.9}, "accurate", "sm89"),
    ],
)
def test_the_fastest_wins_and_a_tie_goes_to_the_more_exact(times, recipe, backend):
    plan = choose(times)
    assert (plan.recipe.name, plan.backend) == (recipe, backend)


def test_the_reason_is_the_measured_one():
    assert "fast_int8 has 2.00 times SDPA's speed" in choose({"fast_int8": 0.5}).reason
    assert "fast_int8 has 0.50 times SDPA's speed" in choose({"fast_int8": 2}).reason
    untimed = planner.choose(Options(), RTX, problem())
    assert untimed.backend == "sdpa" and "sageattn tune" in untimed.reason


def test_the_choice_follows_the_keys_and_the_mask():
    times = {SDPA: timing(1, masked=2), "fast_int8": timing(0.5, per_query=1000)}
    few = (1, 12, 1024, 128)
    assert choose(times).precision == "fast"
    assert choose(times, k=few).backend == "sdpa"
    assert choose(times, k=few, mask_dtype=torch.bool).precision == "fast"
    assert choose(times, k=few, mask_dtype=torch.bfloat16, has_mask_rows=True).backend == "sdpa"


def test_where_torch_cannot_fuse_the_rival_is_our_exact_kernel():
    assert choose({"fast_int8": 2}, torch_fuses=False).precision == "fast"
    assert choose({"fast_int8": 4}, torch_fuses=False).backend == "sm89"


@pytest.mark.parametrize(
    "options", [Options(precision="accurate"), Options(auto_precision="accurate")]
)
def test_a_named_precision_stands_and_the_trial_picks_its_sums(options):
    assert planner.wants_trial(options, RTX, problem())
    assert choose({"accurate_fp16_sums": 2.98}, options).recipe.name == "accurate"
    assert choose({"accurate_fp16_sums": 2}, options).recipe.name == "accurate_fp16_sums"


@pytest.mark.parametrize(
    ("options", "call"),
    [
        (Options(), {"sparse_call": SparseCall()}),
        (Options(auto_sparse="0.25"), {"may_be_sparse": True}),
    ],
    ids=["sparse_sageattn", "the variable"],
)
def test_a_recipe_that_loses_when_dense_may_run_sparse(options, call):
    plan = choose({"accurate": 1.1}, options, **call)
    assert plan.is_sparse and plan.precision == "accurate"
    assert not choose({}, options, **call).is_sparse


@pytest.mark.parametrize(
    ("options", "call"),
    [
        (Options(), {"q": (1, 12, 256, 128)}),
        (Options(), {"k": (1, 12, 77, 128)}),
        (Options(), {"needs_gradients": True}),
        (Options(precision="fast"), {}),
        (Options(precision="exact"), {}),
        (Options(auto_precision="exact"), {}),
        (Options(qk_dtype="fp8"), {}),
    ],
)
def test_only_a_long_call_with_a_choice_wants_a_trial(options, call):
    assert planner.wants_trial(Options(), RTX, problem())
    assert not planner.wants_trial(options, RTX, problem(**call))
    assert not planner.wants_trial(Options(), RTX._replace(target=TARGETS["sm90"]), problem())


@pytest.mark.parametrize("multiprocessors", [2, 4, 20, 82, 132, 188])
@pytest.mark.parametrize("head_dim", [40, 256])
def test_the_fit_finds_the_costs_that_made_the_times(multiprocessors, head_dim):
    costs = Timing(2e-5, 2e-12, 3e-10, 5e-10, 1.25, 1.5, 0.01)
    sizes = trial._sizes(multiprocessors, head_dim)
    works = [cost.Workload((1, h, q, head_dim), (1, h, k, head_dim)) for h, q, k in sizes]
    works += works[0]._replace(is_masked=True), works[0]._replace(is_biased=True)
    fitted = trial._fitted(sizes, [cost.seconds(work, costs) for work in works], 0.01)
    assert fitted == pytest.approx(costs, rel=1e-6, abs=0)
    assert max(heads * queries for heads, queries, _ in sizes) * head_dim <= trial._MOST_ENTRIES


@pytest.mark.parametrize(
    "seconds", [[0] * 6, [1e-5, 1e-3, 2e-3, 3e-4, 1e-3, 1e-3], [1, 0, 0, 1, 0, 0]]
)
def test_times_that_make_no_sense_still_give_a_plan(seconds):
    fitted = trial._fitted(trial._sizes(128, 128), seconds, 0.01)
    assert min(fitted) >= 0 and fitted.per_score > 0
    assert choose(dict.fromkeys(TIMES, fitted)).backend == "sdpa"
