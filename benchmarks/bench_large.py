"""Shows that error, speed and memory per token stay flat at ten times the usual length.

Error is that of sampled rows, the last among them, against float32 attention. Each large call runs
once. The largest takes 24 GiB.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sageattn import explain, reference, sageattn
from sageattn._cli import measure
from sageattn._cli.shapes import Shape

HEAD_DIM, USUAL_TOKENS, SAMPLED_ROWS = 128, 32_768, 256


class Case(NamedTuple):
    heads: int
    tokens: int
    is_fused: bool  # whether q, k and v are views of one (tokens, 3, heads, head_dim) buffer

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        sizes = (self.tokens, 3, self.heads) if self.is_fused else (3, self.heads, self.tokens)
        buffer = torch.empty(*sizes, HEAD_DIM, device=device, dtype=torch.bfloat16)
        buffer.normal_(generator=torch.Generator(device).manual_seed(0))
        return (buffer.permute(1, 2, 0, 3) if self.is_fused else buffer)[:, None].unbind()


LARGE = Case(2, 750_000, False), Case(56, 315_000, True)


def sample_of(x: Tensor) -> Tensor:
    """Evenly spread rows of the first head and the last."""
    rows = torch.arange(SAMPLED_ROWS, device=x.device) * (x.shape[2] - 1) // (SAMPLED_ROWS - 1)
    return outer_heads(x)[:, :, rows]


def outer_heads(x: Tensor) -> Tensor:
    return x[:, :: x.shape[1] - 1]


def run(q: Tensor, k: Tensor, v: Tensor, precision: str) -> tuple[Tensor, float, int]:
    """A sample of the output, the seconds of one call, and its bytes beyond the output."""
    call = partial(sageattn, q, k, v, precision=precision)
    sageattn(q[:, :, :1], k[:, :, :1], v[:, :, :1], precision=precision)  # loads the kernels
    torch.cuda.reset_peak_memory_stats()
    outs: list[Any] = []
    seconds = measure.mean_seconds(lambda: outs.append(call()), 1, "cuda")
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    sample = sample_of(outs.pop())
    if q.shape[2] <= USUAL_TOKENS:  # too short for a power-limited GPU to settle on its clock
        seconds = measure.seconds({precision: call}, "cuda", round_seconds=0.1)[precision]
    return sample, seconds, extra


def report(case: Case) -> None:
    q, k, v = case.inputs("cuda")
    exact, _ = reference.exact(sample_of(q).float(), outer_heads(k), outer_heads(v))
    operations = Shape(1, case.heads, case.tokens, case.tokens, HEAD_DIM).operations
    for precision in ("fast", "accurate"):
        sample, seconds, extra = run(q, k, v, precision)
        error = measure.error(sample, exact)
        print(
            f"{case.heads:5}{case.tokens:9}  {'fused' if case.is_fused else 'apart'}  "
            f"{precision:9}{explain(q, k, v, precision=precision).backend:8}{seconds * 1e3:8.1f}"
            f"{operations / seconds / 1e12:6.0f}{error.cosine:9.5f}{error.relative_l1:9.2%}"
            f"{extra / case.heads / case.tokens:13.1f}",
            flush=True,
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device, machine = measure.choose_device()
    if device != "cuda":
        raise SystemExit("this needs a GPU that the build has kernels for")
    print(f"{machine} Extra memory is in bytes for each token of each head.")
    print("heads   tokens  qkv    call     kernels       ms  TOPS   cosine  rel. L1  extra bytes")
    for large in LARGE:
        for case in (large._replace(tokens=USUAL_TOKENS), large):
            try:
                report(case)
            except torch.OutOfMemoryError:
                print(f"{case.heads:5}{case.tokens:9}  does not fit in this GPU's memory")


if __name__ == "__main__":
    main()
