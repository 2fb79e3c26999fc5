"""The original's kernels for Ampere, which have float16 PV. Here they run on any GPU."""

from ._kernels import dense_kernel

_BLOCK_SIZE = 128, 64

qk_int8_sv_f16_accum_f32_attn = dense_kernel(_BLOCK_SIZE)
qk_int8_sv_f16_accum_f16_attn = qk_int8_sv_f16_accum_f32_attn
qk_int8_sv_f16_accum_f16_attn_inst_buf = qk_int8_sv_f16_accum_f32_attn
qk_int8_sv_f16_accum_f16_fuse_v_mean_attn = dense_kernel(_BLOCK_SIZE, "v_mean")
