"""Saves real q, k and v from public models, for accuracy.py and bench_sparse.py.

    pip install transformers safetensors scikit-image pillow av
    python benchmarks/capture_activations.py activations.safetensors
    python benchmarks/capture_activations.py video.safetensors --video CLIP.mp4

The first takes them from three small image and text models. The second takes eight heads of a video
transformer, V-JEPA 2, on the first 128 frames of a clip. With --all-heads it takes 128 heads.

The file holds "<case>.q", ".k" and ".v" as float16 (1, heads, tokens, head_dim), at the default
scale. Cases that end in "causal" are meant for is_causal=True.
"""

import argparse
import functools
import itertools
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


def photograph(side: int, name: str = "astronaut") -> Tensor:
    pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None].float() / 255
    resized: Tensor = F.interpolate(pixels, size=(side, side), mode="bicubic")
    return (resized - 0.45) / 0.225


def pair_heads(qkv: QKV) -> QKV:
    """Joins neighbouring heads of 64 channels into heads of 128."""
    return tuple(torch.cat([x[:, 0::2], x[:, 1::2]], dim=-1) for x in qkv)


def image_cases(model: Model) -> dict[str, QKV]:
    layers = record(model, photograph(14 * 48))
    cases = {f"image{i}": tuple(x[:, :2] for x in layers[i]) for i in (0, 5, 10)}
    return cases | {"image10_d128": pair_heads(tuple(x[:, 2:] for x in layers[10]))}


def clip(model: Model, photo: str, frames: int, layers: tuple[int, ...]) -> list[QKV]:
    """Four heads of each layer, on a pan over a photograph whose frames are joined end to end."""
    wide = photograph(448 + 16 * 20, photo)
    kept = []
    for t in range(frames):
        calls = record(model, wide[..., 10 * t : 10 * t + 448, 20 * t : 20 * t + 448])
        kept.append([torch.stack(calls[layer])[:, :, :4, 1:] for layer in layers])
    return [torch.cat(each, 3).unbind() for each in zip(*kept, strict=True)]


def clip_cases(dino: Model, vit: Model) -> dict[str, QKV]:
    """A case that ends in "d128" has two heads joined, and any other has a third as it is."""
    cases = {
        "clip5_d128": pair_heads(tuple(x[:, :2] for x in clip(dino, "astronaut", 16, (5,))[0]))
    }
    for name, model, photo, layers in (
        ("cat", dino, "chelsea", (2, 8)),
        ("coffee", dino, "coffee", (4, 11)),
        ("vit_rocket", vit, "rocket", (3, 7)),
    ):
        for layer, qkv in zip(layers, clip(model, photo, 12, layers), strict=True):
            cases[f"{name}{layer}_d128"] = pair_heads(tuple(x[:, :2] for x in qkv))
            cases[f"{name}{layer}"] = tuple(x[:, 2:3] for x in qkv)
    return cases


def text_cases(name: str) -> dict[str, QKV]:
    text = Path(argparse.__file__).read_text()[:9000]
    tokens = AutoTokenizer.from_pretrained(name)(text)["input_ids"][:1000]
    model = AutoModel.from_pretrained(name, attn_implementation="sdpa").float()
    layers = record(model, torch.tensor([tokens]))
    return {f"text{i}_causal": tuple(x[:, :2] for x in layers[i]) for i in (4, 9)}


def frames_of(path: str, count: int = 64, side: int = 256) -> Tensor:
    """Every second frame's central square, normalized: (1, count, 3, side, side)."""
    import av

    frames = []
    for frame in itertools.islice(av.open(path).decode(video=0), 0, 2 * count, 2):
        pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1) / 255
        (height, width), size = pixels.shape[1:], min(pixels.shape[1:])
        square = pixels.narrow(1, (height - size) // 2, size).narrow(2, (width - size) // 2, size)
        frames.append(F.interpolate(square[None], side, mode="bilinear", antialias=True))
    return (torch.cat(frames)[None] - 0.45) / 0.225


def video_cases(path: str, all_heads: bool) -> dict[str, QKV]:
    """One head of every third layer, or all. Each attends over space and time, to 8,192 tokens."""
    model = AutoModel.from_pretrained("facebook/vjepa2-vitl-fpc64-256", attn_implementation="sdpa")
    layers = record(functools.partial(model, skip_predictor=True), frames_of(path))
    return {
        f"video{3 * i + 1}": tuple(x if all_heads else x[:, 2 * i, None] for x in layers[3 * i + 1])
        for i in range(8)
    }


def image_and_text_cases() -> dict[str, QKV]:
    dino, vit = (
        AutoModel.from_pretrained(name, attn_implementation="sdpa")
        for name in ("facebook/dinov2-small", "google/vit-base-patch16-224")
    )
    vit = functools.partial(vit, interpolate_pos_encoding=True)
    return image_cases(dino) | clip_cases(dino, vit) | text_cases("openai-community/gpt2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("--video", metavar="CLIP")
    parser.add_argument("--all-heads", action="store_true")
    arguments = parser.parse_args()
    clip_path = arguments.video
    cases = video_cases(clip_path, arguments.all_heads) if clip_path else image_and_text_cases()
    tensors = {
        f"{case}.{name}": x.half().contiguous()
        for case, qkv in cases.items()
        for name, x in zip("qkv", qkv, strict=True)
    }
    save_file(tensors, arguments.file)
