"""The ops that read a cache, and the one that merges, check whatever memory safety depends on."""

import pytest
import torch

from rdna import torch_bridge
from sageattn import reference
from sageattn._backends.native import attention as native
from sageattn._core import memory_order
from support import cases
from support.cache_cases import assert_close, expected, filled
from support.cases import assert_same_bits, merge_parts
from support.witness import kernels_run

pytestmark = pytest.mark.emulated(count=None, on=["gfx1201"], kernel=None)

ops = torch.ops.sageattn

NO_WINDOW = {"left": 2**30, "right": 2**30}
LENGTHS, QUERIES, HEADS, DIM = [40, 7], 3, 4, 64


@pytest.fixture
def case(gpu):
    return filled(gpu, LENGTHS, QUERIES, HEADS, dim=DIM, page=16)


def variant_of(case):
    return native.variant_of(cases.plan_of(case.q, "exact"), case.q.dtype)


def results_for(q):
    return {"out": q.new_full(q.shape, torch.nan), "lse": memory_order.empty_lse(q)}


def decode_call(case):
    q, k, v = (x.transpose(1, 2) for x in case[:3])
    scratch = q.new_empty(2 * q.shape[:3].numel() * (DIM + 1), dtype=torch.float32)
    tensors = {"q": q, "k": k, "v": v, "table": case.table, "lengths": case.lengths}
    numbers = {"target": variant_of(case).target, "splits": 2, "scale": DIM**-0.5}
    return tensors | results_for(q) | {"scratch": scratch} | numbers | NO_WINDOW


def pages_call(case):
    (q, k, v), variant = (x.transpose(1, 2) for x in case[:3]), variant_of(case)
    return {
        **{"q": q, "k": k, "v": v, "table": case.table, "lengths": case.lengths},
        **results_for(q),
        "scratch": native.scratch_for(variant, q, k, None),
        **{"is_causal": False, "scale": DIM**-0.5, **NO_WINDOW, **variant._asdict()},
    }


def merge_call(case):
    outs, lses = merge_parts(case.q.device, 3)
    return {
        **{"first_out": outs[0], "first_lse": lses[0], "outs": outs[1:], "lses": lses[1:]},
        "merged_out": torch.empty_like(outs[0]),
        "merged_lse": torch.empty_like(lses[0]),
        "target": variant_of(case).target,
    }


def changed(name, change, message):
    return pytest.param(name, change, message, id=f"{name}: {message}")


def to(value):
    return lambda _: value


def shifted(x):
    return torch.nn.functional.pad(x, (1, 7))[..., 1:-7]


def spread(x):
    return torch.stack([x, x], -1)[..., 0]


def assert_refused(op, call, name, change, message):
    call[name] = change(call[name])
    like = next(x for x in call.values() if isinstance(x, torch.Tensor))
    with (
        kernels_run(like.device) as names,
        pytest.raises(RuntimeError, match=f"sageattn: .*{message}"),
    ):
        op(**call)
    assert not names


