"""The native ops, and the GPUs that they serve."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import _architectures, _library
from ._options import MAX_COUNT, NO_WINDOW, Options, scale_of
from ._plan import Hardware
from ._shapes import Shape
from ._visibility import narrowed

# Variant in csrc/host/variant.h.
TARGETS = {"ptx": 0, "sm80": 80, "sm89": 89, "sm90": 90, "sm100": 100, "sm120": 120}
TARGETS |= {name: int(name.removeprefix("gfx")) for name in _architectures.AMD}
_RECIPES = {"fast": 0, "accurate": 1, "fp8": 2, "exact_float16": 3, "exact_bfloat16": 4}

_native = torch.ops.sageattn


class Variant(NamedTuple):
    """Which kernels to run."""

    target: int
    recipe: int


def variant_of(target: str, precision: str, qk_dtype: str, dtype: torch.dtype) -> Variant:
    if precision == "exact":
        precision += "_float16" if dtype == torch.float16 else "_bfloat16"
    return Variant(TARGETS[target], _RECIPES["fp8" if qk_dtype == "fp8" else precision])


def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, None, multiprocessors=0)
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # ROCm's torch reports a capability too, and it is not NVIDIA's
        name = gpu.gcnArchName.split(":")[0]
        architecture = _architectures.AMD.get(name)
    else:
        name, architecture = f"sm{gpu.major}{gpu.minor}", _architectures.of((gpu.major, gpu.minor))
        if architecture and architecture.has_fp8:  # as the PTX needs; the rest run sm80's anyway
            architecture = _architectures.stand_in() or architecture
    if architecture and architecture.target not in _library.BUILT_TARGETS:
        architecture = None
    return Hardware(name, architecture, gpu.multi_processor_count)


def padded_dim(head_dim: int) -> int:
    return max(64, 1 << (head_dim - 1).bit_length())


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def attend(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention on 4-D HND tensors. `mask` broadcasts to (batch, heads, queries, keys)."""
    return _attend(variant, q, k, v, mask, (None, None), options, with_lse)


def attend_packed(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    options: Options,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention on (1, heads, tokens, head_dim) tensors that int32 `offsets` cut into sequences.

    An offset counts as at least the one before it and at most the number of tokens. Queries
    outside every sequence see no key.
    """
    return _attend(variant, q, k, v, None, offsets, options, with_lse)


def _attend(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    offsets: tuple[Tensor | None, Tensor | None],
    options: Options,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    out, lse = torch.empty_like(q), empty_lse(q) if with_lse else None
    if q.numel() > 0:
        mask = compact(mask, q.shape[2], k.shape[2], options)
        scratch = scratch_for(variant, q, k, mask, 0 if offsets[0] is None else offsets[0].numel())
        numbers = *variant, *scalars(q, options)
        _native._attend.default(q, k, v, mask, *offsets, out, lse, scratch, *numbers)
    return out, lse


def quantize(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    keeps_queries: bool,
) -> Tensor:
    """The bytes that `attend_quantized` needs in place of k and v, and of q if it is kept.

    Otherwise q is a sample of any number of rows, `mask` is the same for every query, and a mask
    that joins a causal mask or a window is bool.
    """
    if not keeps_queries:
        options = Options()
    if 0 in q.shape[:2] or (keeps_queries and q.numel() == 0):
        return q.new_empty(0, dtype=torch.uint8)
    mask = compact(mask, q.shape[2], k.shape[2], options)
    packed = scratch_for(variant, q, k, mask, keeps_queries=keeps_queries)
    _native._quantize.default(q, k, v, mask, packed, keeps_queries, *variant, *scalars(q, options))
    return packed


def attend_quantized(
    variant: Variant,
    packed: Tensor,
    q: Tensor | None,
    out: Tensor,
    kv_heads: int,
    keys: int,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
) -> Tensor | None:
    """Fill `out` and return the log-sum-exp. `mask` and `options` are those given to `quantize`."""
    lse = empty_lse(out) if with_lse else None
    if out.numel() == 0:
        return lse
    mask = compact(mask, out.shape[2], keys, options)
    counter = out.new_zeros(1, dtype=torch.int32)  # its own, since streams may share `packed`
    _native._attend_quantized.default(
        q, packed, kv_heads, keys, mask, out, lse, counter, *variant, *scalars(out, options)
    )
    return lse


def scalars(q: Tensor, options: Options) -> tuple[bool, int, int, float]:
    is_causal, (left, right), scale = options
    return (
        is_causal,
        left if 0 <= left < MAX_COUNT else MAX_COUNT,
        right if 0 <= right < MAX_COUNT else MAX_COUNT,
        scale_of(q, scale),
    )


def compact(mask: Tensor | None, queries: int, keys: int, options: Options) -> Tensor | None:
    """Four dimensions, of size 1 wherever the mask repeats itself, but for contiguous keys."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    if mask.dtype not in (torch.bool, torch.float16, torch.bfloat16):
        mask = narrowed(mask, torch.float32)
    if mask.shape[3] != keys or mask.stride(3) != 1:
        mask = mask.expand(-1, -1, -1, keys).contiguous()
    # What a finite bias hides depends on the other keys that the query sees.
    differs_by_query = mask.dtype != torch.bool and (
        options.is_causal or options.window != NO_WINDOW
    )
    return mask.expand(-1, -1, queries if differs_by_query else -1, -1)


def scratch_for(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    offsets: int = 0,
    keeps_queries: bool = False,
) -> Tensor:
    mask_shape = (0, 0, 0) if mask is None else mask.shape[:3]
    size = _scratch_bytes(variant, q.shape, k.shape, mask_shape, offsets, keeps_queries)
    return q.new_empty(size, dtype=torch.uint8)


@functools.lru_cache(maxsize=1024)
def _scratch_bytes(
    variant: Variant, q: Shape, k: Shape, mask: Shape, offsets: int, keeps_queries: bool
) -> int:
    return int(_native._scratch_bytes(*q, k[1], k[2], *mask, offsets, keeps_queries, *variant))
