"""8-bit caches, and exact attention to the tokens that they were given."""

import torch

from sageattn import QuantizedKVCache
from support.cases import lse_error, relative_l1
from support.oracle import exact

STORAGE_L1, STORAGE_LSE = 0.012, 0.03  # of attention to stored Gaussians


def cache_of(k, v, capacity=None, counts=None, **options):
    """With each sample's last `counts` tokens of HND k and v."""
    sizes = *k.shape[:2], capacity or k.shape[2], k.shape[3]
    cache = QuantizedKVCache(*sizes, dtype=k.dtype, device=k.device, **options)
    cache.append(k, v, counts)
    return cache


def exact_for(q, k, v, counts=None, causal=False, attn_mask=None, window_size=(-1, -1), **options):
    counts = torch.tensor(counts or [k.shape[2]], device=k.device)[:, None, None, None]
    is_held = torch.arange(k.shape[2], device=k.device) >= k.shape[2] - counts
    mask = is_held if attn_mask is None else is_held & attn_mask
    window = window_size[0], 0 if causal else window_size[1]
    return exact(q, k, v, attn_mask=mask, window_size=window, **options)


def assert_close(result, expected, bound=STORAGE_L1, lse_bound=STORAGE_LSE):
    """With no row beyond four times the bound, and exactly 0 in those that see no key."""
    (out, lse), (expected_out, expected_lse) = result, expected
    assert out.shape == expected_out.shape and lse.dtype == torch.float32
    assert relative_l1(out, expected_out) <= bound
    assert relative_l1(out, expected_out, -1).max() <= 4 * bound
    assert lse_error(lse.double(), expected_lse).max() <= lse_bound
    assert not out[expected_lse.isneginf()].any()
