"""The error of the 8-bit KV cache on trained models. With no GPU the reference stands in.

python benchmarks/byte_cache_error.py                    # SmolLM2's perplexity
python benchmarks/byte_cache_error.py video.safetensors  # from capture_activations.py --video
"""

import argparse
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

import sageattn
from model_error import DEVICE, language_model
from sageattn import QuantizedKVCache, reference

PROMPT, DECODED = 512, 512
TWO_FRAMES, LONG_RUN = 256, 10_000  # V-JEPA 2's tokens, and appends


def text() -> None:
    from transformers import DynamicCache

    model, ids = language_model(PROMPT + DECODED + 1, torch.bfloat16)
    caches = {
        "16 bits": DynamicCache(config=model.config),
        "8 bits": sageattn.TransformersCache(model.config, PROMPT + DECODED),
    }
    for name, cache in caches.items():
        model(ids[:, :PROMPT], past_key_values=cache)
        steps = (model(token[None], past_key_values=cache) for token in ids[:, PROMPT:-1].T)
        logits = torch.cat([step.logits[0].float() for step in steps])
        perplexity = torch.nn.functional.cross_entropy(logits, ids[0, PROMPT + 1 :]).exp()
        print(f"{name}: perplexity {perplexity:.4f} over {len(logits)} decoded tokens", flush=True)


def streamed(k: Tensor, v: Tensor, appends: int) -> QuantizedKVCache:
    """The first two frames are sinks, and the others repeat until the clip is whole again."""
    cache = QuantizedKVCache(*k.shape, sinks=TWO_FRAMES, dtype=k.dtype, device=k.device)
    first, *others = zip(k.split(TWO_FRAMES, 2), v.split(TWO_FRAMES, 2), strict=True)
    cache.append(*first)
    for chunk in others * -(-appends // len(others)):
        cache.append(*chunk, evict=True)
    return cache


def head_errors(q: Tensor, k: Tensor, v: Tensor, appends: int) -> Tensor:
    """(one `fast` call or the cache, heads), in relative L1."""
    exact = reference.exact(q.float(), k, v)[0]
    plain: Any = sageattn.sageattn(q, k, v, precision="fast")
    cached = streamed(k, v, appends).attend(q, precision="fast", wait=False)
    return (torch.cat([plain, cached]) - exact).abs().sum((2, 3)) / exact.abs().sum((2, 3))


def video(path: str, stride: int) -> None:
    """A head that the cache refuses shows as NaN."""
    tensors = load_file(path, DEVICE)
    layers = sorted({name.split(".")[0] for name in tensors})
    q, k, v = (
        torch.cat([tensors[f"{layer}.{x}"] for layer in layers], 1).bfloat16() for x in "qkv"
    )
    q, some = q[:, :, ::stride], slice(None, None, q.shape[1] // len(layers))
    for title, heads, appends in (("one pass", slice(None), 1), ("a long run", some, LONG_RUN)):
        groups = zip(*(x[:, heads].split(8, 1) for x in (q, k, v)), strict=True)
        plain, cached = torch.cat([head_errors(a, b, c, appends) for a, b, c in groups], 1)
        print(
            f"{title}, {len(plain)} heads: mean {cached.mean():.3%} against {plain.mean():.3%} "
            f"({cached.mean() / plain.mean():.3f}x), worst {cached.max():.3%} against "
            f"{plain.max():.3%}, largest ratio {(cached / plain).max():.3f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("activations", nargs="?")
    parser.add_argument("--stride", type=int, default=1, help="use every so many queries")
    arguments = parser.parse_args()
    with torch.no_grad():
        video(arguments.activations, arguments.stride) if arguments.activations else text()
