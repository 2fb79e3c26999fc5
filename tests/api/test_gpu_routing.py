"""What reaches the native ops on a GPU. CPU tensors stand in, and the ops only take notes."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from sageattn import attend, explain, patch_sdpa, quantize, sageattn, sageattn_varlen
from sageattn._core.types import Options, Problem
from sageattn._ops import dispatch
from support.host_fixtures import pretend_to_be_hopper
from support.tracing import compile_whole

FAST, ACCURATE, FP8, EXACT = 0, 1, 2, 3  # the last is float16's
NO_LIMIT = 2**30


@pytest.fixture
def calls(monkeypatch):
    """Pretends to be a GPU that quantizes from 100 keys on. Lists each native call's arguments."""
    scalars = "target recipe is_causal left right scale tripped has_few_keys"
    with pretend_to_be_hopper(
        monkeypatch,
        100,
        _attend=f"q k v mask q_offsets k_offsets out lse scratch {scalars}",
        _quantize=f"q k v mask packed keeps_queries {scalars}",
        _attend_quantized=f"q packed kv_heads keys mask out lse counter {scalars}",
    ) as noted:
        yield noted


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


LONG, SHORT = half(2, 4, 200, 64), half(2, 4, 20, 64)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (LONG, {}, (FAST, False, NO_LIMIT, NO_LIMIT)),
        (LONG, {"qk_dtype": "fp8"}, (FP8, False, NO_LIMIT, NO_LIMIT)),
        (LONG, {"window_size": (150, 500)}, (FAST, False, 150, NO_LIMIT)),
        (LONG, {"window_size": (5, 0)}, (EXACT, True, 5, NO_LIMIT)),
        (SHORT, {"attn_mask": half(20), "is_causal": True}, (EXACT, True, NO_LIMIT, NO_LIMIT)),
        (SHORT, {"window_size": (-1, 0)}, None),
        (LONG, {"dropout_p": 0.1}, None),
        (LONG, {"attn_mask": half(200).requires_grad_()}, None),
    ],
)
def test_dense(calls, x, options, expected):
    sageattn(x, x, x, **options)
    ran = [(each.recipe, each.is_causal, each.left, each.right) for each in calls]
    assert ran == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("q", "k"), [(LONG[0], LONG[0]), (LONG, LONG[:1, :1]), (LONG.view(2, 2, 2, 200, 64),) * 2]
)
def test_other_shapes_arrive_as_views(calls, q, k):
    mask = torch.ones(200, dtype=torch.bool)
    out = sageattn(q, k, k, attn_mask=mask)
    (ran,) = calls
    assert ran.q.dim() == 4 and ran.k.shape[0] == ran.q.shape[0] and out.shape == q.shape
    assert [x.data_ptr() for x in (ran.q, ran.k, ran.mask, ran.out)] == [
        x.data_ptr() for x in (q, k, mask, out)
    ]


def test_the_environment_picks_the_recipe_on_each_call(calls, monkeypatch):
    compiled = torch.compile(lambda x: sageattn(x, x, x), backend="eager", fullgraph=True)
    for setting, recipes in [("accurate", [1]), ("exact", []), ("fast", [0]), ("", [0])]:
        monkeypatch.setenv("SAGEATTN_PRECISION", setting)
        for function in (lambda x: sageattn(x, x, x), compiled):
            calls.clear()
            function(LONG), function(SHORT)
            assert [each.recipe for each in calls] == recipes
    monkeypatch.setenv("SAGEATTN_PRECISION", "best")
    assert explain(LONG, LONG, LONG, precision="fast").precision == "fast"
    with patch_sdpa(), pytest.raises(ValueError, match=r"SAGEATTN_PRECISION.*accurate.*'best'"):
        F.scaled_dot_product_attention(LONG, LONG, LONG)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_patch_passes_everything_on(calls, monkeypatch, is_compiled):
    def model(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask, scale=0.5)

    run = compile_whole(model) if is_compiled else model
    monkeypatch.setenv("SAGEATTN_PRECISION", "fast")
    for precision in ("accurate", None, "exact"):
        with patch_sdpa(precision=precision):
            run(LONG, half(1, 200)), run(SHORT, None)
    run(LONG, None)
    assert [(each.recipe, each.scale, each.mask.shape[3]) for each in calls] == [
        (ACCURATE, 0.5, 200),
        (FAST, 0.5, 200),
    ]


@pytest.mark.parametrize(("offsets", "recipe"), [([-1, 2**40], FAST), ([0, 50, 99, 200], EXACT)])
def test_packed(calls, offsets, recipe):
    x, given = half(200, 4, 64), torch.tensor(offsets)
    out, lse = sageattn_varlen(x, x, x, given, given, 0, 0, return_lse=True)
    (ran,) = calls
    assert ran.recipe == recipe and ran.q.shape == (1, 4, 200, 64)
    assert ran.k_offsets.dtype == torch.int32
    assert ran.q_offsets.tolist() == [min(max(each, 0), 2**31 - 1) for each in offsets]
    assert out.stride() == x.stride() and out.data_ptr() == ran.out.data_ptr()
    assert lse.shape == (4, 200)


def test_two_calls_with_queries(calls):
    q = SHORT.transpose(1, 2).contiguous()
    out = attend(quantize(q, q[:, :9, :2], q[:, :9, :2], "NHD", sm_scale=0.5))
    first, second = calls
    assert first.keeps_queries and first.recipe == second.recipe == FAST
    assert second.q is None and second.packed is first.packed
    assert (second.kv_heads, second.keys, second.scale) == (2, 9, 0.5)
    assert (out.shape, out.stride(), out.dtype) == (q.shape, q.stride(), q.dtype)


def test_two_calls_without_queries(calls):
    k, mask = SHORT[:, :2], torch.ones(2, 4, 1, 20, dtype=torch.bool)
    out = attend(quantize(None, k, k, attn_mask=mask, window_size=(50, 0)), LONG)
    first, second = calls
    assert not first.keeps_queries and first.q.shape == (2, 4, 1, 64)  # a stand-in
    assert first.mask.shape == second.mask.shape == mask.shape
    assert second.q is LONG and (second.left, second.right) == (50, 0) and out.shape == LONG.shape


def test_one_notice_for_each_reason_that_costs_a_gain(calls):
    def notices(device, length):
        dispatch.notice.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for dtype, dim in [(torch.float32, 64), (torch.half, 384), (torch.half, 512)] * 2:
                shape = (1, 2, length, dim)
                problem = Problem(dtype, shape, shape, dim)
                dispatch.plan(Options(), torch.device(device), problem)
        return [str(each.message) for each in caught]

    of_dtype, of_head_dim = notices("cuda", 200)
    assert "float16" in of_dtype and "head dim" in of_head_dim
    assert notices("cuda", 20) == notices("cpu", 200) == []
