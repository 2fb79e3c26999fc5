"""csrc/hip/platform.h keeps the promises that csrc/common relies on. Emulated."""

import functools
import re

import numpy
import pytest
import torch

from rdna.marks import needs_llvm
from rdna.runtime import GENERATIONS, Buffer, Module, Use, reads, writes
from rdna.toolchain import ROOT

# Of two inputs as floats, x and y, or as bits, a and b.
EXPRESSIONS = {
    "pack_float16": "pack_float16(x, y)",
    "pack_bfloat16": "pack_bfloat16(x, y)",
    "pack_float16_in_range": "pack_float16_in_range(x, y)",
    "pack_bfloat16_in_range": "pack_bfloat16_in_range(x, y)",
    "multiply_add_float16x2": "multiply_add_float16x2(a, b, b)",
    "unchanged": "(sync_warp(), end_scheduling_window(), held(a))",
    "counted_in_block": "counted_in_block(a % 3)",
    "count_bits": "count_bits(a)",
    "lowest_bit": "lowest_bit(a)",
    "low_bits": "low_bits(a - 70)",
    "lanes_where": "lanes_where(a % 32 < a / 32)",
    "from_lane": "from_lane(a, a * 7 % 32)",
    "float16_to_float": "float16_to_float(a)",
    "reciprocal": "reciprocal(x)",
    "square_root": "square_root(x)",
    "power_of_two": "power_of_two(x)",
    "binary_logarithm": "binary_logarithm(x)",
    "minimum": "minimum(x, y)",
    "maximum": "maximum(x, y)",
    "maximum_or_nan": "maximum_or_nan(x, y)",
    "maximum_int16x2": "maximum_int16x2(a, b)",
    "select_bytes": "select_bytes(a, b, 0x2741)",
    "is_finite": "int(is_finite(x))",
    "any_lane": "int(any_lane(a == 40))",
    "from_first_lane": "from_first_lane(a)",
    "position": "block_count() << 16 | block_index() << 8 | lane_index()",
    "through_shared_memory": "reversed_in_block(a)",
    **{f"shuffle_{lanes}": f"shuffle_xor(a, {lanes})" for lanes in (1, 2, 4, 8, 16, 21)},
}
THREADS = 64
SOURCE = """
#define EACH(name, ...)                                                 \\
  KERNEL(64) test_##name(const uint32_t* first, const uint32_t* second, uint32_t* out) { \\
    const int i = block_index() * 64 + thread_index();                  \\
    [[maybe_unused]] const uint32_t a = first[i], b = second[i];        \\
    [[maybe_unused]] const float x = as_float(a), y = as_float(b);      \\
    out[i] = __builtin_bit_cast(uint32_t, __VA_ARGS__);                 \\
  }
DEVICE uint32_t reversed_in_block(uint32_t a) {
  auto* words = reinterpret_cast<uint32_t*>(shared_memory<256>());
  words[thread_index()] = a + shared_address(words + 1);
  sync_block();
  return words[63 - thread_index()];
}
DEVICE int counted_in_block(int bin) {
  auto* counts = reinterpret_cast<int*>(shared_memory<256>());
  counts[thread_index()] = 0;
  sync_block();
  atomic_increment(&counts[bin]);
  sync_block();
  return counts[thread_index()];
}
KERNEL(64) test_atomics(uint32_t* words, uint32_t* tickets) {
  atomic_or(words + thread_index() / 16, 1 << thread_index() % 16 << block_index() * 12);
  tickets[block_index() * 64 + thread_index()] =
      __scoped_atomic_fetch_add(words + 4, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
#ifdef __GFX12__
EACH(pack_e4m3, pack_e4m3(x, y, -x, 0))
#endif
""" + "\n".join(f"EACH({name}, {text})" for name, text in EXPRESSIONS.items())

on_each_generation = pytest.mark.parametrize("target", GENERATIONS)


@functools.cache
def module(target):
    return Module.from_source(SOURCE, target)


def evaluate(target, name, first, second=None, dtype=torch.float32):
    out = torch.zeros(len(first), dtype=torch.int32)
    arguments = reads(first), reads(first if second is None else second), writes(out)
    blocks = len(first) // THREADS
    module(target).launch(f"test_{name}", *arguments, blocks=blocks)
    return out.view(dtype)


def every_value(dtype):
    bits = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


def around_every_tie(dtype):
    """Each value of a format, each midpoint, their float32 neighbours, and all sizes of float."""
    values = every_value(dtype).double()
    x = torch.cat([values, (values + values.roll(1)) / 2]).float()
    infinity = torch.tensor(torch.inf)
    sizes = every_value(torch.bfloat16).float()
    return torch.cat([x, x.nextafter(infinity), x.nextafter(-infinity), sizes])


def saturated(x, dtype):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def assert_same(x, y, rtol=0.0, atol=0.0):
    torch.testing.assert_close(x.double(), y.double(), rtol=rtol, atol=atol, equal_nan=True)


def test_both_platforms_have_the_same_names():
    def names(vendor):
        text = next(ROOT.glob(f"csrc/{vendor}/**/platform.h")).read_text()
        kinds = (
            r"^DEVICE \S+ (\w+)\(|^SAGEATTN_\w+\((\w+),|^constexpr \w+ (\w+)|^#define ([A-Z_]+) "
        )
        return {"".join(groups) for groups in re.findall(kinds, text, re.MULTILINE)}

    assert {"sync_block", "reciprocal", "kWarpLanes", "SHARED"} <= names("cuda")
    assert names("cuda") - names("hip") == {
        "dynamic_shared_memory",
        "thread_index_anew",
    }  # for cuda/


