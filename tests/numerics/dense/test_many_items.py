"""Calls with several blocks of queries for each multiprocessor.

On Hopper a thread block then hands one block's results out as it takes the next one's queries, and
`fast` has a kernel of its own for few keys. Each head alone does neither, and has the same bits.
"""

import pytest
import torch

from sageattn import sageattn
from support import cases, every_call
from support.witness import kernels_run

HEADS, QUERIES, KEYS = 12, 6100, 300


def unaligned_rows(q, k, v, recipe):
    return cases.attend(q[..., 1:], k[..., 1:], v[..., 1:], recipe)


def no_keys_for_most(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, window_size=(50, 0))


def bias_in_some_rows(q, k, v, recipe):
    bias = torch.zeros(QUERIES, KEYS, device=q.device)
    bias[128:192] = torch.linspace(0, 3, KEYS)
    return cases.attend(q, k, v, recipe, attn_mask=bias)


CALLS = [
    every_call.dense,
    every_call.causal,
    every_call.bool_mask,
    every_call.additive_mask,
    every_call.packed,
    every_call.two_calls,
    every_call.queries_later,
    every_call.block_mask,
    every_call.sparse,
    unaligned_rows,
    no_keys_for_most,
    bias_in_some_rows,
]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("call", CALLS)
def test_all_heads_together_have_the_bits_of_each_alone(gpu, precision, dim, call):
    q, k, v = cases.gaussian(gpu, QUERIES, KEYS, dim, heads=HEADS)
    together = call(q, k, v, precision)
    for head in range(HEADS):
        alone = call(*(x[:, head, None] for x in (q, k, v)), precision)
        cases.assert_same_bits([x[:, head, None] for x in together], alone)


@pytest.mark.parametrize(
    ("heads", "keys", "mask_rows", "kernel"),
    [
        (HEADS, KEYS, None, "fast_few_keys"),
        (HEADS, KEYS, 1, "fast_few_keys"),
        (HEADS, KEYS, QUERIES, "fast"),
        (1, KEYS, None, "fast"),
        (HEADS, 1025, None, "fast"),
    ],
)
def test_when_hopper_takes_its_kernel_for_few_keys(gpu, heads, keys, mask_rows, kernel):
    multiprocessors = torch.cuda.get_device_properties(gpu).multi_processor_count
    if cases.gpu_architecture().name != "sm90" or multiprocessors != 132:
        pytest.skip("the choice depends on the number of multiprocessors")
    q, k, v = cases.gaussian(gpu, QUERIES, keys, heads=heads)
    mask = mask_rows and q[0, 0, :mask_rows, :1] < k[0, 0, :, 0] + 1
    with kernels_run(gpu) as kernels:
        out = sageattn(q, k, v, attn_mask=mask, precision="fast", return_lse=True)
    assert f"attend_{kernel}" in kernels
    cases.assert_matches_reference(out, q, k, v, "fast", attn_mask=mask)
