"""The self-check of the kernels that read a KV cache, and of those that merge and mend results."""

import itertools
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from .. import reference
from .._core.recipes import EXACT, padded_dim
from .._core.types import Cache, Hardware, Options, Plan
from . import self_check
from .native import kvcache
from .self_check import Trial

_PAGE_KEYS, _PAGES, _KEYS = 32, (3, 0, 4, 1, 6, 2), 181  # each warp makes several steps
_SPLITS, _PARTS = (1, 2, 5), (3, 35)  # few parts and many are merged by different kernels


def of_cache(hardware: Hardware, q: Tensor, is_prefill: bool) -> str | None:
    """What is wrong with the kernels that would serve this q."""
    head_dim = padded_dim(q.shape[3])
    return _fault(hardware, q.device, _cache_trials, q.dtype, head_dim, is_prefill)


def of_merge(hardware: Hardware, device: torch.device) -> str | None:
    return _fault(hardware, device, _merge_trials)


def of_mending(hardware: Hardware, device: torch.device) -> str | None:
    return _fault(hardware, device, mending_trials)


def _fault(
    hardware: Hardware,
    device: torch.device,
    trials: Callable[..., Iterator[Trial]],
    *arguments: Hashable,
) -> str | None:
    target = hardware.target and hardware.target.name
    return self_check.report("kernels", hardware, trials, target, device, *arguments)


def _cache_trials(
    target: str, device: torch.device, dtype: torch.dtype, head_dim: int, is_prefill: bool
) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(1, 7, 6, head_dim, generator=generator, dtype=dtype)
    k, v = torch.randn(
        2, max(_PAGES) + 1, _PAGE_KEYS, 2, head_dim, generator=generator, dtype=dtype
    )
    k[_PAGES[-2]] *= 4  # so that sums are rescaled
    table, lengths = (torch.tensor([x], dtype=torch.int32) for x in (_PAGES, _KEYS))
    options = Options(window=(150, 0), with_lse=True)
    in_order = (x[table].flatten(1, 2)[:, :_KEYS].transpose(1, 2) for x in (k, v))
    expected = reference.exact(q.transpose(1, 2), *in_order, window_size=options.window)

    q, cache = q.to(device), Cache(*(x.to(device) for x in (k, v, lengths, table)))
    if is_prefill:
        results = [kvcache.prefill(Plan(EXACT, target), q, cache, options)]
    else:
        results = [kvcache.decode(target, q, cache, options, n) for n in _SPLITS]
    for out, lse in results:
        yield "paged", (out.transpose(1, 2), lse), expected


def _merge_trials(target: str, device: torch.device) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)
    outs = torch.randn(max(_PARTS), 1, 2, 3, 130, generator=generator, dtype=torch.float32)
    lses = outs[..., 0] * 3
    lses[1, :, 0] = -torch.inf
    dtypes = torch.float16, torch.bfloat16, torch.float32
    for dtype, count, channels in itertools.product(dtypes, _PARTS, (100, 130)):
        own = outs[:count, ..., :channels].to(dtype)
        parts = own.to(device), lses[:count].to(device)
        out, lse = (torch.empty_like(x[0]) for x in parts)
        kvcache.merge(target, *parts, out, lse)
        expected_out, expected_lse = reference.merge(own, lses[:count])
        assert expected_out is not None
        if not (torch.equal(out.cpu(), expected_out) and torch.equal(lse.cpu(), expected_lse)):
            raise self_check.MismatchError("merging gave other bits")
        yield "merged", (out, lse), (expected_out, expected_lse)


def mending_trials(target: str, device: torch.device) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)
    q, k, v, bias = torch.randn(4, 1, 2, 40, 40, generator=generator, dtype=torch.bfloat16)
    bias[:, :, 3], bias[:, :, 5], bias[:, :, 5, ::2] = -torch.inf, -torch.inf, -1e38
    expected = reference.exact(q, k, v, attn_mask=bias)
    out, lse = (x.to(device, copy=True) for x in expected)
    out[:, :, 3:6:2], lse[:, :, 3:6:2] = torch.nan, torch.nan
    kvcache.mend_rows(target, bias.to(device), q.to(device), k.to(device), v.to(device), out, lse)
    if out[:, :, 3].any() or not lse[:, :, 3].isneginf().all():
        raise self_check.MismatchError("mending left an empty row wrong")
    others = slice(None), slice(None), slice(4, None)
    yield "mended", (out[others], lse[others]), (expected[0][others], expected[1][others])
