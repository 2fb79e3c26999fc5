"""`merge_attention_states`: its accuracy, and bits that depend on a row's own numbers alone."""

import hashlib
import math

import pytest
import torch

from sageattn import merge_attention_states, reference, sageattn
from support import cases, devices
from support.cases import assert_same_bits, merge_parts
from support.witness import kernels_run

pytestmark = pytest.mark.emulated(kernel="merge")

device = devices.fixture("reference")

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def merged(outs, lses, *arguments, **options):
    """Also proves that the kernel ran, where there is one."""
    with kernels_run(lses[0].device) as names:
        result = merge_attention_states(outs, lses, *arguments, **options)
    kernels = [{"merge"}, {"merge_splits"}, {"merge_wide_splits"}]
    assert set(names) in (kernels if cases.architecture_of(lses[0]) else [set()])
    return result


def assert_kernel_has_the_reference_s_bits(result, outs, lses):
    if cases.architecture_of(result[1]):
        first = int(outs is None)
        assert_same_bits(result[first:], reference.merge(outs, lses)[first:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("count", "dim"), [(1, 8), (2, 128), (3, 1), (16, 129), (17, 64), (70, 33)]
)
def test_tails_have_the_bits_of_the_cpu_and_are_accurate(device, dtype, count, dim):
    outs, lses = merge_parts("cpu", count, (2, 3, 5, dim), dtype)
    out, lse = merged(outs.to(device), lses.to(device))
    assert_kernel_has_the_reference_s_bits((out, lse), outs, lses)
    shares = lses.double().softmax(0).nan_to_num(0)[..., None]
    expected = (shares * outs.double().nan_to_num(0)).sum(0)
    torch.testing.assert_close(out.cpu(), expected.to(dtype))
    torch.testing.assert_close(lse.cpu(), lses.double().logsumexp(0).float(), atol=5e-7, rtol=2e-7)


def test_the_bits_are_the_same_on_every_machine(device):
    results = merged(*merge_parts(device, 5, (2, 3, 50, 72), torch.float32))
    digest = hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in results)).hexdigest()
    assert digest[:16] == "828f53d597e2591a"


@pytest.mark.parametrize("size", [1e-3, 0.3, 1, 3, 30, 1e4, 1e30])
@pytest.mark.parametrize("gap", [1e-4, 0.3, 3, 50])
def test_within_two_ulp_of_logaddexp(device, size, gap):
    is_emulated = device == "cpu" and cases.architecture_of(torch.empty(0))
    noise = torch.randn(2, 1, 2000 if is_emulated else 200_000, generator=torch.manual_seed(0))
    lses = torch.stack([size * noise[0], size * noise[0] + gap * noise[1]])
    out, lse = merged(None, lses.to(device))
    assert out is None
    assert_kernel_has_the_reference_s_bits((out, lse), None, lses)
    ulp = lses.amax(0).abs().clamp_min(1).double().log2().floor().exp2() * 2**-23
    assert ((lse.cpu() - torch.logaddexp(*lses.double())).abs() <= 2 * ulp).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_extreme_outputs(device, dtype):
    limits = torch.finfo(dtype)
    values = [0.0, -0.0, limits.tiny / 8, -limits.tiny, limits.max, -limits.max, math.inf]
    outs = torch.tensor(values, dtype=dtype).expand(2, 1, 4, -1)
    lses = torch.tensor([[[0, 0, 0, -math.inf]], [[0, -86.5, -200, 7]]])
    out, lse = merged(outs[..., :-1].to(device), lses.to(device))
    assert_kernel_has_the_reference_s_bits((out, lse), outs[..., :-1], lses)
    assert_same_bits([out], [outs[0, ..., :-1]])
    assert not merged(outs.to(device), lses.to(device))[0][..., -1].isfinite().any()


