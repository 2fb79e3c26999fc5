"""Values that break quantized attention: outliers, constants, extremes and attention sinks."""

import pytest
import torch

from sageattn.reference._rounding import float_values
from support.bounds import RELATIVE_L1
from support.cases import (
    architecture_of,
    assert_matches_reference,
    attend,
    check,
    gaussian,
    reference_of,
    relative_l1,
    uses_int8_values,
)
from support.oracle import exact

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]


def unchanged(q, k, v):
    pass


def outlier_channels(q, k, v):
    k[..., :4] *= 30
    q[..., :4] /= 30


def unattended_outlier_value(q, k, v):
    q[..., 0], k[:, :, 77, 0] = 4, -60
    v[:, :, 77] *= 3000


def lone_key_in_a_silent_channel(q, k, v):
    k[..., 0] = 0
    unattended_outlier_value(q, k, v)


def huge_values(q, k, v):
    v *= 1e5


def silent_value_channels(q, k, v):
    v[..., :8] = 0


@pytest.mark.parametrize(
    ("change", "fast", "accurate"),
    [
        (unchanged, 4.93, 1.47),
        (outlier_channels, 4.93, 1.47),
        (unattended_outlier_value, 4.82, 1.62),
        (lone_key_in_a_silent_channel, 4.82, 1.62),
        (huge_values, 4.96, 1.47),
        (silent_value_channels, 4.88, 1.46),
    ],
)
def test_changed_gaussians(device, precision, change, fast, accurate):
    q, k, v = gaussian(device, 4096 if device == "cuda" else 256, 4096)
    change(q, k, v)
    out = check(q, k, v, precision)
    percent = 100 * relative_l1(out, exact(q, k, v)[0])
    assert percent <= {"fast": fast, "accurate": accurate}[precision]


def test_rare_queries_in_channels_that_the_others_barely_use(device, precision):
    q, k, v = gaussian(device, 2048, 512)
    q[:, :, 2:, :64] /= 100
    out, _ = attend(q, k, v, precision)
    assert relative_l1(out[:, :, :2], exact(q[:, :, :2], k, v)[0]) <= RELATIVE_L1[precision] + 0.025


@pytest.mark.parametrize("outlier", ["rows", "channels", "both"])
def test_outliers_in_v_cost_little(device, precision, outlier):
    """Errors are per channel, so that the large channels cannot hide what the others lose."""
    q, k, v = gaussian(device, 256, 4096)
    rows = [8, 700, 3001]  # the first is in the sample
    q[..., 0], k[:, :, rows, 0] = 4, -60

    def error():
        out, _ = attend(q, k, v, precision)
        return relative_l1(out, exact(q, k, v)[0], (0, 1, 2)).mean()

    plain = error()
    assert plain <= (0.02 if uses_int8_values(q, precision) else RELATIVE_L1[precision])
    if outlier != "channels":
        v[:, :, rows] *= 3000
    if outlier != "rows":
        v[..., :4] *= 1000
    assert error() <= 1.5 * plain


def test_three_queries_on_five_keys(device, recipe):
    check(*gaussian(device, 3, 5), recipe)


@pytest.mark.parametrize(
    ("keys", "value", "dtype"),
    [
        (256, 2000, torch.bfloat16),
        (256, 1e5, torch.bfloat16),
        (256, 3e38, torch.bfloat16),
        (8192, 30, torch.float16),
        (8192, 65504, torch.float16),
    ],
)
def test_constant_values_come_back(device, precision, keys, value, dtype):
    q, k, v = gaussian(device, 256, keys, dtype=dtype)
    out, _ = attend(q.zero_(), k, v.fill_(value), precision)
    torch.testing.assert_close(out, v[:, :, :256], rtol=1e-3, atol=0)


@pytest.mark.parametrize("value", [3.9999, -3.9999, 2.0**100 * (1 - 2.0**-24)])
def test_the_reference_takes_float32_values_just_under_a_power_of_two(recipe, value):
    q, k, v = gaussian("cpu", 8, 8, dtype=torch.float32)
    out, _ = reference_of(q, recipe)(q.zero_(), k, v.fill_(value))
    torch.testing.assert_close(out, v, rtol=1e-3, atol=0)


@pytest.mark.emulated(count=1)
def test_empty_prompt(device, recipe):
    q, k, v = gaussian(device, 4096, 77, 64, batch=2, heads=10)
    k[0], v[0] = 0, 0
    assert not check(q, k, v, recipe)[0].any()


@pytest.mark.parametrize(("size", "dtype"), [(1e-7, torch.float16), (1e-30, torch.bfloat16)])
def test_tiny_keys_and_values(device, precision, size, dtype):
    q, k, v = gaussian(device, 256, 4, dtype=dtype)
    k, v = k * size, v * size
    out, _ = attend(q, k, v, precision)
    mean = v.double().mean(2, keepdim=True).expand_as(out)
    half_step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps / 2
    rounding = {"fast": 2**-4, "accurate": 2**-7}[precision] * v.double().abs().amax(2, True)
    assert ((out - mean).abs() <= rounding + half_step).all()


