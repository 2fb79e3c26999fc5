"""What travels between the layers: a call's options, its plan, and the facts behind the plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .recipes import Recipe
from .targets import Target

MAX_COUNT = 2**30  # of anything that the kernels count; kMaxCount in csrc/host/launch/scratch.h
MAX_HEAD_DIM, MAX_DECODE_DIM, MAX_SPLITS = 256, 512, 1024
NO_WINDOW = (-1, -1)
SDPA = "sdpa"  # among the names of recipes that a trial has timed

Shape = tuple[int, ...]
Result = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp if it was asked for
Parts = Tensor | Sequence[Tensor]  # partial results to merge; a tensor stacks them


class Options(NamedTuple):
    """What a caller asks for besides tensors, checked. Only the last two are ours to set."""

    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW  # keys before and after the diagonal; -1 is no limit
    scale: float | None = None
    with_lse: bool = False
    precision: str = "auto"
    qk_dtype: str = "int8"
    dropout_p: float = 0.0
    auto_precision: str | None = None  # what "auto" takes, if not SAGEATTN_PRECISION
    auto_sparse: str | None = None  # likewise for SAGEATTN_SPARSE
    is_stand_in: bool = False  # what goes to SDPA then has torch's meaning, and not `sageattn`'s
    lacks_memory: bool = False  # our kernels were tried, and their scratch could not be allocated
    # (batch, heads): that of the scores, if K was stored in 8 bits. The guard then allows less.
    stored_variance: Tensor | None = None

    @property
    def is_banded(self) -> bool:
        return self.is_causal or self.window != NO_WINDOW


def scale_of(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


class Timing(NamedTuple):
    """What a trial found of one recipe, or of SDPA. A call's seconds are a sum of four parts."""

    per_call: float
    per_score: float
    per_query: float
    per_key: float
    masked: float  # times as long for each score, under a bool mask of keys
    biased: float  # and under an additive one
    error: float  # relative L1, on Gaussians


class Hardware(NamedTuple):
    name: str  # such as "sm86", "gfx1100" or "cpu"
    target: Target | None  # None if this build has no kernels for it
    multiprocessors: int = 0
    recipes: tuple[str, ...] = ()  # those of its target, or those that the CPU's reference runs
    timings: dict[str, Timing] | None = None  # at the call's head dim, if the call wants a trial


class SparseCall(NamedTuple):
    """What planning needs of the arguments that only `sparse_sageattn` has."""

    has_block_mask: bool = False
    is_default_rule: bool = False
    regroup: bool | None = None  # None: where that is possible and the call is long


class Problem(NamedTuple):
    """What planning needs of the tensors. The shapes are 4-D and HND."""

    dtype: torch.dtype
    q: Shape
    k: Shape
    v_dim: int
    mask_dtype: torch.dtype | None = None
    has_mask_rows: bool = False  # the mask can differ between queries
    needs_gradients: bool = False
    sequences: int | None = None  # of a packed batch
    must_quantize: bool = False  # whether or not that pays
    may_be_sparse: bool = False  # SAGEATTN_SPARSE applies: it is one call on 4-D tensors
    sparse_call: SparseCall | None = None
    torch_fuses: bool = True  # torch would pick a fused kernel for these tensors
    mask_planes: int = 1  # the samples and heads that have a mask of their own


class KeySplit(NamedTuple):
    """A call's last work items, each of which has its keys cut into parts."""

    items: int
    parts: int


@dataclass(frozen=True)
class Plan:
    """The arithmetic of a call, the code that runs it, and why."""

    recipe: Recipe
    backend: str  # a target's name, "reference" or "sdpa"
    reason: str = ""
    is_sparse: bool = False  # it computes only some blocks
    regroups: bool = False  # it first puts similar tokens in the same block
    topk: float | None = None  # if SAGEATTN_SPARSE made it sparse, and names one
    has_few_keys: bool = False  # it takes Hopper's kernel for those
    key_split: KeySplit | None = None
    round_heads: int | None = None  # the KV heads that it takes at a time, to need less scratch

    @property
    def precision(self) -> str:
        return self.recipe.precision

    @property
    def qk_dtype(self) -> str | None:
        """None where nothing is quantized."""
        return self.recipe.qk_dtype

    @property
    def is_native(self) -> bool:
        return self.backend not in ("sdpa", "reference")

    def __str__(self) -> str:
        with_fp8 = " with fp8 QK" if self.qk_dtype == "fp8" else ""
        kernel = ", in its kernel for few keys" if self.has_few_keys else ""
        return f"{self.precision}{with_fp8} on {self.backend}{kernel}: {self.reason}"


class Cache(NamedTuple):
    k: Tensor  # (pages, keys, heads, head_dim)
    v: Tensor
    lengths: Tensor  # int32 (batch,)
    table: Tensor | None  # int32 (batch, columns). Without one, sample i has page i.

    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def up_to(self, keys: int) -> "Cache":
        """The same, with little capacity beyond so many keys."""
        if self.table is None:
            return self._replace(k=self.k[:, :keys], v=self.v[:, :keys])
        return self._replace(table=self.table[:, : -(-keys // max(1, self.k.shape[1]))])
