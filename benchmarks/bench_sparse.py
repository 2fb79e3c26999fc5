"""Prints the figures of docs/sparse.md, from the file that capture_activations.py saves."""

import argparse
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sageattn import sageattn, sparse_sageattn
from sageattn._cli import measure

QKV = tuple[Tensor, Tensor, Tensor]

CLIP = "clip5_d128"
LONG, HUGE = (1, 12, 32768, 128), (1, 40, 300_000, 128)
ROUND_SECONDS = 0.1

dense: Any = partial(sageattn, precision="fast")
sparse = partial(sparse_sageattn, precision="fast")


def load_cases(path: str, device: str) -> dict[str, QKV]:
    saved = {name: x.bfloat16() for name, x in load_file(path, device=device).items()}
    cases = sorted({name.rpartition(".")[0] for name in saved})
    return {case: (saved[f"{case}.q"], saved[f"{case}.k"], saved[f"{case}.v"]) for case in cases}


def tiled(qkv: QKV, shape: tuple[int, ...]) -> QKV:
    tokens = torch.arange(shape[2], device=qkv[0].device) % qkv[0].shape[2]
    q, k, v = (x[:, :, tokens].expand(shape).contiguous() for x in qkv)
    return q, k, v


def exact(qkv: QKV, is_causal: bool = False) -> Tensor:
    q, k, v = (x.float() for x in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def percent(out: Tensor, expected: Tensor) -> float:
    return 100 * measure.error(out, expected).relative_l1


def milliseconds(calls: dict[str, measure.Call]) -> list[float]:
    return [1e3 * each for each in measure.seconds(calls, "cuda", ROUND_SECONDS).values()]


def print_row(*cells: object) -> None:
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_topk(clip: QKV) -> None:
    print_header(
        f"Relative L1 in percent on {CLIP}, and milliseconds on it tiled to {LONG}",
        *("topk", "Error", "Not regrouped", "Time", "Order reused", "Not regrouped", "Dense"),
    )
    expected, long = exact(clip), tiled(clip, LONG)
    order = sparse(*long, return_order=True)[1]
    for topk in (0.5, 0.25, 0.1):
        errors = [percent(sparse(*clip, topk=topk, regroup=x), expected) for x in (True, False)]
        calls: dict[str, measure.Call] = {
            str(x): partial(sparse, *long, topk=topk, regroup=x) for x in (True, order, False)
        }
        print_row(topk, *errors, *milliseconds(calls | {"dense": partial(dense, *long)}))


def print_default_times(clip: QKV) -> None:
    print_header(f"The default rule at {LONG}", "Input", "Density", "ms", "Dense ms", "Speed-up")
    for name, qkv in (("Tiled clip", tiled(clip, LONG)), ("Gaussians", gaussians(LONG, "cuda"))):
        density = float(sparse(*qkv, return_density=True)[1].mean())
        ours, theirs = milliseconds(
            {"sparse": partial(sparse, *qkv), "dense": partial(dense, *qkv)}
        )
        print_row(name, density, ours, theirs, theirs / ours)


def print_default_errors(cases: dict[str, QKV]) -> None:
    print_header(
        "The default rule: relative L1 in percent",
        *("Case", "Tokens", "Density", "`fast`", "Added", "`accurate`", "Added"),
    )
    for case, qkv in cases.items():
        is_causal, cells = case.endswith("causal"), []
        expected = exact(qkv, is_causal)
        for precision in ("fast", "accurate"):
            options: dict[str, Any] = {"is_causal": is_causal, "precision": precision}
            out, density = sparse(*qkv, return_density=True, **options)
            error = percent(out, expected)
            cells += [error, error - percent(dense(*qkv, **options), expected)]
        print_row(case, qkv[0].shape[2], float(density.mean()), *cells)


def print_huge(clip: QKV) -> None:
    print_header(f"The clip tiled to {HUGE}", "Call", "ms", "Extra MiB", "Beyond dense")
    qkv, least = tiled(clip, HUGE), 0
    for name, call in (
        ("Dense", dense),
        ("Default", sparse),
        ("topk=0.1", partial(sparse, topk=0.1)),
    ):
        extra = measure.extra_bytes(partial(call, *qkv)) >> 20
        least = least or extra
        seconds = measure.mean_seconds(partial(call, *qkv), 1, "cuda")
        print_row(name, round(1e3 * seconds), extra, extra - least)


def gaussians(shape: tuple[int, ...], device: str) -> QKV:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, *shape, generator=generator, device=device, dtype=torch.bfloat16)
    return q, k, v


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    path = parser.parse_args().file
    device, machine = measure.choose_device()
    print(machine)
    cases = load_cases(path, device)
    if device == "cpu":  # the reference would take minutes for each clip
        print_default_errors({name: x for name, x in cases.items() if x[0].shape[2] < 4096})
        return
    print_topk(cases[CLIP])
    print_default_times(cases[CLIP])
    print_default_errors(cases | {"Gaussians": gaussians((1, 2, 16384, 128), device)})
    print_huge(cases[CLIP])


if __name__ == "__main__":
    main()
