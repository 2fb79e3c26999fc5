"""`Schedule` with no host: steps, layers, plans, exact tokens and bad settings."""

import warnings
import weakref
from dataclasses import replace

import pytest
import torch

import sageattn
from sageattn import Report, Schedule
from sageattn._backends import trial
from sageattn._backends.native import library
from sageattn._core.types import SDPA
from sageattn._integrations import schedule as module
from support.bounds import RELATIVE_L1
from support.cases import assert_same_bits, gaussian, random_mask, relative_l1
from support.oracle import exact_output
from support.schedules import kind_of, self_attention, sparse_calls
from support.sparse_cases import clustered
from support.trials import timing

TOKENS = 512
pytestmark = pytest.mark.usefixtures("auto_quantizes")


def schedule_of(**settings):
    return Schedule(**{"precision": "fast", "sparse": 0.5, "min_tokens": TOKENS, **settings})


def inputs_on(device, keys=TOKENS):
    return gaussian(device, TOKENS, keys, 64, heads=1)


def denoise(schedule, device, steps, layers=1, passes=1, **of_pass):
    for step in range(steps):
        for _ in range(passes):
            schedule.begin(step, steps, **of_pass)
            for layer in range(layers):
                schedule.attention(inputs_on(device), layer)


@pytest.mark.parametrize(
    ("settings", "sparse_steps"), [({}, range(2, 10)), ({"sparse_steps": (0, 0.7)}, range(7))]
)
def test_the_sparse_steps(device, settings, sparse_steps):
    with Report() as report:
        denoise(schedule_of(**settings), device, 10)
    assert [x.step for x in report.calls if kind_of(x) == "sparse"] == [*sparse_steps]


def test_dense_and_exact_layers(device):
    schedule = schedule_of(sparse_steps=(0, 1), dense_layers=[0], exact_layers=range(2, 3))
    with Report() as report:
        denoise(schedule, device, 1, layers=3)
    assert self_attention(report, TOKENS) == [(0, 0, "fast"), (0, 1, "sparse"), (0, 2, "SDPA")]
    assert [x.reason for x in report.calls[::2]] == [
        f"its layer is kept {x}" for x in ("dense", "exact")
    ]


def test_each_layer_and_pass_reuses_its_own_plan_for_so_many_steps(device):
    schedule = schedule_of(sparse_steps=(0, 1), plan_steps=3)
    with sparse_calls() as calls:
        denoise(schedule, device, 5, layers=2, passes=2)
    steps = [calls[i : i + 4] for i in range(0, 20, 4)]
    for made, users in ((0, (1, 2)), (3, (4,))):
        assert all(call.plan is None for call in steps[made])
        for step in users:
            for first, later in zip(steps[made], steps[step], strict=True):
                assert later.plan is first.results[-1]


@pytest.mark.parametrize("plan_steps", [1, 100])
def test_no_plan_outlives_its_last_use(device, plan_steps):
    schedule = schedule_of(sparse_steps=(0, 0.5), plan_steps=plan_steps)
    with sparse_calls() as calls:
        denoise(schedule, device, 4)
    plans = [weakref.ref(call.results[-1]) for call in calls if call.return_plan]
    calls.clear()
    assert [plan() for plan in plans] == [None] * (plan_steps > 1)


def test_a_step_that_never_ends_keeps_few_plans(device):
    with sparse_calls() as calls:
        schedule = schedule_of(sparse_steps=(0, 1))
        for _ in range(7):
            schedule.begin(0, 10)
            schedule.attention(inputs_on(device), 0)
    assert [call.return_plan for call in calls] == [True] * 4 + [False] * 3


def test_the_default_budget_skips_blocks_of_a_causal_call_too(device):
    q, k, v = clustered(device, 1300, 1300, 64, in_runs=True, heads=1)
    with Report() as report:
        schedule_of(sparse=True).attention([2 * q, k, v], 0, is_causal=True)
    assert report.calls[0].density < 1