@pytest.mark.parametrize("mark", [-math.inf, math.inf], ids=["ours", "FlashAttention-2's"])
def test_an_empty_part_is_the_identity(device, mark):
    outs, lses = (list(x) for x in merge_parts(device, 18))
    nothing = torch.full_like(outs[0], math.nan), torch.full_like(lses[0], mark)
    expected = merged(outs, lses)
    for at in (0, 7, 18):
        more = ([*x[:at], y, *x[at:]] for x, y in zip((outs, lses), nothing, strict=True))
        assert_same_bits(merged(*more), expected)
    assert_same_bits(merged(*zip(nothing, expected, strict=True)), expected)
    zeros = torch.zeros_like(outs[0]), torch.full_like(lses[0], -math.inf)
    assert_same_bits(merged(*zip(nothing, nothing, strict=True)), zeros)


def test_a_bad_lse_is_shown_and_stays_in_its_row(device):
    outs, lses = merge_parts(device, 3)
    expected_out, expected_lse = merged(outs, lses)
    lses[1, 1, 2, 3] = expected_out[1, 2, 3] = expected_lse[1, 2, 3] = math.nan
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(merged(outs, lses), (expected_out, expected_lse), **exactly)


def test_a_row_has_its_bits_in_any_shape_and_layout(device):
    outs, lses = merge_parts(device, 3)
    out, lse = merged(outs, lses)
    assert_same_bits(merged(list(outs), list(lses)), (out, lse))
    assert_same_bits(merged(outs[:, 1], lses[:, 1]), (out[1], lse[1]))
    row = 1, slice(2, 3), slice(4, 5)
    alone = merged([x[row][..., 5:6] for x in outs], [x[row] for x in lses])
    assert_same_bits(alone, (out[row][..., 5:6], lse[row]))

    views = [
        outs[0].mT.contiguous().mT,
        torch.nn.functional.pad(outs[1], (1, 2))[..., 1:-2],
        outs[2].float(),
    ]
    in_nhd = merged([x.transpose(1, 2) for x in views], lses.mT.contiguous().mT, "NHD")
    assert_same_bits(in_nhd, (out.transpose(1, 2), lse))
    assert_same_bits(merged(None, lses)[1:], [lse])


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("second_half", [False, True])
def test_in_place_and_onto_the_second_half(device, layout, inplace, second_half):
    (first, other), (first_lse, other_lse) = merge_parts(device, 2, (2, 3, 6, 72))
    first, rows = first.float().nan_to_num(1), slice(3 * second_half, None)
    other, other_lse = other[:, :, rows], other_lse[:, :, rows]
    before, expected = ([first.clone(), first_lse.clone()] for _ in range(2))
    joined = merged([first[:, :, rows], other], [first_lse[:, :, rows], other_lse])
    expected[0][:, :, rows], expected[1][:, :, rows] = joined

    def laid_out(x):
        return x.transpose(1, 2) if layout == "NHD" else x

    outs, options = [laid_out(first), laid_out(other)], {"second_half": second_half}
    _, lse_alone = merged(None, [first_lse.clone(), other_lse], inplace=inplace, **options)
    out, lse = merged(outs, [first_lse, other_lse], layout, inplace=inplace, **options)
    assert_same_bits((laid_out(out), lse, lse_alone), (*expected, expected[1]))
    assert_same_bits((first, first_lse), expected if inplace else before)
    assert (out is outs[0] and lse is first_lse) == inplace


def test_shards_with_different_means_give_the_whole(device, precision):
    q, k, v = cases.gaussian(device, 100, 256)
    k = torch.cat([k[:, :, :128] + 1, k[:, :, 128:] - 1], 2)
    shards = zip(k.split([128, 0, 128], 2), v.split([128, 0, 128], 2), strict=True)
    results = [sageattn(q, *shard, return_lse=True, precision=precision) for shard in shards]
    cases.assert_close_to_exact(merged(*zip(*results, strict=True)), q, k, v, precision)
