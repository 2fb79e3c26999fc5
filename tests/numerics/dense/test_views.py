"""Tensors as hosts pass them. Each view must give the bits of its contiguous copy."""

import itertools

import pytest
import torch

from sageattn import sageattn
from support.cases import assert_same_bits, attend, gaussian, relative_l1
from support.oracle import exact

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]


def nhd_memory(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def third_of_a_fused_buffer(x):
    return torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2)


def offset_by_one(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


def odd_batch_stride(x):
    return x.new_empty(x.shape[0], x[0].numel() + 1)[:, 1:].view_as(x).copy_(x)


def every_other_channel(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def channels_first(x):
    return x.mT.contiguous().mT


VIEWS = [
    nhd_memory,
    third_of_a_fused_buffer,
    offset_by_one,
    odd_batch_stride,
    every_other_channel,
    channels_first,
]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("view", VIEWS)
def test_tails_of_views(device, recipe, view, dim):
    tensors = gaussian(device, 150, 270, dim, batch=2, heads=4, kv_heads=2)
    views = [view(x) for x in tensors]
    assert_same_bits(attend(*views, recipe), attend(*tensors, recipe))
    assert_same_bits(views, tensors)  # inputs are never written


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.emulated(count=0)  # it is partly of SDPA
def test_views_through_sdpa(device, view, return_lse):
    tensors = gaussian(device, 150, 270, batch=2, heads=4, kv_heads=2)
    result = sageattn(*(view(x) for x in tensors), return_lse=return_lse)
    assert relative_l1(result[0] if return_lse else result, exact(*tensors)[0]) <= 0.005


def test_keys_and_values_expanded_over_the_batch(device, precision):
    q, k, v = gaussian(device, 150, 270, batch=3)
    k, v = k[:1].expand_as(k), v[:1].expand_as(v)
    assert_same_bits(attend(q, k, v, precision), attend(q, k.clone(), v.clone(), precision))


def test_nhd_layout(device, precision):
    tensors = gaussian(device, 150, 270, batch=2, heads=4, kv_heads=2)
    out, lse = attend(
        *(x.transpose(1, 2).contiguous() for x in tensors), precision, tensor_layout="NHD"
    )
    assert out.is_contiguous()
    assert_same_bits((out.transpose(1, 2), lse), attend(*tensors, precision))


def test_batch_stride_past_32_bits(device, precision):
    tensors = gaussian(device, 150, 270)
    views = [x.as_strided(x.shape, (2**32, *x.stride()[1:])) for x in tensors]
    assert_same_bits(attend(*views, precision), attend(*tensors, precision))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((1, 1, 4200, 128), (0, 0, 2**20, 1)),
        ((1, 2, 300, 128), (0, 2**32, 384, 1)),
        ((2, 1, 300, 128), (2**32, 0, 384, 1)),
    ],
    ids=["rows", "heads", "batch"],
)
def test_offsets_past_32_bits(precision, shape, strides):
    tensors = gaussian("cuda", shape[2], shape[2], batch=shape[0], heads=shape[1])
    buffer = tensors[0].new_empty(4200 * 2**20)
    views = [buffer.as_strided(shape, strides, 128 * i).copy_(x) for i, x in enumerate(tensors)]
    result = attend(*views, precision)
    del buffer, views
    torch.cuda.empty_cache()  # other test processes may share the GPU
    assert_same_bits(result, attend(*tensors, precision))


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("precision", ["fast", "accurate", "exact"])
@pytest.mark.emulated(count=0)  # it is partly of SDPA
def test_output_has_the_memory_order_of_q(device, precision, return_lse):
    q, k, v = gaussian(device, 20, 30, 64, batch=2, heads=3)
    for order in itertools.permutations(range(4)):
        dense = torch.empty_permuted(q.shape, order, dtype=q.dtype, device=device).copy_(q)
        result = sageattn(dense, k, v, return_lse=return_lse, precision=precision)
        assert (result[0] if return_lse else result).stride() == dense.stride()
        assert not return_lse or result[1].is_contiguous()
    out = sageattn(third_of_a_fused_buffer(q), k, v, precision=precision)
    assert out.transpose(1, 2).is_contiguous()
