"""Which path a call takes, and that the path named is the one that runs."""

from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from cases import gaussian
from sageattn import _ops, _plan, explain, sageattn
from sageattn._cli.shapes import NAMED, Shape


def choose(shape, precision="auto", target="sm90", has_kernels=True):
    q = torch.Size((shape.batch, shape.heads, shape.queries, shape.head_dim))
    k = torch.Size((shape.batch, shape.heads, shape.keys, shape.head_dim))
    return _plan.choose(
        precision,
        _plan.Hardware(target, has_kernels, 132),
        torch.bfloat16,
        q,
        k,
        k,
        shape.is_causal,
    )


@pytest.mark.parametrize("name", ["wan1.3b", "wan14b", "cogvideox", "causal16k", "flux"])
def test_auto_quantizes_long_attention(name):
    assert str(choose(NAMED[name])) == "fast on sm90: expected to be faster than SDPA"


@pytest.mark.parametrize(
    "shape",
    [
        NAMED["wan-cross"],
        NAMED["sdxl"],
        Shape(16, 32, 1, 32768, 128),
        Shape(1, 48, 1024, 16384, 128),
        Shape(12, 32, 2048, 2048, 128, is_causal=True),
        Shape(1, 32, 300, 32768, 128, is_causal=True),
        Shape(1, 16, 8192, 8192, 256),
    ],
    ids=str,
)
def test_auto_leaves_to_sdpa_what_cannot_gain(shape):
    assert choose(shape).backend == "sdpa"


def test_a_gpu_without_kernels(precision):
    assert "no kernels for sm75" in choose(NAMED["flux"], "auto", "sm75", False).reason
    with pytest.raises(NotImplementedError, match="no kernels for sm75"):
        choose(NAMED["flux"], precision, "sm75", False)


@pytest.mark.parametrize(
    ("hip", "capability", "name", "expected"),
    [
        (None, (9, 0), "NVIDIA H100", ("sm90", True)),
        (None, (7, 5), "Tesla T4", ("sm75", False)),
        ("7.0", (9, 0), "gfx90a:sramecc+:xnack-", ("gfx90a", False)),
        ("7.0", (11, 0), "gfx1100", ("gfx1100", False)),
        ("7.0", (11, 5), "gfx1151", ("gfx1151", False)),
        ("7.0", (12, 0), "gfx1200", ("gfx1200", False)),
    ],
)
def test_an_amd_capability_never_names_an_nvidia_target(
    monkeypatch, hip, capability, name, expected
):
    gpu = SimpleNamespace(
        major=capability[0], minor=capability[1], gcnArchName=name, multi_processor_count=1
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert _ops.hardware_of(torch.device("cuda", 0))[:2] == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "length", "recipe"),
    [
        ("fast", 100, "fast"),
        ("accurate", 100, "accurate"),
        ("auto", 4096, "fast"),
        ("auto", 100, None),
        ("exact", 4096, None),
    ],
)
def test_the_kernels_that_run(precision, length, recipe):
    q, k, v = gaussian("cuda", length, length, heads=24)
    assert explain(q, k, v, precision=precision).precision == (recipe or "exact")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        sageattn(q, k, v, precision=precision)
        torch.cuda.synchronize()
    ran = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    if recipe:
        assert ran == [
            "sageattn_statistics",
            f"sageattn_pack_{recipe}",
            f"sageattn_attend_{recipe}",
        ]
    else:
        assert ran and not any("sageattn" in name for name in ran)
