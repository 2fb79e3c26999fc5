"""Saves real q, k and v from two small public models, for scripts/accuracy.py.

    pip install transformers safetensors scikit-image pillow
    python scripts/capture_activations.py activations.safetensors

The file holds "<case>.q", ".k" and ".v" as float16 (1, heads, tokens, head_dim), at the default
scale. Cases that end in "causal" are meant for is_causal=True.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import skimage.data
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

QKV = tuple[Tensor, ...]
Model = Callable[[Tensor], object]


def record(model: Model, inputs: Tensor) -> list[QKV]:
    """The arguments of each layer's attention, with its scale folded into q."""
    calls: list[QKV] = []
    sdpa = F.scaled_dot_product_attention

    def spy(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scale = kwargs.get("scale") or q.shape[-1] ** -0.5
        calls.append((q * scale * q.shape[-1] ** 0.5, k, v))
        return sdpa(q, k, v, *args, **kwargs)

    with mock.patch.object(F, "scaled_dot_product_attention", spy), torch.no_grad():
        model(inputs)
    return calls


def photograph(side: int) -> Tensor:
    pixels = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None].float() / 255
    resized: Tensor = F.interpolate(pixels, size=(side, side), mode="bicubic")
    return (resized - 0.45) / 0.225


def pair_heads(qkv: QKV) -> QKV:
    """Joins neighbouring heads of 64 channels into heads of 128."""
    return tuple(torch.cat([x[:, 0::2], x[:, 1::2]], dim=-1) for x in qkv)


def image_cases(model: Model) -> dict[str, QKV]:
    layers = record(model, photograph(14 * 48))
    cases = {f"image{i}": tuple(x[:, :2] for x in layers[i]) for i in (0, 5, 10)}
    return cases | {"image10_d128": pair_heads(tuple(x[:, 2:] for x in layers[10]))}


def clip_case(model: Model) -> dict[str, QKV]:
    """A pan of 16 frames over the photograph, joined into one sequence of 16,384 tokens."""
    wide = photograph(448 + 16 * 20)
    frames = [wide[..., 10 * t : 10 * t + 448, 20 * t : 20 * t + 448] for t in range(16)]
    calls = [record(model, frame)[5] for frame in frames]
    joined = tuple(torch.cat([x[:, :2, 1:] for x in each], 2) for each in zip(*calls, strict=True))
    return {"clip5_d128": pair_heads(joined)}


def text_cases(name: str) -> dict[str, QKV]:
    text = Path(argparse.__file__).read_text()[:9000]
    tokens = AutoTokenizer.from_pretrained(name)(text)["input_ids"][:1000]
    model = AutoModel.from_pretrained(name, attn_implementation="sdpa").float()
    layers = record(model, torch.tensor([tokens]))
    return {f"text{i}_causal": tuple(x[:, :2] for x in layers[i]) for i in (4, 9)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    path = parser.parse_args().file
    vision = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    cases = image_cases(vision) | clip_case(vision) | text_cases("openai-community/gpt2")
    tensors = {
        f"{case}.{name}": x.half().contiguous()
        for case, qkv in cases.items()
        for name, x in zip("qkv", qkv, strict=True)
    }
    save_file(tensors, path)
