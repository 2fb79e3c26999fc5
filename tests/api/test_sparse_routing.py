"""What reaches the native sparse ops on a GPU. CPU tensors stand in, and the ops take notes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from sageattn import explain, patch_sdpa, sageattn, sparse_sageattn
from sageattn._core import sparsity
from sageattn._core.grouping import Grouping
from sageattn._core.sparsity import Selection
from support.host_fixtures import pretend_to_be_hopper
from support.tracing import compile_whole

FAST, ACCURATE, EXACT = 0, 1, 3
SCALARS = "target recipe is_causal left right scale"
SIDES = " ".join(f"{x}{field}" for x in "qk" for field in ("", *Grouping._fields[1:]))
SELECTION = " ".join(Selection._fields)


@pytest.fixture
def calls(monkeypatch):
    """Pretends to be a GPU that quantizes from 1000 keys on, with blocks of 192 queries."""
    with pretend_to_be_hopper(
        monkeypatch,
        1000,
        _attend=f"q k v mask q_offsets k_offsets out lse scratch {SCALARS}",
        _regroup=f"{SIDES} diffuse_heads scratch target recipe",
        _attend_selected=f"q k v mask {SELECTION} out lse chosen scratch {SCALARS}",
        _attend_blocks=f"q k v blocks block_keys out lse scratch {SCALARS}",
        _block_queries=lambda *_: 192,
        _regroup_bytes=lambda *_: 16,
        _selection_bytes=lambda *_: 16,
    ) as noted:
        yield noted


def half(length, heads=4):
    return torch.zeros(2, heads, length, 8, dtype=torch.float16)


def ran(calls):
    return ["dense" if each.op == "_attend" else each.op.split("_")[-1] for each in calls]


@pytest.mark.parametrize(
    ("length", "options", "expected"),
    [
        (8192, {}, ["regroup", "selected"]),
        (8191, {}, ["dense"]),
        (8191, {"topk": 0.5}, ["selected"]),
        (8191, {"regroup": True}, ["regroup", "selected"]),
        (8192, {"regroup": False}, ["dense"]),
        (8192, {"regroup": False, "cdf": 0.9}, ["selected"]),
        (8192, {"is_causal": True, "topk": 0.5}, ["selected"]),
        (8192, {"is_causal": True}, ["dense"]),
        (8192, {"attn_mask": torch.ones(8192, 1, dtype=torch.bool), "cdf": 0.9}, ["selected"]),
        (8192, {"attn_mask": torch.ones(8192).expand(8192, -1)}, ["regroup", "selected"]),
        (4095, {"topk": 0.5}, ["dense"]),
        (200, {}, []),
        (200, {"precision": "fast", "regroup": True}, ["regroup", "selected"]),
    ],
)
def test_the_path(calls, length, options, expected):
    x = half(length)
    sparse_sageattn(x, x, x, **options)
    assert ran(calls) == expected


@pytest.mark.parametrize(
    ("length", "regroup", "path"),
    [
        (8192, None, "selected"),
        (8191, None, "dense"),
        (8191, True, "selected"),
        (8192, False, "dense"),
    ],
)
def test_the_default_rule_trusts_an_order_only_if_it_was_regrouped(calls, length, regroup, path):
    x = half(length)
    _, order = sparse_sageattn(x, x, x, topk=0.5, regroup=regroup, return_order=True)
    calls.clear()
    sparse_sageattn(x, x, x, regroup=order)
    assert ran(calls) == [path]


@pytest.mark.parametrize("mask", [None, torch.ones(2, 1, 1, 9000, dtype=torch.bool)])
def test_the_tensors_are_as_the_ops_need_them(calls, mask):
    q, k = half(8200), half(9000, heads=2)
    ranges = {"exact_queries": [(8000, 8200)], "exact_keys": [(5, 6)]}
    sparse_sageattn(q, k, k, topk=0.25, attn_mask=mask, **ranges)
    regroup, selected = calls
    for tensor, shape, dtype in [
        (regroup.qorder, (2, 4, 8200), torch.int32),
        (regroup.korder, (2, 2, 9000), torch.int32),
        (regroup.qspans, (2, 4, 2), torch.int32),
        (regroup.kspans, (2, 2, 2), torch.int32),
        (selected.rule, (4, 3), torch.float32),
        (selected.pinned_queries, (2, 4, 43), torch.bool),
        (selected.pinned_keys, (2, 2, 71), torch.bool),
    ]:
        assert (tensor.shape, tensor.dtype) == (shape, dtype) and tensor.is_contiguous()
    assert selected.query_order is regroup.qorder and selected.key_order is regroup.korder
    assert regroup.qspans[1, 3].tolist() == [200, 8000]
    assert regroup.kspans[0, 0].tolist() == [1, 8999]
    assert selected.pinned_queries[0, 0].nonzero().flatten().tolist() == [0, 1]
    assert selected.rule[3].tolist() == [0.25, 0, math.inf]
    assert mask is None or selected.mask.shape == (2, 4, 1, 9000)


def test_a_plain_call_runs_no_torch_kernel(calls):
    x = half(5000)
    sparse_sageattn(x, x, x, topk=0.5)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        sparse_sageattn(x, x, x, topk=0.5)
    assert ran(calls) == ["selected"] * 2
    assert {event.name for event in trace.events() if "empty" not in event.name} == set()


@pytest.mark.parametrize(
    ("queries", "keys", "is_sparse"), [(4096, 8192, True), (4095, 8192, False), (9000, 8192, False)]
)
def test_the_switch_reaches_a_stream_on_its_past(calls, monkeypatch, queries, keys, is_sparse):
    monkeypatch.setenv("SAGEATTN_SPARSE", "1")
    sageattn(half(queries), half(keys), half(keys))
    assert ran(calls) == (["regroup", "selected"] if is_sparse else ["dense"])


@pytest.mark.parametrize(("rule", "probes"), [({"topk": 0.5}, 64), ({}, 256)])
def test_a_plan_is_probed_but_neither_regrouped_nor_ranked(calls, rule, probes):
    x = half(8192)
    sparse_sageattn(x, x, x, plan=sparse_sageattn(x, x, x, return_plan=True, **rule)[1])
    assert ran(calls) == ["regroup", "selected", "selected"]
    _, first, second = calls
    assert second.rule is None and second.tiers is first.tiers
    assert second.head_plans is first.head_plans
    assert second.key_order is first.key_order and first.probes == second.probes == probes


def test_the_kernels_never_write_to_a_kept_order(calls):
    x = half(300)[:1, :1]
    for _ in range(2):
        sparse_sageattn(x, x, x, regroup=True, precision="fast")
        assert calls[-2].qorder.flatten().tolist() == list(range(300))
        calls[-2].qorder.zero_()


@pytest.mark.parametrize(("length", "recipe"), [(1100, FAST), (300, EXACT)])
@pytest.mark.parametrize("size", [(128, 64), (64, 128)])
@pytest.mark.parametrize("has_padding", [False, True])
def test_a_block_mask_arrives_in_stripes(calls, length, recipe, size, has_padding):
    x, tokens = half(length), torch.arange(length)
    blocks = torch.rand(4, *(math.ceil(length / side) for side in size)) < 0.5
    mask = (tokens < torch.tensor([[200], [250]]))[:, None, None] if has_padding else None
    sparse_sageattn(x, x, x, block_mask=blocks, attn_mask=mask)
    (call,) = calls
    assert ran(calls) == ["blocks"]
    assert (call.recipe, call.block_keys) == (recipe, 1 if has_padding else 64)
    expected = blocks[None, :, tokens[::64, None] // size[0], tokens[:: call.block_keys] // size[1]]
    assert torch.equal(call.blocks, expected & mask if has_padding else expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_switches_reach_only_long_self_attention(calls, monkeypatch, is_compiled):
    def model(x, text):
        for q, k in ((x, x), (x, text), (text, text)):
            x = x + F.scaled_dot_product_attention(q, k, k)[:, :, :1]
        return x

    run = compile_whole(model) if is_compiled else model
    default = sparsity.rule_of(None, None, None, half(1))[0][0].tolist()
    for variable, sparse, rule in [
        ("", None, None),
        ("1", None, default),
        ("0.5", None, [0.5, 0, math.inf]),
        ("0", None, None),
        ("1", False, None),
        ("0", True, default),
        ("1", 0.25, [0.25, 0, math.inf]),
    ]:
        monkeypatch.setenv("SAGEATTN_SPARSE", variable)
        calls.clear()
        with patch_sdpa(precision="accurate", sparse=sparse):
            run(half(8192), half(2000))
        assert ran(calls) == (["regroup", "selected"] if rule else ["dense"]) + ["dense"] * 2
        assert not rule or (calls[1].rule[0].tolist(), calls[1].recipe) == (rule, ACCURATE)


def test_the_variable_governs_auto_alone(calls, monkeypatch):
    x = half(8192, heads=1)
    monkeypatch.setenv("SAGEATTN_SPARSE", "0.5")
    assert "sparse with topk=0.5" in str(explain(x, x, x))
    sageattn(x, x, x), sageattn(x, x, x, precision="fast")
    sparse_sageattn(x, x, x, block_mask=torch.ones(64, 64).bool(), attn_mask=half(1)[0, 0, 0, :1])
    assert ran(calls) == ["regroup", "selected", "dense", "dense"]
    monkeypatch.setenv("SAGEATTN_SPARSE", "1")
    assert ["sparse" in str(explain(x, x, x, is_causal=each)) for each in (False, True)] == [1, 0]
    for setting in ("yes", "25", "nan"):
        monkeypatch.setenv("SAGEATTN_SPARSE", setting)
        with pytest.raises(ValueError, match=f"SAGEATTN_SPARSE must be.*'{setting}'"):
            sageattn(x, x, x)


@pytest.mark.parametrize(
    ("sparse", "error"), [(1, ValueError), (0.0, ValueError), ("1", TypeError)]
)
def test_a_bad_patch_changes_nothing(sparse, error):
    before = F.scaled_dot_product_attention
    with pytest.raises(error, match="sparse must be"):
        patch_sdpa(sparse=sparse)
    assert F.scaled_dot_product_attention is before


def test_a_plan_under_a_window_that_hides_nothing_has_the_order_of_its_call(calls):
    x, window = half(8192), {"window_size": (8192, 8192)}
    plan = sparse_sageattn(x, x, x, topk=0.25, return_plan=True, **window)[1]
    sparse_sageattn(x, x, x, plan=plan, **window)
    assert ran(calls) == ["selected"] * 2 and calls[0].key_order is calls[1].key_order is None


def test_the_patch_warns_that_exact_calls_cannot_be_sparse():
    with pytest.warns(UserWarning, match="`sparse` has no effect"):
        patch_sdpa(precision="exact", sparse=True).restore()
