"""`TransformersCache` in `generate`, with seeded weights."""

import copy

import pytest
import torch
import transformers

import sageattn
from sageattn import TransformersCache
from support.cases import assert_same_bits, relative_l1
from support.language_models import language_model, prompts

pytestmark = pytest.mark.emulated(count=1, kernel="decode_bytes")

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


def logits_in_turns(model, inputs, cache, ends=(270, 271, 275, 300)):
    """Of a prompt, one token, a few, and a second prompt."""
    ids, mask = inputs.values()
    return [
        model(ids[:, start:end], mask[:, :end], past_key_values=cache).logits
        for start, end in zip((0, *ends), ends, strict=False)
    ]


def stored_layers(cache):
    return [i for i, layer in enumerate(cache.layers) if getattr(layer, "stored", None)]


@pytest.mark.parametrize("padding", [0, 100])
@pytest.mark.parametrize("way", ["plain", "enable", "name"])
def test_logits_follow_those_of_a_16_bit_cache(device, way, padding):
    sageattn.register("transformers")
    model = language_model(device, implementation="sageattn" if way == "name" else "sdpa")
    if way == "enable":
        sageattn.enable(model)
    for layer in model.model.layers:  # so that attention decides the logits
        layer.self_attn.o_proj.weight *= 30
        layer.self_attn.q_proj.weight *= 20
    inputs, cache = prompts(device, padding), TransformersCache(model.config, 300)
    first, *later = logits_in_turns(model, inputs, cache)
    expected = logits_in_turns(model, inputs, transformers.DynamicCache(config=model.config))
    assert_same_bits([first], expected[:1])
    assert all(0 < relative_l1(*pair) < 0.03 for pair in zip(later, expected[1:], strict=True))
    assert stored_layers(cache) == [0, 1] and cache.get_seq_length() == 300


@pytest.mark.parametrize(
    "search",
    [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}],
    ids=["greedy", "beams", "drafts"],
)
def test_generate(device, search):
    model, inputs = language_model(device), {n: x[1:] for n, x in prompts(device).items()}
    cache = TransformersCache(model.config, 310)
    options = GREEDY | search | {"return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**inputs, **options, past_key_values=cache)
    expected = model.generate(**inputs, **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert relative_l1(torch.stack(result.logits), torch.stack(expected.logits)) < 0.02
    assert stored_layers(cache) == [0, 1] and cache.get_seq_length() == 303


def test_a_prompt_can_be_copied_repeated_and_reset(device):
    model, (ids, _) = language_model(device), prompts(device).values()
    cache = TransformersCache(model.config, 300)
    model(ids[:, :50], past_key_values=cache)
    twin = copy.deepcopy(cache)
    expected = model(ids[:, 50:51], past_key_values=cache).logits
    twin.batch_repeat_interleave(2)
    repeated = model(ids[[0, 0, 1, 1], 50:51], past_key_values=twin).logits
    assert relative_l1(repeated[1:3], expected) < 0.01
    cache.reset()
    assert cache.get_seq_length() == 0 and twin.get_seq_length() == 51


def test_exact_layers_and_sliding_windows_stay_in_16_bits():
    config = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    for model, exact_layers, stored in (
        (language_model("cpu", "qwen2", **config), [], [0]),
        (language_model("cpu"), [0], [1]),
    ):
        cache = TransformersCache(model.config, 310, exact_layers=exact_layers)
        tokens = model.generate(**prompts("cpu"), **GREEDY, past_key_values=cache)
        assert torch.equal(tokens, model.generate(**prompts("cpu"), **GREEDY))
        assert stored_layers(cache) == stored


@pytest.mark.parametrize("exact_layers", [[], [0]], ids=str)
def test_a_full_cache_stays_as_it_was(exact_layers):
    model, ids = language_model("cpu"), prompts("cpu")["input_ids"]
    cache = TransformersCache(model.config, 60, exact_layers=exact_layers)
    model(ids[:, :30], past_key_values=cache)
    twin = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="the cache is full"):
        model(ids[:, 30:61], past_key_values=cache)
    logits = [model(ids[:, 30:60], past_key_values=each).logits for each in (cache, twin)]
    assert_same_bits(logits[:1], logits[1:])


def test_a_cache_that_failed_halfway_is_not_used_again():
    model, ids = language_model("cpu"), prompts("cpu")["input_ids"]
    cache = TransformersCache(model.config, 60)
    model(ids[:, :30], past_key_values=cache)
    model.model.layers[1].self_attn.q_proj.weight *= 2000
    with pytest.raises(FloatingPointError, match="adding 1 to exact_layers"):
        model(ids[:, 30:31], past_key_values=cache)
    with pytest.raises(ValueError, match="failed halfway"):
        model(ids[:, 30:31], past_key_values=cache)


def test_errors():
    model, ids = language_model("cpu"), prompts("cpu")["input_ids"]
    cache = TransformersCache(model.config, 60)
    model(ids[:, :30], past_key_values=cache)
    with pytest.raises(ValueError, match="must have 31 columns"):
        model(ids[:, 30:31], torch.ones(2, 1, 1, 60, dtype=torch.bool), past_key_values=cache)
    with pytest.raises(ValueError, match="exact_layers must be below 2"):
        TransformersCache(model.config, 300, exact_layers=[2])
    with pytest.raises(ValueError, match="got 'eager'"):
        TransformersCache(language_model("cpu", implementation="eager").config, 300)
    with pytest.raises(NotImplementedError, match="without an encoder"):
        TransformersCache(transformers.T5Config(), 300)
