"""The modes of other programs that use private kernels, run from checkouts of those programs.

Only a program's attention code is imported. The rest of it is replaced by mocks.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from torch import Tensor

import sageattn
from sageattn import reference

_SAMPLED_QUERIES = 1024
_SLA_TOPK, _FLASHVSR_DENSITY, _RADIAL_FRAME = 0.1, 0.25, 2048
_COMFYUI = (
    "comfy comfy.model_management comfy.ldm comfy.ldm.modules comfy.ldm.modules.attention "
    "comfy.ldm.lightricks.model comfy_api.latest comfy_extras.nodes_lt folder_paths "
    "latent_preview server"
)


class Call(NamedTuple):
    """`run` takes a list of NHD q, k and v, which it may empty and overwrite. It returns NHD."""

    run: Callable[[list[Tensor]], Tensor]
    blocks: Tensor | None = None
    block_size: tuple[int, int] | None = None


class Mode(NamedTuple):
    """`prepare` takes a checkout, the architecture to tell the program of, and q and k."""

    host: str
    prepare: Callable[[Path, str, Tensor, Tensor], Call]
    multiple: int = 1  # of its lengths


def load(root: Path, name: str, mocked: str = "") -> Any:
    """Imports a module without running the `__init__.py` of its packages."""
    for each in mocked.split():
        sys.modules.setdefault(each, MagicMock())
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def load_kjnodes(root: Path, mocked: str) -> Any:
    """Under its folder's name, since ComfyUI has a module called `nodes` too."""
    root = root.resolve()
    return load(root.parent, f"{root.name}.nodes.ltxv_nodes", mocked)


def public_call(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Any:
    if call.blocks is None:
        return sageattn.sageattn(q, k, v, "NHD")
    pattern: dict[str, Any] = {"block_mask": call.blocks, "block_size": call.block_size}
    return sageattn.sparse_sageattn(q, k, v, tensor_layout="NHD", **pattern)


def errors(call: Call, q: Tensor, k: Tensor, v: Tensor) -> list[float]:
    """The relative L1 of the mode and of the public call, on queries from all over the sequence."""
    rows = torch.linspace(0, q.shape[1] - 1, _SAMPLED_QUERIES, device=q.device).long()
    mask = None
    if call.blocks is not None and call.block_size is not None:
        mask = call.blocks[:, :, rows // call.block_size[0]].bool()
        mask = mask.repeat_interleave(call.block_size[1], 3)[..., : k.shape[1]]
    wide_q, wide_k, wide_v = (x.transpose(1, 2).float() for x in (q[:, rows], k, v))
    exact = reference.exact(wide_q, wide_k, wide_v, attn_mask=mask)[0].transpose(1, 2)
    outs = call.run([q.clone(), k.clone(), v.clone()]), public_call(call, q, k, v)
    return [float((out[:, rows] - exact).abs().sum() / exact.abs().sum()) for out in outs]


def _kjnodes(root: Path, architecture: str, q: Tensor, k: Tensor) -> Call:
    """The function that all three memory-efficient nodes call."""
    nodes = load_kjnodes(root, _COMFYUI)
    nodes._cuda_archs = [architecture]
    return Call(lambda qkv: nodes._sageattn_int8_fp8_nhd(qkv, q.dtype))


def _sage2(root: Path, architecture: str, q: Tensor, k: Tensor) -> Call:
    attention = load(root, "shared.attention", "mmgp")
    assert attention.get_default_attention_mode() == "sage2"
    load(root, "shared.sage2_core")._CUDA_ARCHS = (architecture,)
    return Call(lambda qkv: attention.pay_attention(qkv, force_attention="sage2", recycle_q=True))


def _radial(root: Path, architecture: str, q: Tensor, k: Tensor) -> Call:
    assert "radial" in load(root, "shared.attention", "mmgp").get_supported_attention_modes()
    masks = load(root, "shared.radial_attention.attn_mask")
    masks.get_cuda_arch_versions = lambda: [architecture]
    layers: dict[int, Any] = {}
    latent = q.shape[1] // _RADIAL_FRAME, _RADIAL_FRAME, 4  # a token is 4 latent pixels
    load(root, "shared.radial_attention.attention").fill_radial_cache(layers, 1, *latent)
    layers[0]([q, k, k])  # the first call makes the mask
    return Call(layers[0], masks.MaskMap._log_mask[None, None], (128, 128))


def _flashvsr(root: Path, architecture: str, q: Tensor, k: Tensor) -> Call:
    load(root, "shared.spas_sage_attn_core")._cuda_archs = [architecture]
    backend = load(root, "postprocessing.flashvsr.attention_backend")
    assert "SpargeAttn" in backend.get_sparse_backend_name()  # and not its own Triton kernel
    blocks = _random_blocks(q, k, (128, 64), _FLASHVSR_DENSITY)

    def run(qkv: list[Tensor]) -> Any:
        qkv[:] = [x.transpose(1, 2) for x in qkv]
        return backend.sparse_attention(qkv, [blocks], recycle_q=True).transpose(1, 2)

    return Call(run, blocks, (128, 64))


def _sla(root: Path, architecture: str, q: Tensor, k: Tensor) -> Call:
    """The whole layer. Its linear attention runs too, and adds 0 until it is trained."""
    sla = load(root / "turbodiffusion", "SLA.core")
    sla.get_cuda_arch = lambda _: architecture
    layer = sla.SageSparseLinearAttention(q.shape[3], _SLA_TOPK).to(q.device)
    size = (64, 128) if architecture == "sm90" else (128, 64)
    q, k = (x.transpose(1, 2).contiguous() for x in (q, k))
    return Call(lambda qkv: layer(*qkv), sla.get_block_map(q, k, _SLA_TOPK, *size)[0], size)


def _subblock(root: Path, architecture: str, q: Tensor, k: Tensor) -> Call:
    """SGLang's sparse attention for Hopper."""
    name = "sglang.kernels.ops.attention.subblock_sage_fp8_sm90"
    attend = load(root, name, "sglang.kernels.arch").subblock_sage_fp8_sm90_attention
    blocks = _random_blocks(q, k, (64, 128), _SLA_TOPK)
    count = int(blocks[0, 0, 0].sum())
    lists = blocks.nonzero()[:, 3].view(*blocks.shape[:3], count).int()
    return Call(lambda qkv: attend(*qkv, lists, count, q.shape[3] ** -0.5), blocks, (64, 128))


def _random_blocks(q: Tensor, k: Tensor, size: tuple[int, int], density: float) -> Tensor:
    """Every row keeps as many."""
    shape = q.shape[0], q.shape[2], -(-q.shape[1] // size[0]), -(-k.shape[1] // size[1])
    ranks = torch.rand(shape, generator=torch.Generator().manual_seed(0)).argsort(3)
    return (ranks < density * shape[3]).to(q.device)


MODES = {
    "memory-efficient": Mode("kjnodes", _kjnodes),
    "sage2": Mode("wan2gp", _sage2),
    "radial": Mode("wan2gp", _radial, _RADIAL_FRAME),
    "flashvsr": Mode("wan2gp", _flashvsr, 128),
    "sla": Mode("turbodiffusion", _sla),
    "subblock": Mode("sglang", _subblock),
}
