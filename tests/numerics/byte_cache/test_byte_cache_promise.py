"""On inputs that ruin 8 bits, a cache keeps the promise on error or refuses."""

import pytest
import torch

from sageattn import watch_guard
from support.byte_caches import assert_close, cache_of
from support.cases import gaussian
from support.hard_inputs import KINDS, Case, assert_promise, in_16_bits, mixed_case
from support.oracle import exact

pytestmark = [
    pytest.mark.thinned_on_cpu,
    pytest.mark.emulated(kernel="vouch"),
    pytest.mark.filterwarnings("ignore:QuantizedKVCache repeats"),
]


def refused_share(case, is_decoding):
    """Of the rows. The others must keep the promise, even if few are left to average over."""
    q, k, v = case.tensors()
    ones = torch.ones(case.queries, case.keys, dtype=torch.bool, device=case.device)
    identity = torch.eye(case.keys, device=case.device)[None, None]
    seen = exact(q[:, :1] * 0, k[:, :1], identity, **case.options)[0] > 0 if case.options else ones
    cache, step = cache_of(k, v), 16 if is_decoding else case.queries
    parts = zip(q.split(step, 2), seen.split(step, -2), strict=True)
    out = torch.cat(
        [cache.attend(x, attn_mask=m, precision="fast", wait=False) for x, m in parts], 2
    )

    expected, is_refused = in_16_bits(q, k, v, **case.options)[1], out.isnan().any(3, True)
    assert_promise(out.where(~is_refused, expected), case)
    return float(is_refused.double().mean())


@pytest.mark.parametrize("is_decoding", [False, True], ids=["mainloop", "decoding"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.emulated(count=2)
def test_each_kind_swept_through_the_threshold(device, kind, is_decoding):
    """Bisection ends at the strongest input that is nearly all served."""
    size, steps = (1000, 7) if device == "cuda" else (200, 4)
    low, high = 0, 1
    for _ in range(steps):
        middle = (low + high) / 2
        share = refused_share(Case(device, 5, size, size, 64, 1).add(kind, middle), is_decoding)
        low, high = (low, middle) if share > 0.05 else (middle, high)
    refused_share(Case(device, 5, size, size, 64, 1).add(kind, 1), is_decoding)


@pytest.mark.parametrize("is_decoding", [False, True], ids=["mainloop", "decoding"])
@pytest.mark.emulated(count=0)
def test_mixed_kinds(device, is_decoding):
    cases = [mixed_case(device, seed, 320) for seed in range(300 if device == "cuda" else 30)]
    of_bools = [x for x in cases if x.options.get("attn_mask", x.q > 0).dtype == torch.bool]
    served = [refused_share(case, is_decoding) == 0 for case in of_bools]
    assert 0.15 < sum(served) / len(served) < 0.85


@pytest.mark.parametrize("queries", [2, 20])
def test_keys_and_values_may_drift_far_from_the_first_chunk(device, queries):
    q, k, v = gaussian(device, queries, 200, 128)
    k[:, :, :100] /= 1000
    v[:, :, :100] /= 1e6
    k[:, :, 100:, :8] += 2
    v[:, :, 100:, 5] += 100
    cache = cache_of(k[:, :, :100], v[:, :, :100], 200)
    cache.append(k[:, :, 100:], v[:, :, 100:])
    out, lse = cache.attend(q, precision="exact", return_lse=True)
    assert_close((out, lse), exact(q, k, v), 0.02)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("fault", ["sharp_scores", "values_that_cancel"])
def test_a_head_that_cannot_be_served_is_named_or_is_nan(device, queries, fault):
    q, k, v = gaussian(device, queries, 100, 64, batch=2, heads=4, kv_heads=2)
    cache = cache_of(k, v)
    clean = cache.attend(q, precision="exact")
    if fault == "sharp_scores":
        q[1, 2:] *= 40
    else:
        q[1, 2:], v[1, 1] = 0, v[1, 1] - v[1, 1].mean(0)
    cache = cache_of(k, v)
    with pytest.raises(FloatingPointError, match=r"for 2 of .* \(1, 2\), \(1, 3\); keep"):
        cache.attend(q)
    out, lse = cache.attend(q, precision="exact", wait=False, return_lse=True)
    assert out[1, 2:].isnan().all() and lse[1, 2:].isnan().all()
    assert torch.equal(out[0], clean[0]) and torch.equal(out[1, :2], clean[1, :2])


@pytest.mark.parametrize("queries", [16, 17])
def test_a_hidden_row_of_zeros_does_not_excuse_values_that_cancel(device, queries):
    q, k, v = gaussian(device, queries, 256, 64, heads=1, dtype=torch.float16)
    v[:, :, 1:] -= v[:, :, 1:].mean(2, keepdim=True)
    v[:, :, 0] = 0
    with pytest.raises(FloatingPointError):
        cache_of(k, v).attend(q / 50, attn_mask=torch.arange(256, device=device) > 0)


@pytest.mark.parametrize("queries", [16, 17])
def test_a_result_of_exactly_zero_is_served_only_if_the_values_are_zeros(device, queries):
    q, k, v = gaussian(device, queries, 64, 128, heads=1, dtype=torch.float16)
    k = k[:, :, :1].expand_as(k)
    assert not cache_of(k, 0 * v).attend(q).any()
    v[:, :, 0::2], v[:, :, 1::2] = v[:, :, :1].clone(), -v[:, :, :1]
    v[:, :, 0::2, 0], v[:, :, 1::2, 0] = 0.5, 2**-12 - 0.5  # these round to opposite bytes
    with pytest.raises(FloatingPointError):
        cache_of(k, v).attend(q)


def test_the_guard_allows_for_storing_when_q_is_a_parameter(device):
    q, k, v = gaussian(device, 256, 512, 64)
    cache, trips = cache_of(k, v), []
    for sharpness in (3.5, 4, 4.5):
        for x in (q * sharpness, torch.nn.Parameter(q * sharpness, requires_grad=False)):
            with watch_guard() as report:
                cache.attend(x, precision="fast", wait=False)
            trips.append(int(report[0].sum()))
    assert trips[::2] == trips[1::2] and any(trips)


def test_decoding_finds_values_that_cancel_among_a_few_keys(device):
    q, k, v = gaussian(device, 1, 3000, 64, heads=1)
    k[:, :, [7, 2000]], v[:, :, 7] = 2 * q, -v[:, :, 2000] * 0.95
    with pytest.raises(FloatingPointError):
        cache_of(k, v).attend(q)


@pytest.mark.parametrize("is_decoding", [False, True], ids=["mainloop", "decoding"])
@pytest.mark.parametrize("seed", range(6))
def test_noisy_scores_on_values_with_few_channels(device, seed, is_decoding):
    """A row whose large channels happen to cancel is mostly the error of its weights."""
    case = Case(device, seed, 200, 100, 64, 1).add("large_value_channels", 0.5)
    refused_share(case.add("shared_query_direction", 0.5).add("sharp_scores", 0.15), is_decoding)


def test_decoding_serves_a_coarse_key_that_gets_no_weight(device):
    q, k, v = gaussian(device, 20, 100, 64)
    q[..., 0], k[:, :, 9, 0] = 3, -250
    cache = cache_of(k, v)
    assert cache.attend(q, wait=False).isnan().all()
    assert_close(cache.attend(q, return_lse=True), exact(q, k, v), 0.015)
