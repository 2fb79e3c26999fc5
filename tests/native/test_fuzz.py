"""Whatever a native op is given, it raises or stays inside its own tensors.

The emulator sees every bad access. A GPU shows a bad write near a tensor, and any wild access.
`--fuzz-factor` makes the run longer.
"""

import random
import re

import pytest
import torch
from torch import Tensor

from rdna import machine
from rdna.marks import needs_llvm
from support import ROOT, every_call
from support.cases import assert_same_bits
from support.every_call import FEW_KEYS, SPLIT_KEYS, STAGED_BIAS, Case
from support.fuzzing import Recorder, spoiled
from support.witness import kernels_run

pytestmark = pytest.mark.emulated(count=None, on=["gfx1201"], kernel=None)

CASES = [
    Case(every_call.additive_mask, "fast", 40, queries=20),
    Case(every_call.bool_mask, "exact", 64, torch.float16, heads=1),
    Case(every_call.packed, "accurate", 64, queries=20, keys=70, batch=2, heads=1),
    Case(every_call.two_calls, "fast", 128, queries=20, heads=1),
    Case(every_call.queries_later, "accurate", 64, queries=20),
    Case(every_call.sparse, "fast", 64, queries=20, keys=270, heads=1),
    Case(every_call.planned, "fast", 64, queries=20, keys=270, heads=1),
    Case(every_call.block_mask, "accurate", 64, heads=1),
    Case(every_call.decode, "exact", 64, keys=70, batch=3, heads=4),
    Case(every_call.prefill, "exact", 64, queries=10, keys=40, batch=2, heads=1),
    Case(every_call.decode_bytes, "exact", 64, keys=130, batch=2, heads=2),
    Case(every_call.widened_bytes, "fast", 40, queries=10, keys=70, batch=2, heads=1),
    Case(every_call.merge, "exact", 40, batch=3),
    Case(every_call.mended, "exact", 64, queries=20, keys=72, heads=1),
]
HOPPER_CASES = [FEW_KEYS, SPLIT_KEYS, STAGED_BIAS]
ROUNDS = {"cuda": 150, "cpu": 50}  # for each native call
GUARD_BYTES, GUARD = 4096, 0xA5
# A launch of no thread blocks is refused. Overlapping rows and repeats in an order give two stores
# one address, which the emulator reports and a GPU settles.
HARMLESS = "invalid (configuration )?argument|two lanes store"


class Guarded:
    """A view of a copy of a CPU tensor's storage, between two runs of known bytes."""

    def __init__(self, x, device, is_written):
        storage = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self.before = torch.nn.functional.pad(storage, [GUARD_BYTES] * 2, value=GUARD)
        self.memory, self.is_written = self.before.to(device, copy=True), is_written
        offset = GUARD_BYTES // x.element_size() + x.storage_offset()
        self.tensor = torch.empty(0, dtype=x.dtype, device=device)
        self.tensor.set_(self.memory.untyped_storage(), offset, x.shape, x.stride())

    def is_intact(self):
        after = self.memory.cpu()
        if self.is_written:
            after[GUARD_BYTES:-GUARD_BYTES] = self.before[GUARD_BYTES:-GUARD_BYTES]
        return torch.equal(after, self.before)


def is_accepted(op, arguments, changes, device):
    guarded = {
        formal.name: Guarded(x, device, formal.is_write)
        for formal, x in zip(op._schema.arguments, arguments.values(), strict=True)
        if isinstance(x, Tensor) and x.is_cpu and changes.get(formal.name) != "left_on_the_host"
    }
    refusal = ""
    try:
        op(*(arguments | {name: each.tensor for name, each in guarded.items()}).values())
    except RuntimeError as error:
        refusal = str(error)
    assert "LaunchKernel failed" not in refusal or re.search(HARMLESS, refusal), refusal
    assert [name for name, each in guarded.items() if not each.is_intact()] == []
    return not refusal


def described(x):
    return (x.dtype, tuple(x.shape), x.stride(), x.storage_offset()) if isinstance(x, Tensor) else x


@pytest.mark.parametrize("case", CASES + HOPPER_CASES, ids=lambda case: case.call.__name__)
def test_a_spoiled_call_raises_or_is_harmless(gpu, case, pytestconfig):
    if case in HOPPER_CASES and gpu == "cpu":
        pytest.skip("too large to emulate")
    with kernels_run(gpu) as kernels:
        expected = case.run(gpu)
    every_call.assert_ran(kernels, case.call)
    with Recorder() as recorder:
        case.run(gpu)

    accepted = []
    for call in recorder.calls:
        assert is_accepted(*call, {}, gpu)
        for turn in range(ROUNDS[gpu] * pytestconfig.getoption("--fuzz-factor")):
            seed = f"{case} {call.op} {turn}"
            arguments, changes = spoiled(call, random.Random(seed))
            try:
                accepted.append(is_accepted(call.op, arguments, changes, gpu))
            except (AssertionError, RuntimeError) as error:
                forms = {name: described(x) for name, x in arguments.items()}
                raise AssertionError(f"seed {seed!r}: {changes} in {forms}") from error
    assert 0.1 < sum(accepted) / len(accepted) < 0.9
    assert_same_bits(case.run(gpu), expected)


def test_the_fuzzed_cases_reach_every_op(gpu):
    source = "".join(path.read_text() for path in ROOT.glob("csrc/**/ops.cpp"))
    with Recorder() as recorder:
        for case in CASES:
            case.run(gpu)
    recorded = {call.op.overloadpacket.__name__ for call in recorder.calls}
    ops = set(re.findall(r'library\.impl\(\s*"(\w+)"', source))
    assert recorded == ops - {"_driver_version", "_partial_bytes"}  # which take no tensor


@needs_llvm
def test_the_sanitized_cases_launch_every_kernel_on_rdna():
    launched = {dim: set() for dim in (64, 128, 256)}
    with machine.emulating("gfx1201", with_self_check=False):
        for case in every_call.small_cases():
            with kernels_run("cpu") as kernels:
                case.run("cpu")
            launched[max(64, 1 << (case.dim - 1).bit_length())] |= set(kernels)

    for dim, kernels in launched.items():
        assert machine.kernels_in("gfx1201", f"d{dim}") <= kernels
    assert machine.kernels_in("gfx1201", "decode") <= set().union(*launched.values())
