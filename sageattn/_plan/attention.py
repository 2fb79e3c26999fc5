"""The planner of attention: its recipe, its backend, its sparsity and its kernel."""

from dataclasses import replace
from typing import NamedTuple

import torch

from .._core import settings, sparsity
from .._core.recipes import EXACT, RECIPES, TILE, Recipe, padded_dim
from .._core.types import MAX_COUNT, MAX_HEAD_DIM, NO_WINDOW, SDPA, Hardware, Options, Plan, Problem
from . import cost, schedule

# With fewer, regrouping takes longer than the blocks that it saves.
_REGROUPING_QUERIES, _REGROUPING_KEYS = 4096, 8192
_SELECTION_KEYS = 4096  # with fewer, choosing blocks takes about as long as it can save
_MASK_IS_SLOW = "quantizing would not pay under this mask"
_SPARSE_SHARE = 0.5  # of its dense time, that a sparse call is expected to take


class _Obstacle(NamedTuple):
    need: str
    got: object

    def __str__(self) -> str:
        return f"quantizing needs {self.need}, got {self.got}"


def choose(options: Options, hardware: Hardware, problem: Problem) -> Plan:
    """Under "auto", `options` holds the values of the SAGEATTN_* variables."""
    plan = _dense(options, hardware, problem)
    if problem.sparse_call is None:
        plan = _as_the_variable_asks(plan, options, hardware, problem)
    elif problem.sparse_call.has_block_mask:
        plan = _under_a_block_mask(plan, options, hardware, problem)
    else:
        plan = _with_selection(plan, options, hardware, problem)
    return with_kernel(plan, options, hardware, problem)


def wants_trial(options: Options, hardware: Hardware, problem: Problem) -> bool:
    """Whether the plan depends on `hardware.timings`. Other calls never see them, so their results
    do not depend on whether a trial has run."""
    if not hardware.target or hardware.target.cost_model or _obstacle(options, problem):
        return False
    named = options.auto_precision if options.precision == "auto" else options.precision
    has_choice = named != "exact" and (
        _named_precision(options) is None or len(_candidates(options, hardware)) > 1
    )
    return has_choice and cost.is_worth_a_trial(
        _workload(options, problem), hardware.multiprocessors
    )


def with_kernel(plan: Plan, options: Options, hardware: Hardware, problem: Problem) -> Plan:
    """`attend` asks again, because the kernel depends on queries that `quantize` may not have."""
    plan = replace(plan, has_few_keys=False, key_split=None, round_heads=None)
    # A bias under a band counts as having rows.
    is_additive = problem.mask_dtype not in (None, torch.bool)
    has_rows = problem.has_mask_rows or (options.is_banded and is_additive)
    # Larger blocks would skip fewer of such a call's tiles, and each round would scan its mask.
    if not plan.is_native or plan.is_sparse or has_rows:
        return plan
    if 0 in problem.q or 0 in problem.k:
        return plan

    is_hopper, dim = plan.backend == "sm90", padded_dim(problem.q[3])
    has_few_keys = (
        (is_hopper, plan.recipe.name, dim) == (True, "fast", 128)
        and not is_additive
        and cost.suits_few_keys(problem.q, problem.k, problem.sequences, hardware.multiprocessors)
    )
    work, block = _workload(options, problem), block_queries(plan, dim, has_few_keys)
    grid, heads = work.grid(block, hardware.multiprocessors), None
    if plan.qk_dtype:
        grid = grid._replace(items=grid.items * (problem.sequences or 1))
        head_bytes = 2 * dim * max(problem.k[2], TILE)
        heads = schedule.round_heads(grid, problem.k[0], problem.k[1], head_bytes)
    can_split = is_hopper and (plan.qk_dtype or dim <= 128) and problem.sequences is None
    split = None
    if can_split and not (has_few_keys or heads):
        split = work.key_split(block, hardware.multiprocessors)
    return replace(plan, has_few_keys=has_few_keys, key_split=split, round_heads=heads)


def block_queries(plan: Plan, dim: int, has_few_keys: bool = False) -> int:
    """Of a work item, as HopperTiling has it. Nearly all other kernels' blocks are 128."""
    widest = 128 if plan.precision == "accurate" else 64
    return 192 if plan.backend == "sm90" and (dim <= widest or has_few_keys) else 128


def notice(options: Options, hardware: Hardware, problem: Problem) -> str | None:
    """What a GPU's user should hear once: why "auto" misses a gain that it would have had."""
    if options.precision != "auto" or options.auto_precision == "exact":
        return None
    if hardware.target is None:
        return (
            f"sageattn has no kernels for {hardware.name} in this build, and uses torch's SDPA; "
            "a release wheel has them for NVIDIA sm80 and later, and for AMD RDNA3 and RDNA4"
        )
    obstacle = _obstacle(options, problem)
    if obstacle and _pays(options, hardware, problem):
        return f"sageattn leaves some calls to torch's SDPA: quantizing needs {obstacle.need}"
    return None


