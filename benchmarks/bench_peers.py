"""`python -m sageattn bench`, with another project's attention in the same rounds.

FlashAttention-3 needs a Hopper GPU and `pip install --no-deps fa3-fwd`, and comfy-kitchen needs
`pip install --no-deps comfy-kitchen`.
"""

import argparse
import importlib
from functools import partial
from types import ModuleType

from torch import Tensor

from sageattn._cli import bench, measure


def flash_attention_3(
    module: ModuleType, q: Tensor, k: Tensor, v: Tensor, is_causal: bool
) -> tuple[str, measure.Call]:
    if is_causal and q.shape[2] != k.shape[2]:
        raise NotImplementedError("its causal mask is SDPA's only for as many queries as keys")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    call = partial(module.flash_attn_func, q, k, v, causal=is_causal)
    return "FlashAttention-3", lambda: call().transpose(1, 2)


def comfy_kitchen(
    module: ModuleType, q: Tensor, k: Tensor, v: Tensor, is_causal: bool
) -> tuple[str, measure.Call]:
    if is_causal:
        raise NotImplementedError("it has no causal kernel")
    return "int8_attention", partial(module.int8_attention, q, k, v)


PEERS = {  # with the module of each
    "fa3": (flash_attention_3, "fa3_fwd_interface"),
    "comfy-kitchen": (comfy_kitchen, "comfy_kitchen"),
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    bench.add_arguments(parser)
    parser.add_argument("--peer", action="append", choices=PEERS, help="by default fa3")
    options, peers = parser.parse_args(arguments), {}
    for name in options.peer or ["fa3"]:
        prepare, module = PEERS[name]
        try:
            peers[name] = partial(prepare, importlib.import_module(module))
        except ImportError as error:
            parser.error(f"{name} is not installed: {error}")
    return bench.run(options.shapes, options.json, **peers)


if __name__ == "__main__":
    raise SystemExit(main())
