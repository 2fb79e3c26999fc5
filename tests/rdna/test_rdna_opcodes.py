"""The interpreter's arithmetic against a second reader of the ISA: the compiler.

The same expressions are compiled for the host and for each GPU, where they run once on the vector
unit and once on the scalar unit. What the compiler never picks is tested in assembly.
"""

import ctypes
import functools
import itertools

import pytest
import torch

from rdna import toolchain
from rdna.marks import needs_llvm
from rdna.runtime import GENERATIONS, Module, reads, writes

pytestmark = needs_llvm

# Three inputs, seen as each type.
VARIABLES = {
    "u32": "abc", "i32": "ijk", "u64": "ABC", "i64": "IJK", "u16": "def", "i16": "lmn",
    "float": "xyz", "f16": "uvw", "u16x2": "PQR", "i16x2": "LMN", "f16x2": "UVW",
}  # fmt: skip

BITWISE = """
    ~{0}; {0} & {1}; {0} | {1}; {0} ^ {1}; {0} & ~{1}; {0} | ~{1}; ~({0} & {1}); ~({0} | {1});
    ~({0} ^ {1}); {0} | {1} | {2}; {0} ^ {1} ^ {2}; ({0} & {1}) | {2}; ({0} & {1}) | (~{0} & {2})
"""
SUMS = "{0} + {1}; {0} - {1}; {0} + 1000; 77 - {0}; {0} * {1}; {0} * 1000; {0} * {1} + {2}"
ORDERINGS = """
    MIN({0}, {1}); MAX({0}, {1}); MIN(MIN({0}, {1}), {2}); MAX(MAX({0}, {1}), {2});
    MAX(MIN({0}, {1}), {2}); MIN(MAX({0}, {1}), {2}); MAX(MIN({0}, {1}), MIN(MAX({0}, {1}), {2}))
"""
COMPARISONS = """
    {0} < {1}; {0} <= {1}; {0} == {1}; {0} != {1}; {0} >= {1}; {0} > {1};
    {0} < {1} ? {2} : {0}; {0} <= {1} ? {2} : {0}; {0} >= {1} ? {2} : {0}; {0} > 1000 ? {1} : {2}
"""
SATURATING = "E(add_sat)({0}, {1}); E(sub_sat)({0}, {1})"
FLOATS = """
    {0} + {1}; {0} - {1}; {0} * {1}; -{0} * E(abs)({1}); E(fma)({0}, {1}, {2});
    E(fma)({0}, -{1}, -E(abs)({2})); {0} * 2; {0} + 3
"""
UNORDERED = """
    !({0} < {1}); !({0} <= {1}); !({0} > {1}); !({0} >= {1}); {0} < {1} || {0} > {1};
    !({0} < {1} || {0} > {1}); __builtin_isunordered({0}, {1}); !__builtin_isunordered({0}, {1});
    __builtin_isfpclass({0}, 0x155); __builtin_isfpclass({0}, 0x0cc);
    __builtin_isfpclass({0}, 0x31a)
"""
OTHERS = """
    a << b % 32; a >> b % 32; i >> b % 32; A << b % 64; A >> b % 64; I >> b % 64;
    u16(d + e); u16(d - e); u16(u32(d) * e); u16(u32(d) * e + f);
    u16(d << e % 16); u16(d >> e % 16); i16(l >> e % 16);
    P << (Q & 15); P >> (Q & 15); L >> (M & 15);
    (a << 1) + b; (a << 2) + b; (a << 3) + b; (a << 4) + b; (a + b) << 5; a << 7 | b; a + b + c;
    (a ^ b) + c; a >> 5 & 0x7ff; i32(a << 9) >> 20; I << 20 >> 20; i32((signed char)a); i32(l) + j;
    ((1u << a % 32) - 1) << b % 32; a | 1u << 20; a & ~(1u << 20); a & 1 << 9 ? b : c;
    u32((u64(a) << 32 | b) >> c % 32); __builtin_bswap32(a); __builtin_bitreverse32(a);
    __builtin_popcount(a) + b; __builtin_popcountll(A); a ? __builtin_clz(a) : -1;
    a ? __builtin_ctz(a) : -1; A ? __builtin_clzll(A) : -1; A ? __builtin_ctzll(A) : -1;
    (a & 0xffff) | b << 16; u16x2{u16(a), u16(b >> 16)}; u16x2{u16(a >> 16), u16(b)};
    u16x2{u16(a >> 16), u16(b >> 16)}; P.yx + Q; P.xx * Q.yy; u32(d) * e + c; i32(l) * m + c;
    u32(u64(a) * b >> 32); i32(i64(i) * j >> 32); u64(a) * b + C; i64(i) * j + C; E(abs)(i | 1);
    (a >> 8) * (b >> 8); u32(i >> 8) * u32(j >> 8); (a >> 8) * (b >> 8) + c;
    u32(i >> 8) * u32(j >> 8) + c; u64(a >> 8) * (b >> 8); i64(i >> 8) * (j >> 8);
    a / (b | 1); a % (b | 1); (i | 1) / (j | 1); A / (B | 1); (I | 1) % (J | 1); a / 7;
    x / y; 1 / x; __builtin_sqrtf(x); E(floor)(x); E(ceil)(x); E(trunc)(x); E(roundeven)(x);
    __builtin_fmaf(x, y, 3); __builtin_fmaf(x, 3, y); __builtin_ldexpf(x, j % 300);
    float(a); float(i); float(I); float(a & 255); float(a >> 8 & 255); float(a >> 16 & 255);
    float(a >> 24); E(abs)(x) < 2e9f ? i32(x) : 0; x >= 0 && x < 4e9f ? u32(x) : 0;
    float(u); float(U.y); f16(x); f16x2{f16(x), f16(y)}; f16x2{-u, v}; U.yx * -V;
    __builtin_fmaf(U.y, v, z); __builtin_fmaf(x, -V.y, E(abs)(w)); f16(__builtin_fmaf(u, V.y, z));
    f16x2{w, f16(__builtin_fmaf(u, v, z))}; MIN(MAX(x + y, 0.f), 1.f) + 0
"""


