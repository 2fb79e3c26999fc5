"""Which path a call takes, and that the path named is the one that runs."""

from types import SimpleNamespace

import pytest
import torch

from sageattn import explain, sageattn
from sageattn._backends.native import library
from sageattn._backends.native import sparse as native_sparse
from sageattn._cli.shapes import NAMED, Shape
from sageattn._core import targets
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Hardware, Options, Plan, Problem
from sageattn._ops import dispatch
from sageattn._plan import attention as planner
from support import trials
from support.cases import gaussian
from support.witness import kernels_run


def hardware_of(target, name=None):
    hardware = Hardware(name or target.name, target, 132, target.family.recipes if target else ())
    is_tried = target and not target.cost_model
    return hardware._replace(timings=trials.made_up_timings(target)) if is_tried else hardware


def choose(shape, precision="auto", capability=(9, 0), mask_dtype=None, has_rows=False, **request):
    q = (shape.batch, shape.heads, shape.queries, shape.head_dim)
    k = (shape.batch, shape.heads, shape.keys, shape.head_dim)
    return planner.choose(
        Options(shape.is_causal, precision=precision, **request),
        hardware_of(targets.of_capability(*capability), "sm{}{}".format(*capability)),
        Problem(torch.bfloat16, q, k, shape.head_dim, mask_dtype, has_mask_rows=has_rows),
    )


@pytest.mark.parametrize(
    ("capability", "target", "auto_quantizes"),
    [
        ((8, 0), "sm80", True),
        ((8, 6), "sm86", True),
        ((8, 9), "sm89", True),
        ((9, 0), "sm90", True),
        ((10, 0), "sm100", False),
        ((10, 1), "ptx", True),
        ((10, 3), "sm100", False),
        ((11, 0), "ptx", True),
        ((12, 0), "sm120", True),
        ((12, 1), "sm120", True),
        ((13, 0), "ptx", True),
    ],
)
def test_each_architecture(precision, capability, target, auto_quantizes):
    assert choose(NAMED["sdxl"], precision, capability).backend == target
    assert choose(NAMED["sdxl"], "auto", capability).backend == "sdpa"
    auto = choose(NAMED["wan1.3b"], "auto", capability)
    assert auto.backend == (target if auto_quantizes else "sdpa")


def test_orin_can_load_none_of_our_code():
    assert choose(NAMED["wan1.3b"], "auto", (8, 7)).backend == "sdpa"


@pytest.fixture
def pretend(monkeypatch):
    """Makes torch report a GPU, and this build claim only the sm90 and PTX kernels."""

    def gpu(capability, name="", hip=None):
        major, minor = capability
        facts = SimpleNamespace(major=major, minor=minor, gcnArchName=name, multi_processor_count=1)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
        return library.hardware_of(torch.device("cuda", 0))

    monkeypatch.delenv("SAGEATTN_ARCH", raising=False)
    monkeypatch.setattr(library, "BUILT_TARGETS", {"sm90", "ptx"})
    return gpu


def test_the_switch_of_architecture(pretend, monkeypatch):
    assert pretend((9, 0)).target.name == "sm90"
    assert pretend((8, 6)).target is None
    monkeypatch.setenv("SAGEATTN_ARCH", "sm89")
    assert pretend((9, 0)).target.name == "ptx"
    assert pretend((7, 5)).target is None
    monkeypatch.setenv("SAGEATTN_ARCH", "ada")
    with pytest.raises(ValueError, match=r"SAGEATTN_ARCH.*sm80.*'ada'"):
        pretend((9, 0))


def test_one_notice_below_sm80(pretend):
    pretend((7, 5))
    dispatch.notice.cache_clear()
    with pytest.warns(UserWarning, match="no kernels for sm75") as notices:
        for length in (100, 200):
            q = torch.empty(1, 2, length, 64, dtype=torch.float16)
            tensors = (q.shape, q.stride(), q.dtype, torch.device("cuda", 0)) * 3
            assert (
                dispatch._route.__wrapped__(
                    tensors, "HND", Options(), False, None, None
                ).plan.backend
                == "sdpa"
            )
    assert len(notices) == 1


