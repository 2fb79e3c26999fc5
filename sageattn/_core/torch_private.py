"""Every private name of torch's that the package uses, so that a new torch is checked here."""

from typing import TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit._builtins import _register_builtin
from torch.utils._device import DeviceContext

_Function = TypeVar("_Function")

# SDPA itself, whatever hosts and `patch_sdpa` have bound to its public name, and its kernels.
sdpa = torch._C._nn.scaled_dot_product_attention
fused_sdp_choice = torch._fused_sdp_choice
cudnn_attention = torch._scaled_dot_product_cudnn_attention
efficient_attention = torch._scaled_dot_product_efficient_attention
flash_attention = torch._scaled_dot_product_flash_attention
flash_attention_for_cpu = torch._scaled_dot_product_flash_attention_for_cpu

# Tracers and autograd.
TRACER_TENSORS = FakeTensor, FunctionalTensor
register_torchscript_builtin = _register_builtin
below_autograd = torch._C._AutoDispatchBelowAutograd
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = torch._C._DisableTorchDispatch
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
current_graph_task_id = torch._C._current_graph_task_id

# Torch function modes and tensor subclasses.
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
count_function_modes = torch._C._len_torch_function_stack
function_mode_at = torch._C._get_function_stack_at
are_subclass_hooks_enabled = torch._C._is_torch_function_enabled
without_function_hooks = torch._C.DisableTorchFunction
DefaultDeviceMode = DeviceContext  # torch.set_default_device, and `with torch.device(...)`
DISABLED_FUNCTION_HOOK = torch._C._disabled_torch_function_impl


def enabled_sdpa_kernels() -> tuple[bool, bool, bool]:
    """The switches that torch.nn.attention.sdpa_kernel sets."""
    get = torch._C
    return (
        get._get_flash_sdp_enabled(),
        get._get_mem_efficient_sdp_enabled(),
        get._get_cudnn_sdp_enabled(),
    )


def assume_constant_result(function: _Function) -> _Function:
    """As torch.compiler's, which would import the whole compiler with this package."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_function_mode() -> bool:
    return (
        torch._C._len_torch_function_stack() > 0 and not torch._C._is_torch_function_all_disabled()
    )


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def write_count(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


def materialized(mask: Tensor, device: torch.device) -> Tensor:
    """torch's CausalBias is a tensor whose own entries are uninitialized."""
    return mask._materialize(device) if type(mask).__name__ == "CausalBias" else mask  # type: ignore[attr-defined]
