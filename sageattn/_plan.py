"""Which path a call takes: pure functions of its request, its tensors' shapes and its device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ._architectures import Architecture
from ._cost import Workload, is_long
from ._options import MAX_COUNT, NO_WINDOW, Request
from ._shapes import Shape

MAX_HEAD_DIM = 256


class Hardware(NamedTuple):
    name: str  # such as "sm86", "gfx1100" or "cpu"
    architecture: Architecture | None  # None if this build has no kernels for it
    multiprocessors: int


class Problem(NamedTuple):
    """What planning needs of the tensors. The shapes are 4-D and HND."""

    dtype: torch.dtype
    q: Shape
    k: Shape
    v_dim: int
    mask_dtype: torch.dtype | None = None
    needs_gradients: bool = False
    sequences: int | None = None  # of a packed batch
    must_quantize: bool = False  # whether or not that pays
    has_block_mask: bool = False
    has_mask_rows: bool = False  # its mask can differ between queries
    torch_fuses: bool = True  # torch would pick a fused kernel for these tensors


@dataclass(frozen=True)
class Plan:
    """The arithmetic of a call, the code that runs it, and why."""

    precision: str
    backend: str
    reason: str
    qk_dtype: str | None = None  # None where nothing is quantized

    def __str__(self) -> str:
        with_fp8 = " with fp8 QK" if self.qk_dtype == "fp8" else ""
        return f"{self.precision}{with_fp8} on {self.backend}: {self.reason}"


class _Obstacle(NamedTuple):
    need: str
    got: object

    def __str__(self) -> str:
        return f"quantizing needs {self.need}, got {self.got}"


def choose(request: Request, hardware: Hardware, problem: Problem) -> Plan:
    precision, qk_dtype, architecture = request.precision, request.qk_dtype, hardware.architecture
    if qk_dtype == "fp8" and architecture and not architecture.has_fp8:
        raise NotImplementedError(
            f"qk_dtype='fp8' needs a GPU with fp8 instructions, and {hardware.name} has none; "
            "qk_dtype='int8' runs on it"
        )
    obstacle = _obstacle(request, problem)
    if precision == "exact":
        target = architecture.target if architecture and not obstacle else None
        return _unquantized(target, request, problem, "precision='exact' was asked for")
    if not obstacle and hardware.name == "cpu" and precision != "auto":
        return Plan(precision, "reference", "CPU tensors run the recipe in plain PyTorch", qk_dtype)
    if obstacle or architecture is None:
        reason = str(obstacle or f"this build has no kernels for {hardware.name}")
        if precision == "auto":
            return Plan("exact", "sdpa", reason)
        raise NotImplementedError(
            f"precision={precision!r} cannot serve this call: {reason}; "
            "precision='auto' and precision='exact' can"
        )

    target = architecture.target
    if precision != "auto":
        return Plan(precision, target, f"precision={precision!r} was asked for", qk_dtype)
    if request.auto_precision == "exact":
        return _unquantized(target, request, problem, "'auto' is set to 'exact'")
    named = _named_recipe(request)
    recipe = named or architecture.cheapest
    if problem.must_quantize:
        return Plan(recipe, target, "quantizing lets the inputs be freed", qk_dtype)
    if _pays(request, hardware, problem):
        reason = architecture.why_it_pays if architecture.pays else f"'auto' is set to {recipe!r}"
        return Plan(recipe, target, reason, qk_dtype)
    if architecture.pays is None and not named:
        reason = f"our kernels are not known to beat SDPA on {hardware.name}"
    elif _pays(request, hardware, problem._replace(mask_dtype=None)):
        reason = "quantizing would not pay under this mask"
    else:
        reason = "the sequences are too short for quantizing to pay"
    return _unquantized(target, request, problem, reason)


def notice(request: Request, hardware: Hardware, problem: Problem) -> str | None:
    """What a GPU's user should hear once: why "auto" misses a gain that it would have had."""
    if request.precision != "auto" or request.auto_precision == "exact":
        return None
    if hardware.architecture is None:
        return (
            f"sageattn has no kernels for {hardware.name} in this build, and uses torch's SDPA; "
            "a release wheel has them for NVIDIA sm80 and later, and for AMD RDNA3 and RDNA4"
        )
    obstacle = _obstacle(request, problem)
    if obstacle and _pays(request, hardware, problem):
        return f"sageattn leaves some calls to torch's SDPA: quantizing needs {obstacle.need}"
    return None


