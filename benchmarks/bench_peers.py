"""`python -m sageattn bench`, with FlashAttention-3 in the same rounds.

It needs a Hopper GPU and `pip install --no-deps fa3-fwd`.
"""

import argparse
import importlib
from collections.abc import Callable
from functools import partial

from torch import Tensor

from sageattn._cli import bench, measure


def from_nhd(
    function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, is_causal: bool
) -> tuple[str, measure.Call]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return "FlashAttention-3", lambda: function(q, k, v, causal=is_causal).transpose(1, 2)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    bench.add_arguments(parser)
    options = parser.parse_args(arguments)
    if any(shape.is_causal and shape.queries != shape.keys for shape in options.shapes):
        parser.error("FlashAttention's causal mask is SDPA's only for as many queries as keys")
    try:
        flash = importlib.import_module("fa3_fwd_interface")
    except ImportError as error:
        parser.error(f"this needs the fa3-fwd package: {error}")
    return bench.run(options.shapes, options.json, fa3=partial(from_nhd, flash.flash_attn_func))


if __name__ == "__main__":
    raise SystemExit(main())
