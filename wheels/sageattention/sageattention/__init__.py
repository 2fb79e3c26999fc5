"""SageAttention's functions, served by sageattn. This is not the SageAttention project."""

try:
    from . import core
except ImportError:
    raise
except Exception as error:  # ComfyUI imports this at every start, and catches only ImportError
    raise ImportError(f"sageattention cannot import sageattn: {error!r}") from error

from .core import (
    _qattn_sm80,
    _qattn_sm89,
    _qattn_sm90,
    sageattn,
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp8_cuda_sm90,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_qk_int8_pv_fp16_triton,
    sageattn_varlen,
)

__all__ = [
    "_qattn_sm80",
    "_qattn_sm89",
    "_qattn_sm90",
    "core",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]
__version__ = "2.2.0+sageattn"
