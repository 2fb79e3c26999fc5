"""Times masks, windows and packed batches beside the dense call and SDPA, with their errors."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import sageattn
from sageattn import reference
from sageattn._cli import measure
from sageattn._cli.shapes import Shape

SHAPE = Shape(1, 24, 16384, 16384, 128)
PADDING = 200  # keys, so that there is almost nothing to skip
RAGGED = [7001, 0, 1500, 4096, 333, 3454]  # lengths of a packed batch

sdpa = torch.nn.functional.scaled_dot_product_attention


def masks() -> dict[str, Tensor]:
    length = SHAPE.keys
    valid = torch.arange(length, device="cuda")[None] < length - PADDING
    noise = torch.rand(length, length, device="cuda")
    additive = torch.zeros_like(valid, dtype=torch.bfloat16).masked_fill(~valid, -10000)
    return {
        "key padding, bool": valid,
        "key padding, -10000": additive,
        "matrix of padding, bool": valid.repeat(length, 1),
        "matrix of padding, -10000": additive.repeat(length, 1),
        "random matrix, bool": noise < 0.5,
        "random bias of keys": noise[:1].bfloat16(),
        "random bias matrix": noise.bfloat16(),
    }


def report(name: str, calls: dict[str, measure.Call], out: Tensor, exact: Tensor) -> None:
    """`calls` holds "ours", "dense" and perhaps "sdpa"; `out` and `exact` are one head's."""
    times = measure.seconds(calls, "cuda", round_seconds=0.08)
    ours, error = times["ours"], measure.error(out, exact)
    speedup = f"{times['sdpa'] / ours:.2f}" if "sdpa" in times else "-"
    print(
        f"{name:28}{ours * 1e3:8.3f}{ours / times['dense']:9.3f}{speedup:>8}"
        f"{error.cosine:10.5f}{error.relative_l1:9.2%}",
        flush=True,
    )


def main(precision: str) -> None:
    q, k, v = SHAPE.inputs("cuda")
    head = q[:, :1].float(), k[:, :1], v[:, :1]
    attend: Callable[..., Any] = partial(sageattn.sageattn, precision=precision)
    dense = partial(attend, q, k, v)
    print(f"{SHAPE}, {precision:14}      ms  / dense  x SDPA    cosine  rel. L1")

    for name, mask in masks().items():
        ours = partial(dense, attn_mask=mask)
        calls = {"ours": ours, "dense": dense, "sdpa": partial(sdpa, q, k, v, mask)}
        report(name, {**calls}, ours()[:, :1], reference.exact(*head, attn_mask=mask)[0])

    for window in ((512, 511), (1023, 0), (1024, 1024)):
        ours = partial(dense, window_size=window)
        exact, _ = reference.exact(*head, window_size=window)
        report(f"window {window}", {"ours": ours, "dense": dense}, ours()[:, :1], exact)

    # The dense call beside a packed batch has about as many scores, in four equal samples.
    tokens = [x[0].transpose(0, 1) for x in (q, k, v)]
    varlen: Callable[..., Any] = partial(sageattn.sageattn_varlen, precision=precision)
    for name, lengths in (("packed, 4 equal", [SHAPE.keys // 4] * 4), ("packed, ragged", RAGGED)):
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
        ours = partial(varlen, *tokens, offsets, offsets, max(lengths), max(lengths))
        keys = sum(length**2 for length in lengths) // SHAPE.queries
        equal = Shape(4, SHAPE.heads, SHAPE.queries // 4, keys, SHAPE.head_dim).inputs("cuda")
        first_q, first_k, first_v = (x[:, :, : lengths[0]] for x in head)
        exact, _ = reference.exact(first_q, first_k, first_v)
        report(
            name, {"ours": ours, "dense": partial(attend, *equal)}, ours()[: lengths[0], 0], exact
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", nargs="?", default="fast", choices=["fast", "accurate"])
    main(parser.parse_args().precision)
