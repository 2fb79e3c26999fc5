"""The values of `attention_with_kvcache`. Every cache holds NaN wherever it is not filled."""

import pytest
import torch

from support import cases, devices
from support.cache_cases import assert_close, check, expected, filled
from support.witness import kernels_run

pytestmark = pytest.mark.emulated(kernel="")

device = devices.fixture("sdpa")  # the CPU copies the cache for it

DECODE_AND_PREFILL = pytest.mark.parametrize("queries", [3, 20])


@pytest.mark.parametrize("dim", [64, 96, 128, 256, 512])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (8, 2), (7, 1), (32, 1)])
@pytest.mark.parametrize("page", [None, 16, 48, 256])
@pytest.mark.parametrize("splits", [0, 1, 2, 7, 40])
@pytest.mark.emulated(count=12)
def test_decode_with_tails(gpu, dim, dtype, heads, kv_heads, page, splits):
    check(filled(gpu, [333, 1, 64], 1, heads, kv_heads, dim, dtype, page), splits)


@pytest.mark.parametrize(
    ("dim", "heads", "kv_heads", "page", "splits"),
    [
        (64, 2, 2, None, 0),
        (96, 8, 2, 16, 1),
        (128, 7, 1, 48, 2),
        (256, 32, 1, 256, 7),
        (512, 8, 2, 16, 40),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sdpa_decodes_with_tails_whatever_the_splits(dim, dtype, heads, kv_heads, page, splits):
    check(filled("cpu", [333, 1, 64], 1, heads, kv_heads, dim, dtype, page), splits)


@pytest.mark.parametrize(("length", "is_split"), [(333, False), (600, True)])
def test_left_to_us_only_a_long_cache_is_split(gpu, length, is_split):
    case = filled(gpu, [length, 1], dim=64, page=16)
    with kernels_run(gpu) as names:
        result = case.attend()
    assert_close(result, expected(case))
    assert names and any("merge" in name for name in names) == is_split


@pytest.mark.thinned_on_cpu
@pytest.mark.parametrize("queries", [2, 8, 9, 150])
@pytest.mark.parametrize("dim", [40, 128, 160, 384])
@pytest.mark.parametrize("page", [None, 16, 80])
@pytest.mark.parametrize(
    "band",
    [
        {},
        {"causal": True},
        {"causal": True, "window_size": (37, 5)},
        {"window_size": (0, 0)},
        {"window_size": (-1, 3)},
    ],
    ids=str,
)
@pytest.mark.emulated(count=8)
def test_tails_of_several_queries(device, queries, dim, page, band):
    dtype = torch.bfloat16 if page == 80 else torch.float16
    check(filled(device, [200, 5, 0], queries, 3, 1, dim, dtype, page), 3, **band)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_the_scale(device, queries, scale):
    check(filled(device, [150], queries, dim=64), 2, softmax_scale=scale, causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sink", [0, 599])
def test_a_sink_leaves_faint_keys_their_share(device, dtype, sink):
    case = filled(device, [600], heads=1, kv_heads=1, dim=64, dtype=dtype)
    case.q.fill_(1)
    for k, v in ((case.k[0, :600], case.v[0, :600]), case.samples[0]):
        k[:], v[:] = k / 4 - 0.75, v * 4000 + 40000
        k[sink], v[sink] = 0, 0
    check(case, 1)


@DECODE_AND_PREFILL
def test_lengths_are_clamped_to_the_capacity(device, queries):
    case = filled(device, [43, 43, 43, 43], queries, dim=64, page=16)
    case = case._replace(table=case.table[:, :2])
    lengths = torch.tensor([33, 2**31 - 1, -1, -(2**31)], dtype=torch.int32, device=device)
    samples = [kv[:, :count] for kv, count in zip(case.samples, (32, 32, 0, 0), strict=True)]
    case = case._replace(lengths=lengths, samples=samples)
    result = check(case, 2, causal=True)
    wide = torch.tensor([33, 2**32, -1, 5 - 2**32], device=device)
    options = {"causal": True, "num_splits": 2, "block_table": case.table.long()}
    cases.assert_same_bits(case.attend(cache_seqlens=wide, **options), result)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("bad", [-1, 12, 2**31 - 1, -(2**31)])
def test_a_page_that_does_not_exist_reads_as_zeros(device, queries, bad):
    case = filled(device, [70, 70], queries, dim=64, page=16)
    assert len(case.k) == 12
    case.table[1, 2] = bad
    case.samples[1][:, 32:48] = 0
    check(case)


@DECODE_AND_PREFILL
def test_keys_before_a_window_have_no_effect(device, queries):
    case = filled(device, [200], queries, dim=64, page=16)
    keys = torch.arange(200 - queries - 50, device=device)
    slots = case.table[0, keys // 16], keys % 16
    case.k[slots] = case.v[slots] = torch.nan
    check(case, 3, window_size=(50, 0))


@DECODE_AND_PREFILL
def test_a_nan_is_shown_and_stays_in_its_head(device, queries):
    case = filled(device, [100, 100], queries, dim=64)
    case.k[0, 70, 1, 3] = case.v[1, 20, 0, 5] = torch.nan
    out, lse = case.attend(num_splits=2)
    is_hit = torch.zeros_like(out, dtype=torch.bool)
    is_hit[0, :, 2:] = is_hit[1, :, :2, 5] = True
    assert torch.equal(out.isnan(), is_hit) and lse[0, 2:].isnan().all()


@DECODE_AND_PREFILL
def test_views_give_the_same_bits(device, queries):
    case = filled(device, [90, 31], queries, page=32)
    result, before = check(case, 2), [x.clone() for x in case[:5]]
    torch.testing.assert_close(case[:5], before, rtol=0, atol=0, equal_nan=True)

    fused = torch.stack([case.k, case.v], 1).transpose(2, 3).contiguous().transpose(2, 3)
    q = torch.nn.functional.pad(case.q, (1, 0))[..., 1:]
    lengths, table = (torch.stack([x, -x], -1)[..., 0] for x in (case.lengths, case.table))
    views = case._replace(q=q, k=fused[:, 0], v=fused[:, 1], lengths=lengths, table=table)
    cases.assert_same_bits(views.attend(num_splits=2), result)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("page", [None, 16])
def test_one_length_for_all(device, queries, page):
    case = filled(device, [50, 50], queries, dim=64, page=page)
    assert_close(case.attend(cache_seqlens=50, causal=True), expected(case, causal=True))


@DECODE_AND_PREFILL
def test_a_table_of_one_column_picks_samples_of_any_capacity(device, queries):
    case, picked = filled(device, [70, 9, 33], queries, dim=64), [2, 0, 2]
    table = case.lengths.new_tensor(picked)[:, None]
    samples = [case.samples[i] for i in picked]
    check(case._replace(table=table, lengths=case.lengths[picked], samples=samples), 2, causal=True)


@DECODE_AND_PREFILL
def test_given_its_splits_a_sample_has_its_bits_in_any_batch(device, queries):
    case = filled(device, [300, 150], queries, dim=64, page=16)
    alone = case._replace(q=case.q[1:], lengths=case.lengths[1:], table=case.table[1:, :10])
    together = [x[1:] for x in check(case, 3, causal=True)]
    if cases.architecture_of(case.q):
        cases.assert_same_bits(alone.attend(num_splits=3, causal=True), together)