def _dense(options: Options, hardware: Hardware, problem: Problem) -> Plan:
    precision, target = options.precision, hardware.target
    if options.qk_dtype == "fp8" and target and "fp8" not in hardware.recipes:
        raise NotImplementedError(
            f"qk_dtype='fp8' needs a GPU with fp8 instructions, and {hardware.name} has none; "
            "qk_dtype='int8' runs on it"
        )
    obstacle, asked = _obstacle(options, problem), f"precision={precision!r} was asked for"
    if precision == "exact":
        return Plan(EXACT, "sdpa", asked) if obstacle else _exact(options, hardware, problem, asked)
    if not obstacle and hardware.name == "cpu" and precision != "auto":
        reason = "CPU tensors run the recipe in plain PyTorch"
        return Plan(_recipe(options, hardware, problem), "reference", reason)
    if obstacle or target is None:
        reason = str(obstacle or f"this build has no kernels for {hardware.name}")
        if precision == "auto":
            return Plan(EXACT, "sdpa", reason)
        raise NotImplementedError(
            f"precision={precision!r} cannot serve this call: {reason}; "
            "precision='auto' and precision='exact' can"
        )

    if precision != "auto":
        return Plan(_recipe(options, hardware, problem), target.name, asked)
    if options.auto_precision == "exact":
        return _exact(options, hardware, problem, "'auto' is set to 'exact'")
    if problem.must_quantize:
        return Plan(
            _recipe(options, hardware, problem), target.name, "quantizing lets the inputs be freed"
        )
    if not _named_precision(options) and wants_trial(options, hardware, problem):
        return _by_trial(options, hardware, problem)
    if (target.cost_model or _named_precision(options)) and _pays(options, hardware, problem):
        return Plan(
            _recipe(options, hardware, problem), target.name, cost.MODELS[target.cost_model].reason
        )
    if target.cost_model and _splitting_pays(options, hardware, problem):
        return Plan(EXACT, target.name, "so few queries need their keys split to fill the GPU")
    if target.cost_model and _pays(options, hardware, problem._replace(mask_dtype=None)):
        reason = _MASK_IS_SLOW
    else:
        reason = "the sequences are too short for quantizing to pay"
    return _exact(options, hardware, problem, reason)


def _by_trial(options: Options, hardware: Hardware, problem: Problem, share: float = 1) -> Plan:
    timings, work = dict(hardware.timings or {}), _workload(options, problem)
    if not _is_fused(options, problem):
        timings.pop(SDPA, None)
    if not (timings and hardware.target):
        reason = cost.NOT_TIMED if hardware.timings is None else cost.verdict(work, timings)
        return _exact(options, hardware, problem, reason)
    name, reason = cost.fastest(work, timings, share), cost.verdict(work, timings)
    if name == SDPA:
        is_slow = work.is_biased and work.has_mask_rows
        return Plan(EXACT, "sdpa", _MASK_IS_SLOW if is_slow else reason)
    return Plan(RECIPES[name], hardware.target.name, reason)


def _named_precision(options: Options) -> str | None:
    """The quantized one that the user has chosen, by argument or for "auto"."""
    if options.qk_dtype == "fp8":
        return "accurate"
    named = options.auto_precision if options.precision == "auto" else options.precision
    return None if named in ("auto", "exact") else named


def _candidates(options: Options, hardware: Hardware) -> list[Recipe]:
    named, recipes = _named_precision(options), (RECIPES[name] for name in hardware.recipes)
    return [x for x in recipes if named in (None, x.precision) and x.qk_dtype == options.qk_dtype]


def _recipe(options: Options, hardware: Hardware, problem: Problem) -> Recipe:
    candidates, timings = _candidates(options, hardware), hardware.timings or {}
    timed = {x.name: timings[x.name] for x in candidates if x.name in timings}
    return RECIPES[cost.fastest(_workload(options, problem), timed)] if timed else candidates[0]


def _exact(options: Options, hardware: Hardware, problem: Problem, reason: str) -> Plan:
    """SDPA where it has a fused kernel for the call, or we have none."""
    if hardware.target is None or 0 in problem.q or 0 in problem.k or _is_fused(options, problem):
        return Plan(EXACT, "sdpa", reason)
    return Plan(
        EXACT, hardware.target.name, f"{reason}, and torch has no fused kernel for the call"
    )


def _is_fused(options: Options, problem: Problem) -> bool:
    return (
        problem.torch_fuses
        and problem.sequences is None
        and options.window == NO_WINDOW
        and (
            problem.mask_dtype is None
            or (problem.mask_dtype in (torch.bool, problem.dtype) and not options.is_causal)
        )
    )


