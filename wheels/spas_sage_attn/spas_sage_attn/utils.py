"""SpargeAttn's steps before a private kernel. Their results are only for this package's kernels."""

import torch
from torch import Tensor

from sageattention._operands import Unrounded
from sageattention.quant import QueriesAndKeys, per_warp_int8
from sageattn._integrations import compat

from . import _blocks
from ._blocks import PerHead


def hyperparameter_check(hyper: PerHead, H: int, device: torch.device) -> Tensor:
    """A float32 value for each of H heads."""
    return _blocks.per_head("hyper", hyper, H, device, compat.finite_number).flatten()


def get_vanilla_qk_quant(
    q: Tensor, k: Tensor, km: Tensor | None = None, BLKQ: int = 128, BLKK: int = 64
) -> QueriesAndKeys:
    return per_warp_int8(q, k, km)


def block_map_lut_triton(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """The map as bool, which has the shape of the original's table, and each row's count."""
    blocks = block_map != 0
    return blocks, blocks.sum(-1, dtype=torch.int32)


def get_block_map_meansim_fuse_quant(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    is_causal: bool = False,
    BLKQ: int = 128,
    BLKK: int = 64,
    simthreshd1: PerHead = 0.1,
    cdfthreshd: PerHead | None = 0.9,
    topk: PerHead | None = None,
    is_sparse: bool = True,
    return_lut: bool = False,
    attention_sink: bool = False,
) -> tuple[Tensor | Unrounded, ...]:
    """SpargeAttn's choice of blocks, then q and k. As in the original, `is_sparse` is not read."""
    if (cdfthreshd is None) == (topk is None):
        raise TypeError("give one of cdfthreshd and topk, and None for the other")
    rule = _blocks.Rule(simthreshd1, cdfthreshd, topk, attention_sink, (BLKQ, BLKK))
    blocks = _blocks.choose(q, k, is_causal, compat.scale_of(q, None), rule)
    pattern = block_map_lut_triton(blocks) if return_lut else (blocks,)
    return *pattern, *get_vanilla_qk_quant(q, k, km)
