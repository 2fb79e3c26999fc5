"""Ordinary inputs, over every option and around every tile boundary."""

import pytest
import torch

from sageattn import sageattn
from support.bounds import COSINE, RELATIVE_L1
from support.cases import assert_matches_reference, attend, check, cosine, gaussian, relative_l1
from support.oracle import exact

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_gaussian(device, recipe, dim, is_causal, dtype):
    q, k, v = gaussian(device, 1100, 1100, dim, dtype=dtype)
    out = check(q, k, v, recipe, is_causal=is_causal)
    assert cosine(out, exact(q, k, v, is_causal)[0]) >= COSINE[recipe]


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 700), (15, 127), (64, 128), (127, 129), (129, 2), (193, 257), (385, 77), (1001, 503)],
)
def test_tails(device, recipe, queries, keys, dim, is_causal):
    check(*gaussian(device, queries, keys, dim, batch=2), recipe, is_causal=is_causal)


@pytest.mark.parametrize("dim", [8, 36, 40, 63, 80, 96, 127, 160, 255])
def test_tails_of_padded_head_dims(device, recipe, dim):
    check(*gaussian(device, 200, 300, dim), recipe)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 1), (6, 2), (6, 3)])
def test_grouped_heads(device, recipe, heads, kv_heads, is_causal):
    q, k, v = gaussian(device, 260, 390, 64, batch=2, heads=heads, kv_heads=kv_heads)
    check(q, k, v, recipe, is_causal=is_causal)


@pytest.mark.parametrize("scale", [0.03, -0.09])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_scale(device, recipe, scale, is_causal):
    check(*gaussian(device, 300, 300), recipe, sm_scale=scale, is_causal=is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys", "dim"),
    [
        (3, 47, 700, 1300, 128),
        (3, 47, 700, 100, 64),
        (1, 7, 300, 40000, 128),
        (70, 30, 3, 9, 64),
        (3, 25, 300, 900, 256),
    ],
)
def test_more_work_than_multiprocessors(recipe, batch, heads, queries, keys, dim, is_causal):
    check(*gaussian("cuda", queries, keys, dim, batch, heads), recipe, is_causal=is_causal)


def test_scores_that_keep_rising(device, recipe):
    """The running sums are rescaled again and again, over a range of 100 octaves."""
    q, k, v = gaussian(device, 128, 4096)
    q[..., 0], k[..., 0] = 20, torch.linspace(-20, 20, 4096)
    result = attend(q, k, v, recipe)
    assert_matches_reference(result, q, k, v, recipe)
    assert cosine(result[0], exact(q, k, v)[0]) >= (0.98 if recipe == "fp8" else 0.998)


def test_causal_mask_starts_at_the_top_left(device, precision):
    q, k, v = gaussian(device, 2, 300)
    out = check(q, k, v, precision, is_causal=True)
    assert relative_l1(out[:, :, 0], v[:, :, 0]) <= RELATIVE_L1[precision]


def test_shards_merge_by_their_lse(device, precision):
    q, k, v = gaussian(device, 256, 1024)
    k[:, :, :512] += 1
    k[:, :, 512:] -= 1
    outs, lses = zip(
        *(attend(q, *kv, precision) for kv in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)),
        strict=True,
    )
    merged = (torch.stack(outs) * torch.stack(lses).softmax(0)[..., None]).sum(0)
    assert relative_l1(merged, exact(q, k, v)[0]) <= RELATIVE_L1[precision]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("sharpness", [0.01, 1, 8, 100])
def test_lse_is_within_its_stated_tolerance(device, recipe, sharpness, dim):
    q, k, v = gaussian(device, 512, 512, dim)
    scale = sharpness * dim**-0.5
    options = {"is_causal": True, "sm_scale": scale}
    error = attend(q, k, v, recipe, **options)[1] - exact(q, k, v, **options)[1]
    reach = scale * q.float().norm(dim=-1) * k.float().norm(dim=-1).amax(-1, keepdim=True)
    quantized = (0.05 + 0.01 * reach) * (3 if recipe == "fp8" else 1)
    assert (error.abs() <= (0.004 + 1e-6 * reach if recipe == "exact" else quantized)).all()


def test_lse_has_no_bias(device, precision):
    q, k, v = gaussian(device, 512, 2048)
    assert abs((attend(q, k, v, precision)[1] - exact(q, k, v)[1]).mean()) <= 0.002


def test_asking_for_lse_changes_nothing(device, precision):
    q, k, v = gaussian(device, 200, 300)
    assert torch.equal(sageattn(q, k, v, precision=precision), attend(q, k, v, precision)[0])


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("precision", ["auto", "exact", "fast", "accurate"])
@pytest.mark.emulated(count=0)  # most run no kernel
class TestLengthsOfZeroAndOne:
    @pytest.mark.parametrize(("batch", "heads", "queries"), [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
    def test_no_queries(self, device, precision, is_causal, batch, heads, queries):
        q, k, v = gaussian(device, queries, 7, batch=batch, heads=heads)
        out, lse = sageattn(q, k, v, "HND", is_causal, None, True, precision=precision)
        assert out.shape == q.shape and lse.shape == q.shape[:-1]
        assert sageattn(q, k, v, "HND", is_causal, precision=precision).shape == q.shape

    def test_no_keys(self, device, precision, is_causal):
        q, k, v = gaussian(device, 5, 0)
        out, lse = sageattn(q, k, v, "HND", is_causal, None, True, precision=precision)
        assert torch.equal(out, torch.zeros_like(q)) and lse.isneginf().all()
        assert torch.equal(sageattn(q, k, v, "HND", is_causal, precision=precision), out)

    @pytest.mark.parametrize("queries", [1, 200])
    def test_one_key(self, device, precision, is_causal, queries):
        q, k, v = gaussian(device, queries, 1)
        out, lse = sageattn(q, k, v, "HND", is_causal, None, True, precision=precision)
        torch.testing.assert_close(out, v.expand_as(q))
        torch.testing.assert_close(lse.double(), exact(q, k, v)[1], atol=1e-3, rtol=0)
