"""ComfyUI's attention layers, with and without KJNodes' three memory-efficient nodes.

    python benchmarks/bench_kjnodes.py ComfyUI ComfyUI-KJNodes

Each layer has seeded weights and its model's real width. Times and peaks are of the whole layer.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from host_modes import load, load_kjnodes
from sageattn._cli import measure

_HEAD_DIM = 128
_WEIGHTS: dict[str, Any] = {"dtype": torch.bfloat16, "device": "cuda"}

Run = Callable[[], Tensor]


def gaussian(*shape: int) -> Tensor:
    return torch.randn(shape, **_WEIGHTS)


def rotations(tokens: int, pairs: int) -> Tensor:
    angles = torch.randn(1, tokens, 1, pairs, device=_WEIGHTS["device"])
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], -1).view(1, tokens, 1, pairs, 2, 2)


def layers(comfyui: Path, nodes: Any, tokens: int) -> Iterator[tuple[str, Run, Any]]:
    """Each layer's name, a call of it, and the node's patcher for a model that holds only it."""
    patcher = load(comfyui, "comfy.model_patcher").ModelPatcher

    def patched(node: Any, model: nn.Module, blocks: str, *inputs: bool, **layer: nn.Module) -> Any:
        setattr(model, blocks, nn.ModuleList([nn.ModuleDict(layer)]).requires_grad_(False))
        whole, device = nn.ModuleDict({"diffusion_model": model}), torch.device(_WEIGHTS["device"])
        return node.execute(patcher(whole, device, device), *inputs).args[0]

    wan = load(comfyui, "comfy.ldm.wan.model")
    layer = wan.WanSelfAttention(1536, 12, operation_settings={"operations": nn, **_WEIGHTS})
    run = partial(layer, gaussian(1, tokens, 1536), rotations(tokens, _HEAD_DIM // 2))
    node = nodes.WanVideoMemoryEfficientSageAttentionPatch
    yield "Wan 1.3B", run, patched(node, nn.Module(), "blocks", self_attn=layer)

    ltx = load(comfyui, "comfy.ldm.lightricks.model")
    layer = ltx.CrossAttention(4096, heads=32, dim_head=_HEAD_DIM, operations=nn, **_WEIGHTS)
    angles = gaussian(1, 32, tokens, _HEAD_DIM // 2)
    run = partial(layer, gaussian(1, tokens, 4096), pe=(angles.cos(), angles.sin(), True))
    node = nodes.LTX2MemoryEfficientSageAttentionPatch
    yield "LTX-2", run, patched(node, nn.Module(), "transformer_blocks", True, attn1=layer)

    minimax = load(comfyui, "comfy.ldm.minimax.model")
    layer = minimax.Attention(5376, 56, _HEAD_DIM, 1e-6, operations=nn, **_WEIGHTS)
    run = partial(layer, gaussian(tokens, 5376), rotations(tokens, 48).bfloat16())
    model = minimax.MiniMaxH3Model.__new__(minimax.MiniMaxH3Model)  # the node checks its class
    nn.Module.__init__(model)
    node = nodes.MiniMaxH3MemoryEfficientSageAttentionPatch
    yield "MiniMax H3", run, patched(node, model, "blocks", attn=layer)


def describe(run: Run, patcher: Any, round_seconds: float) -> str:
    def through_the_node() -> Tensor:
        patcher.patch_model(load_weights=False)
        out = run()
        patcher.unpatch_model(unpatch_weights=False)
        return out

    error, size = measure.error(through_the_node(), run()), run().nbytes
    calls: dict[str, measure.Call] = {"node": through_the_node, "SDPA": run}
    seconds = measure.seconds(calls, _WEIGHTS["device"], round_seconds)
    figures = (
        f"{name} {1e3 * seconds[name]:.2f} ms, {(measure.extra_bytes(call) + size) / 2**20:.1f} MiB"
        for name, call in calls.items()
    )
    return f"{'; '.join(figures)}; L1 between them {error.relative_l1:.2%}"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("kjnodes", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32760, 32768])
    parser.add_argument("--round-seconds", type=float, default=0.2)
    options = parser.parse_args()
    sys.path.insert(0, str(options.comfyui))
    nodes = load_kjnodes(options.kjnodes, "server latent_preview comfy_extras.nodes_lt")
    if imitated := os.environ.get("SAGEATTN_ARCH"):
        nodes._cuda_archs = [imitated]
    torch.manual_seed(0)
    for tokens in options.tokens:
        for name, run, patcher in layers(options.comfyui, nodes, tokens):
            figures = describe(run, patcher, options.round_seconds)
            print(f"{name}, {tokens} tokens, {nodes._cuda_archs[0]}: {figures}", flush=True)


if __name__ == "__main__":
    main()
