"""Generates a video with Wan 2.1, with sparse attention after the first quarter of the steps.

The early steps lay out the picture, and published sparse methods lose most of their quality if
those are not dense. It needs diffusers, accelerate, transformers, ftfy and imageio-ffmpeg.
"""

import argparse
import contextlib
import math
from typing import Any

import torch

import sageattn


def generate(
    pipeline: Any, steps: int, sparse: bool | float = True, dense_share: float = 0.25, **inputs: Any
) -> Any:
    """Call any diffusers pipeline that takes `callback_on_step_end`."""
    dense_steps = math.ceil(steps * dense_share)
    with contextlib.ExitStack() as patches:

        def after_step(_pipeline: Any, step: int, _timestep: Any, tensors: Any) -> Any:
            if step + 1 == dense_steps:
                patches.enter_context(sageattn.patch_sdpa(sparse=sparse))
            if step + 1 == steps:  # the VAE has attention too
                patches.enter_context(sageattn.patch_sdpa(sparse=False))
            return tensors

        patches.enter_context(sageattn.patch_sdpa(sparse=False if dense_steps else sparse))
        return pipeline(num_inference_steps=steps, callback_on_step_end=after_step, **inputs)


def main() -> None:
    from diffusers import AutoencoderKLWan, WanPipeline
    from diffusers.utils import export_to_video

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--weights", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--topk", type=float, help="the fraction of blocks; else the default rule")
    parser.add_argument("--output", default="wan.mp4")
    arguments = parser.parse_args()

    weights, sparse = arguments.weights, True if arguments.topk is None else arguments.topk
    vae = AutoencoderKLWan.from_pretrained(weights, subfolder="vae", torch_dtype=torch.float32)
    pipeline = WanPipeline.from_pretrained(weights, vae=vae, torch_dtype=torch.bfloat16).to("cuda")
    seeded = torch.Generator("cuda").manual_seed(0)
    video = generate(pipeline, arguments.steps, sparse, prompt=arguments.prompt, generator=seeded)
    export_to_video(video.frames[0], arguments.output, fps=16)


if __name__ == "__main__":
    main()
