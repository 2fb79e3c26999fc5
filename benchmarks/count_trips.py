"""Counts the heads of real models that trip the guard, over all of their layers.

    python benchmarks/count_trips.py [CLIP.mp4 ...]

It needs what capture_activations.py does, and no GPU. It applies the reference's guard to SDPA's
outputs, which stand in for the quantized ones: the reference would take an hour to compute those.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoModel, AutoTokenizer

from capture_activations import QKV, frames_of, photograph, record
from sageattn._core.types import Options
from sageattn.reference import _guard
from sageattn.reference._operands import of_call

RECIPES = ("fast", "fast_int8", "accurate", "fp8")


def models(clips: list[str]) -> Iterator[tuple[str, list[QKV], bool]]:
    """Each one's name, its layers' inputs, and whether it is causal."""
    load = functools.partial(AutoModel.from_pretrained, attn_implementation="sdpa")
    yield "DINOv2", record(load("facebook/dinov2-small"), photograph(14 * 48)), False
    vit = functools.partial(load("google/vit-base-patch16-224"), interpolate_pos_encoding=True)
    yield "ViT", record(vit, photograph(448)), False
    gpt2, text = "openai-community/gpt2", Path(argparse.__file__).read_text()[:9000]
    tokens = AutoTokenizer.from_pretrained(gpt2)(text)["input_ids"][:1000]
    yield "GPT-2", record(load(gpt2).float(), torch.tensor([tokens])), True
    for clip in clips:
        video = functools.partial(load("facebook/vjepa2-vitl-fpc64-256"), skip_predictor=True)
        yield f"V-JEPA 2, {Path(clip).stem}", record(video, frames_of(clip)), False


def trips(layer: QKV, is_causal: bool) -> list[int]:
    q, k, v = (x.bfloat16() for x in layer)
    out = sdpa(q.float(), k.float(), v.float(), is_causal=is_causal)
    operands = (of_call(name, q, k, v, None, Options(is_causal)) for name in RECIPES)
    return [int(_guard.failures(each, out, out[..., 0]).any(2).sum()) for each in operands]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="*")
    print(f"{'':26}{'heads':>6}", *(f"{name:>10}" for name in RECIPES))
    for name, layers, is_causal in models(parser.parse_args().clips):
        counts = torch.tensor([trips(layer, is_causal) for layer in layers]).sum(0).tolist()
        heads = sum(q.shape[1] for q, _, _ in layers)
        print(f"{name:26}{heads:6}", *(f"{count:10}" for count in counts), flush=True)
