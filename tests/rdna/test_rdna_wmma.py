"""Each wrapper of csrc/hip/wmma.h on one tile, emulated. Inputs are small, so sums are exact."""

import functools

import pytest
import torch

from rdna.marks import needs_llvm
from rdna.runtime import GENERATIONS, TARGETS, Module, reads, writes

pytestmark = needs_llvm

SOURCE = """
template <int kBytes>
DEVICE auto load_row(const uint8_t* matrix, int row) {
  return Wmma::load<kBytes>([&](int byte) { return matrix + row * 16 * kBytes + byte; });
}
template <class Sum>
DEVICE Sum& entry(Sum* matrix, int i) {
  return matrix[(Wmma::first_result() + i) * 16 + Wmma::b_row()];
}

// `chained` gets B as a product leaves it: 8 adjacent elements of a row in each lane.
#define PRODUCT(name, kBytes, Sum)                                                             \\
  KERNEL(32) name(const uint8_t* a, const uint8_t* b, const Sum* c, Sum* plain, Sum* chained) { \\
    Sum first[8], second[8];                                                                   \\
    for (int i = 0; i < 8; ++i) first[i] = second[i] = entry(c, i);                            \\
    const auto rows = load_row<kBytes>(a, Wmma::a_row());                                      \\
    const uint8_t* results = b + (Wmma::b_row() * 16 + Wmma::first_result()) * kBytes;         \\
    Wmma::name(first, rows, load_row<kBytes>(b, Wmma::b_row()));                               \\
    Wmma::name(second, rows, Wmma::from_results<kBytes>((const uint32_t*)results));            \\
    for (int i = 0; i < 8; ++i) entry(plain, i) = first[i], entry(chained, i) = second[i];     \\
  }
PRODUCT(int8, 1, int)
PRODUCT(int8_by_uint8, 1, int)
PRODUCT(float16, 2, float)
PRODUCT(bfloat16, 2, float)
#ifdef __GFX12__
PRODUCT(e4m3, 1, float)
#endif
"""

DTYPES = {
    "int8": (torch.int8, torch.int8),
    "int8_by_uint8": (torch.int8, torch.uint8),
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "e4m3": (torch.float8_e4m3fn, torch.float8_e4m3fn),
}
CASES = [
    (target, name)
    for target in TARGETS
    for name in (DTYPES if target in GENERATIONS else ["int8"])
    if name != "e4m3" or target.startswith("gfx12")
]


@functools.cache
def module(target):
    return Module.from_source(SOURCE, target)


def tile(dtype, seed):
    """Every byte of an integer type, or eighths up to 16."""
    order = torch.randperm(256, generator=torch.Generator().manual_seed(seed)).view(16, 16)
    return ((order - 128) / 8 if dtype.is_floating_point else order).to(dtype)


@pytest.mark.parametrize(("target", "name"), CASES)
def test_a_product_is_exact(target, name):
    a, b = (tile(dtype, seed) for seed, dtype in enumerate(DTYPES[name]))
    c = tile(torch.float32 if a.is_floating_point() else torch.int32, 2)
    plain, chained = torch.zeros_like(c), torch.zeros_like(c)
    module(target).launch(name, reads(a), reads(b), reads(c), writes(plain), writes(chained))
    expected = a.double() @ b.double().T + c
    assert torch.equal(plain.double(), expected)
    assert torch.equal(chained.double(), expected)


@pytest.mark.parametrize(("target", "name"), [("gfx1100", "float16"), ("gfx1201", "e4m3")])
def test_subnormals_count_and_a_nan_stays_in_its_row(target, name):
    dtype = DTYPES[name][0]
    least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    a, b, c = torch.full((16, 16), least), tile(dtype, 0), torch.zeros(16, 16)
    a[5, 9] = torch.nan
    plain, chained = torch.zeros_like(c), torch.zeros_like(c)
    arguments = reads(a.to(dtype)), reads(b), reads(c), writes(plain), writes(chained)
    module(target).launch(name, *arguments)
    torch.testing.assert_close(plain, a @ b.float().T, rtol=0, atol=0, equal_nan=True)
