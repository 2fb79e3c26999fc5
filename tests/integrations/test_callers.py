"""The calls that hosts make, with their tensors, keywords and habits. Read from their source.

`auto` is made to quantize at every size here, so a small call stands for a video's.
"""

import inspect
import itertools
from functools import partial

import pytest
import torch
from torch.nn import functional

import sageattn
from sageattn._core.rounds import rounds
from support.cases import gaussian
from support.host_calls import (
    DENSE_NAMES,
    assert_like_sdpa,
    check_dense,
    fused_qkv,
    key_padding,
    nhd,
    recipe_of,
)
from support.oracle import exact_output
from support.tracing import compile_whole
from support.witness import recipes_run

pytestmark = pytest.mark.usefixtures("auto_quantizes")

SCALE = 0.06  # far enough from the default that ignoring it fails


def merged(results):
    """Ring attention's merge of NHD outputs by their (batch, heads, length) log-sum-exps."""
    weights = torch.stack([lse.transpose(1, 2) for _, lse in results]).softmax(0)
    return (weights[..., None] * torch.stack([out.float() for out, _ in results])).sum(0)


@pytest.mark.parametrize("name", DENSE_NAMES)
@pytest.mark.parametrize(("is_causal", "scale"), [(False, None), (True, SCALE)])
def test_keywords_of_diffusers_and_the_servers(sageattention, device, name, is_causal, scale):
    def call(q, k, v):
        return getattr(sageattention, name)(
            q=q,
            k=k,
            v=v,
            tensor_layout="NHD",
            is_causal=is_causal,
            sm_scale=scale,
            return_lse=False,
        )

    tensors = nhd(gaussian(device, 300, 300, heads=4, kv_heads=2))
    check_dense(call, tensors, "NHD", recipe_of(name), is_causal=is_causal, scale=scale)


def test_diffusers_ring(sageattention, device):
    q, k, v = nhd(gaussian(device, 200, 600))
    k[:, :300] += 0.25  # the shards' means differ, so a log-sum-exp without them merges wrongly
    k[:, 300:] -= 0.25
    gathered = torch.stack([torch.stack(x.chunk(2, 1)) for x in (k, v)], 1)
    with recipes_run(device) as recipes:
        results = [
            sageattention.sageattn(q=q, k=keys, v=values, tensor_layout="NHD", return_lse=True)
            for keys, values in gathered
        ]
    assert recipes == ["fast"] * 2
    expected = exact_output(*(x.transpose(1, 2) for x in (q, k, v)))
    assert_like_sdpa(merged(results).transpose(1, 2), expected, "fast")


def comfyui(sageattention, layout, mask=None, scale=None):
    options = {"is_causal": False, "tensor_layout": layout, "sm_scale": scale, "smooth_k": False}
    if "attn_mask" in inspect.signature(sageattention.sageattn).parameters:
        options["attn_mask"] = mask
    return partial(sageattention.sageattn, **options)


@pytest.mark.parametrize("scale", [None, SCALE])
def test_comfyui_reshapes_the_output_for_free(sageattention, device, scale):
    tensors = nhd(gaussian(device, 300, 300, batch=2))
    out = check_dense(comfyui(sageattention, "NHD", scale=scale), tensors, "NHD", scale=scale)
    assert out.is_contiguous()


@pytest.mark.parametrize("after_rope", [False, True])
def test_comfyui_views_of_a_fused_buffer(sageattention, device, after_rope):
    q, k, v = fused_qkv(gaussian(device, 300, 300, batch=2))
    if after_rope:
        q, k = q.clone(), k.clone()
    out = check_dense(comfyui(sageattention, "HND"), (q, k, v), "HND")
    assert out.transpose(1, 2).is_contiguous()


def test_comfyui_s_smooth_k_false_costs_no_accuracy(sageattention, device):
    q, k, v = gaussian(device, 300, 300, dtype=torch.float16)
    check_dense(comfyui(sageattention, "HND"), (q, k + 30, v), "HND")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 200), (2, 1, 1), (1, 3, 1), (2, 3, 200)], ids=str)
def test_comfyui_masks(sageattention, device, shape, dtype):
    hidden = torch.rand(*shape, 300, generator=torch.Generator().manual_seed(0)) < 0.4
    mask = (hidden.to(dtype) * -torch.finfo(dtype).max).to(device)
    tensors = gaussian(device, 200, 300, batch=2, heads=3, dtype=dtype)
    check_dense(comfyui(sageattention, "HND", mask), tensors, "HND", mask=mask)


