"""SageAttention's private kernels and quantizers, called as KJNodes, Wan2GP and SGLang do."""

import importlib
import inspect
import math
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

import sageattn
from support.cases import gaussian, relative_l1
from support.host_calls import assert_like_sdpa, key_padding, nhd
from support.oracle import exact, exact_output
from support.private_formats import in_e4m3, in_int8, through_buffers, uneven
from support.witness import recipes_run

FP16 = "qk_int8_sv_f16_accum_f32_attn"
FP8 = "qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf"
NHD, HND, PER_WARP, PER_THREAD = 0, 1, 2, 3


@pytest.fixture
def sage(sageattention, monkeypatch):
    """Imports its modules by name. Even these small calls are cut into parts."""
    monkeypatch.setattr(sageattention._kernels, "_LEAST_ENTRIES", 1)
    return lambda name: importlib.import_module(f"sageattention.{name}")


@pytest.mark.parametrize(
    ("heads", "tokens", "sizes"),
    [(12, 32760, {2}), (40, 75600, {5, 6}), (12, 12288, {4}), (24, 4608, {12}), (8, 100, {8})],
)
def test_parts_are_small_and_still_fill_a_gpu(sageattention, heads, tokens, sizes):
    parts = [range(heads)[x] for x in sageattention._kernels.parts(6, heads, heads * tokens * 128)]
    assert [head for part in parts for head in part] == list(range(heads))
    assert {len(part) for part in parts} == sizes


def test_the_true_architecture_is_reported(sage, monkeypatch):
    gpus = [SimpleNamespace(major=x, minor=0, multi_processor_count=1) for x in (9, 12)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[device.index])
    monkeypatch.setenv("SAGEATTN_ARCH", "sm89")
    assert sage("core").get_cuda_arch_versions() == ["sm90", "sm120"]


def test_what_hosts_probe_for(sageattention, sage):
    for architecture, name in (("sm80", FP16), ("sm89", FP8), ("sm90", FP8)):
        kernel = getattr(sage(f"{architecture}_compile"), name)
        for module in (sageattention, sage("core")):
            assert getattr(getattr(module, f"_qattn_{architecture}"), name) is kernel
    masked = sage("triton.attn_qk_int8_per_block")
    assert "attn_mask" in inspect.signature(masked.forward).parameters
    assert not hasattr(masked, "_attn_fwd")  # Wan2GP would launch it as a Triton kernel
    fake, q = getattr(sage("sm90_compile"), f"{FP8}_fake_impl"), torch.empty(2, 5, 3, 64)
    assert fake(*[q] * 7, NHD, 0, PER_THREAD, 1.0, 1).shape == (2, 3, 5)


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize(
    ("module", "name", "of_q", "of_k", "recipe"),
    [
        ("sm80_compile", FP16, (128, 32, 8), (64, 64, 4), "accurate"),
        ("sm89_compile", FP8, (128, 32, 8), (64, 64, 4), "fast"),
        ("sm90_compile", FP8, (64, 16, 8), (128, 128, 4), "fast"),
    ],
)
def test_kjnodes_rounds_q_and_k_itself(sage, device, module, name, of_q, of_k, recipe):
    q, k, v = map(uneven, gaussian(device, 200, 330, heads=4, kv_heads=2))
    (q8, q_scale, _), (k8, k_scale, _) = in_int8(q, *of_q), in_int8(k, *of_k)
    (padded,), (q8, k8, out) = nhd([pad(v, (0, 0, 0, 54))]), nhd([q8, k8, q * torch.nan])
    v8, *v_scale = [padded.half()]
    if recipe == "fast":
        v8, *v_scale, _ = sage("core").per_channel_fp8(padded, "NHD", 2.25, smooth_v=False)
    kernel = getattr(sage(module), name)
    with recipes_run(device) as recipes:
        kernel(q8, k8, v8, out, q_scale, k_scale, *v_scale, NHD, 0, PER_THREAD, 0.1, 0)
    assert recipes == [recipe] * 2
    expected = exact_output(q, k, v, scale=0.1)
    public = sageattn.sageattn(q, k, v, sm_scale=0.1)
    assert relative_l1(out.transpose(1, 2), expected) <= 1.5 * relative_l1(public, expected)


