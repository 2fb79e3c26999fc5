"""Real diffusers: each transformer gives SDPA's output, and so does each attention call in it."""

import contextlib
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import sageattn
from support.cases import cosine
from support.diffusers_models import build, size_of
from support.oracle import exact_output
from support.tracing import compile_whole
from support.witness import recipes_run

# diffusers' "sage" refuses the masks of HunyuanVideo and LTX, and never reaches CogVideoX.
ROUTES = [
    ("wan", "sage"),
    ("flux", "sage"),
    ("cogvideox", "patch"),
    ("hunyuan_video", "patch"),
    ("ltx", "patch"),
]
OTHER_BACKENDS = {
    "sage_varlen": "fast",
    "_sage_qk_int8_pv_fp8_cuda": "fast",
    "_sage_qk_int8_pv_fp8_cuda_sm90": "fast",
    "_sage_qk_int8_pv_fp16_cuda": "accurate",
    "_sage_qk_int8_pv_fp16_triton": "accurate",
}
LARGEST_CALL_ERROR = 0.08


class Call(NamedTuple):
    """What a model asked for and what it got, in HND."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    out: Tensor

    def error(self):
        """The worst sample's L1 error, relative to the part of its output that depends on the
        query. The rest is V's mean, which even a broken attention gets right."""
        expected = exact_output(self.q, self.k, self.v, self.mask)
        varying = expected - expected.mean(2, keepdim=True)
        each_sample = (self.out - expected).abs().sum((1, 2, 3)) / varying.abs().sum((1, 2, 3))
        return float(each_sample.max())


class Run(NamedTuple):
    output: Tensor
    calls: list[Call]
    recipes: list[str]


def no_fault(query, mask):
    return {"attn_mask": mask}


def dropped_mask(query, mask):
    return {"attn_mask": None}


def wrong_scale(query, mask):
    """As if the scores were not converted for a base-2 exponential."""
    return {"attn_mask": mask, "scale": 0.693 * query.shape[-1] ** -0.5}


@contextlib.contextmanager
def recording(model, route, fault):
    """Sends the model's attention down `route`, and lists the calls as they were before `fault`."""
    with contextlib.ExitStack() as stack:
        if route == "patch":
            stack.enter_context(sageattn.patch_sdpa())
            owner, name, heads = functional, "scaled_dot_product_attention", 1
        else:
            model.set_attention_backend(route)
            stack.callback(model.reset_attention_backend)
            owner, name, heads = sys.modules[type(model).__module__], "dispatch_attention_fn", 2
        attend, calls = getattr(owner, name), []

        def record(query, key, value, attn_mask=None, **options):
            out = attend(query, key, value, **{**options, **fault(query, attn_mask)})
            q, k, v, result = (x.transpose(1, heads) for x in (query, key, value, out))
            calls.append((q, k, v, attn_mask, result))
            return out

        stack.enter_context(mock.patch.object(owner, name, record))
        yield calls


def run(model, inputs, route, fault=no_fault, compiled=False):
    device, forward = model.device.type, model
    with torch.no_grad(), recording(model, route, fault) as calls:
        if compiled:
            # For the CPU, inductor would spend minutes in the C++ compiler.
            backend = "inductor" if device == "cuda" else "aot_eager"
            forward = compile_whole(model, backend=backend)
            forward(**inputs)
            calls.clear()
        with recipes_run(device) as recipes:
            output = forward(**inputs).sample
    return Run(output, [Call(*call) for call in calls], recipes)


def video_calls(result, name, device):
    """Those among the video's own tokens, as opposed to the prompt's."""
    calls = [call for call in result.calls if call.k.shape[2] >= size_of(name, device).video_tokens]
    assert calls
    return calls


def assert_matches_sdpa(diffusers, name, device, route, recipe="fast", compiled=False):
    def is_quantized(call):
        return sageattn.explain(call.q, call.k, call.v, attn_mask=call.mask).precision == "fast"

    model, inputs = build(diffusers, name, device)
    expected = model(**inputs).sample
    result = run(model, inputs, route, compiled=compiled)
    assert all(map(is_quantized, video_calls(result, name, device)))
    assert set(result.recipes) == {recipe}
    # More only on the CPU, where each sequence of a packed batch is a call of the reference.
    assert len(result.recipes) >= sum(map(is_quantized, result.calls))
    assert max(call.error() for call in result.calls) <= LARGEST_CALL_ERROR
    assert cosine(result.output, expected) >= 0.999


@pytest.fixture(autouse=True)
def reference_on_the_cpu(device, request):
    """A GPU gets `auto` as users do."""
    if device == "cpu":
        request.getfixturevalue("auto_quantizes")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("name", "route"), ROUTES)
def test_transformer(diffusers, device, name, route, compiled):
    assert_matches_sdpa(diffusers, name, device, route, compiled=compiled)


@pytest.mark.parametrize(("backend", "recipe"), OTHER_BACKENDS.items())
def test_other_backends(diffusers, device, backend, recipe):
    assert_matches_sdpa(diffusers, "flux", device, backend, recipe)


def test_sage_varlen_with_padded_prompts(diffusers, device):
    assert_matches_sdpa(diffusers, "hunyuan_video", device, "sage_varlen")


@pytest.mark.parametrize("name", ["hunyuan_video", "ltx"])
def test_a_planted_dropped_mask_fails(diffusers, device, name):
    result = run(*build(diffusers, name, device), "patch", dropped_mask)
    errors = [call.error() for call in result.calls if call.mask is not None]
    assert min(errors) > LARGEST_CALL_ERROR


@pytest.mark.parametrize(("name", "route"), ROUTES)
def test_a_planted_wrong_scale_fails(diffusers, device, name, route):
    result = run(*build(diffusers, name, device), route, wrong_scale)
    assert min(call.error() for call in video_calls(result, name, device)) > LARGEST_CALL_ERROR
