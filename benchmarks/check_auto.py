"""Times precision="auto" on real models' shapes, just past Hopper's threshold, and on a tiny call.

Exits with 1 if on a real shape it takes 5% longer than the better of `exact` and `fast`. `exact` is
torch's SDPA, or our own kernel where torch has no fused one.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from sageattn import explain, sageattn
from sageattn._backends.native import library
from sageattn._cli import measure
from sageattn._cli.shapes import Shape
from sageattn._plan import cost

LEAST_SECONDS = 200e-6  # a shorter call waits for the host
MOST_LOSS = 0.05
PADDED_KEYS, CHECKED_QUERIES = 50, 1024


def padding(shape: Shape) -> Tensor:
    is_real = torch.arange(shape.keys, device="cuda") < shape.keys - PADDED_KEYS
    return is_real.repeat(shape.batch, 1, 1, 1)


def additive(shape: Shape) -> Tensor:
    return (~padding(shape) * -10000.0).bfloat16().repeat(1, shape.heads, 1, 1)


def matrix(shape: Shape) -> Tensor:
    is_real = padding(shape)
    return is_real & is_real.mT


MakeMask = Callable[[Shape], Tensor] | None


class Call(NamedTuple):
    name: str
    shape: Shape
    make_mask: MakeMask = None
    group: int = 1  # query heads for each KV head


class Model(NamedTuple):
    heads: int
    tokens: int
    head_dim: int
    mask: MakeMask = None
    cross_keys: tuple[int, ...] = ()
    cross_mask: MakeMask = None
    group: int = 1


MODELS = {
    "Wan 1.3B": Model(12, 32760, 128, None, (512, 257)),
    "Wan 5B": Model(24, 27280, 128, None, (512, 257)),
    "Wan 14B, 480p": Model(40, 32760, 128, None, (512, 257)),
    "Wan 14B, 720p": Model(40, 75600, 128, None, (512, 257)),
    "HunyuanVideo": Model(24, 119056, 128, padding),
    "The same, ComfyUI": Model(24, 119056, 128, additive),
    "HunyuanVideo 1.5": Model(16, 113585, 128, matrix),
    "Mochi": Model(24, 44776, 128),
    "MiniMax H3, short": Model(56, 40000, 128),
    "MiniMax H3, long": Model(56, 315000, 128),
    "CogVideoX 2B": Model(30, 17776, 64),
    "CogVideoX 5B": Model(48, 17776, 64),
    "LTX-Video 2B": Model(32, 7392, 64, None, (128,), additive),
    "LTX-Video 13B": Model(32, 7392, 128, None, (128,), additive),
    "LTX-2": Model(32, 6144, 128, None, (1024,), additive),
    "LTX-2 audio": Model(32, 126, 64, None, (6144,)),
    "Flux.1": Model(24, 4608, 128),
    "Flux.2": Model(48, 4608, 128),
    "Qwen-Image": Model(24, 7017, 128, padding),
    "Z-Image": Model(30, 4224, 128, padding),
    "Krea 2": Model(48, 4608, 128, padding, group=4),
    "Ideogram 4": Model(18, 4608, 256, padding),
    "SDXL": Model(10, 4096, 64, None, (77,)),
    "SDXL, deeper": Model(20, 1024, 64, None, (77,)),
    "SD 1.5": Model(8, 4096, 40, None, (77,)),
    "SD 1.5, deeper": Model(8, 1024, 80, None, (77,)),
    "SD 1.5, deepest": Model(8, 256, 160, None, (77,)),
}


def real_calls() -> Iterator[Call]:
    """Short calls also come in the batch of two that guidance makes."""
    for name, model in MODELS.items():
        cross = dict.fromkeys(model.cross_keys, model.cross_mask)
        for keys, make_mask in ({model.tokens: model.mask} | cross).items():
            for batch in (1, 2) if keys < 5000 else (1,):
                shape = Shape(batch, model.heads, model.tokens, keys, model.head_dim)
                yield Call(name, shape, make_mask, model.group)
    yield Call("LTX-2, to audio", Shape(1, 32, 6144, 126, 64))


def pays(shape: Shape, shrink: float = 1) -> bool:
    q, k = ((1, shape.heads, int(n * shrink), shape.head_dim) for n in (shape.queries, shape.keys))
    gpu = torch.cuda.get_device_properties("cuda")
    return cost.pays_on_hopper(cost.Workload(q, k, shape.is_causal), gpu.multi_processor_count)


def shapes_just_past_the_threshold() -> Iterator[Shape]:
    draw = random.Random(0)
    while True:
        heads, queries, keys = (int(2 ** draw.uniform(*n)) for n in ((0, 8), (9, 16), (8, 16)))
        head_dim = draw.choice((16, 40, 64, 64, 80, 96, 128, 128, 128, 160, 256))
        keys = draw.choice((keys, queries))
        shape = Shape(1, heads, queries, keys, head_dim, is_causal=draw.random() < 0.25)
        if pays(shape) and not pays(shape, shrink=0.7):
            yield shape


def compare(call: Call) -> dict[str, float]:
    """Prints and returns the seconds of SDPA, of `fast`, and of the one that `auto` takes."""
    name, shape, make_mask, group = call
    q, k, v = shape.inputs("cuda")
    k, v = (x[:, : shape.heads // group] for x in (k, v))
    options: dict[str, Any] = {"is_causal": shape.is_causal, "enable_gqa": group > 1}
    options["attn_mask"] = make_mask(shape) if make_mask else None
    calls: dict[str, Callable[[], Any]] = {
        each: partial(sageattn, q, k, v, precision=each, **options) for each in ("exact", "fast")
    }
    if explain(q, k, v, precision="exact", **options).backend == "sdpa":
        calls["exact"] = partial(sdpa, q, k, v, **options)
    plan = explain(q, k, v, **options)
    choice = plan.precision
    if choice not in calls or (choice == "exact" and plan.backend != "sdpa"):
        choice = f"{plan.recipe.name} on {plan.backend}"
        calls[choice] = partial(sageattn, q, k, v, **options)
    error = measure.error(*(calls[each]()[-1, -1, :CHECKED_QUERIES] for each in ("fast", "exact")))
    seconds = measure.seconds(calls, "cuda", round_seconds=0.02)
    times = "".join(f"{each * 1e6:10.0f}" for each in (seconds["exact"], seconds["fast"]))
    mask = make_mask.__name__ if make_mask else ""
    figures = f"{times}{error.relative_l1:9.1%}{seconds[choice] * 1e6:10.0f}"
    print(f"{name:19}{shape!s:32}{mask:9}{figures}  {choice}", flush=True)
    return seconds | {"auto": seconds[choice]}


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
    seconds = measure.seconds(calls, "cuda", round_seconds=0.05)
    return {name: each * 1e6 for name, each in seconds.items()}


def print_threshold() -> None:
    drawn = [compare(Call("", shape)) for shape in islice(shapes_just_past_the_threshold(), 40)]
    gains = sorted(x["exact"] / x["auto"] for x in drawn)
    print(f"Just past the threshold, the least gain is {gains[0]:.2f}x, of {len(gains)} shapes.")


def worst_loss(most_tokens: int) -> float:
    print(f"{'':60}{'exact us':>10}{'fast us':>10}{'rel. L1':>9}{'auto us':>10}")
    real = [compare(call) for call in real_calls() if call.shape.keys <= most_tokens]
    losses = [x["auto"] / min(x.values()) - 1 for x in real if x["auto"] >= LEAST_SECONDS]
    print(f"On {len(losses)} real shapes, auto is within {max(losses):.1%} of the better one.")
    return max(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flash", action="store_true", help="leave torch only its flash backend")
    parser.add_argument("--most-tokens", type=int, default=10**6, help="skip calls with more keys")
    options = parser.parse_args()
    if options.flash:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return int(worst_loss(options.most_tokens) > MOST_LOSS)
    for name, microseconds in tiny_call_microseconds().items():
        print(f"{name}: {microseconds:.1f} us for a tiny call")
    loss, target = worst_loss(options.most_tokens), library.hardware_of(torch.device("cuda")).target
    if target and target.cost_model:
        print_threshold()
    return int(loss > MOST_LOSS)


if __name__ == "__main__":
    raise SystemExit(main())
