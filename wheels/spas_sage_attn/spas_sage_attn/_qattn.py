"""SpargeAttn's private kernels, on the adapter of the sageattention package. They run on any GPU.

There is no PV skip, so `pv_threshold` leaves out no block.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sageattention._kernels import BlockSize, by_name, launch
from sageattn import sparse_sageattn

from ._adapters import precision_for

_FP16 = "pv_threshold q_scale k_scale tensor_layout is_causal granularity sm_scale count_pv"
_FP8 = _FP16.replace("k_scale", "k_scale v_scale")
_FP8_WITHOUT_THRESHOLD = "q_scale k_scale v_scale tensor_layout is_causal granularity sm_scale"


def _kernel(block_size: BlockSize, last_names: str) -> Callable[..., Tensor]:
    """`block_size` is that of int8 scales. The shape of the map tells the size of its blocks."""

    def attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor, **options: Any) -> Any:
        precision = precision_for(q, k, v, "v_scale" not in last_names, options)
        return sparse_sageattn(q, k, v, block_mask=attn_mask, precision=precision, **options)

    def kernel(*arguments: Any) -> Tensor:
        named = by_name(f"q k v out lut counts {last_names}", arguments)
        named.pop("pv_threshold", None)
        if named.pop("count_pv", False):
            raise NotImplementedError("return_pv_count must be 0, because there is no PV skip")
        blocks = _block_mask(named.pop("lut"), named.pop("counts"))
        return launch(attention, block_size, mask=blocks, **named)

    return kernel


def _block_mask(lut: Tensor, counts: Tensor) -> Tensor:
    """The original's table lists each row's blocks, as steps from the block before."""
    if lut.dtype == torch.bool:  # from our `block_map_lut_triton`
        return lut
    columns = lut.shape[-1]
    is_listed = torch.arange(columns, device=lut.device) < counts[..., None]
    blocks = lut.new_zeros(*lut.shape[:-1], columns + 1, dtype=torch.bool)
    return blocks.scatter_(-1, lut.cumsum(-1).where(is_listed, columns), True)[..., :columns]


qk_int8_sv_f16_accum_f16_block_sparse_attn_inst_buf_with_pv_threshold = _kernel((128, 64), _FP16)
qk_int8_sv_f8_accum_f16_block_sparse_attn_inst_buf_fuse_v_scale_with_pv_threshold = _kernel(
    (128, 64), _FP8
)
qk_int8_sv_f8_accum_f32_block_sparse_attn_inst_buf_fuse_v_scale_with_pv_threshold = _kernel(
    (128, 64), _FP8
)
qk_int8_sv_f8_accum_f32_block_sparse_attn_inst_buf_fuse_v_scale_with_pv_threshold_sm90 = _kernel(
    (64, 128), _FP8
)
qk_int8_sv_f8_accum_f32_block_sparse_attn_inst_buf_fuse_v_scale_sm90 = _kernel(
    (64, 128), _FP8_WITHOUT_THRESHOLD
)