def test_comfyui_can_rerun_a_refused_call(sageattention, device):
    tensors = gaussian(device, 200, 300)
    copies = [x.clone() for x in tensors]
    too_short = torch.ones(1, 1, 200, 299, dtype=torch.bool, device=device)
    with pytest.raises(ValueError, match="attn_mask"):
        comfyui(sageattention, "HND", too_short)(*tensors)
    assert all(map(torch.equal, tensors, copies))


def test_comfyui_mochi_vae(sageattention, device):
    """A batch of pixels, on a GPU more than one dimension of a grid holds."""
    tensors = gaussian(device, 5, 5, 32, batch=70_000 if device == "cuda" else 100)
    size = sageattn.explain(*tensors).round_heads
    count = len(list(rounds(*tensors[:2], size))) if size else 1
    check_dense(comfyui(sageattention, "HND"), tensors, "HND", rounds=count)


@pytest.mark.parametrize("name", DENSE_NAMES)
def test_float32_from_comfyui_and_wan_video_wrapper(sageattention, device, name):
    call = partial(
        getattr(sageattention, name),
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        tensor_layout="NHD",
    )
    check_dense(call, nhd(gaussian(device, 200, 300, dtype=torch.float32)), "NHD", recipe=None)


KJNODES_MODES = [
    ("sageattn", {}),
    ("sageattn_qk_int8_pv_fp16_cuda", {"pv_accum_dtype": "fp32"}),
    ("sageattn_qk_int8_pv_fp16_triton", {}),
    ("sageattn_qk_int8_pv_fp8_cuda", {"pv_accum_dtype": "fp32+fp32"}),
    ("sageattn_qk_int8_pv_fp8_cuda", {"pv_accum_dtype": "fp32+fp16"}),
]


@pytest.mark.parametrize(("name", "hints"), KJNODES_MODES)
@pytest.mark.parametrize("v_dtype", [torch.float16, torch.bfloat16], ids=["uniform", "mixed"])
@pytest.mark.parametrize("mask_dtype", [None, torch.bfloat16, torch.float32], ids=str)
def test_kjnodes(sageattention, device, name, hints, v_dtype, mask_dtype):
    q, k, v = nhd(gaussian(device, 200, 300, dtype=torch.float16))
    mask = None if mask_dtype is None else key_padding(device, 300, [170], mask_dtype)
    call = partial(
        getattr(sageattention, name), is_causal=False, attn_mask=mask, tensor_layout="NHD", **hints
    )
    check_dense(call, (q, k, v.to(v_dtype)), "NHD", recipe_of(name), mask=mask)


@pytest.mark.parametrize("name", DENSE_NAMES)
def test_traced_by_kjnodes_and_wan_video_wrapper(sageattention, device, name):
    mask = key_padding(device, 300, [170], torch.bfloat16)

    def call(q, k, v):
        attend = getattr(sageattention, name)
        return attend(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=False, tensor_layout="NHD")

    compiled = compile_whole(call)
    q, k, v = nhd(gaussian(device, 200, 300))
    check_dense(compiled, (q, k, v.half()), "NHD", recipe_of(name), mask=mask)


@pytest.mark.parametrize("dim", [40, 128])
def test_wan_video_wrapper_s_op_predicts_q_s_strides(sageattention, device, dim):
    tensors = nhd(gaussian(device, 200, 300, dim))
    out = check_dense(partial(sageattention.sageattn, tensor_layout="NHD"), tensors, "NHD")
    assert out.stride() == tensors[0].stride()


def test_xfuser(sageattention, device):
    q, k, v = gaussian(device, 200, 300, batch=2)
    with recipes_run(device) as recipes:
        out, lse = sageattention.sageattn(q, k, v, is_causal=False, return_lse=True)
    assert recipes == ["fast"]
    assert_like_sdpa(out, exact_output(q, k, v), "fast")
    assert lse.dtype == torch.float32
    expected_lse = (q.float() @ k.float().mT * 128**-0.5).logsumexp(-1)
    torch.testing.assert_close(lse, expected_lse, rtol=0, atol=0.1)


@pytest.mark.parametrize("name", DENSE_NAMES)
def test_yunchang_s_causal_ring(sageattention, device, name):
    """The second of two ranks: its own keys are causal, and the first rank's are all visible."""
    q, k, v = nhd(gaussian(device, 400, 400))
    call = partial(
        getattr(sageattention, name),
        tensor_layout="NHD",
        return_lse=True,
        pv_accum_dtype="fp32" if "fp16" in name else "fp32+fp32",
        dropout_p=0.0,
        softmax_scale=SCALE,
        window_size=(-1, -1),
        softcap=0.0,
        alibi_slopes=None,
        return_softmax=False,
    )
    with recipes_run(device) as recipes:
        own = call(q[:, 200:], k[:, 200:], v[:, 200:], causal=True)
        earlier = call(q[:, 200:], k[:, :200], v[:, :200], causal=False)
    assert recipes == [recipe_of(name)] * 2
    expected = exact_output(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=SCALE)
    assert_like_sdpa(merged([own, earlier]).transpose(1, 2), expected[:, :, 200:], recipe_of(name))