@pytest.mark.parametrize(
    "name", ["wan1.3b", "wan14b", "cogvideox", "causal16k", "flux", "wan-cross"]
)
def test_auto_quantizes_long_attention(name):
    kernel = ", in its kernel for few keys" if name == "wan-cross" else ""
    assert str(choose(NAMED[name])) == f"fast on sm90{kernel}: expected to be faster than SDPA"


@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 12, 32760, 257, 128),
        NAMED["sdxl"],
        Shape(16, 32, 1, 32768, 128),
        Shape(1, 48, 1024, 16384, 128),
        Shape(12, 32, 2048, 2048, 128, is_causal=True),
        Shape(1, 32, 300, 32768, 128, is_causal=True),
        Shape(1, 16, 8192, 8192, 384),
    ],
    ids=str,
)
def test_auto_leaves_to_sdpa_what_cannot_gain(shape):
    assert choose(shape).backend == "sdpa"


@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        (Shape(1, 12, 32760, 256, 128), "sdpa"),  # a gain only on the kernel for few keys
        (Shape(1, 32, 6144, 257, 128), "sdpa"),
        (Shape(1, 32, 6144, 1024, 128), "sm90"),
    ],
    ids=str,
)
def test_no_kernel_for_few_keys_under_a_mask_with_rows(shape, backend):
    with_rows, of_keys = (choose(shape, mask_dtype=torch.bool, has_rows=x) for x in (True, False))
    assert with_rows.backend == backend and not with_rows.has_few_keys
    assert of_keys.backend == "sm90" and of_keys.has_few_keys


@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (10, 0)])
@pytest.mark.parametrize("precision", ["auto", "exact"])
@pytest.mark.parametrize(
    ("is_causal", "options", "is_fused"),
    [
        (True, {}, True),
        (False, {"mask_dtype": torch.bool}, True),
        (False, {"mask_dtype": torch.bfloat16}, True),
        (False, {"mask_dtype": torch.float32}, False),
        (True, {"mask_dtype": torch.bool}, False),
        (False, {"window": (16, 16)}, False),
    ],
)
def test_our_exact_kernels_serve_what_torch_has_none_for(
    capability, precision, is_causal, options, is_fused
):
    plan = choose(Shape(1, 2, 300, 300, 64, is_causal), precision, capability, **options)
    assert (plan.precision, plan.qk_dtype) == ("exact", None)
    assert plan.backend == ("sdpa" if is_fused else targets.of_capability(*capability).name)
    wide = choose(Shape(1, 2, 300, 300, 384, is_causal), precision, capability, **options)
    assert wide.backend == "sdpa"


@pytest.mark.parametrize("capability", [(8, 9), (9, 0)])
def test_auto_prices_an_additive_mask_as_a_real_bias(capability):
    def plan(mask_dtype, has_rows):
        return choose(NAMED["wan1.3b"], "auto", capability, mask_dtype, has_rows)

    narrow = choose(NAMED["cogvideox"], "auto", capability, torch.bfloat16, True)
    assert narrow.backend == "sdpa" and "mask" in narrow.reason
    assert plan(torch.bfloat16, True).backend == ("sm90" if capability == (9, 0) else "sdpa")
    assert plan(torch.bfloat16, False).precision == plan(torch.bool, True).precision == "fast"
    assert plan(torch.float32, True).precision == "fast"  # SDPA has no fused kernel for it


@pytest.mark.parametrize(
    "architecture",
    [targets.TARGETS["gfx1100"], targets.TARGETS["sm100"]],
    ids=["RDNA3", "B200"],
)
def test_a_named_recipe_runs_on_long_calls_where_auto_alone_would_not(architecture, precision):
    def plan(length, setting):
        shape = 1, 24, length, 128
        hardware = hardware_of(architecture)
        problem = Problem(torch.float16, shape, shape, 128)
        return planner.choose(Options(auto_precision=setting), hardware, problem)

    assert (plan(4096, precision).precision, plan(4096, precision).backend) == (
        precision,
        architecture.name,
    )
    assert plan(4096, "auto").backend == plan(1024, precision).backend == "sdpa"


