"""SAGEATTN_SPARSE and patch_sdpa(sparse=...), which make long self-attention sparse under `auto`.

A setting is "0" for off, "1" for the default rule, or a fraction between them for that `topk`.
"""

import dataclasses
import os

import torch
from torch import Tensor

from . import _checks, _dispatch, _rule, _sparse
from ._options import Request
from ._plan import Plan

OFF, _DEFAULT_RULE = "0", "1"
_VARIABLE = "SAGEATTN_SPARSE"


def setting_of(sparse: object) -> str | None:
    """From `patch_sdpa`'s argument."""
    if sparse is None:
        return None
    if isinstance(sparse, bool):
        return _DEFAULT_RULE if sparse else OFF
    topk = _checks.finite_number("sparse", sparse)
    if not 0 < topk < 1:
        raise ValueError(f"sparse must be True, False or a topk above 0 and below 1; got {sparse}")
    return repr(topk)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: _dispatch.Route, request: Request
) -> tuple[Tensor, Tensor | None]:
    """As `_dispatch.attend`."""
    plan, options, with_lse, sdpa_layout = route
    try:
        level = plan.qk_dtype and _level(q, k, mask, request)
        if not level:
            return _dispatch.attend(q, k, v, mask, route)
        pattern = _sparse.Pattern(_rule.as_tensor(level if level < 1 else None, None, q))
        return _sparse.attend(plan, q, k, v, mask, options, with_lse, pattern)[:2]
    except torch.OutOfMemoryError:
        if sdpa_layout or request.precision != "auto":
            raise
    # Outside the handler, whose traceback holds all that the attempt allocated.
    return _dispatch.attend_in_less_memory(q, k, v, mask, route, request)


def explained(q: Tensor, k: Tensor, mask: Tensor | None, plan: Plan, request: Request) -> Plan:
    level = plan.qk_dtype and _level(q, k, mask, request)
    if not level:
        return plan
    rule = f"topk={level}" if level < 1 else "the default rule"
    return dataclasses.replace(plan, reason=f"sparse with {rule}, as {_VARIABLE} asks")


def _level(q: Tensor, k: Tensor, mask: Tensor | None, request: Request) -> float:
    """The setting as a number, or 0 if it does not apply to this quantized call."""
    is_long = q.dim() == 4 and q.shape[2] == k.shape[2] >= _sparse.REGROUPING_TOKENS
    if not is_long or request.precision != "auto":
        return 0
    setting = request.auto_sparse or os.environ.get(_VARIABLE) or OFF
    try:
        level = _checks.probability(_VARIABLE, float(setting))
    except ValueError:
        raise ValueError(
            f"{_VARIABLE} must be 0 for off, 1 for the default rule, or a topk between them; "
            f"got {setting!r}"
        ) from None
    return level if level < 1 or _sparse.regroups(q, k, mask, request.options()) else 0
