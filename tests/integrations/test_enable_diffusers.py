"""`enable` on diffusers' models, and the settings under its attention backends."""

import contextlib

import pytest
import torch

import sageattn
from sageattn import Report
from support.cases import assert_same_bits, cosine, relative_l1
from support.diffusers_models import MODELS, build, size_of
from support.schedules import kind_of, sparse_calls
from support.tracing import compile_whole
from support.witness import recipes_run

EVERY_STEP = {"precision": "fast", "sparse": 0.99, "sparse_steps": (0, 1)}


def attention_outputs(model, inputs):
    """Of each attention module. The model's residual paths would hide a dropped mask."""
    outs = []

    def keep(_module, _inputs, out):
        outs.append(out[0] if isinstance(out, tuple) else out)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "processor"):
                hooks.enter_context(module.register_forward_hook(keep))
        model(**inputs)
    return outs


@pytest.mark.parametrize("name", MODELS)
def test_each_model_keeps_its_masks_and_its_text(diffusers, device, name):
    (model, inputs), size = build(diffusers, name, device), size_of(name, device)
    expected = attention_outputs(model, inputs)
    layers = sageattn.enable(model, **EVERY_STEP, min_tokens=size.video_tokens)
    with sparse_calls() as calls, Report() as report:
        outs = attention_outputs(model, inputs)
    assert len(calls) == len(layers) and len(report.calls) == len(outs)
    assert max(map(relative_l1, outs, expected)) < 0.05
    for call in calls:
        if text := call.tokens - size.video_tokens:
            assert call.exact_keys == [(0, text), (size.video_tokens, call.tokens)]

    sageattn.disable(model)
    assert_same_bits(attention_outputs(model, inputs), expected)


@pytest.mark.parametrize("name", ["cogvideox", "hunyuan_video"])  # direct calls of SDPA; masks
def test_compiled_models(diffusers, device, name):
    model, inputs = build(diffusers, name, device)
    sageattn.enable(model, **EVERY_STEP, min_tokens=size_of(name, device).video_tokens)
    with sparse_calls() as eager:
        expected = model(**inputs).sample
    with sparse_calls() as compiled:
        assert cosine(compile_whole(model)(**inputs).sample, expected) >= 0.9999
    assert [x.exact_keys for x in compiled] == [x.exact_keys for x in eager] != []


def test_minimax_h3_says_where_its_text_and_audio_are(diffusers):
    model = diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=1, hidden_size=64, ffn_dim=64, num_layers=1, text_dim=8
    )
    config, places = model.config, torch.arange(300)
    sageattn.enable(model, **EVERY_STEP, min_tokens=300)
    with sparse_calls() as calls, torch.no_grad(), torch.autocast("cpu"):
        model(
            torch.randn(1, 260, config.in_channels * 4),
            torch.randn(1, 30, config.audio_in_channels),
            torch.randn(1, 10, 8),
            torch.tensor([0.5]),
            *torch.zeros(2, 300, dtype=torch.long),
            torch.zeros(300, 3),
            video_indices=torch.cat([places[10:50], places[80:]]),
            audio_indices=places[50:80],
            text_indices=places[:10],
        )
    assert [call.exact_queries for call in calls] == [[(0, 10), (50, 80)]]


def test_other_models_are_left_alone_even_after_an_interrupt(diffusers, device):
    (model, inputs), (other, _) = build(diffusers, "wan", device), build(diffusers, "wan", device)
    sageattn.enable(model, precision="fast")

    def interrupt(*_):
        raise KeyboardInterrupt

    model.blocks[0].attn1.to_q.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(**inputs)
    with Report() as report:
        other(**inputs)
    assert not report.calls


def test_it_takes_the_place_of_a_backend_the_patch_and_earlier_settings(diffusers, device):
    model, inputs = build(diffusers, "wan", device)
    model.set_attention_backend("sage")
    sageattn.enable(model, precision="fast")
    sageattn.enable(model, precision="accurate")
    with sageattn.patch_sdpa(precision="exact"), recipes_run(device) as recipes:
        model(**inputs)
    assert set(recipes) == {"accurate"}
    sageattn.disable(model)
    assert model.blocks[0].attn1.processor._attention_backend == "sage"


def test_a_later_change_of_backend_is_refused(diffusers):
    model, inputs = build(diffusers, "wan", "cpu")
    sageattn.enable(model)
    model.set_attention_backend("sage")
    with pytest.raises(RuntimeError, match=r"changed after sageattn\.enable"):
        model(**inputs)


def test_a_ring_refuses_a_mask(diffusers):
    sageattn.register("diffusers")
    ring = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ring_degree=2))
    x, mask = torch.ones(1, 8, 1, 64), torch.ones(1, 1, 1, 8, dtype=torch.bool)
    attention = diffusers.models.attention_dispatch.dispatch_attention_fn
    with pytest.raises(NotImplementedError, match="use ulysses_degree"):
        attention(x, x, x, mask, backend="sageattn", parallel_config=ring)


def test_training_goes_to_torch(diffusers, device):
    model, inputs = build(diffusers, "wan", device)
    sageattn.enable(model.requires_grad_(True), precision="fast")
    with Report() as report:
        model(**inputs).sample.sum().backward()
    assert {call.reason for call in report.calls} == {"it needs gradients or dropout"}
    assert model.blocks[0].attn1.to_q.weight.grad.any()


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("backend", ["sage", "sageattn"])
def test_the_patch_s_precision_reaches_a_backend(diffusers, device, backend):
    model, inputs = build(diffusers, "wan", device)
    sageattn.register("diffusers")
    model.set_attention_backend(backend)
    with Report() as report:
        with sageattn.patch_sdpa(precision="accurate"):
            model(**inputs)
            with sageattn.patch_sdpa(precision="exact"):
                model(**inputs)
            model(**inputs)
        model(**inputs)
    assert [*map(kind_of, report.calls[::2])] == ["accurate", "SDPA", "accurate", "fast"]


@pytest.mark.usefixtures("auto_quantizes")
def test_the_patch_s_sparsity_reaches_sageattention_or_warns(sageattention):
    long, short = torch.empty(1, 1, 8192, 64).half(), torch.ones(8, 1, 64).half()
    offsets = torch.tensor([0, 8])
    with sageattn.patch_sdpa(sparse=0.25):
        assert sageattn.explain(long, long, long).is_sparse
        with pytest.warns(UserWarning, match="keeps packed batches dense"):
            sageattention.sageattn_varlen(short, short, short, offsets, offsets, 8, 8)
    assert not sageattn.explain(long, long, long).is_sparse
