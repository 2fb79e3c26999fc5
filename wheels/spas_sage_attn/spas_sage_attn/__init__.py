"""SpargeAttn's functions, served by sageattn. This is not the SpargeAttn project."""

try:
    from . import autotune, core
except ImportError:
    raise
except Exception as error:  # hosts probe for this package, and catch only ImportError
    raise ImportError(f"spas_sage_attn cannot import sageattn: {error!r}") from error

from .core import (
    block_sparse_sage2_attn_cuda,
    spas_sage2_attn_meansim_cuda,
    spas_sage2_attn_meansim_topk_cuda,
    spas_sage_attn_meansim_cuda,
    spas_sage_attn_meansim_topk_cuda,
)

__all__ = [
    "autotune",
    "block_sparse_sage2_attn_cuda",
    "core",
    "spas_sage2_attn_meansim_cuda",
    "spas_sage2_attn_meansim_topk_cuda",
    "spas_sage_attn_meansim_cuda",
    "spas_sage_attn_meansim_topk_cuda",
]
__version__ = "0.1.0+sageattn"
