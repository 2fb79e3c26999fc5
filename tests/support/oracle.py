"""Masked attention in float64, written apart from the package, for the tests of its front end."""

import torch


def random_mask(device, *shape):
    """Bool. If it has several rows, the second sees no key."""
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.6
    if len(shape) > 1 and shape[-2] > 1:
        mask[..., 1, :] = False
    return mask.to(device)


def masked(q, k, v, attn_mask=None, is_causal=False, window_size=(-1, -1), sm_scale=None):
    """(output, LSE) of HND tensors that broadcast as in SDPA."""
    if min(q.dim(), k.dim(), v.dim()) > 2 and q.shape[-3] > 1:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.double().mT * (sm_scale or q.shape[-1] ** -0.5)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    (left, right), offset = window_size, k.shape[-2] - q.shape[-2]
    seen = seen.tril() if is_causal else seen
    seen = seen.triu(offset - left) if left >= 0 else seen
    seen = seen.tril(offset + right) if right >= 0 else seen
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores, seen = scores + attn_mask.double(), seen & ~attn_mask.double().isneginf()
    scores = scores.masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).masked_fill(~seen, 0) @ v.double(), scores.logsumexp(-1)


def assert_exact(result, expected):
    """Within the rounding of unquantized attention, and exactly 0 in the rows that see no key."""
    (out, lse), (expected_out, expected_lse) = result, expected
    tolerance = max(4 * torch.finfo(out.dtype).eps, 2e-5)
    torch.testing.assert_close(out.double(), expected_out, atol=tolerance, rtol=tolerance)
    # Our kernels sum the P that they rounded.
    tolerance = 4e-3 if out.is_cuda and out.dtype == torch.bfloat16 else 1e-3
    torch.testing.assert_close(lse.double(), expected_lse.expand_as(lse), atol=tolerance, rtol=1e-6)
    assert not out[lse.isneginf()].any()