@needs_llvm
@on_each_generation
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packing_rounds_to_nearest_keeps_nan_and_saturates(target, dtype):
    x = around_every_tie(dtype)
    name = f"pack_{str(dtype).removeprefix('torch.')}"
    pairs = torch.stack([x, x.flip(0)], 1).flatten()
    assert_same(evaluate(target, name, x, x.flip(0), dtype), saturated(pairs, dtype))
    assert_same(evaluate(target, f"{name}_in_range", x, x.flip(0), dtype), pairs.to(dtype))


@needs_llvm
def test_packing_e4m3_does_so_too():
    dtype = torch.float8_e4m3fn
    x = around_every_tie(dtype)
    expected = saturated(torch.stack([x, x.flip(0), -x, torch.zeros_like(x)], 1), dtype)
    assert_same(evaluate("gfx1201", "pack_e4m3", x, x.flip(0), dtype).view(-1, 4), expected)


@needs_llvm
def test_gfx11_refuses_to_compile_e4m3():
    with pytest.raises(RuntimeError, match="gfx11 has no E4M3"):
        Module.from_source("KERNEL(32) f(float* x) { *x = pack_e4m3(*x, 0, 0, 0); }", "gfx1100")


@needs_llvm
@on_each_generation
def test_every_float16_widens_and_multiplies(target):
    halves = every_value(torch.float16)
    a, b = halves.view(torch.int32), halves.roll(12345).view(torch.int32)
    x, y = (each.double().numpy() for each in (halves, halves.roll(12345)))
    with numpy.errstate(all="ignore"):  # torch would round to float32 first
        expected = torch.from_numpy((x * y + y).astype("float16"))
    assert_same(evaluate(target, "multiply_add_float16x2", a, b, torch.float16), expected)
    assert_same(evaluate(target, "float16_to_float", halves.view(torch.int16).int()), halves)


@needs_llvm
@on_each_generation
def test_approximations_over_the_whole_range(target):
    x = every_value(torch.bfloat16).float()
    assert_same(evaluate(target, "reciprocal", x), 1 / x, rtol=2e-7, atol=2.0**-149)

    def flushed(values):
        return values.where(~(values.abs() < torch.finfo(torch.float32).smallest_normal), 0)

    assert_same(evaluate(target, "square_root", x), flushed(x).sqrt(), rtol=2e-7)
    assert_same(evaluate(target, "binary_logarithm", x), flushed(x).log2(), rtol=2e-7)
    assert_same(evaluate(target, "power_of_two", x), flushed(x.exp2()), rtol=2e-7)


@needs_llvm
@on_each_generation
def test_which_extremes_skip_a_nan(target):
    signalling = torch.tensor([0x7F800001], dtype=torch.int32).view(torch.float32)
    values = torch.cat(
        [torch.tensor([0, 1e-40, -2, 3, torch.inf, -torch.inf, torch.nan]), signalling]
    )
    x, y = values.repeat(8), values.repeat_interleave(8)
    assert_same(evaluate(target, "minimum", x, y), torch.fmin(x.double(), y.double()))
    assert_same(evaluate(target, "maximum", x, y), torch.fmax(x.double(), y.double()))
    assert_same(evaluate(target, "maximum_or_nan", x, y), torch.maximum(x, y))
    assert_same(evaluate(target, "is_finite", x, dtype=torch.int32), x.isfinite())


@needs_llvm
@on_each_generation
def test_bytes_and_pairs(target):
    a, b = torch.randint(-(2**31), 2**31, (2, 64), generator=torch.Generator().manual_seed(0)).int()
    both = torch.stack([a, b], 1).view(torch.uint8)
    selected = evaluate(target, "select_bytes", a, b, torch.uint8)
    assert torch.equal(selected.view(-1, 4), both[:, [1, 4, 7, 2]])
    larger = torch.maximum(a.view(torch.int16), b.view(torch.int16))
    assert torch.equal(evaluate(target, "maximum_int16x2", a, b, torch.int16), larger)


@needs_llvm
@on_each_generation
def test_lanes_and_blocks(target):
    i = torch.arange(3 * THREADS, dtype=torch.int32)
    expected = {
        "any_lane": (i // 32 == 1).int(),
        "unchanged": i,
        "counted_in_block": torch.cat([(x % 3).bincount(minlength=64) for x in i.split(64)]).int(),
        "lanes_where": (1 << i // 32) - 1,
        "from_lane": i // 32 * 32 + i * 7 % 32,
        "count_bits": sum(i >> bit & 1 for bit in range(8)),
        "lowest_bit": (i & -i).log2().clamp_min(-1).int(),
        "low_bits": ((1 << (i.long() - 70).clamp(0, 32)) - 1).int(),
        "from_first_lane": i // 32 * 32,
        "position": 3 << 16 | i // THREADS << 8 | i % 32,
        "through_shared_memory": (i ^ THREADS - 1) + 4,
        **{f"shuffle_{lanes}": i ^ lanes for lanes in (1, 2, 4, 8, 16, 21)},
    }
    for name, values in expected.items():
        assert torch.equal(evaluate(target, name, i, dtype=torch.int32), values), name


@needs_llvm
@on_each_generation
def test_atomics_lose_nothing(target):
    words, tickets = torch.zeros(5, dtype=torch.int32), torch.zeros(2 * THREADS, dtype=torch.int32)
    arguments = Buffer(words, Use.INPUT_AND_OUTPUT), writes(tickets)
    module(target).launch("test_atomics", *arguments, blocks=2)
    assert words.tolist() == [2**28 - 1] * 4 + [len(tickets)]
    assert sorted(tickets.tolist()) == list(range(len(tickets)))
