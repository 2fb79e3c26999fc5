"""Times our 16-bit kernels beside SDPA, and `fast` with none, one or all of its heads tripped."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sageattn
from sageattn import reference
from sageattn._cli import measure
from sageattn._cli.shapes import NAMED, Shape

CHECKED_QUERIES = 256
Call = Callable[[], Tensor]


def packed_exact(q: Tensor, k: Tensor, v: Tensor) -> Call:
    """A packed batch always runs on our kernels, where a dense one would go to SDPA."""
    offsets = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))

    def call() -> Tensor:
        out = sageattn.sageattn_varlen(q, k, v, offsets, offsets, None, None, precision="exact")
        assert isinstance(out, Tensor)
        return out[None].transpose(1, 2)

    return call


def prefill(q: Tensor, k: Tensor, v: Tensor, page: int | None) -> Call:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    lengths, table = torch.full((1,), k.shape[1], dtype=torch.int32, device=q.device), None
    if page:
        k, v = (x[0].unflatten(0, (-1, page)) for x in (k, v))
        table = torch.arange(len(k), dtype=torch.int32, device=q.device)[None]
    cache = partial(sageattn.attention_with_kvcache, cache_seqlens=lengths, block_table=table)
    return lambda: cache(q, k, v, causal=True).transpose(1, 2)


def with_a_long_key(k: Tensor, heads: int) -> Tensor:
    k = k.clone()
    k[:, :heads, 0] *= 100
    return k


def report(
    name: str, q: Tensor, v: Tensor, calls: dict[str, tuple[Call, Tensor]], is_causal: bool = False
) -> None:
    """Each call comes with its keys. The error is that of the first head."""
    seconds = measure.seconds({label: call for label, (call, _) in calls.items()}, "cuda")
    for label, (call, k) in calls.items():
        with sageattn.watch_guard() as tripped:
            out = call()[:1, :1, :CHECKED_QUERIES]
        exact, _ = reference.exact(
            q[:1, :1, :CHECKED_QUERIES].float(), k[:1, :1], v[:1, :1], is_causal
        )
        error, speed = measure.error(out, exact).relative_l1, seconds["SDPA"] / seconds[label]
        print(
            f"{name:10}{label:24}{seconds[label] * 1e3:8.3f}{speed:7.2f}x{error:9.2%}"
            f"{sum(int(x.sum()) for x in tripped):9}",
            flush=True,
        )


def dense(name: str) -> None:
    q, k, v = NAMED[name].inputs("cuda")
    calls: dict[str, tuple[Call, Tensor]] = {"SDPA": (partial(sdpa, q, k, v), k)}
    calls["exact"] = packed_exact(q, k, v), k
    for heads in (0, 1, q.shape[1]):
        keys = with_a_long_key(k, heads)
        fast: Call = partial(sageattn.sageattn, q, keys, v, precision="fast")  # type: ignore[assignment]
        calls[f"fast, {heads} hard heads"] = fast, keys
    report(name, q, v, calls)


def causal() -> None:
    q, k, v = Shape(1, 32, 8192, 8192, 128).inputs("cuda")
    calls: dict[str, tuple[Call, Tensor]] = {"SDPA": (partial(sdpa, q, k, v, is_causal=True), k)}
    for page in (None, 256, 16):
        calls[f"exact, pages of {page}" if page else "exact"] = prefill(q, k, v, page), k
    report("prefill", q, v, calls, is_causal=True)


if __name__ == "__main__":
    print(f"{'':34}{'ms':>8}{'speed':>8}{'rel. L1':>9}{'tripped':>9}")
    for each in ("wan1.3b", "flux", "cogvideox"):
        dense(each)
    causal()
