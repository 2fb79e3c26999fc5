"""window_size, alone and with causal masks and attn_mask."""

import pytest
import torch

from support.cases import assert_same_bits, attend, check, gaussian

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]


@pytest.mark.parametrize("window", [(0, 0), (1, 0), (127, 128), (200, -1), (-1, 70), (2**40, 5)])
@pytest.mark.parametrize(("queries", "keys"), [(700, 700), (130, 901), (901, 130)])
def test_tails_of_windows(device, recipe, queries, keys, window):
    check(*gaussian(device, queries, keys, 64), recipe, window_size=window)


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("keys", [600, 700])
def test_with_a_causal_mask_and_padding(device, recipe, keys, dim):
    q, k, v = gaussian(device, 600, keys, dim, batch=2)
    mask = torch.arange(keys, device=device) < torch.tensor([[[[300]]], [[[keys]]]], device=device)
    out = check(q, k, v, recipe, window_size=(250, 30), is_causal=True, attn_mask=mask)
    assert not out[0, :, 550:].any() and out[1, :, 550:].any()


def test_a_window_and_a_causal_mask_that_share_no_key(device, recipe):
    out, lse = attend(*gaussian(device, 100, 500), recipe, window_size=(9, 9), is_causal=True)
    assert not out.any() and lse.isneginf().all()


def test_keys_before_every_window_have_no_effect(device, precision):
    q, k, v = gaussian(device, 100, 900)
    expected = attend(q, k, v, precision, window_size=(300, 0))
    k[:, :, :500], v[:, :, :500] = torch.nan, 1e30
    assert_same_bits(attend(q, k, v, precision, window_size=(300, 0)), expected)
