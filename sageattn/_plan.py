"""Which path a call takes: pure functions of its shapes, its dtype and its device's target."""

from dataclasses import dataclass

import torch

_MAX_HEAD_DIM = 128
_MAX_COUNT = 2**30  # kMaxCount in csrc/host/attention.h


@dataclass(frozen=True)
class Plan:
    """The arithmetic of a call, the code that runs it, and why."""

    precision: str
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.precision} on {self.backend}: {self.reason}"


def through_sdpa(reason: str) -> Plan:
    return Plan("exact", "sdpa", reason)


_TOO_SMALL = through_sdpa("the call is too small for quantizing to pay")


def choose(
    precision: str,
    target: str,
    has_kernels: bool,
    dtype: torch.dtype,
    q: torch.Size,
    k: torch.Size,
    v: torch.Size,
    is_causal: bool,
) -> Plan:
    """Plan a call on HND shapes. `target` names a GPU's architecture or another device's type."""
    if precision == "exact":
        return through_sdpa("precision='exact' was asked for")
    if precision == "auto" and len(q) == 4 and not _quantizing_pays(q, k, is_causal):
        return _TOO_SMALL

    obstacle = _obstacle(dtype, q, k, v)
    if obstacle is None and not has_kernels:
        if target == "cpu" and precision != "auto":
            return Plan(precision, "reference", "CPU tensors run the recipe in plain PyTorch")
        obstacle = f"this build has no kernels for {target}"
    if precision == "auto":
        return through_sdpa(obstacle) if obstacle else Plan("fast", target, "faster than SDPA here")
    if obstacle:
        raise NotImplementedError(
            f"precision={precision!r} cannot serve this call: {obstacle}; "
            "precision='auto' and precision='exact' can"
        )
    return Plan(precision, target, f"precision={precision!r} was asked for")


def _obstacle(dtype: torch.dtype, q: torch.Size, k: torch.Size, v: torch.Size) -> str | None:
    """What keeps the quantized recipes from a call, if anything."""
    if dtype not in (torch.float16, torch.bfloat16):
        return f"quantizing needs q, k and v in float16 or bfloat16, got {dtype}"
    if len(q) != 4:
        return f"quantizing needs q, k and v with 4 dimensions, got {len(q)}"
    if q[3] > _MAX_HEAD_DIM:
        return f"quantizing needs a head dim of at most {_MAX_HEAD_DIM}, got {q[3]}"
    if v[3] != q[3]:
        return f"quantizing needs v to have q's head dim of {q[3]}, got {v[3]}"
    for name, (batch, heads, length, _) in (("q", q), ("k", k)):
        if length > _MAX_COUNT or batch * heads * (length // 64 + 2) > _MAX_COUNT:
            return (
                f"quantizing needs at most 2^30 tokens a head and 2^30 blocks of 64 tokens in all, "
                f"got {batch * heads} heads of {length} tokens in {name}"
            )
    return None


def _quantizing_pays(q: torch.Size, k: torch.Size, is_causal: bool) -> bool:
    batch, heads, queries, head_dim = q
    keys = min(k[2], queries) // 2 if is_causal else k[2]
    return keys >= 1024 and queries >= 1024 and batch * heads * queries * keys >= 2**27
