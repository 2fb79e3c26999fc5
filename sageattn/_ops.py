"""The native ops, and the GPUs that they serve."""

import torch
from torch import Tensor

from . import _architectures, _library
from ._plan import Hardware, Plan

# Variant in csrc/host/attention.h.
_PRECISIONS = {"fast": 0, "accurate": 1}
_TARGETS = {"ptx": 0, "sm80": 80, "sm89": 89, "sm90": 90, "sm100": 100, "sm120": 120}

_scratch_bytes = torch.ops.sageattn._scratch_bytes.default
_attend = torch.ops.sageattn._attend.default


def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, None, multiprocessors=0)
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # ROCm's torch reports a capability too, and it is not NVIDIA's
        return Hardware(gpu.gcnArchName.split(":")[0], None, gpu.multi_processor_count)
    architecture = _architectures.of((gpu.major, gpu.minor))
    if architecture is not None:
        architecture = _architectures.stand_in() or architecture
        if architecture.target not in _library.BUILT_TARGETS:
            architecture = None
    return Hardware(f"sm{gpu.major}{gpu.minor}", architecture, gpu.multi_processor_count)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def attend(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float, with_lse: bool, plan: Plan
) -> tuple[Tensor, Tensor | None]:
    """Run a quantized recipe's kernels on HND tensors."""
    variant = _TARGETS[plan.backend], _PRECISIONS[plan.precision]
    if is_causal and k.shape[2] > q.shape[2]:  # keys that no query sees must enter no statistic
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    batch, kv_heads, keys, head_dim = k.shape
    out, lse = torch.empty_like(q), empty_lse(q) if with_lse else None
    size = _scratch_bytes(*variant, batch * kv_heads, keys, head_dim)
    _attend(q, k, v, out, lse, q.new_empty(size, dtype=torch.uint8), *variant, is_causal, scale)
    return out, lse
