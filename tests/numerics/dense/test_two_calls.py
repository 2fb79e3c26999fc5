"""The numbers of `quantize` and `attend`."""

import pytest
import torch

import sageattn
from sageattn._cli import shapes
from support.bounds import RELATIVE_L1
from support.cases import (
    assert_close_to_exact,
    assert_near_reference,
    assert_same_bits,
    gaussian,
    keywords_of,
    reference_of,
    relative_l1,
)
from support.oracle import exact

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]


@pytest.mark.parametrize("masking", ["none", "causal", "bias"])
@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (333, 40), (333, 128), (200, 256)])
def test_tails_give_the_bits_of_one_call(device, recipe, queries, dim, masking):
    tensors = gaussian(device, queries, 500, dim, batch=2, heads=4, kv_heads=2)
    options = keywords_of(recipe) | {"sm_scale": -(dim**-0.5), "window_size": (400, -1)}
    options["is_causal"] = masking == "causal"
    if masking == "bias":
        options["attn_mask"] = torch.linspace(0, 9, 500, device=device).sin()
    expected = sageattn.sageattn(*tensors, return_lse=True, **options)
    quantized = sageattn.quantize(*tensors, **options)
    for x in tensors:
        x.fill_(torch.nan)
    for _ in range(2):
        assert_same_bits(sageattn.attend(quantized, return_lse=True), expected)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("sample_rows", [None, 50])
def test_tails_of_many_queries_on_one_cache(device, precision, sample_rows, is_causal):
    q, k, v = gaussian(device, 700, 500, batch=2, heads=4, kv_heads=2)
    options = {"attn_mask": torch.arange(500, device=device) < 430, "is_causal": is_causal}
    v[:, :, 430:] = 1e4
    sample = sample_rows and q[:, :, :sample_rows]
    quantized = sageattn.quantize(None, k, v, query_sample=sample, precision=precision, **options)
    for part in (q, q[:, :, 77:200]):
        result = sageattn.attend(quantized, part, return_lse=True)
        assert_close_to_exact(result, part, k, v, precision, **options)
        rows = q[:, :, : sample_rows or 0]  # on the CPU, this shows that the sample is passed on
        expected = reference_of(q, precision)(part, k, v, query_sample=rows, **options)
        assert_near_reference(result, expected, precision)
        assert [(x.shape, x.dtype) for x in result] == [(x.shape, x.dtype) for x in expected]


def test_a_sample_of_queries_restores_the_balance(device, precision):
    q, k, v = gaussian(device, 256, 2048)
    k[..., :4] *= 30
    q[..., :4] /= 30
    q[..., 4:8] *= 30
    k[..., 4:8] /= 30

    def error(sample):
        quantized = sageattn.quantize(None, k, v, query_sample=sample, precision=precision)
        return relative_l1(sageattn.attend(quantized, q), exact(q, k, v)[0])

    assert error(q[:, :, :64]) <= min(RELATIVE_L1[precision], 0.9 * error(None))


@pytest.mark.gpu
def test_it_holds_half_of_the_inputs_memory():
    before = torch.cuda.memory_allocated()
    tensors = shapes.NAMED["flux"].inputs("cuda")
    inputs = torch.cuda.memory_allocated() - before
    quantized = sageattn.quantize(*tensors, precision="fast")
    del tensors
    assert torch.cuda.memory_allocated() - before <= 0.56 * inputs
    assert sageattn.attend(quantized).isfinite().all()
