"""The one adapter behind the private kernels of SageAttention and of SpargeAttn.

It widens a few heads at a time, runs sageattn on them, and writes into the caller's output.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sageattn import sageattn
from sageattn._integrations import compat

from . import _operands
from ._adapters import Result, untraced
from ._operands import PER_BLOCK, PER_THREAD, PER_WARP, Scales, Unrounded, ValueScales, in_hnd

Attention = Callable[..., Result]  # it takes `sageattn`'s arguments
BlockSize = tuple[int, int]  # queries, keys

# A part needs up to 5.5 times the bytes of its queries in 16 bits. So 6 parts fit in the memory
# that a host frees by rounding q and k, and more would leave the GPU idle between launches.
_PARTS = 6
_LEAST_ENTRIES = 5 * 2**20  # of a part: enough to fill a GPU, without which `auto` takes SDPA
_THREADS = {PER_BLOCK: (1, 1), PER_WARP: (1, 1), PER_THREAD: (8, 4)}  # with a scale, in q and in k


def parts(count: int, heads: int, entries: int) -> Iterator[slice]:
    """Cuts a tensor's heads into at least `count` parts, or as many as its entries can fill."""
    most_heads = max(1, heads // count)
    least_heads = max(1, math.ceil(_LEAST_ENTRIES * heads / max(1, entries)))
    count = max(1, min(math.ceil(heads / most_heads), heads // least_heads))
    return (slice(heads * i // count, heads * (i + 1) // count) for i in range(count))


def layout_named(number: int) -> str:
    if number not in (0, 1):
        raise ValueError(f"tensor_layout must be 0 for NHD or 1 for HND; got {number!r}")
    return "HND" if number else "NHD"


@untraced
def launch(
    attention: Attention,
    block_size: BlockSize,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    q_scale: Scales,
    k_scale: Scales,
    *,
    v_scale: ValueScales = None,
    v_mean: Tensor | None = None,
    mask: Tensor | None = None,
    tensor_layout: str,
    is_causal: int,
    granularity: int,
    sm_scale: float,
    return_lse: int = False,
) -> Tensor:
    """Fills `out`, which may be q. Returns the log-sum-exp in base 2, or an empty tensor.

    `mask` goes to `attention`, and its first two of four dimensions are the batch and the heads.
    """
    if granularity not in _THREADS:
        raise ValueError(f"qk_quant_gran must be one of {tuple(_THREADS)}; got {granularity!r}")
    q, k, out = (in_hnd(*each, tensor_layout) for each in (("q", q), ("k", k), ("output", out)))
    queries = _operands.queries_or_keys("q", q, q_scale, block_size[0], _THREADS[granularity][0])
    keys = _operands.queries_or_keys("k", k, k_scale, block_size[1], _THREADS[granularity][1])
    values = _operands.values(v, v_scale, v_mean, k.shape[2], tensor_layout)
    _check_shapes(q, k, values.data, out)
    if isinstance(q_scale, Unrounded):
        sm_scale *= q_scale.factor
    if return_lse and isinstance(k_scale, Unrounded) and k_scale.mean is not None:
        # The mean shifts all of a query's scores equally, so only the log-sum-exp depends on it.
        keys = keys._replace(offset=-in_hnd("km", k_scale.mean, tensor_layout))
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(*q.shape[:2], -1, -1)

    dtype, group = q.dtype if q.is_floating_point() else out.dtype, q.shape[1] // k.shape[1]
    lse = empty_lse(q, return_lse)
    for kv_heads in parts(_PARTS, k.shape[1], max(q.numel(), k.numel())):
        heads = slice(kv_heads.start * group, kv_heads.stop * group)
        result = attention(
            queries.widened(heads, dtype),
            keys.widened(kv_heads, dtype),
            values.widened(kv_heads, dtype),
            attn_mask=None if mask is None else mask[:, heads],
            is_causal=bool(is_causal),
            sm_scale=sm_scale,
            return_lse=bool(return_lse),
        )
        if isinstance(result, Tensor):
            out[:, heads] = result
        else:
            out[:, heads], lse[:, heads] = result[0], result[1] / math.log(2)
        del result  # before the next part allocates
    return lse


def empty_lse(q: Tensor, return_lse: int) -> Tensor:
    """For an HND q."""
    return q.new_empty(q.shape[:3] if return_lse else (0,), dtype=torch.float32)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """Cutting heads out of the tensors would hide these faults from sageattn's own checks."""
    if out.shape != q.shape or v.shape != k.shape or not k.shape[1] or q.shape[1] % k.shape[1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, out))
        raise ValueError(
            "the output must have q's shape, v must have k's, and k's heads must divide q's; "
            f"in HND, q, k, v and the output are {shapes}"
        )
    if not out.is_floating_point():
        raise TypeError(f"the output must be floating point; got {out.dtype}")


def with_fp16_values(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None,
    is_causal: bool,
    sm_scale: float,
    return_lse: bool,
) -> Result:
    return compat.with_fp16_values(q, k, v, attn_mask, "HND", is_causal, sm_scale, return_lse)


def by_name(names: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The original's kernels take only positional arguments, and each has its own list of them."""
    if len(arguments) != len(names.split()):
        raise TypeError(f"this kernel takes ({', '.join(names.split())}); got {len(arguments)}")
    named = dict(zip(names.split(), arguments, strict=True))
    return named | {"tensor_layout": layout_named(named["tensor_layout"])}


def dense_kernel(block_size: BlockSize, of_values: str = "") -> Callable[..., Tensor]:
    """`of_values` names its arguments that describe v. A kernel with no v_scale has float16 PV."""
    attention: Attention = sageattn if "v_scale" in of_values else with_fp16_values
    names = (
        f"q k v out q_scale k_scale {of_values} "
        "tensor_layout is_causal granularity sm_scale return_lse"
    )
    return lambda *arguments: launch(attention, block_size, **by_name(names, arguments))