def expressions():
    groups = {
        BITWISE: ["u16", "u32", "u64"],
        SUMS: ["u32", "u64", "u16x2"],
        ORDERINGS: ["u16", "i16", "u32", "i32", "i16x2", "u16x2"],
        SATURATING: ["u16", "i16", "u32", "i32"],
        COMPARISONS: ["u16", "i16", "u32", "i32", "u64", "i64", "float", "f16"],
        FLOATS: ["float", "f16", "f16x2"],
        UNORDERED: ["float", "f16"],
        # Adding zero hides which of two zeros a minimum picks. C++ leaves that open.
        ORDERINGS.replace(";", " + 0;") + " + 0": ["float", "f16"],
        ORDERINGS.replace("MIN", "E(minimum)").replace("MAX", "E(maximum)"): ["float", "f16"],
    }
    texts = [text.format(*VARIABLES[kind]) for text, kinds in groups.items() for kind in kinds]
    return [" ".join(text.split()) for text in ";".join([*texts, OTHERS]).split(";")]


PRELUDE = """
using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
using i16 = short; using i32 = int; using i64 = long long; using f16 = _Float16;
template <class T> using Pair = T __attribute__((ext_vector_type(2)));
using u16x2 = Pair<u16>; using i16x2 = Pair<i16>; using f16x2 = Pair<f16>;
#define E(name) __builtin_elementwise_##name
#define MIN E(min)
#define MAX E(max)

template <class T> DEVICE T as(u64 bits) {
  T x;
  __builtin_memcpy(&x, &bits, sizeof(x));
  return x;
}
template <class T> DEVICE u64 bits_of(T x) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof(x));
  return bits;
}
// All NaNs count as one.
template <class T> DEVICE u64 result(T x) { return bits_of(x); }
DEVICE u64 result(float x) { return x != x ? ~0u : bits_of(x); }
DEVICE u64 result(f16 x) { return x != x ? 0xffff : bits_of(x); }
DEVICE u64 result(f16x2 x) { return result(x.x) | result(x.y) << 16; }
"""
# `hide` keeps the expressions from being hoisted out of their loop, and merged.
ON_HOST = """
extern "C" void on_host(const u64* in, u64* out, int count) {
  for (int i = 0; i < count; ++i) evaluate(in + 3 * i, out + kCount * i, [](u64&) {});
}
"""
ON_GPU = """
KERNEL(32) on_vector(const u64* __restrict in, u64* __restrict out) {
  const int i = 32 * block_index() + thread_index();
  evaluate(in + 3 * i, out + kCount * i, [](u64& x) { asm volatile("" : "+v"(x)); });
}
KERNEL(1) on_scalar(const u64* __restrict in, u64* __restrict out) {
  const int i = block_index();
  evaluate(in + 3 * i, out + kCount * i, [](u64& x) { asm volatile("" : "+s"(x)); });
}
"""


