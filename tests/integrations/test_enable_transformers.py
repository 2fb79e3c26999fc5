"""`enable` and attn_implementation="sageattn" in transformers, with seeded weights."""

import pytest
import torch
import transformers

import sageattn
from sageattn import Report
from support.cases import assert_same_bits, relative_l1
from support.language_models import language_model, prompts
from support.schedules import assert_counts_match, kind_of
from support.tracing import compile_whole
from support.witness import kernels_run

pytestmark = pytest.mark.usefixtures("auto_quantizes")


@pytest.mark.parametrize("padding", [0, 100])
@pytest.mark.parametrize("way", ["enable", "name"])
@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("mistral", {"sliding_window": 40})])
def test_causal_masks_padding_and_windows(device, kind, config, way, padding):
    model, inputs = language_model(device, kind, **config), prompts(device, padding)
    expected = model(**inputs).logits[:, padding:]
    if way == "enable":
        sageattn.enable(model)
    else:
        sageattn.register("transformers")
        model = language_model(device, kind, "sageattn", **config)
    with Report() as report, kernels_run(device) as kernels:
        logits = model(**inputs).logits[:, padding:]
    assert [*map(kind_of, report.calls)] == ["fast"] * 2
    assert 0 < relative_l1(logits, expected) < 0.03
    assert_counts_match(report, kernels, device)


def test_layers_and_sparsity_in_generation(device):
    model = language_model(device)
    layers = sageattn.enable(
        model, precision="accurate", sparse=0.5, exact_layers=[0], min_tokens=300
    )
    with Report() as report:
        model.generate(**prompts(device, 0), max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert layers == ["model.layers.0", "model.layers.1"]
    assert [*map(kind_of, report.calls)] == ["SDPA", "sparse", "SDPA", "SDPA"]
    assert report.calls[1].path.startswith("sparse accurate")
    assert report.calls[3].reason == "it decodes one token"


def test_it_affects_one_model_and_can_be_undone(device):
    model, other = language_model(device, implementation="eager"), language_model(device)
    expected = model(**prompts(device)).logits
    sageattn.enable(model)
    with Report() as report:
        other(**prompts(device))
        assert not report.calls
        model(**prompts(device))
        sageattn.disable(model)
        assert_same_bits(model(**prompts(device)).logits, expected)
    assert len(report.calls) == 2 and model.config._attn_implementation == "eager"


@pytest.mark.parametrize("way", ["enable", "name"])
def test_compiled(device, way):
    sageattn.register("transformers")
    model = language_model(device, implementation="sageattn")
    if way == "enable":
        sageattn.enable(model, exact_layers=[1])
    inputs = prompts(device) | {"use_cache": False}
    with Report() as report:
        logits = compile_whole(model)(**inputs).logits
    assert [*map(kind_of, report.calls)] == ["fast", "SDPA" if way == "enable" else "fast"]
    assert relative_l1(logits[:, 100:], model(**inputs).logits[:, 100:]) < 0.01


def test_an_encoder_of_video(device):
    config = transformers.VJEPA2Config(
        crop_size=128, frames_per_clip=8, hidden_size=128, num_attention_heads=2,
        num_hidden_layers=2, pred_num_hidden_layers=1,
    )  # fmt: skip
    model = transformers.VJEPA2Model(config).to(device, torch.bfloat16).eval().requires_grad_(False)
    clip = torch.randn(1, 8, 3, 128, 128).to(device, torch.bfloat16)
    expected = model.get_vision_features(clip)
    sageattn.enable(model, sparse=0.99, dense_layers=[0], min_tokens=256)
    with Report() as report:
        assert relative_l1(model.get_vision_features(clip), expected) < 0.03
    assert [*map(kind_of, report.calls)] == ["fast", "sparse"]


@pytest.mark.parametrize(("kind", "config"), [("gpt_oss", {"num_local_experts": 4}), ("bloom", {})])
def test_models_that_sdpa_cannot_serve_are_refused(kind, config):
    """The first would lose its attention sinks, and the second its causal mask."""
    model = language_model("cpu", kind, "eager", **config)
    with pytest.raises((ValueError, NotImplementedError), match=r"does not (support|use)"):
        sageattn.enable(model)
    assert model.config._attn_implementation == "eager"
    sageattn.register("transformers")
    with pytest.raises(NotImplementedError, match="could give wrong results"):
        language_model("cpu", kind, "sageattn", **config)(**prompts("cpu", 0))


def test_bad_arguments():
    with pytest.raises(ValueError, match="no denoising steps"):
        sageattn.enable(language_model("cpu"), sparse=True, sparse_steps=(0.5, 1))
    with pytest.raises(ValueError, match="host must be one of"):
        sageattn.register("comfyui")
