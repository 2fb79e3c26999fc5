"""Calls sageattn on pretended GPUs, and prints as JSON what reached the mock driver.

Usage: python calls.py DRIVER_LIBRARY TORCH_CUDA_LIBRARY CAPABILITY...
"""

import ctypes
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

import sageattn
from sageattn._backends import self_check

DRIVER, TORCH_CUDA, *CAPABILITIES = sys.argv[1:]
FILES = {path.read_bytes(): path.name for path in Path(sageattn.__file__).parent.glob("_native/*")}
DLPACK_CUDA, DLPACK_DEVICE_OFFSET = 2, 8
CUDA_ALIGNMENT = 512
INVALID_IMAGE = 200

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class PretendGpu(torch.overrides.TorchFunctionMode):
    """CPU tensors name a GPU as their device, and become CUDA tensors on entering a native op."""

    def __init__(self, index):
        super().__init__()
        self.device = torch.device("cuda", index)
        self.native_inputs = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = tree_map_only(torch.device, lambda _: torch.device("cpu"), options or {})
        if function == torch.Tensor.device.__get__:
            return self.device
        if function == torch.Tensor.is_cuda.__get__:
            return True
        if getattr(function, "namespace", None) == "sageattn":
            arguments, options = tree_map_only(torch.Tensor, self.relabel, (arguments, options))
        result = function(*arguments, **options)
        return align(result) if "empty" in function.__name__ else result

    def relabel(self, tensor):
        capsule = torch.to_dlpack(tensor)
        address = capsule_pointer(capsule, b"dltensor") + DLPACK_DEVICE_OFFSET
        (ctypes.c_int32 * 2).from_address(address)[:] = DLPACK_CUDA, self.device.index
        self.native_inputs.append(torch.from_dlpack(capsule))
        return self.native_inputs[-1]


def align(empty):
    size = empty.untyped_storage().nbytes()
    memory = torch.empty(size + CUDA_ALIGNMENT, dtype=torch.uint8)
    memory = memory[-memory.data_ptr() % CUDA_ALIGNMENT :][:size]
    return memory.view(empty.dtype).as_strided(empty.shape, empty.stride())


def describe(tensor):
    return [tensor.data_ptr(), *tensor.shape[2:], *tensor.stride()[:3]]


def call(index, capability, head_dim):
    major, minor = map(int, capability.split("."))
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=100)
    torch.cuda.get_device_properties = lambda _: properties
    q = torch.zeros(2, 300, 6, head_dim, dtype=torch.float16).transpose(1, 2)
    k, v = torch.zeros(2, 2, 3, 500, head_dim, dtype=torch.float16)
    gpu = PretendGpu(index)
    try:
        with gpu:
            out, lse = sageattn.sageattn(q, k, v, sm_scale=0.375, return_lse=True, precision="fast")
        tensors = {"q": q, "k": k, "v": v, "out": out}
        given = {name: describe(tensor) for name, tensor in tensors.items()}
        outcome = {"given": given | {"lse": lse.data_ptr(), "scale": 0.375}}
    except RuntimeError as error:
        outcome = {"error": str(error)}
    launches = [json.loads(line) for line in driver.mock_take_launches().splitlines()]
    for launch in launches:
        launch["image"] = FILES[ctypes.string_at(*launch["image"])]
    return outcome | {
        "launches": launches,
        "references": [tensor._use_count() for tensor in gpu.native_inputs],
        "pushed contexts": driver.mock_pushed_contexts(),
    }


def call_each(head_dim, first_gpu=0):
    gpus = enumerate(CAPABILITIES, first_gpu)
    return {capability: call(index, capability, head_dim) for index, capability in gpus}


torch.cuda._lazy_init = lambda: None
self_check.verdict = lambda *_: None  # the mock's kernels compute nothing
driver = ctypes.CDLL(DRIVER)
driver.mock_take_launches.restype = ctypes.c_char_p
report = {"files": list(FILES.values())}

report["no CUDA torch"] = call_each(64)
ctypes.CDLL(TORCH_CUDA)
report |= {f"head dim {head_dim}": call_each(head_dim) for head_dim in (64, 128)}
driver.mock_set_load_status(INVALID_IMAGE)
for situation in ("old driver", "old driver, again"):
    report[situation] = call_each(64, first_gpu=len(CAPABILITIES))
print(json.dumps(report))