@pytest.mark.parametrize("precision", ["auto", "accurate"])
def test_fp8(precision):
    plan = choose(NAMED["wan1.3b"], precision, qk_dtype="fp8", auto_precision="fast")
    assert (plan.precision, plan.qk_dtype) == ("accurate", "fp8")
    assert str(plan).startswith("accurate with fp8 QK on sm90")
    with pytest.raises(NotImplementedError, match=r"fp8.*sm86.*int8"):
        choose(NAMED["sdxl"], precision, (8, 6), qk_dtype="fp8")


def test_auto_keeps_its_fallbacks_with_fp8():
    assert choose(NAMED["sdxl"], qk_dtype="fp8").backend == "sdpa"


def test_a_gpu_without_kernels(precision):
    assert "no kernels for sm75" in choose(NAMED["flux"], "auto", (7, 5)).reason
    with pytest.raises(NotImplementedError, match="no kernels for sm75"):
        choose(NAMED["flux"], precision, (7, 5))


@pytest.mark.parametrize(
    ("capability", "name"),
    [((9, 0), "gfx90a"), ((11, 0), "gfx1100"), ((11, 5), "gfx1151"), ((12, 0), "gfx1200")],
)
def test_an_amd_capability_never_names_an_nvidia_target(pretend, capability, name):
    assert pretend(capability, f"{name}:xnack-", hip="7.0")[:2] == (name, None)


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
    with kernels_run("cuda", prefix="") as ran:
        sageattn(q, k, v, precision=precision)
    if recipe:
        kernels = "statistics", f"pack_{recipe}", f"attend_{recipe}", "attend_exact_bfloat16"
        assert ran == [f"sageattn_{x}" for x in kernels]
    else:
        assert ran and not any("sageattn" in name for name in ran)


@pytest.mark.parametrize("capability", [(9, 0), (8, 9)])
@pytest.mark.parametrize(("name", "most_mib"), [("wan1.3b", 40), ("wan14b", 100)])
def test_long_calls_take_a_few_heads_at_a_time(capability, name, most_mib):
    plan = choose(NAMED[name], capability=capability)
    assert plan.round_heads * NAMED[name].keys * 256 < most_mib * 2**20 and not plan.key_split
    more = choose(NAMED[name]._replace(batch=4), capability=capability)
    assert more.round_heads == plan.round_heads


@pytest.mark.parametrize(
    ("shape", "precision", "items"),
    [
        (Shape(1, 12, 390, 32760, 128), "exact", 48),
        (Shape(1, 12, 4680, 32760, 128), "fast", 48),
        (Shape(1, 11, 1536, 32760, 128), "fast", None),  # one full wave
        (Shape(1, 12, 4680, 4680, 128, is_causal=True), "fast", None),
    ],
    ids=str,
)
def test_hopper_splits_the_keys_of_a_thin_last_wave(shape, precision, items):
    plan = choose(shape, "auto" if items else precision)
    assert (plan.precision, plan.backend) == (precision, "sm90")
    assert (plan.key_split and plan.key_split.items) == items
    assert not choose(shape, "fast", (8, 9)).key_split


@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        (Shape(1, 61, 13152, 265, 16), "sdpa"),
        (Shape(1, 12, 32768, 32768, 16), "sm90"),
        (Shape(1, 1, 4786, 4786, 64), "sdpa"),  # SDPA takes less time than our host code
    ],
    ids=str,
)
def test_hopper_leaves_narrow_or_brief_calls_that_would_lose(shape, backend):
    assert choose(shape).backend == backend


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["fast", "accurate", "fp8", "exact"])
def test_the_planner_knows_the_size_of_hoppers_blocks(name, dim):
    plan, q = Plan(RECIPES[name], "sm90"), torch.empty(1, 1, 1, dim, dtype=torch.float16)
    assert planner.block_queries(plan, dim) == native_sparse.block_queries(plan, q)