def shared_source():
    views = "".join(
        f"[[maybe_unused]] const auto {name} = as<{kind}>(inputs[{i}]);"
        for kind, names in VARIABLES.items()
        for i, name in enumerate(names)
    )
    cases = "\n".join(
        f"case {row}: out[row] = result({text}); break;" for row, text in enumerate(expressions())
    )
    return f"""{PRELUDE}
        constexpr int kCount = {len(expressions())};
        template <class Hide> DEVICE void evaluate(const u64* in, u64* out, Hide hide) {{
          u64 inputs[] = {{in[0], in[1], in[2]}};
          _Pragma("nounroll") for (int row = 0; row < kCount; ++row) {{
            for (u64& x : inputs) hide(x);
            {views}
            switch (row) {{ {cases} }}
          }}
        }}
    """


@functools.cache
def inputs():
    """All pairs of edge cases, and random bits. No NaN signals: C++ says little about those."""
    generator = torch.Generator().manual_seed(0)
    edges = [0, 1, -1, 1000, 0x7FFF, 0x8000, 0x3C00, 0x7C00, 0xFC00, 0x7BFF, 2**31 - 1, -(2**31)]
    floats = torch.tensor([1, -1.5, 2.5, 65520, 1e-38, 3e38, torch.inf, -torch.inf, torch.nan])
    edges = [*edges, *floats.view(torch.int32).tolist(), 2**32, 2**63 - 1, -(2**63)]
    x = torch.randint(-(2**63), 2**63 - 1, (2048, 3), generator=generator)
    x[: len(edges) ** 2, :2] = torch.tensor(list(itertools.product(edges, edges)))
    x[-512:].view(torch.float32).normal_(generator=generator)
    x[-256:].view(torch.float16).normal_(generator=generator)
    x.view(torch.int16)[x.view(torch.float16).isnan()] |= 1 << 9
    x.view(torch.int32)[x.view(torch.float32).isnan()] |= 1 << 22
    return x


@functools.cache
def on_host():
    source = "#define DEVICE static inline\n" + shared_source() + ON_HOST
    out = torch.zeros(len(inputs()), len(expressions()), dtype=torch.int64)
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)  # for its conversions to float16
    pointers = (ctypes.c_void_p(x.data_ptr()) for x in (inputs(), out))
    ctypes.CDLL(str(toolchain.compile_for_host(source))).on_host(*pointers, len(out))
    return out


