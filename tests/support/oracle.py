"""Attention in float64, written apart from the package."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def exact(q, k, v, is_causal=False, sm_scale=None, attn_mask=None, window_size=(-1, -1)):
    """(output, LSE) of HND tensors that broadcast as in SDPA."""
    k, v = _for_each_head(q, k.double(), v.double())
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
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
    return scores.softmax(-1).where(seen.any(-1, True), 0) @ v, scores.logsumexp(-1)


def exact_output(q, k, v, mask=None, is_causal=False, scale=None):
    """With SDPA's names. A GPU call with too many scores to hold takes torch's float32 kernel."""
    if not q.is_cuda or q.shape[:-1].numel() * k.shape[-2] <= 2**27:
        return exact(q, k, v, is_causal, scale, mask)[0]
    q, k, v = (x.float().contiguous() for x in (q, *_for_each_head(q, k, v)))
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # the public name may be patched
        return torch._C._nn.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale)


def _for_each_head(q, k, v):
    if min(q.dim(), k.dim(), v.dim()) > 2 and q.shape[-3] > 1:
        return [x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v)]
    return k, v
