"""The attention of an autoregressive video model, over a rolling 8-bit cache.

As in Self-Forcing, each chunk of frames is denoised in a few steps, and attends to itself, to the
first frame and to the latest ones. The layer has random weights, and is compared with SDPA on a
16-bit cache. On a GPU its sizes are those of Wan 2.1 1.3B at 480p.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from sageattn import QuantizedKVCache

CHUNK_FRAMES, CACHED_FRAMES, HEAD_DIM, STEPS = 3, 21, 128, 4


class Outcome(NamedTuple):
    tokens: int
    error: float  # relative L1
    share_of_memory: float


def stream(device: str, heads: int, frame_tokens: int, chunks: int) -> list[Outcome]:
    capacity, width = CACHED_FRAMES * frame_tokens, heads * HEAD_DIM
    cache = QuantizedKVCache(
        1, heads, capacity, HEAD_DIM, sinks=frame_tokens, device=device, tensor_layout="NHD"
    )
    project = torch.nn.Linear(width, 3 * width, device=device, dtype=torch.bfloat16)
    past = project.weight.new_empty(2, 1, 0, heads, HEAD_DIM)  # only for the comparison
    outcomes = []
    for _ in range(chunks):
        latents = project.weight.new_empty(1, CHUNK_FRAMES * frame_tokens, width).normal_()
        for step in range(STEPS):
            q, k, v = project(latents).unflatten(2, (3, heads, HEAD_DIM)).unbind(2)
            q, k = rms_norm(q, [HEAD_DIM]), rms_norm(k, [HEAD_DIM])
            if step == 0:
                cache.append(k, v, evict=True)
            else:
                cache.overwrite(k, v)  # the same frames, with less noise
            out = cache.attend(q)
            latents = rms_norm(latents + out.flatten(2), [width])

        past = rolled(past, torch.stack([k, v]), frame_tokens, capacity)
        exact = scaled_dot_product_attention(q.transpose(1, 2), *past.transpose(2, 3)).float()
        error = (out.transpose(1, 2) - exact).abs().sum() / exact.abs().sum()
        outcomes.append(
            Outcome(cache.lengths[0], float(error), cache.nbytes / (4 * capacity * width))
        )
    return outcomes


def rolled(past: Tensor, new: Tensor, sinks: int, capacity: int) -> Tensor:
    joined = torch.cat([past, new], 2)
    return torch.cat([joined[:, :, :sinks], joined[:, :, sinks:][:, :, sinks - capacity :]], 2)


if __name__ == "__main__":
    sizes = ("cuda", 12, 1560) if torch.cuda.is_available() else ("cpu", 2, 32)
    with torch.no_grad():
        for tokens, error, share in stream(*sizes, chunks=10):
            print(
                f"{tokens:6} tokens, error {error:.2%}, in {share:.3f} of a 16-bit cache's memory"
            )