@pytest.mark.parametrize("target", GENERATIONS)
@pytest.mark.parametrize(("kernel", "threads"), [("on_vector", 32), ("on_scalar", 1)])
def test_expressions_agree_with_the_host(target, kernel, threads):
    expected = on_host()
    out = torch.zeros_like(expected)
    module = Module.from_source(shared_source() + ON_GPU, target)
    module.launch(kernel, reads(inputs()), writes(out), blocks=len(out) // threads)
    wrong = [
        f"{text} of {[hex(x) for x in inputs()[row].tolist()]}: "
        f"{out[row, column]:#x}, not {expected[row, column]:#x}"
        for column, text in enumerate(expressions())
        for row in (out[:, column] != expected[:, column]).nonzero()[:1, 0]
    ]
    assert not wrong, "\n".join(wrong)


# v1 is the lane's number, v2 is 0x11223344, and v3 starts as 0xaabbccdd and is the result.
ASSEMBLY = {
    "v_mov_b32 v3, v1 quad_perm:[2,0,3,3]": lambda i: i // 4 * 4 + (2, 0, 3, 3)[i % 4],
    "v_mov_b32 v3, v1 row_ror:3": lambda i: i // 16 * 16 + (i - 3) % 16,
    "v_mov_b32 v3, v1 row_share:5": lambda i: i // 16 * 16 + 5,
    "v_sub_nc_u32 v3, v1, v1 row_xmask:6": lambda i: (i ^ 6) - i,
    "s_mov_b32 s8, 0x89abcdef; v_permlane16_b32 v3, v1, s8, 0x01234567": lambda i: i ^ 15,
    "s_mov_b32 s8, 0x89abcdef; v_permlanex16_b32 v3, v1, s8, 0x01234567": lambda i: i ^ 31,
    "v_mul_u32_u24 v4, 12, v1; ds_bpermute_b32 v3, v4, v1 offset:4": lambda i: (3 * i + 1) % 32,
    "v_readlane_b32 s8, v1, 9; v_writelane_b32 v3, s8, 2": lambda i: 9 if i == 2 else 0xAABBCCDD,
    "v_mov_b32 v4, v1; v_swap_b32 v3, v4; v_sub_nc_u32 v3, v4, v3": lambda i: 0xAABBCCDD - i,
    "v_dual_mov_b32 v2, v1 :: v_dual_mov_b32 v3, v2": lambda i: 0x11223344,
    "v_cvt_f16_f32 v3, 1.0": lambda i: 0xAABB3C00,
    "v_add_nc_u16 v3, v2, v1 op_sel:[1,0,1]": lambda i: (0x1122 + i) << 16 | 0xCCDD,
    "v_alignbyte_b32 v3, v2, v3, 1": lambda i: 0x44AABBCC,
    "v_perm_b32 v3, v2, v3, 0x0d0c0b08": lambda i: 0xFF0000FF,
    "v_mbcnt_lo_u32_b32 v3, v2, 7": lambda i: 7 + (0x11223344 % 2**i).bit_count(),
    "v_mbcnt_hi_u32_b32 v3, -1, v1": lambda i: i,
    "v_bfm_b32 v3, 3, v1": lambda i: 7 << i,
    "v_subrev_nc_u32 v3, 5, v1": lambda i: i - 5,
    "v_subrev_co_u32 v3, vcc_lo, 5, v1; v_cndmask_b32 v3, v3, 99, vcc_lo": (
        lambda i: 99 if i < 5 else i - 5
    ),
    "v_mad_u32_u16 v3, v3, v1, v2 op_sel:[1,0,0,0]": lambda i: 0xAABB * i + 0x11223344,
    "v_mad_i32_i16 v3, v3, v1, v2": lambda i: -0x3323 * i + 0x11223344,
    "v_mad_i16 v3, v1, -3, v2": lambda i: 0xAABB3344 - 3 * i,
    "v_cvt_u32_u16 v3, v3": lambda i: 0xCCDD,
    "v_cvt_i32_i16 v3, v3": lambda i: -0x3323,
    "v_rsq_f32 v3, 4.0; v_subrev_f32 v3, 2.0, v3": lambda i: 0xBFC00000,
    "s_bfm_b32 s8, 3, 4; s_bitset0_b32 s8, 5; s_bitset1_b32 s8, 0; v_mov_b32 v3, s8": lambda i: (
        0x51
    ),
    "s_mov_b64 s[8:9], -2; s_bfe_u64 s[8:9], s[8:9], 0x240000; v_mov_b32 v3, s9": lambda i: 15,
    "s_movk_i32 s8, 0x8000; s_bitcmp1_b32 s8, 31; s_cmov_b32 s8, 7; v_mov_b32 v3, s8": lambda i: 7,
    "s_pack_ll_b32_b16 s8, -1, 2; v_mov_b32 v3, s8": lambda i: 0x2FFFF,
    "v_cls_i32 v3, v2": lambda i: 3,
    "v_cvt_pk_rtz_f16_f32 v3, 0x3f803fff, 0x3f803fff": lambda i: 0x3C013C01,
    "v_cvt_pk_rtz_f16_f32 v3, 0xc8000000, 1.0": lambda i: 0x3C00FBFF,
    "v_mov_b32 v4, 0x40004200; v_dot2_f32_f16 v3, v4, 0x3c004400, v4": lambda i: 0x41800840,
    "v_dot4_i32_iu8 v3, v3, 0x80ff027f, v1 neg_lo:[1,1,0]": (
        lambda i: -0x56 * -128 + -0x45 * -1 + -0x34 * 2 + -0x23 * 127 + i
    ),
    "ds_store_b32 v0, v3 offset:8; v_and_b32 v4, 4, v0; ds_add_u32 v4, v2 offset:8;"
    "ds_load_b32 v3, v0 offset:8": lambda i: 0xAABBCCDD + 16 * 0x11223344 * (i < 2),
    "ds_store_b32 v0, v3; ds_load_i8 v3, v0 offset:1": lambda i: -0x34,
    "ds_store_b32 v0, v3; ds_load_i16 v3, v0 offset:2": lambda i: -0x5545,
    "ds_store_b32 v0, v2; ds_load_u8_d16_hi v3, v0": lambda i: 0x0044CCDD,
    "ds_store_b32 v0, v3; ds_load_i8_d16 v3, v0": lambda i: 0xAABBFFDD,
    "ds_store_b16_d16_hi v0, v2; ds_load_u16 v3, v0": lambda i: 0x1122,
    "ds_store_2addr_stride64_b32 v0, v1, v2 offset1:1; ds_load_b32 v3, v0 offset:256": (
        lambda i: 0x11223344
    ),
    "ds_store_b32 v0, v1 offset:128; ds_load_2addr_b32 v[2:3], v0 offset1:32": lambda i: i,
}


@pytest.mark.parametrize("target", GENERATIONS)
def test_assembly_does_what_its_pseudocode_says(target):
    blocks = "".join(
        f"""asm volatile(R"(v_mov_b32 v2, 0x11223344\n v_mov_b32 v3, 0xaabbccdd
                            {text.replace(";", chr(10))}
                            s_waitcnt 0)"
                         : "=&{{v3}}"(out[32 * {row} + thread_index()])
                         : "{{v0}}"(4 * thread_index()), "{{v1}}"(thread_index())
                         : "v2", "v4", "s8", "s9", "vcc_lo", "scc");"""
        for row, text in enumerate(ASSEMBLY)
    )
    out = torch.zeros(len(ASSEMBLY), 32, dtype=torch.uint32)
    module = Module.from_source(f"KERNEL(32) assembly(uint32_t* out) {{ {blocks} }}", target)
    module.launch("assembly", writes(out), lds_bytes=512)
    for (text, expected), lanes in zip(ASSEMBLY.items(), out.tolist(), strict=True):
        assert lanes == [expected(lane) % 2**32 for lane in range(32)], text