def test_a_run_that_was_cut_short_leaves_no_plan_to_the_next(device):
    schedule = schedule_of(sparse_steps=(0, 1))
    with sparse_calls() as calls:
        for step in (0, 1, 0):
            schedule.begin(step, 10)
            schedule.attention(inputs_on(device), 0)
    assert [call.plan is None for call in calls] == [True, False, True]


@pytest.mark.parametrize(
    ("of_pass", "cross_keys", "known", "expected"),
    [
        ({"prompt_lengths": [20, 10]}, None, (), [(0, 30), (482, 512)]),
        ({"prompt_lengths": [20, 10]}, 20, (), [(0, 10), (502, 512)]),
        ({"prompt_lengths": [20]}, 20, (), []),
        ({"prompt_lengths": [20]}, 4, (), [(0, 20), (492, 512)]),  # an image adapter's keys
        ({"prompt_lengths": [20], "shards": 2}, None, (), [(0, 20), (236, 276), (492, 512)]),
        ({"prompt_lengths": [300]}, None, (), [(0, 300), (300, 512)]),
        ({"prompt_lengths": [20]}, None, [(100, 140), (0, 20)], [(0, 20), (100, 140)]),
    ],
)
def test_the_exact_tokens(device, of_pass, cross_keys, known, expected):
    schedule = schedule_of(sparse_steps=(0, 1))
    schedule.begin(0, 1, **of_pass)
    if cross_keys:
        schedule.attention(inputs_on(device, cross_keys), 0)
    with sparse_calls() as calls:
        schedule.attention(inputs_on(device), 0, exact_tokens=known)
    assert calls[0].exact_queries == calls[0].exact_keys == expected


