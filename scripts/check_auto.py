"""Times precision="auto" where it is most at risk: just past its threshold, and on a tiny call."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from sageattn import _cost, explain, sageattn
from sageattn._cli import measure
from sageattn._cli.shapes import Shape


def pays(shape: Shape, shrink: float = 1) -> bool:
    q, k = ((1, shape.heads, int(n * shrink), shape.head_dim) for n in (shape.queries, shape.keys))
    gpu = torch.cuda.get_device_properties("cuda")
    return _cost.pays_on_hopper(_cost.Workload(q, k, shape.is_causal), gpu.multi_processor_count)


def shapes_just_past_the_threshold() -> Iterator[Shape]:
    draw = random.Random(0)
    while True:
        heads, queries, keys = (int(2 ** draw.uniform(*n)) for n in ((0, 8), (9, 16), (8, 16)))
        head_dim = draw.choice((16, 40, 64, 64, 80, 96, 128, 128, 128, 160, 256))
        keys = draw.choice((keys, queries))
        shape = Shape(1, heads, queries, keys, head_dim, is_causal=draw.random() < 0.25)
        if pays(shape) and not pays(shape, shrink=0.7):
            yield shape


def speedup(shape: Shape) -> float:
    q, k, v = shape.inputs("cuda")
    assert explain(q, k, v, is_causal=shape.is_causal).precision == "fast"
    calls: dict[str, measure.Call] = {
        "sdpa": partial(sdpa, q, k, v, is_causal=shape.is_causal),
        "auto": partial(sageattn, q, k, v, is_causal=shape.is_causal),
    }
    seconds = measure.seconds(calls, "cuda", round_seconds=0.01)
    return seconds["sdpa"] / seconds["auto"]


def tiny_call_microseconds() -> dict[str, float]:
    tiny = Shape(1, 4, 128, 128, 64).inputs("cuda")
    calls: dict[str, measure.Call] = {
        "sdpa": partial(sdpa, *tiny),
        "auto": partial(sageattn, *tiny),
        "cuDNN's op with LSE": partial(
            torch.ops.aten._scaled_dot_product_cudnn_attention.default, *tiny, None, True
        ),
        "auto with LSE": partial(sageattn, *tiny, return_lse=True),
        "fast": partial(sageattn, *tiny, precision="fast"),
    }
    seconds = measure.seconds(calls, "cuda")
    return {name: each * 1e6 for name, each in seconds.items()}


if __name__ == "__main__":
    for name, microseconds in tiny_call_microseconds().items():
        print(f"{name}: {microseconds:.1f} us for a tiny call")
    gains = sorted(
        (speedup(shape), shape) for shape in islice(shapes_just_past_the_threshold(), 60)
    )
    print(f"The lowest speed-ups of {len(gains)} shapes just past the threshold:")
    for gain, shape in gains[:5]:
        print(f"  {gain:.2f}x  {shape}")
