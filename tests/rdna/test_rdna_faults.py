"""Each of the interpreter's checks passes a sound kernel, and fails it once a fault is planted."""

import ctypes
from typing import NamedTuple

import pytest
import torch

from rdna import toolchain
from rdna.marks import needs_llvm
from rdna.runtime import HipError, Module, reads, writes

pytestmark = needs_llvm

# Two waves. s[4:5] is an input and s[6:7] an output, each of 64 words, and LDS has as many.
# v1 is the thread's byte offset, and v2 that of its partner in the other wave.
FRAME = r"""
KERNEL(64) planted(const int* in, int* out) {
  asm volatile(R"(%s)" ::"{s[4:5]}"(in), "{s[6:7]}"(out), "{v1}"(4 * thread_index()),
               "{v2}"(4 * (thread_index() ^ 32)) : "memory", "v31", "s31");
}
"""
MACROS = {
    "gfx1100": {
        "WAIT_LOADS": "s_waitcnt vmcnt(0)",
        "WAIT_OLDER_LOADS": "s_waitcnt vmcnt(1)",
        "WAIT_STORES": "s_waitcnt_vscnt null, 0",
        "WAIT_LDS": "s_waitcnt lgkmcnt(0)",
        "WAIT_SCALARS": "s_waitcnt lgkmcnt(0)",
        "WAIT_OLDER_SCALARS": "s_waitcnt lgkmcnt(1)",
        "BARRIER": "s_barrier",
        "WMMA": "v_wmma_i32_16x16x16_iu8 v[16:23], v[8:11], v[8:11], 0",
    },
    "gfx1201": {
        "WAIT_LOADS": "s_wait_loadcnt 0",
        "WAIT_OLDER_LOADS": "s_wait_loadcnt_dscnt 0x100",
        "WAIT_STORES": "s_wait_storecnt 0",
        "WAIT_LDS": "s_wait_dscnt 0",
        "WAIT_SCALARS": "s_wait_kmcnt 0",
        "WAIT_OLDER_SCALARS": "s_wait_kmcnt 1",
        "BARRIER": "s_barrier_signal -1; s_barrier_wait -1",
        "WMMA": "v_wmma_i32_16x16x16_iu8 v[16:23], v[8:9], v[8:9], 0",
    },
}
LOAD, STORE = "global_load_b32 v3, v1, s[4:5]", "global_store_b32 v1, v3, s[6:7]"
ADDRESS = "v_mov_b32 v4, s4; v_mov_b32 v5, s5"
OPERAND = "v_mov_b32 v9, 1; v_mov_b32 v10, 1; v_mov_b32 v11, 1"
DPP = "row_xmask:1 row_mask:0xf bank_mask:0xf"
ON_WORD = {
    "a read": "v_mov_b32 v4, 0; ds_load_b32 v3, v4",
    "a write": "v_mov_b32 v4, 0; ds_store_b32 v4, v4",
    "an atomic": "v_mov_b32 v4, 0; ds_add_u32 v4, v1",
}


class Fault(NamedTuple):
    message: str
    program: str  # with a gap
    sound: str
    planted: str
    targets: tuple[str, ...] = tuple(MACROS)


