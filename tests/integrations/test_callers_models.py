"""The head dims, dtypes and masks of popular models, at shorter lengths and with fewer heads."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import sageattn
from support.cases import gaussian
from support.host_calls import DENSE_NAMES, check_dense, fused_qkv, key_padding, nhd, recipe_of
from support.witness import recipes_run


def padded_prompts(device, **spelling):
    return key_padding(device, 333, [290, 201], **spelling)


def padded_rows_and_keys(device):
    valid = padded_prompts(device)
    return valid & valid.mT


def bias_for_each_head(device):
    return padded_prompts(device, dtype=torch.bfloat16, hidden=-10000).repeat(1, 2, 1, 1)


def gap_after_the_text(device):
    return padded_prompts(device).roll(200, -1)


def frame_causal(device):
    frames = torch.arange(333, device=device) // 111
    return torch.where(frames[:, None] >= frames, 0, -torch.inf).half()


def model(name, dim, mask=None, recipe="fast", **shape):
    shape = {"queries": 333, "keys": 333, "dim": dim, "batch": 2, **shape}
    return pytest.param(shape, mask, recipe, id=name)


MODELS = [
    model("wan", 128, dtype=torch.float16),
    model("wan-image-cross", 128, keys=257),
    model("hunyuan-video", 128, padded_prompts),
    model("hunyuan-video-comfyui", 128, partial(padded_prompts, dtype=torch.bfloat16)),
    model("hunyuan-video-1.5", 128, padded_rows_and_keys),
    model("cogvideox", 64, dtype=torch.float16),
    model("ltx-cross", 64, bias_for_each_head, queries=500),
    model("ltx-2-audio-to-video", 64, queries=126),
    model("qwen-image", 128, gap_after_the_text),
    model("krea-2", 128, padded_prompts, heads=8, kv_heads=2),
    model("krea-2-text", 128, queries=12, keys=12, heads=20),
    model("ideogram-4", 256, padded_prompts),
    model("sd1.5-40", 40, dtype=torch.float16),
    model("sd1.5-80-cross", 80, keys=77, dtype=torch.float16),
    model("sd1.5-160", 160, queries=64, keys=64, dtype=torch.float16),
    model("flux-vae", 512, recipe=None, heads=1, dtype=torch.float32),
    model("hunyuan-video-vae", 512, frame_causal, None, heads=1, dtype=torch.float16),
    model("wan-vae", 384, recipe=None, heads=1),
]


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("way", ["patch", "sageattn", "sageattn_qk_int8_pv_fp16_cuda"])
@pytest.mark.parametrize(("shape", "make_mask", "recipe"), MODELS)
def test_model(sageattention, device, shape, make_mask, recipe, way):
    tensors = gaussian(device, **shape)
    if tensors[0].shape == tensors[1].shape:
        tensors = fused_qkv(tensors)
    mask = make_mask and make_mask(device)

    def call(q, k, v):
        if way != "patch":
            return getattr(sageattention, way)(q, k, v, attn_mask=mask)
        with sageattn.patch_sdpa():
            return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check_dense(call, tensors, "HND", recipe and recipe_of(way), mask=mask)


@pytest.mark.usefixtures("auto_quantizes")
def test_sdxl_with_an_empty_prompt(sageattention, device):
    q, k, v = gaussian(device, 333, 77, 64, batch=2, dtype=torch.float16)
    k[0], v[0] = 0, 0
    assert not check_dense(sageattention.sageattn, (q, k, v), "HND")[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE_NAMES)
@pytest.mark.parametrize("keys", [16380, 77], ids=["video", "prompt"])
def test_left_alone_every_name_quantizes_only_where_that_pays(sageattention, name, keys):
    call = partial(getattr(sageattention, name), tensor_layout="NHD")
    tensors = nhd(gaussian("cuda", 16380, keys, heads=12))
    check_dense(call, tensors, "NHD", None if keys == 77 else recipe_of(name))


@pytest.mark.gpu
def test_left_alone_a_packed_video_is_quantized_despite_empty_segments(sageattention):
    """Wan2GP follows each sample with a segment for its padding."""
    q, k, v = (x[0] for x in nhd(gaussian("cuda", 32760, 32760, heads=12)))
    offsets = torch.tensor([0, 16380, 16380, 32760, 32760], dtype=torch.int32, device="cuda")
    with recipes_run("cuda") as recipes:
        sageattention.sageattn_varlen(q, k, v, offsets, offsets, 16380, 16380)
    assert recipes == ["fast"]
