"""The native ops check for themselves whatever memory safety depends on."""

import pytest
import torch

from sageattn._backends.native import attention as native
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Options, Plan
from support.cases import attend, gaussian, gpu_architecture, plan_of

ops = torch.ops.sageattn

SIZES = {"batch": 2, "heads": 4, "queries": 100, "head_dim": 64, "kv_heads": 2, "keys": 130}
SIZES |= {"mask_batch": 1, "mask_heads": 4, "mask_rows": 1, "offsets": 0, "keeps_queries": False}


def variant_of(precision):
    return native.variant_of(Plan(RECIPES[precision], gpu_architecture().name), torch.bfloat16)


def valid_call(precision="fast", queries=100, dim=64):
    q, k, v = gaussian("cuda", queries, 130, dim, batch=2, heads=4, kv_heads=2)
    variant = variant_of(precision)._asdict()
    size = ops._scratch_bytes(**SIZES | {"queries": queries, "head_dim": dim}, **variant)
    return variant | {
        "q": q,
        "k": k,
        "v": v,
        "mask": k[:1, :1, None, :, 0].repeat(1, 4, 1, 1),
        "query_offsets": None,
        "key_offsets": None,
        "out": torch.full_like(q, torch.nan),
        "lse": q.new_empty(q.shape[:3], dtype=torch.float32),
        "scratch": q.new_empty(size, dtype=torch.uint8),
        "is_causal": False,
        "left": 2**30,
        "right": 2**30,
        "scale": dim**-0.5,
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": 7}, "unknown recipe"),
        ({"kv_heads": -1}, "too many"),
        ({"keys": 2**31}, "too many"),
        ({"queries": 2**62}, "too many"),
        ({"batch": 2**29, "keys": 2**29}, "too many"),
        ({"offsets": -1}, "too many"),
        ({"offsets": 3}, "packed batch"),
        ({"head_dim": 257}, "head dim"),
        ({"mask_heads": 2}, "mask's shape"),
        ({"queries": 2**27, "mask_rows": 2**27, "keys": 2**27}, "too large"),
    ],
)
def test_scratch_size_refuses_what_it_cannot_count(changes, message):
    with pytest.raises(RuntimeError, match=message):
        ops._scratch_bytes(**SIZES | {"target": 90, "recipe": 0} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda x: x[0], "four dimensions"),
        ("q", lambda x: x[:, :3], "multiple"),
        ("q", lambda x: x.cpu(), "one GPU"),
        ("k", lambda x: x[:1], "shapes"),
        ("k", lambda x: x[..., :32], "shapes"),
        ("k", lambda x: x.to(torch.int8), "dtype"),
        ("v", lambda x: x[:, :, 1:], "shapes"),
        ("v", lambda x: x.cpu(), "one GPU"),
        ("mask", lambda x: x[0], "four dimensions"),
        ("mask", lambda x: x[:0], "mask's shape"),
        ("mask", lambda x: x[:, :2], "mask's shape"),
        ("mask", lambda x: x[..., 1:], "each key"),
        ("mask", lambda x: x[..., :1].expand_as(x), "side by side"),
        ("mask", lambda x: x.double(), "dtype"),
        ("mask", lambda x: x.cpu(), "one GPU"),
        ("key_offsets", lambda _: torch.zeros(2, dtype=torch.int32, device="cuda"), "pairs"),
        ("out", lambda x: x[:, :, 1:], "shapes"),
        ("lse", lambda x: x[:1], "too small"),
        ("lse", lambda x: x.half(), "dtype"),
        ("scratch", lambda x: x[:-1], "too small"),
        ("scratch", lambda x: x[:1].expand_as(x), "strided"),
        ("scratch", lambda x: x.repeat(2)[1:], "misaligned"),
        ("recipe", lambda _: 1, "too small"),
        ("recipe", lambda _: 3, "dtype"),
        ("recipe", lambda _: 7, "unknown recipe"),
        ("target", lambda _: -1, "unknown target"),
        ("left", lambda _: -1, "window"),
        ("scale", lambda _: float("inf"), "finite"),
    ],
)
def test_attend_refuses_a_bad_call_before_writing(name, change, message):
    call = valid_call()
    with pytest.raises(RuntimeError, match=message):
        ops._attend(**call | {name: change(call[name])})
    assert call["out"].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [36, 40, 128, 200])
@pytest.mark.parametrize("precision", ["fast", "accurate", "exact"])
def test_tails_write_only_their_own_memory_and_ignore_what_it_held(precision, dim):
    call = valid_call(precision, 77, dim)
    frame = torch.nn.functional.pad(call["out"], [8] * 4, value=7)
    guarded = torch.full((call["scratch"].numel() + 1024,), 255, dtype=torch.uint8, device="cuda")
    out = frame[:, :, 8:-8, 8:-8]
    ops._attend(**call | {"out": out, "scratch": guarded[512:-512]})

    expected, _ = attend(call["q"], call["k"], call["v"], precision, attn_mask=call["mask"])
    assert torch.equal(out, expected)
    out.fill_(7)
    assert (frame == 7).all() and (guarded[:512] == 255).all() and (guarded[-512:] == 255).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_tails_of_corrupt_packed_bytes_harm_nothing(precision, dtype):
    q, k, v = gaussian("cuda", 333, 1000)
    plan, mask = plan_of(q, precision), torch.ones(333, 1000, dtype=dtype, device="cuda")
    packed = native.quantize(plan, q, k, v, mask, Options(), True)[0].random_()
    frame = torch.nn.functional.pad(q, [8] * 4, value=7)
    out = frame[:, :, 8:-8, 8:-8]
    native.launch_quantized(plan, packed, None, out, k.shape, mask, Options())
    assert not torch.equal(out, q)
    out.fill_(7)
    assert (frame == 7).all()
