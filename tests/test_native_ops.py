"""The native ops check for themselves whatever memory safety depends on."""

import pytest
import torch

from cases import attend, gaussian
from sageattn import _ops, explain

ops = torch.ops.sageattn


def valid_call(precision=0, queries=100, dim=64):
    q, k, v = gaussian("cuda", queries, 130, dim, batch=2, heads=4, kv_heads=2)
    target = _ops._TARGETS[explain(q, k, v, precision="fast").backend]
    return {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.full_like(q, torch.nan),
        "lse": q.new_empty(q.shape[:3], dtype=torch.float32),
        "scratch": q.new_empty(
            ops._scratch_bytes(target, precision, 4, 130, dim), dtype=torch.uint8
        ),
        "target": target,
        "precision": precision,
        "is_causal": False,
        "scale": dim**-0.5,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 1, 1, 64), "unknown precision"),
        ((0, -1, 1, 64), "too many"),
        ((0, 1, 2**31, 64), "too many"),
        ((0, 2**29, 2**29, 64), "too many"),
        ((0, 1, 1, 129), "head dim"),
    ],
)
def test_scratch_size_refuses_what_it_cannot_count(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        ops._scratch_bytes(90, *arguments)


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
        ("out", lambda x: x[:, :, 1:], "shapes"),
        ("lse", lambda x: x[:1], "too small"),
        ("lse", lambda x: x.half(), "dtype"),
        ("scratch", lambda x: x[:-1], "too small"),
        ("scratch", lambda x: x[:1].expand_as(x), "strided"),
        ("scratch", lambda x: x.repeat(2)[1:], "misaligned"),
        ("precision", lambda _: 1, "too small"),
        ("precision", lambda _: 7, "unknown precision"),
        ("target", lambda _: -1, "unknown target"),
        ("scale", lambda _: float("inf"), "finite"),
    ],
)
def test_attend_refuses_a_bad_call_before_writing(name, change, message):
    call = valid_call()
    with pytest.raises(RuntimeError, match=message):
        ops._attend(**call | {name: change(call[name])})
    assert call["out"].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [36, 40, 128])
@pytest.mark.parametrize(("number", "precision"), [(0, "fast"), (1, "accurate")])
def test_tails_write_only_their_own_memory_and_ignore_what_it_held(number, precision, dim):
    call = valid_call(number, 77, dim)
    frame = torch.nn.functional.pad(call["out"], [8] * 4, value=7)
    guarded = torch.full((call["scratch"].numel() + 1024,), 255, dtype=torch.uint8, device="cuda")
    out = frame[:, :, 8:-8, 8:-8]
    ops._attend(**call | {"out": out, "scratch": guarded[512:-512]})

    assert torch.equal(out, attend(call["q"], call["k"], call["v"], precision)[0])
    out.fill_(7)
    assert (frame == 7).all() and (guarded[:512] == 255).all() and (guarded[-512:] == 255).all()