FAULTS = {
    "opcode": Fault("unknown opcode v_sin_f32", "{} v3, v1", "v_exp_f32", "v_sin_f32"),
    "opcode that no wave reaches": Fault(
        "unknown opcode v_sin_f32", "s_branch 1; {} v3, v1", "v_exp_f32", "v_sin_f32"
    ),
    "modifier": Fault("unknown modifier mul", "v_add_f32 v3, v1, v1 {}", "clamp", "mul:2"),
    "unsigned bytes": Fault(
        "unknown opcode v_dot4", "v_dot4_i32_iu8 v3, v1, v1, v1 neg_lo:[1,{},0]", "1", "0"
    ),
    "DPP mask": Fault(
        "unknown modifier row_mask", "v_mov_b32 v3, v1 row_xmask:1 row_mask:{}", "0xf", "0x1"
    ),
    # Poison
    "vector address": Fault("poison reaches an address", "ds_load_b32 v3, {}", "v1", "v9"),
    "base address": Fault(
        "poison reaches an address", "global_load_b32 v3, v1, {}", "s[4:5]", "s[20:21]"
    ),
    "scalar address": Fault("poison reaches an address", "s_load_b32 s9, s[4:5], {}", "0", "s20"),
    "branch on SCC": Fault(
        "poison reaches a branch", "s_cmp_eq_u32 {}, 0; s_cbranch_scc1 0", "s4", "s20"
    ),
    "branch on VCC": Fault(
        "poison reaches a branch", "v_cmp_eq_u32 vcc_lo, 0, {}; s_cbranch_vccz 0", "v1", "v9"
    ),
    "EXEC": Fault("poison reaches a branch", "v_cmpx_eq_u32 0, {}", "v1", "v9"),
    "arithmetic": Fault("poison reaches global", f"v_mul_f32 v3, 0, {{}}; {STORE}", "v1", "v9"),
    "one bit that a mask lets through": Fault(
        "poison reaches global",
        f"v_cvt_f16_f32 v9, v1; v_and_b32 v3, {{}}, v9; {STORE}",
        "0xffff",
        "0x1ffff",
    ),
    "a carry": Fault(
        "poison reaches global",
        f"v_and_b32 v3, 0x100, v9; v_add_nc_u32 v3, v1, v3; v_and_b32 v3, {{}}, v3; {STORE}",
        "0xff",
        "0x200",
    ),
    "a selected value": Fault(
        "poison reaches global",
        f"s_mov_b32 vcc_lo, {{}}; v_cndmask_b32 v3, v1, v9, vcc_lo; {STORE}",
        "0",
        "4",
    ),
    "a lane that was inactive": Fault(
        "poison reaches global",
        f"s_mov_b32 exec_lo, {{}}; v_mov_b32 v3, 0; s_mov_b32 exec_lo, -1; {STORE}",
        "-1",
        "-2",
    ),
    "a shuffle from an inactive lane": Fault(
        "poison reaches global",
        f"s_mov_b32 exec_lo, {{}}; v_mov_b32 v3, v1 {DPP}; {STORE}",
        "3",
        "1",
    ),
    "unwritten LDS": Fault(
        "poison reaches global",
        f"{{}} v1, v1; ds_load_b32 v3, v1; WAIT_LDS; {STORE}",
        "ds_store_b32",
        "ds_store_b16",
    ),
    "poison through LDS": Fault(
        "poison reaches global",
        f"ds_store_b32 v1, {{}}; ds_load_b32 v3, v1; WAIT_LDS; {STORE}",
        "v1",
        "v9",
    ),
    "an atomic on unwritten LDS": Fault(
        "poison reaches global",
        f"{{}}; ds_add_u32 v1, v1; ds_load_b32 v3, v1; WAIT_LDS; {STORE}",
        "ds_store_b32 v1, v1",
        "s_nop 0",
    ),
    "poison through an atomic": Fault(
        "poison reaches global",
        f"ds_store_b32 v1, v1; ds_add_u32 v1, {{}}; ds_load_b32 v3, v1; WAIT_LDS; {STORE}",
        "v1",
        "v9",
    ),
    "unwritten output": Fault(
        "poison reaches global",
        f"global_load_b32 v3, v1, {{}}; WAIT_LOADS; {STORE}",
        "s[4:5]",
        "s[6:7]",
    ),
    "an atomic on unwritten output": Fault(
        "poison reaches global",
        "{} v1, v1, s[6:7]; global_atomic_or_b32 v1, v2, s[6:7]",
        "global_store_b32",
        "global_store_b16",
    ),
    "poison through WMMA": Fault(
        "poison reaches global",
        f"{OPERAND}; v_mov_b32 v8, {{}}; WMMA; v_mov_b32 v3, v23; {STORE}",
        "1",
        "v30",
    ),
    # Bounds
    "load past the end": Fault("out of bounds in global", f"{LOAD} offset:{{}}", "0", "4"),
    "load before the start": Fault("out of bounds in global", f"{LOAD} offset:{{}}", "0", "-4"),
    "store that straddles the end": Fault(
        "out of bounds in global",
        "v_mov_b32 v3, {}; v_mov_b32 v4, 0; global_store_b64 v3, v[3:4], s[6:7]",
        "248",
        "252",
    ),
    "scalar load past the end": Fault(
        "out of bounds in global", "s_load_b64 s[8:9], s[4:5], {}", "248", "252"
    ),
    "flat load past the end": Fault(
        "out of bounds in global", f"{ADDRESS}; flat_load_b32 v3, v[4:5] offset:{{}}", "252", "256"
    ),
    "store to an input": Fault("read-only", "global_store_b32 v1, v1, {}", "s[6:7]", "s[4:5]"),
    "LDS past the end": Fault("out of bounds in LDS", "ds_load_b32 v3, v1 offset:{}", "0", "4"),
    "scratch": Fault("out of bounds in scratch", "{}", "s_nop 0", "scratch_load_b32 v3, off, off"),
    "alignment": Fault("misaligned", "ds_load_u16 v3, v1 offset:{}", "2", "1"),
    # Races
    "read after write": Fault(
        "LDS race", "ds_store_b32 v1, v1; WAIT_LDS; {}; ds_load_b32 v3, v2", "BARRIER", "s_nop 0"
    ),
    "write after read": Fault(
        "LDS race",
        "v_cmp_gt_u32 vcc_lo, 128, v1; s_mov_b32 exec_lo, vcc_lo; ds_load_b32 v3, v2; WAIT_LDS;"
        "{}; s_not_b32 exec_lo, vcc_lo; ds_store_b32 v1, v1",
        "BARRIER",
        "s_nop 0",
    ),
    "writes to one byte": Fault(
        "LDS race", "ds_store_b8 v1, v1; ds_store_b8 v2, v1 offset:{}", "1", "0"
    ),
    "a read beside atomics": Fault(
        "LDS race", "ds_add_u32 v1, v1; {}", "ds_add_u32 v2, v1", "ds_load_b32 v3, v2"
    ),
    **{
        f"{first} before {second}": Fault(
            "LDS race",
            f"v_cmp_gt_u32 vcc_lo, 128, v1; s_mov_b32 exec_lo, vcc_lo; {ON_WORD[first]}; WAIT_LDS;"
            f"{{}}; s_not_b32 exec_lo, vcc_lo; {ON_WORD[second]}",
            "BARRIER",
            "s_nop 0",
        )
        for plain in ("a read", "a write")
        for first, second in ((plain, "an atomic"), ("an atomic", plain))
    },
    "lanes of one wave": Fault(
        "two lanes store", "v_and_b32 v4, 0xf8, v1; ds_store_b32 v4, {}", "v4", "v1"
    ),
    "inside a split barrier": Fault(
        "between a barrier's signal and its wait",
        "s_barrier_signal -1; {}; s_barrier_wait -1",
        "s_nop 0",
        "ds_load_b32 v3, v1",
        ("gfx1201",),
    ),
    # Waits
    "global load": Fault("missing wait", f"{LOAD}; {{}}; {STORE}", "WAIT_LOADS", "WAIT_LDS"),
    "the younger of two loads": Fault(
        "missing wait",
        f"{LOAD}; global_load_b32 v4, v1, s[4:5]; WAIT_OLDER_LOADS; v_mov_b32 v5, {{}}",
        "v3",
        "v4",
    ),
    "overwriting a load": Fault(
        "missing wait", f"{LOAD}; {{}}; v_mov_b32 v3, 0", "WAIT_LOADS", "s_nop 0"
    ),
    "loads of two kinds": Fault(
        "missing wait", f"{LOAD}; {{}}; ds_load_b32 v3, v1", "WAIT_LOADS", "s_nop 0"
    ),
    "flat load": Fault(
        "missing wait",
        f"{ADDRESS}; flat_load_b32 v3, v[4:5]; {{}}; {STORE}",
        "WAIT_LOADS",
        "WAIT_LDS",
    ),
    "LDS load": Fault(
        "missing wait", "ds_load_b32 v3, v1; {}; v_mov_b32 v4, v3", "WAIT_LDS", "WAIT_LOADS"
    ),
    "scalar loads out of order": Fault(
        "missing wait",
        "s_load_b32 s8, s[4:5], 0; s_load_b32 s9, s[4:5], 4; {}; s_mov_b32 s10, s8",
        "WAIT_SCALARS",
        "WAIT_OLDER_SCALARS",
    ),
    "LDS store at a barrier": Fault(
        "missing wait", "ds_store_b32 v1, v1; {}; BARRIER", "WAIT_LDS", "s_nop 0"
    ),
    "LDS atomic at a barrier": Fault(
        "missing wait", "ds_add_u32 v1, v1; {}; BARRIER", "WAIT_LDS", "s_nop 0"
    ),
    "global store at a barrier": Fault(
        "missing wait",
        "global_store_b32 v1, v1, s[6:7]; {}; BARRIER; global_load_b32 v3, v2, s[6:7]",
        "WAIT_STORES",
        "WAIT_LOADS",
    ),
    **{
        f"{name} after a store in flight": Fault(
            "another wave's store", f"global_store_b32 v1, v1, s[6:7]; BARRIER; {access}", *gaps
        )
        for name, access, *gaps in (
            ("a load", "global_load_u8 v3, {}, s[6:7] offset:3", "v1", "v2"),
            ("a store", "global_store_b32 {}, v1, s[6:7]", "v1", "v2"),
            ("a scalar load", "s_load_b32 s8, {}, 0", "s[4:5]", "s[6:7]"),
        )
    },
    # WMMA and control
    "half-waves": Fault(
        "half-waves .* disagree",
        f"{OPERAND}; v_and_b32 v8, {{}}, v1; WMMA",
        "0x3f",
        "0x7f",
        ("gfx1100",),
    ),
    "WMMA in part of a wave": Fault(
        "inactive lanes", f"{OPERAND}; v_mov_b32 v8, 1; s_mov_b32 exec_lo, {{}}; WMMA", "-1", "-2"
    ),
    "wild jump": Fault("jump to no instruction", "s_branch {}", "0", "1000"),
    "endless loop": Fault("does not end", "s_branch {}", "0", "-1", ("gfx1100",)),
}