def _pays(options: Options, hardware: Hardware, problem: Problem) -> bool:
    if hardware.target is None:
        return False
    model = cost.MODELS[hardware.target.cost_model]
    return model.pays(_workload(options, problem), hardware.multiprocessors)


def _splitting_pays(options: Options, hardware: Hardware, problem: Problem) -> bool:
    work = _workload(options, problem)
    return problem.sequences is None and cost.splitting_pays(work, hardware.multiprocessors)


def _workload(options: Options, problem: Problem) -> cost.Workload:
    parts = problem.sequences or 1
    q, k = (
        (batch * parts, heads, length // parts, min(head_dim, MAX_HEAD_DIM))
        for batch, heads, length, head_dim in (problem.q, problem.k)
    )
    is_masked = problem.mask_dtype is not None
    has_sdpa = _is_fused(options, problem)
    is_biased = problem.mask_dtype == problem.dtype and has_sdpa
    mask = is_masked, is_masked and problem.has_mask_rows, is_biased, problem.mask_planes
    return cost.Workload(q, k, options.is_causal, options.window, *mask, has_sdpa)


def _obstacle(options: Options, problem: Problem) -> _Obstacle | None:
    """What keeps our kernels from a call, if anything."""
    head_dim = problem.q[3]
    if problem.needs_gradients:
        return _Obstacle("inputs without gradients", "one that requires them")
    if options.lacks_memory:
        return _Obstacle("more free memory than SDPA", "too little")
    if options.dropout_p:
        return _Obstacle("dropout_p=0", options.dropout_p)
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


def _as_the_variable_asks(
    plan: Plan, options: Options, hardware: Hardware, problem: Problem
) -> Plan:
    """SAGEATTN_SPARSE makes long self-attention sparse, where "auto" quantizes it.

    A stream's keys include its past, so they may outnumber its queries.
    """
    is_long = problem.may_be_sparse and problem.q[2] <= problem.k[2] and _is_long(problem)
    if not (is_long and options.precision == "auto" and options.auto_sparse):
        return plan
    quantized = _for_skipping(plan, options, hardware, problem)
    if not quantized:
        return plan
    level, regroups = settings.sparse_level(options.auto_sparse), _regroups(options, problem, None)
    if level == 0 or (level == 1 and not regroups):
        return plan
    topk, rule = (level, f"topk={level}") if level < 1 else (None, "the default budget")
    reason = f"sparse with {rule}, as {settings.SPARSE} asks"
    return replace(quantized, reason=reason, is_sparse=True, regroups=regroups, topk=topk)


def _with_selection(plan: Plan, options: Options, hardware: Hardware, problem: Problem) -> Plan:
    assert problem.sparse_call is not None
    regroups = _regroups(options, problem, problem.sparse_call.regroup)
    is_short = options.precision == "auto" and problem.k[2] < _SELECTION_KEYS
    # Without regrouping, a budget seldom leaves out enough blocks to pay for measuring it.
    if is_short or (problem.sparse_call.is_default_rule and not regroups):
        return plan
    quantized = _for_skipping(plan, options, hardware, problem)
    return replace(quantized, is_sparse=True, regroups=regroups) if quantized else plan


def _for_skipping(
    plan: Plan, options: Options, hardware: Hardware, problem: Problem
) -> Plan | None:
    """A sparse call's tail is made of packed tiles, which only the quantized recipes have. One that
    loses to SDPA when dense may still win with the blocks that it leaves out."""
    if not plan.qk_dtype and hardware.timings and not _named_precision(options):
        plan = _by_trial(options, hardware, problem, _SPARSE_SHARE)
    return plan if plan.qk_dtype else None


def _under_a_block_mask(plan: Plan, options: Options, hardware: Hardware, problem: Problem) -> Plan:
    """The kernels can join the blocks only to a bool mask of keys."""
    if problem.has_mask_rows or problem.mask_dtype not in (None, torch.bool):
        return plan
    if plan.backend == "sdpa" and hardware.target and not _obstacle(options, problem):
        plan = Plan(EXACT, hardware.target.name, "SDPA cannot skip blocks")
    return replace(plan, is_sparse=plan.is_native)


def _regroups(options: Options, problem: Problem, asked: bool | None) -> bool:
    if asked is not None:
        return asked
    lengths = problem.q[2], problem.k[2]
    obstacle = sparsity.regrouping_obstacle(lengths, problem.has_mask_rows, options)
    return _is_long(problem) and obstacle is None


def _is_long(problem: Problem) -> bool:
    return problem.q[2] >= _REGROUPING_QUERIES and problem.k[2] >= _REGROUPING_KEYS
