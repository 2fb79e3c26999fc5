"""Times one denoising step of Wan 2.1 1.3B with torch's SDPA and with sageattn.

A step is one pass of the transformer; classifier-free guidance makes two. It needs diffusers,
and for --weights also accelerate.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

import sageattn

DTYPE = torch.bfloat16
TIMESTEP = 500
# The VAE shrinks time by 4 and each side by 8; the transformer's patches are 2 x 2.
FRAMES_PER_LATENT, PIXELS_PER_LATENT, LATENTS_PER_TOKEN = 4, 8, 4


class Size(NamedTuple):
    config: dict[str, int]
    frames: int
    height: int
    width: int
    text_tokens: int


FULL = Size({"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}, 81, 480, 832, 512)
TINY = Size({"num_attention_heads": 2, "ffn_dim": 256, "num_layers": 2}, 9, 128, 160, 16)


class Measurement(NamedTuple):
    output: Tensor
    seconds: float
    peak_bytes: int | None  # None on the CPU


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--weights",
        help="a Wan text-to-video checkpoint in diffusers' format, with a transformer/ folder; "
        "by default the weights are seeded random numbers",
    )
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["auto", "fast", "accurate"],
        default=["auto", "accurate"],
        help="what to compare with SDPA",
    )
    parser.add_argument("--tiny", action="store_true", help="a model and video that suit a CPU")
    return parser.parse_args()


def make_model(size: Size, weights: str | None, device: torch.device) -> Any:
    if weights:
        model = WanTransformer3DModel.from_pretrained(
            weights, subfolder="transformer", torch_dtype=DTYPE
        )
        return model.to(device)
    with device:
        model = WanTransformer3DModel(**size.config).eval()
    # The dtypes that from_pretrained gives.
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):
            parameter.data = parameter.data.to(DTYPE)
    return model


def make_inputs(size: Size, config: Any, device: torch.device) -> dict[str, Tensor]:
    latents = (
        (size.frames - 1) // FRAMES_PER_LATENT + 1,
        size.height // PIXELS_PER_LATENT,
        size.width // PIXELS_PER_LATENT,
    )
    return {
        "hidden_states": torch.randn(1, config.in_channels, *latents).to(device, DTYPE),
        "encoder_hidden_states": torch.randn(1, size.text_tokens, config.text_dim).to(
            device, DTYPE
        ),
        "timestep": torch.tensor([TIMESTEP], device=device),
    }


def measure(step: Callable[[], Tensor], device: torch.device) -> Measurement:
    """The median of three steps, after one that warms up."""
    on_gpu = device.type == "cuda"
    output = step().cpu()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return Measurement(output, statistics.median(times), peak)


def print_row(name: str, result: Measurement, sdpa: Measurement) -> None:
    output, expected = result.output.double().flatten(), sdpa.output.double().flatten()
    cosine = float(torch.cosine_similarity(output, expected, 0))
    peak = "-" if result.peak_bytes is None else f"{result.peak_bytes / 2**30:.2f}"
    speed = sdpa.seconds / result.seconds
    note = "  same bits as SDPA" if result is not sdpa and torch.equal(output, expected) else ""
    print(f"{name:10}{result.seconds:9.3f}{speed:9.2f}x{peak:>10}{cosine:11.6f}{note}", flush=True)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not arguments.tiny:
        raise SystemExit("torch sees no GPU, and the full size would take hours: pass --tiny")
    size = TINY if arguments.tiny else FULL
    torch.manual_seed(0)
    model = make_model(size, arguments.weights, device)
    inputs = make_inputs(size, model.config, device)

    tokens = inputs["hidden_states"].shape[2:].numel() // LATENTS_PER_TOKEN
    print(
        f"Wan, {model.num_parameters() / 1e9:.2f}B parameters ({arguments.weights or 'random'}), "
        f"{size.width} x {size.height} x {size.frames} frames, {tokens} tokens"
    )
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}")
    print(f"{'attention':10}{'seconds':>9}{'speed':>10}{'peak GiB':>10}{'cosine':>11}")

    def step() -> Any:
        return model(**inputs).sample

    sdpa = measure(step, device)
    print_row("SDPA", sdpa, sdpa)
    for precision in arguments.precision:
        with sageattn.patch_sdpa(precision=precision):
            print_row(precision, measure(step, device), sdpa)


if __name__ == "__main__":
    main()
