"""Prints each precision's error on the activations that capture_activations.py saves."""

import argparse
import importlib
import sys
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from sageattn import attend, explain, patch_sdpa, quantize, reference, sageattn
from sageattn._cli import measure

# Relative L1 in percent of SageAttention 2.2 on these cases, measured on an H100: its default
# kernel (FP8 PV) beside "fast", and its float16-PV kernel beside "accurate".
SAGEATTENTION = {
    "clip5_d128": {"fast": 0.97, "accurate": 0.52},
    "image10_d128": {"fast": 2.06, "accurate": 0.90},
    "image0": {"fast": 0.54, "accurate": 0.27},
    "image5": {"fast": 1.48, "accurate": 0.74},
    "image10": {"fast": 1.12, "accurate": 0.72},
    "text4_causal": {"fast": 3.86, "accurate": 2.74},
    "text9_causal": {"fast": 2.17, "accurate": 1.20},
}

CALLS: dict[str, dict[str, Any]] = {
    "fast": {"precision": "fast"},
    "accurate": {"precision": "accurate"},
    "fp8 QK": {"precision": "accurate", "qk_dtype": "fp8"},
}


def report(path: str) -> bool:
    """Whether the errors keep their lead: 0.95 of the peer's on average, 1.1 at worst."""
    device, machine = measure.choose_device()
    saved = load_file(path, device=device)
    print(machine)
    if "video1.q" in saved:
        report_video(saved, device)
        return True
    leads = True
    for name, keywords in CALLS.items():
        q = saved["image0.q"].bfloat16()
        try:
            explain(q, q, q, **keywords)
        except NotImplementedError:
            continue
        print(f"\n{name:14} rel. L1  x SageAttention  worst LSE error")
        ratios = []
        for case, peer in SAGEATTENTION.items():
            q, k, v = tensors_of(saved, case)
            causal = case.endswith("causal")
            exact, exact_lse = reference.exact(q.float(), k, v, causal)
            out, lse = sageattn(q, k, v, is_causal=causal, return_lse=True, **keywords)
            error = measure.error(out, exact).relative_l1
            ratios.append(100 * error / peer[keywords["precision"]])
            print(f"{case:14}{error:8.2%}{ratios[-1]:17.3f}{(lse - exact_lse).abs().max():17.3f}")
        print(f"{'geometric mean':22}{geometric_mean(ratios):17.3f}")
        if "qk_dtype" not in keywords:
            leads &= geometric_mean(ratios) <= 0.95 and max(ratios) <= 1.1

    report_without_a_sample(saved)
    return leads


def report_without_a_sample(saved: dict[str, Tensor]) -> None:
    print(f"\n{'no query_sample':16}{'fast':>7}{'accurate':>10}")
    for case in SAGEATTENTION:
        (q, k, v), causal = tensors_of(saved, case), case.endswith("causal")
        exact, _ = reference.exact(q.float(), k, v, causal)
        errors = []
        for precision in ("fast", "accurate"):
            quantized = quantize(None, k, v, is_causal=causal, precision=precision)
            out, _ = attend(quantized, q, return_lse=True)
            errors.append(measure.error(out, exact).relative_l1)
        print(f"{case:16}{errors[0]:7.2%}{errors[1]:10.2%}")


def report_video(saved: dict[str, Tensor], device: str) -> None:
    """The heads as one call, through the patch. The CPU runs each recipe's reference."""
    heads = [tensors_of(saved, name.removesuffix(".q")) for name in saved if name.endswith(".q")]
    q, k, v = (torch.cat(each, 1) for each in zip(*heads, strict=True))
    exact, _ = reference.exact(q.float(), k, v)
    calls: dict[str, Any] = {"sdpa": partial(functional.scaled_dot_product_attention, q, k, v)}
    for precision in ("fast", "accurate"):
        with patch_sdpa(precision=precision):
            patched = partial(functional.scaled_dot_product_attention, q, k, v)
        on_cpu = partial(sageattn, q, k, v, precision=precision)
        calls[precision] = patched if device == "cuda" else on_cpu
    seconds = measure.seconds(calls, device)

    print(f"\n{'':10}x SDPA  rel. L1: geometric mean  worst head  worst row")
    for name, call in calls.items():
        errors, sizes = (call() - exact).abs().sum(3)[0], exact.abs().sum(3)[0]
        of_heads = (errors.sum(1) / sizes.sum(1)).tolist()
        print(
            f"{name:10}{seconds['sdpa'] / seconds[name]:6.2f}{geometric_mean(of_heads):25.2%}"
            f"{max(of_heads):12.2%}{(errors / sizes).max():11.1%}"
        )


def compare_with_comfy_kitchen(path: str) -> bool:
    """Whether `fast` has at most its error on every case."""
    theirs, saved = importlib.import_module("comfy_kitchen").int8_attention, load_file(path, "cuda")
    print(f"{'':16}{'fast':>7}{'comfy-kitchen':>15}")
    leads = True
    for case in (name.removesuffix(".q") for name in saved if name.endswith(".q")):
        (q, k, v), causal = tensors_of(saved, case), case.endswith("causal")
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if causal else None
        exact, _ = reference.exact(q.float(), k, v, causal)
        ours, _ = sageattn(q, k, v, is_causal=causal, precision="fast", return_lse=True)
        errors = [
            measure.error(x, exact).relative_l1 for x in (ours, theirs(q, k, v, attn_mask=mask))
        ]
        print(f"{case:16}{errors[0]:7.2%}{errors[1]:15.2%}")
        leads &= errors[0] <= errors[1]
    return leads


def tensors_of(saved: dict[str, Tensor], case: str) -> list[Tensor]:
    return [saved[f"{case}.{name}"].bfloat16() for name in "qkv"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--comfy-kitchen", action="store_true", help="compare `fast` with that")
    options = parser.parse_args()
    if not (compare_with_comfy_kitchen if options.comfy_kitchen else report)(options.file):
        sys.exit("the error is above its bound")
