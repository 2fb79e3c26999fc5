"""The mock HIP runtime, as the host library meets it, and the way to it from CPU tensors."""

import ctypes
import os
from ctypes import byref, c_void_p

import pytest
import torch

from rdna import runtime, toolchain, torch_bridge
from rdna.marks import needs_llvm
from rdna.runtime import GENERATIONS, TARGETS, HipError, Module, call, reads, writes

pytestmark = needs_llvm

SOURCE = """
struct Strided {
  const int* from;
  int* to;
  int stride;
};
KERNEL(40) gather(Strided x) { x.to[thread_index()] = x.from[thread_index() * x.stride]; }

KERNEL(32) where(int* out) {
  const int x = block_index(), y = __builtin_amdgcn_workgroup_id_y();
  const int z = __builtin_amdgcn_workgroup_id_z();
  out[(z * 3 + y) * block_count() + x] = 100 * z + 10 * y + x;
}

// A table in the image, and an array that has to live in scratch memory.
KERNEL(32) look_up(const int* index, int* out) {
  static constexpr int kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
  volatile int own[8];
  auto* in_scratch = (volatile __attribute__((address_space(5))) int*)own;
  for (int i = 0; i < 8; ++i) in_scratch[i] = i * thread_index();
  out[thread_index()] = kPrimes[index[thread_index()]] + in_scratch[index[thread_index()]];
}
"""


class Strided(ctypes.Structure):
    _fields_ = (("source", c_void_p), ("to", c_void_p), ("stride", ctypes.c_int))


def stream_of(device):
    stream = c_void_p()
    call("aoti_torch_get_current_cuda_stream", device, byref(stream))
    return stream


def launch_where(module, out, blocks=(1, 1, 1), threads=32, lds_bytes=0, stream=None):
    pointer = c_void_p(out.data_ptr())
    arguments = (c_void_p * 1)(ctypes.addressof(pointer))
    shape, stream = (*blocks, threads, 1, 1, lds_bytes), stream or stream_of(module.device)
    with runtime.mapped(*writes(out)):
        call("hipModuleLaunchKernel", module.function("where"), *shape, stream, arguments, None)


def test_it_is_found_as_torchs_own_library():
    loaded = runtime.library()
    found = ctypes.CDLL("libtorch_hip.so", os.RTLD_NOLOAD)
    address = [ctypes.cast(x.hipModuleLaunchKernel, c_void_p).value for x in (loaded, found)]
    assert address[0] == address[1]


@pytest.mark.parametrize("target", GENERATIONS)
def test_workgroups_know_their_place(target):
    out = torch.zeros(2, 3, 4, dtype=torch.int32)
    launch_where(Module.from_source(SOURCE, target), out, blocks=(4, 3, 2))
    z, y, x = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert (out == 100 * z + 10 * y + x).all()


@pytest.mark.parametrize("target", GENERATIONS)
def test_constant_tables_and_scratch_memory(target):
    thread = torch.arange(32, dtype=torch.int32)
    index, out = thread * 5 % 8, torch.zeros_like(thread)
    Module.from_source(SOURCE, target).launch("look_up", reads(index), writes(out))
    assert (out == torch.tensor([2, 3, 5, 7, 11, 13, 17, 19])[index] + index * thread).all()


def test_the_profile_counts_each_wave_once():
    module, out = Module.from_source(SOURCE, "gfx1201"), torch.zeros(5, dtype=torch.int32)
    runtime.take_profile()
    launch_where(module, out, blocks=(5, 1, 1))
    assert runtime.take_profile()[-1] == ("where", 5, "s_endpgm")
    assert runtime.take_profile() == []


def test_loading_refuses_what_hip_would():
    with pytest.raises(HipError, match="code for gfx1100 on a gfx1101"):
        Module(toolchain.compile_kernels(SOURCE, "gfx1100"), "gfx1101")
    with pytest.raises(HipError, match="not a linked AMDGPU code object"):
        Module(bytes(64), "gfx1100")
    with pytest.raises(HipError, match="no kernel named absent"):
        Module.from_source(SOURCE, "gfx1100").function("absent")
    with pytest.raises(HipError, match="invalid device"):
        call("hipSetDevice", len(TARGETS))


def test_a_launch_needs_its_own_device_its_stream_and_a_legal_shape():
    module, out = Module.from_source(SOURCE, "gfx1100"), torch.zeros(1, dtype=torch.int32)
    for shape in (
        {"blocks": (0, 1, 1)},
        {"blocks": (2**27, 1, 1)},
        {"threads": 64},
        {"lds_bytes": 65537},
    ):
        with pytest.raises(HipError, match="invalid configuration"):
            launch_where(module, out, **shape)
    with pytest.raises(HipError, match="not torch's current stream"):
        launch_where(module, out, stream=stream_of(1))
    stale = stream_of(0)
    with runtime.on_stream("gfx1100", 2**40), pytest.raises(HipError, match="not torch's current"):
        launch_where(module, out, stream=stale)
    call("hipSetDevice", 1)
    with pytest.raises(HipError, match="another device's"):
        launch_where(module, out)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("-mwavefrontsize64", "only wave32"), ("-fgpu-flush-denormals-to-zero", "unknown float mode")],
)
def test_a_mode_that_is_not_modelled_is_refused(flag, message):
    code = toolchain.compile_kernels("KERNEL(64) negate(float* x) { *x = -*x; }", "gfx1100", flag)
    with pytest.raises(HipError, match=message):
        Module(code, "gfx1100").function("negate")


@pytest.fixture
def gather():
    """An op like the product's: it has a GPU kernel only, and sees only pointers and strides."""

    def on_gpu(source, out):
        assert source.is_cuda and source.device == out.device
        assert out.data_ptr() % 256 == 0
        module = Module.from_source(SOURCE, TARGETS[source.device.index])
        module.launch("gather", Strided(source.data_ptr(), out.data_ptr(), source.stride(0)))

    with torch.library._scoped_library("rdna_test", "DEF") as library:
        library.define("gather(Tensor source, Tensor(a!) out) -> ()")
        library.impl("gather", on_gpu, "CUDA")
        yield torch.ops.rdna_test.gather.default


def test_cpu_tensors_reach_a_gpu_op_within_their_bounds(gather):
    source, out = torch.arange(200, dtype=torch.int32)[7::3], torch.zeros(40, dtype=torch.int32)
    with torch_bridge.serving_cpu_tensors(gather, "gfx1151"):
        gather(source, out)
        assert torch.equal(out, source[:40])
        with pytest.raises(HipError, match="out of bounds"):
            gather(source[:39], out)
    with pytest.raises(NotImplementedError):
        gather(source, out)