@pytest.mark.parametrize(
    ("granularity", "of_q", "of_k"),
    [(1, (128,), (64,)), (PER_WARP, (128, 32), (64,)), (PER_THREAD, (128, 16, 8), (64, 64, 4))],
)
def test_the_original_s_formats_are_read_exactly(sage, device, granularity, of_q, of_k):
    """SGLang gets all of them from FlashInfer. A float32 output leaves nothing else to round."""
    q, k, v = map(uneven, gaussian(device, 150, 203, 64, batch=2))
    (q8, q_scale, q), (k8, k_scale, k) = in_int8(q, *of_q), in_int8(k, *of_k)
    (v8, v_scale, v), mean, out = in_e4m3(v, 2.25), v[:, :, 0].float(), torch.empty_like(q)
    kernel = sage("sm89_compile").qk_int8_sv_f8_accum_f32_fuse_v_scale_fuse_v_mean_attn
    q8, k8, v8, in_nhd = (x.transpose(1, 2) for x in (q8, k8, v8, out))
    lse = kernel(q8, k8, v8, in_nhd, q_scale, k_scale, v_scale, mean, NHD, 1, granularity, 0.2, 1)
    expected, expected_lse = exact(q, k, v + mean[:, :, None], is_causal=True, sm_scale=0.2)
    assert relative_l1(out, expected) < 1e-4
    assert (lse * math.log(2) - expected_lse).abs().max() < 1e-3


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_wan2gp_gets_the_public_call_s_bits_over_q(sage, device, mode):
    with mode():
        q, k, v = nhd(gaussian(device, 200, 330, heads=3))
        expected = sageattn.sageattn(q, k, v, "NHD")
        v8, v_scale = through_buffers(sage("_fused"), v, NHD)
        quantize = sage("triton.quant_per_thread").per_thread_int8
        q8, q_scale, k8, k_scale = quantize(q, k, k.mean(1, keepdim=True), tensor_layout="NHD")
        kernel = getattr(sage("sm89_compile"), FP8)
        with recipes_run(device) as recipes:
            kernel(q8, k8, v8, q, q_scale, k_scale, v_scale, NHD, 0, PER_THREAD, 128**-0.5, 0)
    assert recipes == ["fast"] * 3 and torch.equal(q, expected)


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_triton_kernels_and_a_host_s_correction_of_the_lse(sage, device, is_causal):
    q, k, v = gaussian(device, 300, 300)
    k, mask = k + 1, None if is_causal else key_padding(device, 300, [220])
    mean, core = k.mean(2, keepdim=True), sage("core")
    q8, q_scale, k8, k_scale = core.per_block_int8_triton(q, k, km=mean, sm_scale=0.07)
    forward, masks = (core.attn_true, {}) if is_causal else (core.attn_false, {"attn_mask": mask})
    with recipes_run(device) as recipes:
        out, lse = forward(q8, k8, v.half(), q_scale, k_scale, return_lse=True, **masks)
    expected, expected_lse = exact(q, k, v, is_causal, 0.07, mask)
    assert set(recipes) == {"accurate"} and out.dtype == torch.float16
    assert_like_sdpa(out, expected, "accurate")
    corrected = lse * math.log(2) + 0.07 * (q.float() @ mean.float().mT)[..., 0]
    assert (corrected - expected_lse).abs().max() < 0.05


@pytest.mark.parametrize("name", ["block_varlen", "per_block_causal_varlen"])
def test_the_packed_triton_kernels(sage, device, name):
    q, k, v = (x[0] for x in nhd(gaussian(device, 300, 300)))
    cuts = [torch.tensor([0, 120, 300], dtype=torch.int32, device=device)] * 2
    quantize = sage("triton.quant_per_block_varlen").per_block_int8
    q8, q_scale, k8, k_scale, *of_scales = quantize(q, k, *cuts, 180, 180, sm_scale=0.05)
    forward = sage(f"triton.attn_qk_int8_{name}").forward
    out = forward(q8, k8, v, *cuts, 180, q_scale, k_scale, *of_scales, output_dtype=q.dtype)
    expected = sageattn.sageattn_varlen(q, k, v, *cuts, 180, 180, "causal" in name, 0.05)
    assert relative_l1(out, expected) < 1e-4


def test_each_way_of_smoothing_v_gives_its_mean_back(sage, device):
    q, k, v = gaussian(device, 100, 130)
    v, out, quant = v + 0.2, torch.empty_like(q), sage("quant")
    q8, q_scale, k8, k_scale = quant.per_warp_int8(q, k)
    v8, scales, mean = v.new_empty(1), v.new_empty(1, 2, 128), v.new_ones(1, 2, 128)
    sage("_fused").mean_scale_fuse_quant_cuda(v, v8, mean, scales, 130, 448.0, HND)
    of_fp8 = sage("sm89_compile").qk_int8_sv_f8_accum_f32_fuse_v_scale_fuse_v_mean_attn
    for kernel, (values, *of_values) in (
        (sage("sm80_compile").qk_int8_sv_f16_accum_f16_fuse_v_mean_attn, quant.sub_mean(v)),
        (of_fp8, quant.per_channel_fp8(v)),
        (of_fp8, (v8, scales, mean)),
    ):
        kernel(q8, k8, values, out.zero_(), q_scale, k_scale, *of_values, HND, 0, PER_WARP, 0.1, 0)
        assert relative_l1(out, exact_output(q, k, v, scale=0.1)) < 0.006


