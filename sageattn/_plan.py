"""Which path a call takes: pure functions of its shapes, its dtype and its device's target."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ._architectures import Architecture, Shape
from ._cost import Workload

_MAX_HEAD_DIM = 256
_MAX_COUNT = 2**30  # kMaxCount in csrc/host/attention.h


class Hardware(NamedTuple):
    name: str  # such as "sm86", "gfx1100" or "cpu"
    architecture: Architecture | None  # None if this build has no kernels for it
    multiprocessors: int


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


def choose(
    precision: str,
    hardware: Hardware,
    dtype: torch.dtype,
    q: Shape,
    k: Shape,
    v: Shape,
    is_causal: bool,
) -> Plan:
    """Plan a call on HND shapes."""
    if precision == "exact":
        return through_sdpa("precision='exact' was asked for")
    obstacle, architecture = _obstacle(dtype, q, k, v), hardware.architecture
    if obstacle is None and hardware.name == "cpu" and precision != "auto":
        return Plan(precision, "reference", "CPU tensors run the recipe in plain PyTorch")
    if obstacle or architecture is None:
        obstacle = obstacle or f"this build has no kernels for {hardware.name}"
        if precision == "auto":
            return through_sdpa(obstacle)
        raise NotImplementedError(
            f"precision={precision!r} cannot serve this call: {obstacle}; "
            "precision='auto' and precision='exact' can"
        )

    if precision != "auto":
        return Plan(precision, architecture.target, f"precision={precision!r} was asked for")
    if architecture.pays is None:
        return through_sdpa(f"our kernels are not known to beat SDPA on {hardware.name}")
    if not architecture.pays(Workload(q, k, is_causal), hardware.multiprocessors):
        return through_sdpa("the sequences are too short for quantizing to pay")
    return Plan("fast", architecture.target, "expected to be faster than SDPA")


def _obstacle(dtype: torch.dtype, q: Shape, k: Shape, v: Shape) -> str | None:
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
