"""KV caches whose unfilled parts hold NaN, and the comparison with the oracle."""

from typing import NamedTuple

import torch

from sageattn import attention_with_kvcache
from support import cases
from support.bounds import RELATIVE_L1, ROUNDING
from support.oracle import exact
from support.witness import kernels_run


class Case(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    lengths: torch.Tensor
    table: torch.Tensor | None
    samples: list  # each one's own (k, v)

    def attend(self, **options):
        options = {"cache_seqlens": self.lengths, "block_table": self.table} | options
        return attention_with_kvcache(self.q, self.k, self.v, return_softmax_lse=True, **options)


def filled(
    device, lengths, queries=1, heads=4, kv_heads=2, dim=128, dtype=torch.float16, page=None, seed=0
):
    """With `page`, the samples' pages are shuffled, and the table's unused entries are wild."""
    generator, batch = torch.Generator().manual_seed(seed), len(lengths)
    capacity = -(-(max(lengths) + 21) // (page or 1)) * (page or 1)
    q = torch.randn(batch, queries, heads, dim, generator=generator).to(device, dtype)
    kv = torch.randn(2, batch, capacity, kv_heads, dim, generator=generator).to(device, dtype)
    samples = [kv[:, i, :length].clone() for i, length in enumerate(lengths)]
    for i, length in enumerate(lengths):
        kv[:, i, length:] = torch.nan
    lengths, table = torch.tensor(lengths, dtype=torch.int32, device=device), None
    if page:
        order = torch.randperm(batch * capacity // page, generator=generator).to(device)
        kv = kv.view(2, -1, page, kv_heads, dim)[:, order]
        is_used = torch.arange(0, capacity, page, device=device) < lengths[:, None]
        table = order.argsort().view(batch, -1).where(is_used, 2**31 - 1).int()
    return Case(q, *kv, lengths, table, samples)


def expected(case, causal=False, window_size=(-1, -1), softmax_scale=None):
    options = {"window_size": (window_size[0], 0 if causal else window_size[1])}
    results = [
        exact(*(x.transpose(0, 1) for x in (q, *kv)), sm_scale=softmax_scale, **options)
        for q, kv in zip(case.q, case.samples, strict=True)
    ]
    out, lse = (torch.stack(x).float() for x in zip(*results, strict=True))
    return out.transpose(1, 2), lse


def assert_close(result, expected):
    (out, lse), tolerance = result, ROUNDING[result[0].dtype]
    assert out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close(out.float(), expected[0], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(lse, expected[1], atol=tolerance, rtol=1e-6)
    assert cases.relative_l1(out, expected[0]) <= RELATIVE_L1["exact"]


def check(case, num_splits=0, **options):
    """Also proves that the right kernels ran, where there are any."""
    with kernels_run(case.q.device) as names:
        result = case.attend(num_splits=num_splits, **options)
    assert_close(result, expected(case, **options))
    if cases.architecture_of(case.q):
        is_prefill = case.q.shape[1] > 8 and case.q.shape[3] <= 256
        assert any(name.startswith("attend_exact" if is_prefill else "decode") for name in names)
        assert (
            is_prefill
            or not num_splits
            or any("merge" in name for name in names) == (num_splits > 1)
        )
    return result
