"""KV caches whose unfilled parts hold NaN, and the comparison with SDPA's math backend."""

import contextlib
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from rdna import machine
from sageattn import attention_with_kvcache
from support import cases
from support.witness import float_sdpa

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 2e-2}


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
    left, right = window_size[0], 0 if causal else window_size[1]
    outs, lses = [], []
    for q, (k, v) in zip(case.q, case.samples, strict=True):
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        shift = k.shape[1] - q.shape[1]
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
        mask = mask.triu(shift - left) if left >= 0 else mask
        mask = mask.tril(shift + right) if right >= 0 else mask
        scale = softmax_scale
        if scale is not None and scale < 0:  # SDPA takes a square root of it
            q, scale = -q, -scale
        outs.append(float_sdpa(q, k, v, mask, scale=scale).transpose(0, 1))
        lses.append(cases.exact(q, k, v, sm_scale=scale, attn_mask=mask)[1].float())
    return torch.stack(outs), torch.stack(lses)


def assert_close(result, expected):
    (out, lse), tolerance = result, TOLERANCE[result[0].dtype]
    assert out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close(out.float(), expected[0], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(lse, expected[1], atol=tolerance, rtol=1e-6)
    assert cases.relative_l1(out, expected[0]) <= cases.RELATIVE_L1["exact"]


def check(case, num_splits=0, **options):
    """Also proves that the right kernels ran, where there are any."""
    with kernels_run(case.q) as names:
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


@contextlib.contextmanager
def kernels_run(x):
    """A set that gains the names of our kernels, run or emulated, without their prefix."""
    names = set()
    if x.is_cuda:
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            yield names
            torch.cuda.synchronize()
        ours = (event.name for event in trace.events() if event.name.startswith("sageattn_"))
        names.update(name.removeprefix("sageattn_") for name in ours)
    elif cases.architecture_of(x):
        machine.kernels_run()
        yield names
        names.update(machine.kernels_run())
    else:
        yield names