def after_fault(request: Request, failed: Plan, fault: str) -> Plan:
    """What takes the place of a plan whose kernels failed their self-check."""
    reason = report_of(f"{failed.precision} kernels for {failed.backend}", fault)
    if request.precision != "auto":
        raise RuntimeError(f"{reason}. Meanwhile precision='auto' uses SDPA in their place")
    return Plan("exact", "sdpa", reason)


def report_of(kernels: str, fault: str) -> str:
    return (
        f"the {kernels} failed their self-check ({fault}); "
        "please report the output of `python -m sageattn check`"
    )


def _named_recipe(request: Request) -> str | None:
    """The one that the user has chosen for "auto"."""
    if request.qk_dtype == "fp8":
        return "accurate"
    return request.auto_precision if request.auto_precision in ("fast", "accurate") else None


def _unquantized(target: str | None, request: Request, problem: Problem, reason: str) -> Plan:
    """SDPA where it has a fused kernel for the request, or we have none."""
    if target is None or 0 in problem.q or 0 in problem.k or _is_fused(request, problem):
        return Plan("exact", "sdpa", reason)
    return Plan("exact", target, f"{reason}, and torch has no fused kernel for this call")


def _is_fused(request: Request, problem: Problem) -> bool:
    return (
        problem.torch_fuses
        and problem.sequences is None
        and not problem.has_block_mask
        and request.window == NO_WINDOW
        and (
            problem.mask_dtype is None
            or (problem.mask_dtype in (torch.bool, problem.dtype) and not request.is_causal)
        )
    )


def _pays(request: Request, hardware: Hardware, problem: Problem) -> bool:
    if hardware.architecture is None:
        return False
    pays = hardware.architecture.pays or (is_long if _named_recipe(request) else None)
    parts = problem.sequences or 1
    q, k = (
        (batch * parts, heads, length // parts, min(head_dim, MAX_HEAD_DIM))
        for batch, heads, length, head_dim in (problem.q, problem.k)
    )
    work = Workload(q, k, request.is_causal, request.window, problem.mask_dtype is not None)
    if problem.mask_dtype == problem.dtype and _is_fused(request, problem):
        work = work._replace(bias="of scores" if problem.has_mask_rows else "of keys")
    return pays is not None and pays(work, hardware.multiprocessors)


def _obstacle(request: Request, problem: Problem) -> _Obstacle | None:
    """What keeps our kernels from a call, if anything."""
    head_dim = problem.q[3]
    if problem.needs_gradients:
        return _Obstacle("inputs without gradients", "one that requires them")
    if request.lacks_memory:
        return _Obstacle("more free memory than SDPA", "too little")
    if request.dropout_p:
        return _Obstacle("dropout_p=0", request.dropout_p)
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return _Obstacle("q, k and v in float16 or bfloat16", problem.dtype)
    if head_dim > MAX_HEAD_DIM:
        return _Obstacle(f"a head dim of at most {MAX_HEAD_DIM}", head_dim)
    if problem.v_dim != head_dim:
        return _Obstacle("v to have q's head dim", f"{problem.v_dim} beside {head_dim}")
    for name, (batch, heads, length, _) in (("q", problem.q), ("k", problem.k)):
        if length > MAX_COUNT or batch * heads * (length // 64 + 2) > MAX_COUNT:
            return _Obstacle(
                "at most 2^30 tokens a head and 2^30 blocks of 64 tokens in all",
                f"{batch * heads} heads of {length} tokens in {name}",
            )
    return None