OF_ANY_CACHE = [
    changed("q", lambda x: x[0], "four dimensions"),
    changed("q", lambda x: x[:, :3], "multiple of k's"),
    changed("q", lambda x: x.bfloat16(), "dtype"),
    changed("k", lambda x: x[0], "(four dimensions|misshapen)"),
    changed("k", lambda x: x[:, :0], "multiple of k's"),
    changed("k", lambda x: x[:, :, :0], "or none"),
    changed("k", lambda x: x[:, :, :8], "multiple of 16"),
    changed("k", lambda x: x[:, :, :1].expand(-1, -1, 2**29, -1), "too many pages or keys"),
    changed("k", lambda x: x[..., :32], "shapes"),
    changed("k", lambda x: x.float(), "dtype"),
    changed("v", lambda x: x[1:], "shapes"),
    changed("v", lambda x: x[:, :, 1:], "shapes"),
    changed("v", lambda x: x.bfloat16(), "dtype"),
    changed("table", lambda x: x[0], "misshapen"),
    changed("table", lambda x: x[:1], "each sample"),
    changed("table", lambda x: x.long(), "int32"),
    changed("table", spread, "row of int32"),
    changed("out", lambda x: x[:, :, 1:], "shapes"),
    changed("out", lambda x: x.to(torch.int8), "dtype"),
    changed("scratch", lambda x: x[:-1], "too small"),
    changed("scratch", lambda x: x[:1].expand_as(x), "strided"),
    changed("target", to(-1), "unknown target"),
    changed("left", to(-1), "window"),
    changed("right", to(2**31), "window"),
    changed("scale", to(float("nan")), "finite"),
]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        *OF_ANY_CACHE,
        changed("q", lambda x: x[:, :, :0], "or none"),
        changed("q", lambda x: x[:, :, :1].expand(-1, -1, 2**28, -1), "too many"),
        changed("q", lambda x: x.repeat(1, 1, 1, 9), "head dim"),
        *(changed(name, shifted, "aligned") for name in "qkv"),
        changed("k", spread, "whole"),
        changed("lengths", lambda x: x[:1], "too small"),
        changed("lengths", lambda x: x.long(), "dtype"),
        changed("lengths", spread, "strided"),
        changed("lse", lambda x: x[:1], "shapes"),
        changed("lse", lambda x: x.half(), "float32"),
        changed("scratch", to(None), "bad splits"),
        changed("scratch", lambda x: x.half(), "dtype"),
        *(changed("splits", to(count), "bad splits") for count in (0, 1, 1025)),
        changed("splits", to(3), "too small"),
    ],
)
def test_decode_refuses_a_bad_call_before_launching(case, name, change, message):
    assert_refused(ops._decode, decode_call(case), name, change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        *OF_ANY_CACHE,
        changed("q", lambda x: x.repeat(2, 1, 1, 1), "each sample"),
        changed("q", lambda x: x.repeat(1, 1, 1, 8), "head dim"),
        changed("lengths", lambda x: x.long(), "dtype"),
        changed("lengths", lambda x: x[:1], "too small"),
        changed("lse", lambda x: x[:, :1], "too small"),
        changed("scratch", lambda x: x.repeat(2)[1:], "misaligned"),
        changed("recipe", to(0), "exact recipes"),
        changed("recipe", to(4), "dtype"),
        changed("recipe", to(7), "unknown recipe"),
    ],
)
def test_attend_pages_refuses_a_bad_call_before_launching(case, name, change, message):
    assert_refused(ops._attend_pages, pages_call(case), name, change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        *(
            changed(name, to(None), "needs an output")
            for name in ("first_out", "first_lse", "outs", "merged_out")
        ),
        *(
            changed(name, lambda x: x[..., 1:], "shapes")
            for name in ("first_out", "first_lse", "outs", "lses", "merged_out", "merged_lse")
        ),
        *(changed(x, torch.Tensor.double, "dtype") for x in ("first_out", "outs", "merged_out")),
        *(changed(x, torch.Tensor.half, "float32") for x in ("first_lse", "lses", "merged_lse")),
        changed("outs", lambda x: x[:1], "shapes"),
        changed("lses", lambda x: x[0], "four dimensions"),
        changed("lses", lambda x: x[..., :1].expand(-1, -1, -1, 2**29), "too many"),
        changed("lses", lambda x: x[:1].expand(2**30 + 1, -1, -1, -1), "too many"),
        changed("merged_out", lambda x: x[0], "four dimensions"),
        changed("target", to(10000), "unknown target"),
    ],
)
def test_merge_refuses_a_bad_call_before_launching(case, name, change, message):
    assert_refused(ops._merge, merge_call(case), name, change, message)


@pytest.mark.parametrize(
    ("op", "make"),
    [("_decode", decode_call), ("_attend_pages", pages_call), ("_merge", merge_call)],
)
def test_any_tensor_left_on_the_cpu_is_refused(case, op, make):
    tensors = {name: x for name, x in make(case).items() if isinstance(x, torch.Tensor)}
    moved = {name: torch_bridge.as_gpu_tensor(x, 0) for name, x in tensors.items() if x.is_cpu}
    for name, x in tensors.items():
        with pytest.raises(RuntimeError, match="one GPU"):
            getattr(ops, op)(**make(case) | moved | {name: x.cpu()})


def test_the_unchanged_calls_are_served(case):
    decode, pages, merge = decode_call(case), pages_call(case), merge_call(case)
    with kernels_run(case.q.device) as names:
        ops._decode(**decode)
        ops._attend_pages(**pages)
        ops._merge(**merge)
    assert set(names) >= {"decode_float16_d64", "attend_exact_float16", "merge"}
    for out, lse in ((decode["out"], decode["lse"]), (pages["out"], pages["lse"])):
        assert_close((out.transpose(1, 2).contiguous(), lse.contiguous()), expected(case))
    merged = merge["merged_out"], merge["merged_lse"]
    assert_same_bits(merged, reference.merge(*merge_parts("cpu", 3)))


def framed(x):
    """A view like `x` in the middle of sevens, and the whole."""
    whole = torch.nn.functional.pad(x, [8] * 4, value=7)
    return whole[..., 8:-8, 8:-8], whole


@pytest.mark.parametrize(
    ("op", "make", "results"),
    [
        ("_decode", decode_call, ["out", "lse"]),
        ("_attend_pages", pages_call, ["out"]),
        ("_merge", merge_call, ["merged_out", "merged_lse"]),
    ],
)
def test_tails_write_only_their_own_results(case, op, make, results):
    plain = make(case)
    frames = {name: framed(plain[name]) for name in results}
    getattr(ops, op)(**plain)
    getattr(ops, op)(**make(case) | {name: view for name, (view, _) in frames.items()})
    for name, (view, whole) in frames.items():
        assert torch.equal(view, plain[name])
        view.fill_(7)
        assert (whole == 7).all()
