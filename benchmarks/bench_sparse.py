"""Prints the figures of docs/sparse.md, from the two files that capture_activations.py saves."""

import argparse
import statistics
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
STREAM = 4680  # queries of three frames, on the keys of LONG
TILED_HEADS = 16  # at most, of the video's
ROUND_SECONDS = 0.06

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


def exact(qkv: QKV) -> Tensor:
    q, k, v = (x.float() for x in qkv)
    return scaled_dot_product_attention(q, k, v)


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


def bad_rows(out: Tensor, expected: Tensor) -> float:
    """The percentage of rows that are more than 25% off, in the worst head."""
    is_good = (out - expected).norm(dim=3) <= 0.25 * expected.norm(dim=3)
    return 100 * float((~is_good).float().mean(2).max())


def fresh_planned_and_dense(qkv: QKV, **rule: Any) -> list[float]:
    """The density, and milliseconds."""
    _, density, plan = sparse(*qkv, return_density=True, return_plan=True, **rule)
    calls = partial(sparse, *qkv, **rule), partial(sparse, *qkv, plan=plan), partial(dense, *qkv)
    return [float(density.mean()), *milliseconds(dict(zip("abc", calls, strict=True)))]


def print_topk(video: list[QKV], long: QKV) -> None:
    print_header(
        f"Relative L1 in percent, as a geometric mean of the video's heads, and ms at {LONG}",
        *(
            "topk",
            "Error",
            "Time",
            "With a plan",
            "Dense",
            f"{STREAM} queries",
            "With a plan",
            "Dense",
        ),
    )
    stream = long[0][:, :, -STREAM:], long[1], long[2]
    for topk in (0.5, 0.25, 0.1):
        errors = [percent(sparse(*qkv, topk=topk), exact(qkv)) for qkv in video]
        times = [x for qkv in (long, stream) for x in fresh_planned_and_dense(qkv, topk=topk)[1:]]
        print_row(topk, statistics.geometric_mean(errors), *times)


def print_budgets(video: list[QKV]) -> None:
    print_header(
        "On the video's heads, in percent. Added error is against all blocks in the same order.",
        *("max_error", "Mean density", "Median added", "Most added", "Heads within 1.25 budgets"),
        *("Heads with over 0.1% bad rows", "Most bad rows"),
    )
    for budget in (0.01, 0.02, 0.05):
        densities, added, bad = [], [], []
        for qkv in video:
            out, density, order = sparse(
                *qkv, max_error=budget, return_density=True, return_order=True
            )
            densities.append(float(density))
            added.append(percent(out, sparse(*qkv, topk=1, regroup=order)))
            bad.append(bad_rows(out, exact(qkv)))
        within, ruined = sum(x <= 125 * budget for x in added), sum(x > 0.1 for x in bad)
        of_error = statistics.median(added), max(added), within
        print_row(budget, f"{statistics.mean(densities):.3f}", *of_error, ruined, max(bad))


def print_default_times(inputs: dict[str, QKV]) -> None:
    print_header(
        "The default budget, in milliseconds", "Input", "Density", "Time", "With a plan", "Dense"
    )
    for name, qkv in inputs.items():
        print_row(f"{name}, {tuple(qkv[0].shape)}", *fresh_planned_and_dense(qkv))


def print_default_errors(cases: dict[str, QKV]) -> None:
    print_header(
        "The default budget, in percent",
        *("Case", "Tokens", "Density", "Error", "Dense error", "Bad rows"),
    )
    for case, qkv in cases.items():
        expected, (out, density) = exact(qkv), sparse(*qkv, return_density=True)
        errors = percent(out, expected), percent(dense(*qkv), expected), bad_rows(out, expected)
        print_row(case, qkv[0].shape[2], float(density.mean()), *errors)


def print_block_masks(qkv: QKV) -> None:
    print_header(
        f"A scattered tenth of the blocks at {LONG}", "Blocks", "ms", "Error of the first rows"
    )
    generator, calls, errors = torch.Generator("cuda").manual_seed(0), {}, []
    for size in ((128, 128), (128, 64), (64, 128), (64, 64)):
        counts = LONG[1], LONG[2] // size[0], LONG[2] // size[1]
        blocks = torch.rand(counts, generator=generator, device="cuda") < 0.1
        call = calls[f"{size[0]} x {size[1]}"] = partial(sparse, *qkv, block_mask=blocks)
        seen = blocks[:, :1].repeat_interleave(size[1], 2)
        q, k, v = (x.float() for x in (qkv[0][:, :, :64], *qkv[1:]))
        errors.append(percent(call()[:, :, :64], scaled_dot_product_attention(q, k, v, seen)))
    for row in zip(calls, milliseconds(dict(calls)), errors, strict=True):
        print_row(*row)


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
    parser.add_argument("files", nargs="+")
    parser.add_argument("--huge", action="store_true", help=f"also time {HUGE}")
    arguments = parser.parse_args()
    device, machine = measure.choose_device()
    print(machine)
    cases = {
        name: qkv
        for path in arguments.files
        for name, qkv in load_cases(path, device).items()
        if qkv[0].shape[2] >= 8192
    }
    layers = [cases.pop(name) for name in list(cases) if name.startswith("video")]
    video = [
        (q[:, head, None], k[:, head, None], v[:, head, None])
        for q, k, v in layers
        for head in range(q.shape[1])
    ]
    print_default_errors(cases)
    print_budgets(video)
    if device == "cpu":
        return
    long, noise = tiled(cases[CLIP], LONG), gaussians(LONG, device)
    q, k, v = (torch.cat(heads, 1) for heads in zip(*video, strict=True))
    some = slice(None, None, -(-len(video) // TILED_HEADS))
    heads = q[:, some], k[:, some], v[:, some]
    tiled_video = tiled(heads, (1, heads[0].shape[1], LONG[2], q.shape[3]))
    print_topk(video, long)
    print_default_times(
        {"Video": (q, k, v), "Tiled video": tiled_video, CLIP: long, "Gaussians": noise}
    )
    print_block_masks(noise)
    if arguments.huge:
        print_huge(cases[CLIP])


if __name__ == "__main__":
    main()
