"""Times the 8-bit KV cache beside SDPA on a 16-bit one: video, decoding, and a long run."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_decode import HEAD_DIM, SHAPES, Shape, sdpa, seconds
from sageattn import QuantizedKVCache, reference
from sageattn._cli import measure

VIDEO, CHUNK, SINKS, CHECKED_QUERIES = Shape(1, 12, 12, 32760), 4680, 1560, 256
STRETCHES, APPENDS_IN_A_STRETCH = 10, 1000

noise: Any = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def filled(shape: Shape, sinks: int = 0) -> tuple[QuantizedKVCache, Tensor, Tensor]:
    k, v = noise(2, shape.batch, shape.kv_heads, shape.keys, HEAD_DIM)
    cache = QuantizedKVCache(*k.shape, sinks=sinks, device=k.device)
    cache.append(k, v)
    return cache, k, v


def error(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    exact, _ = reference.exact(q[:1, :, :CHECKED_QUERIES].float(), k[:1], v[:1])
    return measure.error(out[:1, :, :CHECKED_QUERIES], exact).relative_l1


def streaming() -> None:
    """Each call first writes the newest chunk, as a denoising step does."""
    cache, k, v = filled(VIDEO, SINKS)
    q, new_k, new_v = noise(3, VIDEO.batch, VIDEO.heads, CHUNK, HEAD_DIM)

    def theirs() -> Any:
        k[:, :, -CHUNK:], v[:, :, -CHUNK:] = new_k, new_v
        return sdpa(q, k, v)

    def ours(**options: Any) -> Any:
        cache.overwrite(new_k, new_v)
        return cache.attend(q, **options)

    calls: dict[str, Any] = {
        "SDPA": theirs,
        "default": ours,
        "wait=False": partial(ours, wait=False),
        "accurate": partial(ours, precision="accurate"),
    }
    times = measure.seconds(calls, "cuda", 0.06)
    print(f"The cache takes {cache.nbytes / (k.nbytes + v.nbytes):.3f} of a 16-bit one.")
    print(f"{CHUNK} queries        ms  x SDPA  extra MiB  rel. L1")
    for name, call in calls.items():
        print(
            f"{name:14}{times[name] * 1e3:8.3f}{times['SDPA'] / times[name]:8.2f}"
            f"{measure.extra_bytes(call) / 2**20:11.0f}{error(call(), q, k, v):9.2%}",
            flush=True,
        )


def decoding(shape: Shape) -> None:
    (cache, k, v), q = filled(shape), noise(shape.batch, shape.heads, 1, HEAD_DIM)
    times = seconds({"ours": partial(cache.attend, q), "sdpa": partial(sdpa, q, k, v)})
    print(
        f"{','.join(map(str, shape)):16}{times['ours'] * 1e6:8.1f}{times['sdpa'] * 1e6:9.1f}"
        f"{times['sdpa'] / times['ours']:8.2f}{cache.nbytes / times['ours'] / 1e12:7.2f}"
        f"{error(cache.attend(q), q, k, v):9.2%}",
        flush=True,
    )


def long_run() -> None:
    cache = filled(Shape(1, 16, 16, 8192), 256)[0]
    q, k, v = noise(3, 1, 16, 256, HEAD_DIM)

    def step() -> Any:
        cache.append(k, v, evict=True)
        return cache.attend(q, precision="fast")

    step()
    print("appends  us a step   MiB")
    for stretch in range(1, STRETCHES + 1):
        time = measure.mean_seconds(step, APPENDS_IN_A_STRETCH, "cuda")
        memory = torch.cuda.memory_allocated() / 2**20
        print(f"{stretch * APPENDS_IN_A_STRETCH:7}{time * 1e6:11.1f}{memory:6.0f}", flush=True)


def main() -> None:
    device, machine = measure.choose_device()
    if device != "cuda":
        raise SystemExit("this needs a GPU that the build has kernels for")
    print(machine)
    streaming()
    print("B,Hq,Hkv,keys         us  SDPA us  x SDPA   TB/s  rel. L1")
    for shape in SHAPES:
        decoding(shape)
    long_run()


if __name__ == "__main__":
    main()
