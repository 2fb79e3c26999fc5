"""Quantized attention for PyTorch: call `sageattn(q, k, v)` where SDPA was."""

from ._backends.native import library as _library  # noqa: F401  (first: it refuses an old torch)

# isort: split
from . import reference
from ._api.attention import explain, sageattn
from ._api.byte_cache import QuantizedKVCache
from ._api.kvcache import attention_with_kvcache
from ._api.merge import merge_attention_states
from ._api.sparse import sparse_sageattn
from ._api.two_calls import attend, quantize
from ._api.varlen import sageattn_varlen
from ._core import version as _version
from ._core.watch import watch_guard
from ._integrations.enable import disable, enable, register
from ._integrations.report import Report
from ._integrations.report import start_if_the_variable_asks as _start_report
from ._integrations.schedule import Schedule
from ._integrations.sdpa_patch import patch_sdpa, scaled_dot_product_attention

__all__ = [
    "QuantizedKVCache",
    "Report",
    "Schedule",
    "attend",
    "attention_with_kvcache",
    "disable",
    "enable",
    "explain",
    "merge_attention_states",
    "patch_sdpa",
    "quantize",
    "reference",
    "register",
    "sageattn",
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "sparse_sageattn",
    "watch_guard",
]
__version__ = _version.VERSION


def __getattr__(name: str) -> type:
    if name != "TransformersCache":  # which imports transformers, and so is not in __all__
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._integrations.transformers_cache import TransformersCache

    return TransformersCache


_start_report()