@pytest.mark.parametrize("keys", [4, 1000])
def test_identical_keys(device, recipe, keys):
    q, k, v = gaussian(device, 256, keys)
    out = check(q, k[:, :, :1].expand_as(k), v, recipe)
    assert relative_l1(out, v.float().mean(2, True).expand_as(out)) <= RELATIVE_L1[recipe]


def test_silent_value_channel_stays_zero(device, recipe):
    q, k, v = gaussian(device, 256, 300)
    v[..., 5] = 0
    assert not check(q, k, v, recipe)[..., 5].any()


def test_value_channels_of_unlike_sizes(device, precision):
    q, k, v = gaussian(device, 256, 300)
    sizes = 2.0 ** torch.arange(-64, 64, device=device)
    out, _ = attend(q, k, (v * sizes).bfloat16(), precision)
    assert (
        relative_l1(out / sizes, exact(q, k, v)[0], (0, 1, 2)).max() <= 2 * RELATIVE_L1[precision]
    )


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.emulated(ids=["gfx1151-accurate-64", "gfx1201-fast-64"])
def test_many_faint_keys_still_count(device, recipe, dim):
    q, k, v = (x.zero_() for x in gaussian(device, 4, 200_000, dim, heads=1))
    q[..., 0], k[:, :, 1:, 0], v[:, :, 1:] = 1, -13.5, 1
    out, _ = attend(q, k, v, recipe, sm_scale=1.0)
    assert (out.float() - 0.215).abs().max() <= 0.004


@pytest.mark.parametrize(("logit", "value"), [(8, 0), (12, 0), (12, 1), (20, 1)])
@pytest.mark.parametrize("sink", [0, 16001, 32767], ids=["first", "middle", "last"])
@pytest.mark.emulated(count=1)
def test_attention_sink(device, precision, sink, logit, value):
    """With a value of zero in the sink, all of the output comes from keys that it outweighs."""
    q, k, v = gaussian(device, 64, 32768, heads=1)
    q[..., 0], k[:, :, sink] = 4, 0
    v[:, :, sink] *= value
    k[:, :, sink, 0] = logit * 128**0.5 / 4
    result = attend(q, k, v, precision)
    expected, expected_lse = exact(q, k, v)
    assert_matches_reference(result, q, k, v, precision)
    # The whole row now scales with the error of one large score.
    assert relative_l1(result[0], expected) <= RELATIVE_L1[precision] + 0.002 * logit
    assert (result[1] - expected_lse).abs().max() <= 0.01 * logit


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("factor", [0, 1e-38, 1e-30, 1e-8, 1e-3])
@pytest.mark.parametrize("which", ["q", "k", "scale"])
def test_zero_and_tiny_scores(device, recipe, which, factor, is_causal):
    check(**scaled(device, which, factor), recipe=recipe, is_causal=is_causal)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("factor", [1e2, 1e4, -1e8, 1e20, 1e33])
@pytest.mark.parametrize("which", ["q", "k", "scale"])
def test_huge_scores_pick_the_reference_s_key(device, recipe, which, factor, is_causal):
    assert_one_hot(recipe, **scaled(device, which, factor), is_causal=is_causal)


@pytest.mark.parametrize("scale", [3e38, -1e300])
def test_scales_that_overflow_float32_scores(device, precision, scale):
    q, k, v = gaussian(device, 300, 300)
    assert_one_hot(precision, q, k, v, sm_scale=scale, is_causal=False)


def test_huge_queries_on_tiny_keys(device, recipe):
    q, k, v = gaussian(device, 300, 300)
    check(q * 1e30, k * 1e-30, v, recipe)
    check(q * 1e-30, k * 1e30, v, recipe)


def scaled(device, which, factor):
    q, k, v = gaussian(device, 300, 300)
    call = {"q": q, "k": k, "v": v, "sm_scale": 128**-0.5}
    name = "sm_scale" if which == "scale" else which
    return call | {name: call[name] * factor}


def assert_one_hot(recipe, q, k, v, sm_scale, is_causal):
    out, lse = attend(q, k, v, recipe, sm_scale=sm_scale, is_causal=is_causal)
    assert out.isfinite().all() and not lse.isnan().any()
    if architecture_of(q):
        expected, _ = reference_of(q, recipe)(q, k, v, is_causal, sm_scale)
        other_keys = (relative_l1(out, expected, -1) > 0.02).float().mean()
        assert other_keys <= (0.03 if recipe == "fp8" else 0.01)
    # Rounding may pick another key among near ties, but not often.
    true, _ = exact(q, k, v, is_causal, sm_scale)
    assert relative_l1(out, true, -1).median() <= RELATIVE_L1[recipe]


def test_the_reference_rounds_ties_in_v_as_the_kernels_do():
    """Under a peak of 3 these become 168 and 336, which lie halfway between numbers of E4M3."""
    v = torch.tensor([3, 1.125, 2.25]).view(1, 1, 3, 1)
    rounded = float_values(v, torch.float8_e4m3fn, 448).rounded
    assert rounded.flatten().tolist() == [448, 160, 320]
