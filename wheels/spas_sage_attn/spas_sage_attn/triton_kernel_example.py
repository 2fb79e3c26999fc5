"""SpargeAttn's Triton example, which has defaults of its own. It needs no Triton here."""

from .core import by_cdf, spas_sage_attn_meansim_topk_cuda

spas_sage_attn_meansim = by_cdf(
    "spas_sage_attn_meansim", spas_sage_attn_meansim_topk_cuda, similarity=0.3, cdf=0.96
)
