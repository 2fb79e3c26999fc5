"""diffusers' guiders that hook SDPA have the same effect patched and unpatched."""

import contextlib

import pytest
import torch

from sageattn import enable, patch_sdpa
from support.cases import relative_l1
from support.witness import recipes_run

BLOCKS = "mid_block.attentions.0.transformer_blocks"


def skipping_scores(diffusers):
    return diffusers.LayerSkipConfig([0], BLOCKS, False, skip_attention_scores=True, skip_ff=False)


GUIDERS = {
    "perturbed attention": lambda diffusers: diffusers.PerturbedAttentionGuidance(
        perturbed_guidance_config=skipping_scores(diffusers)
    ),
    "skip layer": lambda diffusers: diffusers.SkipLayerGuidance(
        skip_layer_config=skipping_scores(diffusers)
    ),
    "auto": lambda diffusers: diffusers.AutoGuidance(
        auto_guidance_config=skipping_scores(diffusers), dropout=1.0
    ),
}


def unet(diffusers, device):
    """On a GPU its attention is long enough for `auto` to quantize."""
    channels, side = (512, 96) if device == "cuda" else (64, 12)
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(channels,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        attention_head_dim=channels // 64,  # which here counts the heads
        cross_attention_dim=32,
    )
    model = model.to(device, torch.bfloat16).eval().requires_grad_(False)
    # Larger scores and values, so that the hooked attention matters beside the residual path.
    hooked = model.get_submodule(BLOCKS)[0].attn1
    hooked.to_q.weight *= 8
    hooked.to_v.weight *= 30
    sample, prompt = (
        torch.randn(x).to(device, model.dtype) for x in ((1, 4, side, side), (1, 8, 32))
    )
    return model, {"sample": sample, "timestep": 500, "encoder_hidden_states": prompt}


def effect_of(guider, model, inputs):
    """What the guider's hooks add to the model's output, in the last of a step's passes."""
    guider.set_state(step=10, num_inference_steps=100, timestep=inputs["timestep"])
    outs = []
    for _ in range(guider.num_conditions):
        guider.prepare_models(model)
        outs.append(model(**inputs)[0].float())
        guider.cleanup_models(model)
    return outs[-1] - outs[0]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    ("name", "way"), [*((name, "patch") for name in GUIDERS), ("perturbed attention", "enable")]
)
def test_a_guider_s_effect(diffusers, device, name, way, request, record_property):
    if device == "cpu":
        request.getfixturevalue("auto_quantizes")
    model, inputs = unet(diffusers, device)

    def enabled():
        return contextlib.nullcontext(enable(model))

    effects = []
    for scope in (contextlib.nullcontext, patch_sdpa if way == "patch" else enabled):
        with scope(), recipes_run(device) as recipes:
            effects.append(effect_of(GUIDERS[name](diffusers), model, inputs))
    unpatched, patched = effects
    size, difference = unpatched.norm() / model(**inputs)[0].norm(), relative_l1(patched, unpatched)
    record_property("effect", (float(size), float(patched.norm() / unpatched.norm())))
    assert "fast" in recipes and size > 0.05 and difference < 0.1
    torch.testing.assert_close(patched.norm(), unpatched.norm(), rtol=0.02, atol=0)