def run_assembly(program, target):
    for name, text in MACROS[target].items():
        program = program.replace(name, text)
    module = Module.from_source(FRAME % program.replace(";", "\n"), target)
    data, out = torch.zeros(2, 4, 64, dtype=torch.int32)[:, 1]
    module.launch("planted", reads(data), writes(out), lds_bytes=256)


@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name in FAULTS for target in FAULTS[name].targets]
)
def test_a_planted_fault_is_found(name, target):
    fault = FAULTS[name]
    run_assembly(fault.program.format(fault.sound), target)
    with pytest.raises(HipError, match=fault.message):
        run_assembly(fault.program.format(fault.planted), target)


# The shape of a mainloop: every step stages a tile in LDS, which other waves then multiply.
STAGED_PRODUCT = """
KERNEL(64) staged(const Vector<int, 2>* tiles, int* out, int steps) {
  SHARED Vector<int, 4> rows[32];
  int sums[8] = {};
  NO_UNROLL for (int step = 0; step < steps; ++step) {
    reinterpret_cast<Vector<int, 2>*>(rows)[thread_index()] = tiles[64 * step + thread_index()];
    sync_block();
    const auto row = [&](int i) {
      return Wmma::load<1>([&](int byte) { return (char*)&rows[i] + byte; });
    };
    Wmma::int8(sums, row(Wmma::a_row()), row(16 + Wmma::b_row()));
    sync_block();
  }
  const int first = (thread_index() / 32 * 16 + Wmma::first_result()) * 16 + Wmma::b_row();
  for (int i = 0; i < 8; ++i) out[first + 16 * i] = sums[i];
}
"""
NOP = bytes.fromhex("000080bf")
UNORDERED = "LDS race|poison reaches"  # whichever the order of the waves meets first
# The top two bytes of an encoding, and what its absence leads to.
SYNCHRONISATION = {
    "gfx1100": {0xBF89: "missing wait", 0xBFBD: UNORDERED},  # s_waitcnt, s_barrier
    "gfx1201": {
        **dict.fromkeys([0xBFC0, 0xBFC6, 0xBFC7], "missing wait"),  # s_wait_*cnt
        0xBF94: UNORDERED,  # s_barrier_wait
    },
}


@pytest.mark.parametrize("target", SYNCHRONISATION)
def test_compiled_code_fails_without_its_waits_and_barriers(target):
    generator = torch.Generator().manual_seed(0)
    tiles = torch.randint(-128, 128, (3, 2, 16, 16), dtype=torch.int8, generator=generator)
    out = torch.zeros(2, 16, 16, dtype=torch.int32)

    def run(code):
        Module(code, target).launch("staged", reads(tiles), writes(out), ctypes.c_int(len(tiles)))

    code = toolchain.compile_kernels(STAGED_PRODUCT, target)
    run(code)
    assert (out == (tiles[:, 0].long() @ tiles[:, 1].long().mT).sum(0)).all()

    words = [code[i : i + 4] for i in range(0, len(code), 4)]
    for opcode, message in SYNCHRONISATION[target].items():
        mutant = b"".join(
            NOP if word[2:] == opcode.to_bytes(2, "little") else word for word in words
        )
        assert mutant != code
        with pytest.raises(HipError, match=message):
            run(mutant)
