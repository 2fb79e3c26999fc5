"""diffusers' transformers with seeded random weights, real head dims, and inputs for them.

On a GPU they have their real number of heads, and enough tokens for `auto` to quantize.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

TEXT_DIM = 64


class Size(NamedTuple):
    heads: int
    frames: int
    side: int  # of a frame, in tokens
    text_tokens: int

    @property
    def video_tokens(self):
        return self.frames * self.side**2


def prompt_mask(size):
    """Two prompts of unlike lengths, as in batched guidance."""
    lengths = torch.tensor([[size.text_tokens - 5], [size.text_tokens // 2]])
    return torch.arange(size.text_tokens) < lengths


def wan(size):
    model = {"ffn_dim": 256, "text_dim": TEXT_DIM}
    return model, {
        "hidden_states": torch.randn(1, 16, size.frames, 2 * size.side, 2 * size.side),
        "encoder_hidden_states": torch.randn(1, size.text_tokens, TEXT_DIM),
        "timestep": torch.tensor([500]),
    }


def flux(size):
    model = {"num_single_layers": 1, "joint_attention_dim": TEXT_DIM}
    rows, columns = torch.arange(size.frames * size.side), torch.arange(size.side)
    return model, {
        "hidden_states": torch.randn(1, size.video_tokens, 64),
        "encoder_hidden_states": torch.randn(1, size.text_tokens, TEXT_DIM),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.arange(1), rows, columns),
        "txt_ids": torch.zeros(size.text_tokens, 3, dtype=torch.int64),
    }


def cogvideox(size):
    model = {
        "text_embed_dim": TEXT_DIM,
        "max_text_seq_length": size.text_tokens,
        "sample_frames": 4 * size.frames - 3,
        "sample_height": 2 * size.side,
        "sample_width": 2 * size.side,
    }
    return model, {
        "hidden_states": torch.randn(2, size.frames, 16, 2 * size.side, 2 * size.side),
        "encoder_hidden_states": torch.randn(2, size.text_tokens, TEXT_DIM),
        "timestep": torch.tensor([500, 500]),
    }


def hunyuan_video(size):
    model = {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": TEXT_DIM}
    return model, {
        "hidden_states": torch.randn(2, 16, size.frames, 2 * size.side, 2 * size.side),
        "encoder_hidden_states": torch.randn(2, size.text_tokens, TEXT_DIM),
        "encoder_attention_mask": prompt_mask(size),
        "pooled_projections": torch.randn(2, 768),
        "timestep": torch.tensor([500, 500]),
        "guidance": torch.tensor([6000.0, 6000.0]),
    }


def ltx(size):
    model = {"cross_attention_dim": size.heads * 64, "caption_channels": TEXT_DIM}
    return model, {
        "hidden_states": torch.randn(2, size.video_tokens, 128),
        "encoder_hidden_states": torch.randn(2, size.text_tokens, TEXT_DIM),
        "encoder_attention_mask": prompt_mask(size),
        "timestep": torch.tensor([500, 500]),
        "num_frames": size.frames,
        "height": size.side,
        "width": size.side,
    }


class Model(NamedTuple):
    class_name: str
    describe: Callable  # from a Size to the configuration and the inputs
    heads: int
    head_dim: int


MODELS = {
    "wan": Model("WanTransformer3DModel", wan, 12, 128),
    "flux": Model("FluxTransformer2DModel", flux, 24, 128),
    "cogvideox": Model("CogVideoXTransformer3DModel", cogvideox, 30, 64),
    "hunyuan_video": Model("HunyuanVideoTransformer3DModel", hunyuan_video, 24, 128),
    "ltx": Model("LTXVideoTransformer3DModel", ltx, 32, 64),
}


def size_of(name, device):
    return Size(MODELS[name].heads, 9, 30, 1024) if device == "cuda" else Size(2, 3, 9, 64)


def build(diffusers, name, device):
    """A bfloat16 model with one layer of each kind, and its keyword arguments."""
    class_name, describe, _, head_dim = MODELS[name]
    size = size_of(name, device)
    torch.manual_seed(0)
    with torch.device(device):
        config, inputs = describe(size)
        model = getattr(diffusers, class_name)(
            num_attention_heads=size.heads, attention_head_dim=head_dim, num_layers=1, **config
        )
    for key, x in inputs.items():
        if torch.is_tensor(x) and x.is_floating_point():
            inputs[key] = x.bfloat16()
    return model.bfloat16().to(device).eval().requires_grad_(False), inputs


def wan_pipeline(diffusers, device, layers=3):
    """All of it but the text encoder, and the arguments of a run of five steps with guidance."""
    size = size_of("wan", device)
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=size.heads, num_layers=layers, **wan(size)[0]
    )
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=vae.eval(),
        scheduler=scheduler,
        transformer=transformer.bfloat16().eval(),
    )
    pipeline.set_progress_bar_config(disable=True)
    prompts = torch.randn(2, 1, size.text_tokens, TEXT_DIM).to(device)
    return pipeline.to(device), {
        "prompt_embeds": prompts[0],
        "negative_prompt_embeds": prompts[1],
        "latents": torch.randn(1, 16, size.frames, 2 * size.side, 2 * size.side),
        "height": 16 * size.side,
        "width": 16 * size.side,
        "num_frames": 4 * size.frames - 3,
        "num_inference_steps": 5,
        "output_type": "latent",
    }
