"""The original's kernels for Ada and Blackwell, which have 8-bit PV. Here they run on any GPU."""

from ._kernels import dense_kernel

_BLOCK_SIZE = 128, 64

qk_int8_sv_f8_accum_f32_fuse_v_scale_attn = dense_kernel(_BLOCK_SIZE, "v_scale")
qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf = qk_int8_sv_f8_accum_f32_fuse_v_scale_attn
qk_int8_sv_f8_accum_f16_fuse_v_scale_attn_inst_buf = qk_int8_sv_f8_accum_f32_fuse_v_scale_attn
qk_int8_sv_f8_accum_f32_fuse_v_scale_fuse_v_mean_attn = dense_kernel(_BLOCK_SIZE, "v_scale v_mean")
