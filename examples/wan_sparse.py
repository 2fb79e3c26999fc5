"""Generates a video with Wan 2.1, with sparse attention after the first fifth of the steps.

It needs diffusers, accelerate, transformers, ftfy and imageio-ffmpeg.
"""

import argparse
import contextlib

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_video

import sageattn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--weights", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--topk", type=float, help="the fraction of blocks; else a budget")
    parser.add_argument("--report", action="store_true", help="also measure attention")
    parser.add_argument("--output", default="wan.mp4")
    arguments = parser.parse_args()

    weights = arguments.weights
    vae = AutoencoderKLWan.from_pretrained(weights, subfolder="vae", torch_dtype=torch.float32)
    pipeline = WanPipeline.from_pretrained(weights, vae=vae, torch_dtype=torch.bfloat16).to("cuda")
    sageattn.enable(pipeline, sparse=True if arguments.topk is None else arguments.topk)

    seeded = torch.Generator("cuda").manual_seed(0)
    with sageattn.Report() if arguments.report else contextlib.nullcontext() as report:
        video = pipeline(arguments.prompt, num_inference_steps=arguments.steps, generator=seeded)
    export_to_video(video.frames[0], arguments.output, fps=16)
    if report:
        print(report)


if __name__ == "__main__":
    main()
