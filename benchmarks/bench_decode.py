"""Times one-token decoding under CUDA graphs beside SDPA, with its error and its bandwidth."""

import argparse
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sageattn import attention_with_kvcache, reference
from sageattn._cli import measure

HEAD_DIM, PAGE_TOKENS = 128, 16
CALLS_IN_A_GRAPH = 20  # or the time of a small call would be that of launching its graph

sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    keys: int


SHAPES = (
    Shape(1, 32, 8, 32768),
    Shape(16, 32, 8, 8192),
    Shape(8, 32, 32, 4096),
    Shape(1, 32, 8, 4096),
)


def seconds(calls: dict[str, measure.Call]) -> dict[str, float]:
    replays: dict[str, measure.Call] = {}
    for name, call in calls.items():
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(CALLS_IN_A_GRAPH):
                call()
        replays[name] = graph.replay
    times = measure.seconds(replays, "cuda", round_seconds=0.03)
    return {name: time / CALLS_IN_A_GRAPH for name, time in times.items()}


def copy_bandwidth() -> float:
    """Bytes a second, read and written."""
    source, destination = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    time = measure.seconds({"copy": partial(destination.copy_, source)}, "cuda", 0.03)["copy"]
    return float(2 * source.numel() / time)


def in_pages(k: Tensor, v: Tensor) -> dict[str, Tensor]:
    order = torch.randperm(k.shape[0] * k.shape[1] // PAGE_TOKENS, device="cuda")
    k_cache, v_cache = (x.view(-1, PAGE_TOKENS, *x.shape[2:])[order] for x in (k, v))
    table = order.argsort().int().view(k.shape[0], -1)
    return {"k_cache": k_cache, "v_cache": v_cache, "block_table": table}


def report(shape: Shape, filled: int, splits: int, bandwidth: float) -> None:
    batch, heads, kv_heads, keys = shape
    noise: Any = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q, (k, v) = noise(batch, 1, heads, HEAD_DIM), noise(2, batch, keys, kv_heads, HEAD_DIM)
    lengths = torch.full((batch,), filled, dtype=torch.int32, device="cuda")
    mask = (torch.arange(keys, device="cuda") < lengths[:, None])[:, None, None]
    ours = partial(attention_with_kvcache, q, cache_seqlens=lengths, num_splits=splits)
    calls: dict[str, Any] = {
        "contiguous": partial(ours, k, v),
        "paged": partial(ours, **in_pages(k, v)),
    }
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    times = seconds(calls | {"sdpa": partial(sdpa, q, k, v, mask if filled < keys else None)})
    exact, _ = reference.exact(q[:1].float(), k[:1, :, :filled], v[:1, :, :filled])
    for name, call in calls.items():
        rate = 4 * batch * filled * kv_heads * HEAD_DIM / times[name]
        print(
            f"{','.join(map(str, shape)):16}{filled:7} {name:11}{times[name] * 1e6:8.1f}"
            f"{times['sdpa'] * 1e6:9.1f}{times['sdpa'] / times[name]:8.2f}{rate / 1e12:7.2f}"
            f"{rate / bandwidth:9.0%}{measure.error(call()[:1], exact).relative_l1:9.2%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=0, help="0 lets the call choose")
    splits = parser.parse_args().splits
    device, machine = measure.choose_device()
    if device != "cuda":
        raise SystemExit("this needs a GPU that the build has kernels for")
    bandwidth = copy_bandwidth()
    print(f"{machine} A copy moves {bandwidth / 1e12:.2f} TB/s.")
    print("B,Hq,Hkv,keys    filled cache            us  SDPA us  x SDPA   TB/s  of copy  rel. L1")
    for shape in SHAPES:
        report(shape, shape.keys, splits, bandwidth)
    for shape in SHAPES[:3]:
        report(shape, shape.keys // 16, splits, bandwidth)


if __name__ == "__main__":
    main()
