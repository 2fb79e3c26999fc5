"""The trial behind `auto`, run at length, and a table of what it found."""

import argparse
import itertools
import sys

import torch

from .._backends import store, trial
from .._backends.native import library
from .._core import settings
from .._core.types import MAX_HEAD_DIM, SDPA, Hardware, Timing
from .._plan import cost
from . import measure
from .shapes import NAMED

DTYPES = torch.bfloat16, torch.float16
_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "head_dims",
        nargs="*",
        type=_head_dim,
        default=[64, 128],
        metavar="HEAD_DIM",
        help="by default 64 and 128",
    )


def run(head_dims: list[int]) -> int:
    name, machine = measure.choose_device()
    print(machine)
    device = torch.empty(0, device=name).device
    hardware = library.hardware_of(device)
    if not hardware.target:
        print("There is nothing to tune.")
        return 1
    print(f"sageattn, torch, card and driver: {', '.join(library.identity_of(device))}\n")
    lines, faults = [], []
    cases = list(itertools.product(head_dims, DTYPES))
    for number, (head_dim, dtype) in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {_case(head_dim, dtype)}", file=sys.stderr, flush=True)
        try:
            with store.ignored():
                found = trial.run(hardware, device, dtype, head_dim, _SECONDS)
        except torch.OutOfMemoryError:
            faults.append(f"{_case(head_dim, dtype)}: the GPU has too little free memory")
            continue
        trial.keep(found, hardware, device, dtype, head_dim)
        lines += _rows(head_dim, dtype, found.timings)
        faults += (f"{_case(head_dim, dtype)}: {fault}" for fault in found.faults.values())
    print("| Case | Kernel | TOPS | x SDPA | Relative L1 | |\n|---|---|---|---|---|---|")
    print(*lines, "", *(f"FAILED {fault}" for fault in faults), sep="\n")
    if hardware.target.cost_model:
        print("This GPU has a cost model of its own, which `auto` follows in place of these.")
    else:
        print(f"Results with no failure are kept in {settings.cache_folder()}, for `auto`.")
    return 1 if faults else 0


def stored_results(hardware: Hardware, device: torch.device) -> list[str]:
    """A sentence for each trial in the cache folder."""
    return [
        f"{_case(head_dim, dtype)}: {cost.verdict(_long_call(head_dim), found.timings)}"
        for head_dim, dtype in itertools.product(range(1, MAX_HEAD_DIM + 1), DTYPES)
        if (found := trial.stored(hardware, device, dtype, head_dim))
    ]


def _rows(head_dim: int, dtype: torch.dtype, timings: dict[str, Timing]) -> list[str]:
    work, rows = _long_call(head_dim), []
    seconds = {name: cost.seconds(work, timing) for name, timing in timings.items()}
    operations = NAMED["wan1.3b"]._replace(head_dim=head_dim).operations
    for name in sorted(seconds, key=seconds.__getitem__):
        speedup = f"{seconds[SDPA] / seconds[name]:.2f}" if SDPA in seconds else "-"
        figures = f"{operations / seconds[name] / 1e12:.0f}", speedup, f"{timings[name].error:.2%}"
        choice = "`auto` takes this" if name == cost.fastest(work, timings) else ""
        rows.append(f"| {' | '.join([_case(head_dim, dtype), name, *figures, choice])} |")
    return rows


def _long_call(head_dim: int) -> cost.Workload:
    batch, heads, queries, keys, *_ = NAMED["wan1.3b"]
    return cost.Workload((batch, heads, queries, head_dim), (batch, heads, keys, head_dim))


def _case(head_dim: int, dtype: torch.dtype) -> str:
    return f"head dim {head_dim}, {str(dtype).removeprefix('torch.')}"


def _head_dim(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= MAX_HEAD_DIM):
        raise argparse.ArgumentTypeError(f"{text!r} is not a head dim from 1 to {MAX_HEAD_DIM}")
    return int(text)
