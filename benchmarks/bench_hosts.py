"""Time, error and memory of the modes in host_modes.py, beside SDPA and our public call.

    python benchmarks/bench_hosts.py --kjnodes ComfyUI-KJNodes --wan2gp Wan2GP

It needs both compatibility packages, Triton, einops, matplotlib and safetensors.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from host_modes import MODES, Call, errors, public_call
from sageattn._cli import measure, shapes


def sdpa(qkv: list[Tensor]) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def peak_mib(run: Callable[[list[Tensor]], object], inputs: list[Tensor]) -> float:
    """It counts q, k and v, which `run` may free."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run([x.clone() for x in inputs])
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def describe(call: Call, inputs: list[Tensor], round_seconds: float) -> str:
    error, public_error = errors(call, *inputs)
    peak, sdpa_peak = peak_mib(call.run, inputs), peak_mib(sdpa, inputs)
    spare = [x.clone() for x in inputs]  # a mode may write over q and k
    calls: dict[str, measure.Call] = {
        "mode": lambda: call.run([spare[0].copy_(inputs[0]), *spare[1:]]),
        "public": partial(public_call, call, *inputs),
        "sdpa": partial(sdpa, inputs),
    }
    ms = {name: 1e3 * x for name, x in measure.seconds(calls, "cuda", round_seconds).items()}
    return (
        f"{ms['mode']:6.2f} ms (public {ms['public']:.2f}, SDPA {ms['sdpa']:.2f})  "
        f"L1 {error:.2%} (public {public_error:.2%})  {peak:.0f} MiB (SDPA {sdpa_peak:.0f})"
    )


def captured(path: Path | None, heads: int, multiple: int) -> Iterator[tuple[str, list[Tensor]]]:
    """The long cases of head dim 128, in NHD, with their one head repeated."""
    tensors = load_file(path, "cuda") if path else {}
    for case in (name[:-2] for name in tensors if name.endswith("_d128.q")):
        inputs = [tensors[f"{case}.{x}"].transpose(1, 2).bfloat16() for x in "qkv"]
        if inputs[0].shape[2] == 1:
            length = inputs[0].shape[1] // multiple * multiple
            yield case, [x[:, :length].repeat(1, 1, heads, 1) for x in inputs]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for host in dict.fromkeys(mode.host for mode in MODES.values()):
        parser.add_argument(f"--{host}", type=Path, help="its checkout")
    parser.add_argument("--shape", type=shapes.parse, default="wan1.3b")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--round-seconds", type=float, default=0.2)
    parser.add_argument("--activations", type=Path, help="from capture_activations.py, for errors")
    options = parser.parse_args()
    own = "sm{}{}".format(*torch.cuda.get_device_capability())
    architecture = os.environ.get("SAGEATTN_ARCH") or own
    print(f"{torch.cuda.get_device_name()} as {architecture}, {options.shape}")
    for name in options.modes:
        mode, shape = MODES[name], options.shape
        if not (root := getattr(options, mode.host)):
            continue
        queries, keys = (n + -n % mode.multiple for n in (shape.queries, shape.keys))
        shape = shape._replace(queries=queries, keys=keys)
        inputs = [x.transpose(1, 2) for x in shape.inputs("cuda")]
        call = mode.prepare(root, architecture, *inputs[:2])
        print(f"{name:18}{describe(call, inputs, options.round_seconds)}", flush=True)
        for case, inputs in captured(options.activations, shape.heads, mode.multiple):
            error, public = errors(mode.prepare(root, architecture, *inputs[:2]), *inputs)
            print(f"  {case:18}L1 {error:.2%}, {error / public:.2f} times the public call's")


if __name__ == "__main__":
    main()
