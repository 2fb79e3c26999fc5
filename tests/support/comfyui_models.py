"""ComfyUI's own model classes with seeded weights, two layers each. It needs a checkout of it."""

import torch

TEXT_TOKENS = 64


def _joint(heads):
    return {
        "hidden_size": heads * 128, "num_heads": heads, "mlp_ratio": 1, "axes_dim": [16, 56, 56],
        "theta": 10000, "qkv_bias": True, "guidance_embed": False, "context_in_dim": 4096,
    }  # fmt: skip


def _wan(heads):
    return {
        "model_type": "t2v",
        "dim": heads * 128,
        "num_heads": heads,
        "ffn_dim": 256,
        "num_layers": 2,
    }


def _flux(heads):
    return _joint(heads) | {
        "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "patch_size": 2, "depth": 1,
        "depth_single_blocks": 1, "txt_ids_dims": [],
    }  # fmt: skip


def _hunyuan_video(heads):
    return _joint(heads) | {
        "in_channels": 65, "out_channels": 32, "vec_in_dim": None, "patch_size": [1, 1, 1],
        "depth": 2, "depth_single_blocks": 0, "byt5": True, "vision_in_dim": 1152,
        "use_cond_type_embedding": True, "meanflow": False, "meanflow_sum": False,
    }  # fmt: skip


def _qwen_image(heads):
    return {"num_layers": 2, "num_attention_heads": heads, "joint_attention_dim": 4096}


def _ltx(heads):
    return {"num_layers": 2, "num_attention_heads": 2 * heads, "cross_attention_dim": heads * 128}


# The configuration, a latent's shape before its height and width, and the side of a patch.
MODELS = {
    "WAN21_T2V": (_wan, (16, 1), 2),
    "Flux": (_flux, (16,), 2),
    "HunyuanVideo15": (_hunyuan_video, (32, 1), 1),
    "QwenImage": (_qwen_image, (16, 1), 2),
    "LTXV": (_ltx, (128, 1), 1),
}


def build(name, device, heads):
    """A ModelPatcher."""
    from comfy import model_patcher, supported_models

    config = getattr(supported_models, name)(MODELS[name][0](heads))
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model({}, device=torch.device(device))
    torch.manual_seed(0)
    for key, weight in model.diffusion_model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.data.fill_(not key.endswith("bias"))
    return model_patcher.ModelPatcher(model, torch.device(device), torch.device(device))


def sample(name, model, side, steps):
    """The latent after ComfyUI's sampler, for a picture of side x side tokens."""
    import comfy.sample

    _, leading, patch = MODELS[name]
    latent = torch.zeros(1, *leading, side * patch, side * patch)
    torch.manual_seed(1)
    extras = {"pooled_output": torch.randn(1, 768)}
    if name in ("QwenImage", "LTXV"):
        extras["attention_mask"] = (torch.arange(TEXT_TOKENS) < 50).long()[None]
    if name == "HunyuanVideo15":
        extras["conditioning_byt5small"] = torch.randn(1, 16, 1472)
    prompts = ([[torch.randn(1, TEXT_TOKENS, 4096), extras]] for _ in range(2))
    noise = torch.randn_like(latent)
    with torch.inference_mode():
        return comfy.sample.sample(
            model, noise, steps, 2.0, "euler", "simple", *prompts, latent, disable_pbar=True
        )
