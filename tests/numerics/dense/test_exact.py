"""Our unquantized kernels, against SDPA's math backend."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.bounds import ROUNDING
from support.cases import attend, gaussian

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("sharpness", [1, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), ROUNDING.items())
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.emulated(count=1)
def test_within_rounding_of_the_math_backend(gpu, dim, is_causal, dtype, tolerance, sharpness):
    q, k, v = gaussian(gpu, 1001, 1500, dim, batch=2, dtype=dtype)
    scale = sharpness * dim**-0.5
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale
        )
    out, _ = attend(q, k, v, "exact", is_causal=is_causal, sm_scale=scale)
    torch.testing.assert_close(out, expected, atol=tolerance, rtol=tolerance)


def test_bfloat16_values_keep_their_whole_range(gpu):
    q, k, v = gaussian(gpu, 300, 300)
    v[:, :, 200:] *= 2.0**100
    v[:, :, :200] *= 2.0**-100
    out, _ = attend(q, k, v, "exact", is_causal=True)
    early, _ = attend(q[:, :, :200], k[:, :, :200], v[:, :, :200], "exact", is_causal=True)
    assert out.isfinite().all() and early.all() and torch.equal(out[:, :, :200], early)
