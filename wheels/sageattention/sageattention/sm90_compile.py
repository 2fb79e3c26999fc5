"""The original's kernel for Hopper, which has 8-bit PV. Here it runs on any GPU."""

from typing import Any

from torch import Tensor

from ._kernels import dense_kernel, empty_lse, layout_named
from ._operands import in_hnd

qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf = dense_kernel((64, 128), "v_scale")


def qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf_fake_impl(*arguments: Any) -> Tensor:
    """An unfilled tensor like that kernel's result. SGLang refuses a package without this name."""
    q, *_, tensor_layout, _, _, _, return_lse = arguments
    return empty_lse(in_hnd("q", q, layout_named(tensor_layout)), return_lse)
