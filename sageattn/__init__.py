"""Quantized attention for PyTorch: call `sageattn(q, k, v)` where SDPA was."""

from ._backends.native import library as _library  # noqa: F401  (first: it refuses an old torch)

# isort: split
from . import reference
from ._api.attention import explain, sageattn
from ._api.kvcache import attention_with_kvcache
from ._api.merge import merge_attention_states
from ._api.sparse import sparse_sageattn
from ._api.two_calls import attend, quantize
from ._api.varlen import sageattn_varlen
from ._core.watch import watch_guard
from ._integrations.enable import disable, enable, register
from ._integrations.report import Report
from ._integrations.report import start_if_the_variable_asks as _start_report
from ._integrations.schedule import Schedule
from ._integrations.sdpa_patch import patch_sdpa, scaled_dot_product_attention

__all__ = [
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
__version__ = "0.1.0"

_start_report()