def test_a_budget_switches_sparsity_on_also_for_a_stream(device):
    schedule = schedule_of(sparse=None, max_error=0.05)
    with sparse_calls() as calls:
        for keys in (TOKENS // 2, 3 * TOKENS):
            schedule.attention(inputs_on(device, keys), 0)
    assert [(call.topk, call.max_error) for call in calls] == [(None, 0.05)]


def test_a_plan_serves_only_calls_with_its_exact_tokens_and_kind_of_mask(device):
    schedule = schedule_of(sparse_steps=(0, 1))
    with sparse_calls() as calls:
        for step, options in enumerate([{}, {"is_causal": True}, {"exact_tokens": [(0, 9)]}, {}]):
            schedule.begin(step, 10)
            schedule.attention(inputs_on(device), 0, **options)
    assert [call.plan is None for call in calls] == [True, True, True, False]


@pytest.mark.parametrize("kind", ["keys", "rows", "causal"])
def test_a_sparse_call_keeps_its_mask_scale_and_lse(device, kind):
    shape = {"keys": (1, TOKENS), "rows": (TOKENS, TOKENS)}.get(kind)
    options = {"attn_mask": random_mask(device, *shape)} if shape else {"is_causal": True}
    options |= {"sm_scale": 0.2, "return_lse": True}
    schedule, inputs = schedule_of(sparse_steps=(0, 1)), inputs_on(device)
    expected = sageattn.sparse_sageattn(*inputs, topk=0.5, precision="fast", **options)
    for step in range(2):
        schedule.begin(step, 2)
        assert_same_bits(schedule.attention(inputs, 0, **options), expected)


def test_a_call_in_rounds_of_heads_is_not_made_in_two(monkeypatch):
    explain, inputs = module.attention.explain, list(inputs_on("cpu"))
    monkeypatch.setattr(module.attention, "explain", lambda *x: replace(explain(*x), round_heads=1))
    out = schedule_of(sparse=False).attention(inputs, 0, consume=True)
    assert_same_bits([out], [sageattn.sageattn(*inputs, precision="fast")])


def test_consumed_inputs_are_gone_before_the_output_is_made(device, monkeypatch):
    inputs = inputs_on(device)
    expected, references = exact_output(*inputs), [weakref.ref(x) for x in inputs]

    def attend(quantized, **options):
        assert [each() for each in references] == [None] * 3
        return sageattn.attend(quantized, **options)

    monkeypatch.setattr(module, "attend", attend)
    with Report() as report:
        out = schedule_of(sparse=False).attention(inputs, 0, consume=True)
    assert not inputs and relative_l1(out, expected) <= RELATIVE_L1["fast"]
    assert [kind_of(call) for call in report.calls] == ["fast"] and report.calls[0].error > 0


@pytest.mark.parametrize(("name", "sparse"), [("sparse_sageattn", 0.5), ("quantize", False)])
def test_a_lack_of_memory_leaves_one_dense_call(device, monkeypatch, name, sparse):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(module, name, fail)
    with Report() as report:
        out = schedule_of(sparse=sparse).attention(inputs_on(device), 0, consume=True)
    assert relative_l1(out, exact_output(*inputs_on(device))) <= RELATIVE_L1["fast"]
    assert [kind_of(call) for call in report.calls] == ["fast"]


def test_the_variables_are_the_defaults(device, monkeypatch):
    monkeypatch.setenv("SAGEATTN_PRECISION", "accurate")
    monkeypatch.setenv("SAGEATTN_SPARSE", "0.25")
    with sparse_calls() as calls:
        for sparse in (None, False):
            Schedule(sparse=sparse, min_tokens=TOKENS).attention(inputs_on(device), 0)
    assert [(call.topk, call.precision) for call in calls] == [(0.25, "accurate")]


@pytest.mark.parametrize(
    ("settings", "steps", "message"),
    [
        ({"min_tokens": TOKENS + 1}, 2, "512 tokens, which is below min_tokens"),
        ({}, 1, "none of the 1 steps"),
    ],
)
def test_sparsity_without_effect_warns(settings, steps, message):
    with pytest.warns(UserWarning, match=message):
        denoise(schedule_of(**settings), "cpu", steps)


def test_sparse_calls_run_where_only_skipping_beats_sdpa(monkeypatch):
    real = library.hardware_of(torch.device("cpu"))
    untimed = real._replace(target=real.target._replace(cost_model=None), multiprocessors=1)
    monkeypatch.setattr(library, "hardware_of", lambda _: untimed)
    monkeypatch.setattr(trial, "timings", lambda *_: {SDPA: timing(1), "accurate": timing(1.2)})
    schedule = schedule_of(precision=None, dense_layers=[0])
    with Report() as report:
        for layer in range(2):
            schedule.attention(inputs_on("cpu", 4096), layer)
    assert [x.path for x in report.calls] == ["SDPA", "sparse accurate on reference"]


@pytest.mark.parametrize("tokens", [[(50, 10)], [(-20, -1)]])
def test_bad_exact_tokens_and_shards(tokens):
    with pytest.raises(ValueError, match="exact_tokens needs 0 <= start <= stop"):
        schedule_of().attention(inputs_on("cpu"), 0, exact_tokens=tokens)
    with pytest.raises(ValueError, match="shards must be at least 1"):
        schedule_of().begin(0, 1, shards=0)


def test_sparsity_in_float32_warns_and_otherwise_nothing_does():
    with pytest.warns(UserWarning, match="only quantized calls can be sparse.*float32"):
        schedule_of().attention([x.float() for x in inputs_on("cpu")], 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        denoise(schedule_of(exact_layers=[0]), "cpu", 2, layers=2)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"precision": "best"}, ValueError, "precision must be one of"),
        ({"sparse": 1.5}, ValueError, "topk above 0 and below 1"),
        ({"sparse": True, "precision": "exact"}, ValueError, "only quantized calls"),
        ({"sparse_steps": 0.2}, TypeError, "two fractions"),
        ({"sparse_steps": (4, 20)}, ValueError, "between 0 and 1"),
        ({"sparse_steps": (0.5, 0.5)}, ValueError, "start before they end"),
        ({"dense_layers": "0"}, TypeError, "list of layers"),
        ({"exact_layers": [-1]}, ValueError, "at least 0"),
        ({"plan_steps": 0}, ValueError, "at least 1"),
        ({"min_tokens": 1.5}, TypeError, "an integer"),
        ({"max_error": 2}, ValueError, "between 0 and 1"),
        ({"max_error": 0.1, "sparse": False}, ValueError, "budget of sparse calls"),
        ({"topk": 0.5}, TypeError, "topk"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        Schedule(**settings)