def test_v_can_be_freed_and_its_outliers_harm_no_other_entry(sage, device):
    v = gaussian(device, 1, 2000)[2].clone()
    v[:, :, 7] *= 1000
    v[..., 3] *= 1000
    v[..., 5], v[:, :, 9], v[:, :, :1900, 6] = 0, 0, 0
    expected, alive = v.float(), weakref.ref(v.untyped_storage())
    rounded, scales, _ = sage("quant").per_channel_fp8(v)
    del v
    assert alive() is None and rounded.element_size() == 1
    widened = rounded * scales.rows * scales.channels
    assert relative_l1(widened[:, :, 8:, 4:], expected[:, :, 8:, 4:]) < 0.008


def test_v_keeps_its_zeros_and_its_nans(sage, device):
    v = torch.zeros(1, 2, 2000, 64, dtype=torch.float16, device=device)
    v[0, 0, 1], v[0, 1, 0, 0] = 60000, torch.nan
    rounded, scales, _ = sage("quant").per_channel_fp8(v)
    widened = (rounded * scales.rows * scales.channels).half()
    assert torch.equal(widened[0, 0], v[0, 0])
    assert widened[0, 1, 0].isnan().all() and not widened[0, 1, 1:].any()


def test_a_compiled_host_gets_the_same_bits(sage, device):
    kernel, quant, fused = getattr(sage("sm89_compile"), FP8), sage("quant"), sage("_fused")

    def host(q, k, v):
        q8, q_scale, k8, k_scale = quant.per_warp_int8(2 * q, k, k.mean(2, keepdim=True))
        outs = torch.empty_like(q), torch.empty_like(q)
        ways = through_buffers(fused, v), quant.per_channel_fp8(v)[:2]
        for out, (v8, v_scale) in zip(outs, ways, strict=True):
            kernel(q8, k8, v8, out, q_scale, k_scale, v_scale, HND, 0, PER_WARP, 0.1, 0)
        return outs[0] + outs[1]

    compiled = torch.compile(host, backend="aot_eager")
    for seed in range(2):
        inputs = gaussian(device, 50, 70, seed=seed)
        assert torch.equal(compiled(*inputs), host(*inputs))


@pytest.mark.parametrize(
    ("place", "spoil", "error", "message"),
    [
        (0, lambda q: q.half(), TypeError, "q must be int8"),
        (2, lambda v: v[:, :, :-1], ValueError, "v must have k's"),
        (2, lambda v: v.char(), TypeError, "8-bit v"),
        (3, lambda out: out[:, :1], ValueError, "must have q's shape"),
        (4, lambda scale: scale[..., 1:], ValueError, "scales do not fit"),
        (6, lambda _: "HND", ValueError, "tensor_layout"),
        (8, lambda _: 4, ValueError, "qk_quant_gran"),
    ],
)
def test_bad_operands_are_refused_and_nothing_is_written(sage, place, spoil, error, message):
    q, k, v = gaussian("cpu", 200, 200)
    (q8, q_scale, _), (k8, k_scale, _), out = in_int8(q, 128, 32), in_int8(k, 64), 0 * q
    arguments = [q8, k8, v, out, q_scale, k_scale, HND, 0, PER_WARP, 0.1, 0]
    kernel = getattr(sage("sm80_compile"), FP16)
    with pytest.raises(TypeError, match="this kernel takes"):
        kernel(*arguments, 64)
    arguments[place] = spoil(arguments[place])
    with pytest.raises(error, match=message):
        kernel(*arguments)
    assert not out.any()


def test_the_buffers_for_v_cannot_be_mistaken_for_e4m3(sage):
    v = gaussian("cpu", 8, 64)[2]
    assert through_buffers(sage("_fused"), v)[1].isnan().all()
    with pytest.raises(ValueError, match="tensor of its own"):
        sage("_fused").transpose_pad_permute_cuda(v, v.new_empty(2, 2, 128, 64)[:1], HND)


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["sm80_compile", "sm89_compile"])
def test_a_kernel_needs_less_memory_than_rounding_has_freed(sageattention, module):
    q, k, v = gaussian("cuda", 32768, 32768, heads=12)
    q8, k8, scale, values = q.char(), k.char(), q.new_ones(1, 12, 512).float(), [v.half()]
    if module == "sm89_compile":
        values = sageattention.quant.per_channel_fp8(v)[:2]
    kernel = getattr(getattr(sageattention, module), FP8 if values[1:] else FP16)
    freed = 3 * q.nbytes - q8.nbytes - k8.nbytes - values[0].nbytes
    torch.cuda.reset_peak_memory_stats()
    kernel(q8, k8, values[0], q, scale, scale, *values[1:], HND, 0, PER_WARP, 0.1, 0)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < freed
