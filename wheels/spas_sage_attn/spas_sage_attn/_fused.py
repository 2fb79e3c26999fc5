"""SpargeAttn's steps from v to E4M3, which are SageAttention's."""

from sageattention._fused import scale_fuse_quant_cuda, transpose_pad_permute_cuda

__all__ = ["scale_fuse_quant_cuda", "transpose_pad_permute_cuda"]