@pytest.mark.parametrize(
    ("name", "scale_keyword", "hints"),
    [
        ("sageattn", "scale", {}),
        ("sageattn_qk_int8_pv_fp16_cuda", "sm_scale", {"pv_accum_dtype": "fp32"}),
    ],
)
@pytest.mark.parametrize(
    ("dim", "dtype", "rank"),
    [
        (64, torch.float16, 4),
        (96, torch.bfloat16, 4),
        (128, torch.float32, 4),
        (64, torch.float16, 3),
    ],
)
def test_sd_next_replaces_sdpa(
    sageattention, device, monkeypatch, name, scale_keyword, hints, dim, dtype, rank
):
    """Our own fallback must not call the replacement again."""

    def replacement(query, key, value, is_causal=False, scale=None):
        options = {"attn_mask": None, "dropout_p": 0.0, scale_keyword: scale, **hints}
        return getattr(sageattention, name)(q=query, k=key, v=value, is_causal=is_causal, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", replacement)
    tensors = [x if rank == 4 else x[0] for x in gaussian(device, 200, 300, dim, dtype=dtype)]
    recipe = recipe_of(name) if sageattn.explain(*tensors).precision == "fast" else None
    assert recipe or rank == 3 or dtype == torch.float32
    call = partial(functional.scaled_dot_product_attention, scale=SCALE)
    check_dense(call, tensors, "HND", recipe, scale=SCALE)


@pytest.mark.parametrize(
    ("name", "hints"),
    [
        ("sageattn", {}),
        ("sageattn_qk_int8_pv_fp8_cuda", {"pv_accum_dtype": "fp32+fp16"}),
        ("sageattn_qk_int8_pv_fp16_triton", {}),
    ],
)
def test_sglang_and_lightx2v_view_the_output_and_use_the_lse(sageattention, device, name, hints):
    def call(q, k, v):
        out, lse = getattr(sageattention, name)(q, k, v, "NHD", return_lse=True, **hints)
        assert lse.shape == (1, 2, 200) and lse.isfinite().all()
        return out.view(200, -1).view(q.shape)

    check_dense(call, nhd(gaussian(device, 200, 300)), "NHD", recipe_of(name))


def by_keyword(varlen, *arguments):
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return varlen(**dict(zip(names, arguments, strict=True)), is_causal=False, sm_scale=None)


def by_position(varlen, *arguments):
    return varlen(*arguments)


def with_neutral_keywords(varlen, *arguments):
    return varlen(*arguments, dropout_p=0.0, is_causal=False)


@pytest.mark.parametrize(
    ("call", "query_offsets", "key_offsets"),
    [
        pytest.param(by_keyword, [0, 300, 600], [0, 300, 477], id="diffusers"),
        pytest.param(with_neutral_keywords, [0, 300], [0, 300], id="wan-video-wrapper"),
        pytest.param(by_position, [0, 260, 300], [0, 260, 300], id="framepack"),
        pytest.param(by_position, [0, 300, 300, 600, 600], [0, 40, 512, 589, 1024], id="wan2gp"),
        pytest.param(by_position, [0, 250, 300, 600, 600], [0, 77, 77, 154, 154], id="no-keys"),
    ],
)
def test_packed_batches(sageattention, device, call, query_offsets, key_offsets):
    q, k, v = gaussian(device, query_offsets[-1], key_offsets[-1])
    offsets = [
        torch.tensor(x, dtype=torch.int32, device=device) for x in (query_offsets, key_offsets)
    ]
    longest = [int(x.diff().max()) for x in offsets]
    packed = [x[0] for x in nhd((q, k, v))]
    with recipes_run(device) as recipes:
        out = call(sageattention.sageattn_varlen, *packed, *offsets, *longest)
    assert set(recipes) == {"fast"}
    assert out.shape == packed[0].shape and out.is_contiguous()

    spans = ([slice(*ends) for ends in itertools.pairwise(x)] for x in (query_offsets, key_offsets))
    for rows, keys in zip(*spans, strict=True):
        segment = out[None, rows].transpose(1, 2)
        if keys.start == keys.stop:
            assert not segment.any()
        elif rows.start < rows.stop:
            expected = exact_output(q[:, :, rows], k[:, :, keys], v[:, :, keys])
            assert_like_sdpa(segment, expected, "fast")
