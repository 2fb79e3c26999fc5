"""The native library: loading it, the GPUs that it serves, and calling its ops."""

from pathlib import Path

import torch
from torch import Tensor

from ._plan import Hardware

NATIVE = Path(__file__).with_name("_native")
_RECIPES = {"fast": 0, "accurate": 1}  # RecipeId in csrc/host/attention.h


def _load_library() -> None:
    if torch.__version__ < "2.10.0.dev0":
        raise ImportError(
            f"sageattn needs torch 2.10 or later, and this is {torch.__version__}; upgrade torch"
        )
    try:
        torch.ops.load_library(NATIVE / "libsageattn.so")
    except (OSError, RuntimeError) as error:
        raise ImportError(
            f"sageattn cannot load its native library ({error.__cause__ or error}); "
            "reinstall it, or in a checkout run `python scripts/build_in_place.py`"
        ) from error


_load_library()
_BUILT_TARGETS = {path.name.split("_")[0] for path in NATIVE.glob("*.cubin")}
_scratch_bytes = torch.ops.sageattn._scratch_bytes.default
_attend = torch.ops.sageattn._attend.default


def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, has_kernels=False, multiprocessors=0)
    gpu = torch.cuda.get_device_properties(device)
    # ROCm's torch reports a capability too, and it is not NVIDIA's.
    target = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return Hardware(target, target in _BUILT_TARGETS, gpu.multi_processor_count)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def attend(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float, with_lse: bool, precision: str
) -> tuple[Tensor, Tensor | None]:
    """Run a quantized recipe's kernels on HND tensors."""
    recipe = _RECIPES[precision]
    if is_causal and k.shape[2] > q.shape[2]:  # keys that no query sees must enter no statistic
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    batch, kv_heads, keys, head_dim = k.shape
    out, lse = torch.empty_like(q), empty_lse(q) if with_lse else None
    size = _scratch_bytes(recipe, batch * kv_heads, keys, head_dim)
    _attend(q, k, v, out, lse, q.new_empty(size, dtype=torch.uint8), recipe, is_causal, scale)
    return out, lse
