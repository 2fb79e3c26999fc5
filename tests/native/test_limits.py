"""More heads than one dimension of a grid holds, and the refusals past the real limits."""

import fcntl
from pathlib import Path

import pytest
import torch

from rdna import machine, runtime
from rdna.marks import needs_llvm
from sageattn import attention_with_kvcache, merge_attention_states, sageattn, sageattn_varlen
from sageattn import sparse_sageattn as sparse
from support import every_call
from support.cases import assert_same_bits, gaussian
from support.witness import kernels_run

PERIOD, COPIES = 7, 9400  # 65,800 heads, of which no two that are 65,536 apart are equal


def skip_unless_free(device, gibibytes):
    if device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
            pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.fixture(autouse=True)
def one_at_a_time():
    """The processes of a parallel run share the GPU's memory."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def repeated(device, *shape):
    """It takes the memory of one row."""
    return torch.zeros(shape[-1], dtype=torch.float16, device=device).expand(shape)


@pytest.mark.parametrize("axis", ["batch", "heads"])
@pytest.mark.parametrize("call", every_call.KERNELS, ids=lambda call: call.__name__)
def test_65800_heads_get_the_bits_of_seven(gpu, call, axis):
    skip_unless_free(gpu, 16)
    keys = 300 if call in (every_call.sparse, every_call.planned) else 30
    few = gaussian(gpu, 10, keys, 8, **{"batch": 1, "heads": 1, axis: PERIOD})
    few = [(4 * x).round() / 4 for x in few]  # torch's sums of these are exact in any order
    recipe = "fast" if axis == "batch" else "accurate"

    def copied(x):
        return x.repeat(*((COPIES, 1) if axis == "batch" else (1, COPIES)), *[1] * (x.dim() - 2))

    with kernels_run(gpu) as kernels:
        result = call(*map(copied, few), recipe)
    every_call.assert_ran(kernels, call)
    assert_same_bits(result, map(copied, call(*few, recipe)))


def too_many_mask_blocks(device):
    x = repeated(device, 1, 1, 2**22, 8)
    sageattn(x, x, x, attn_mask=x.new_zeros(2**22), is_causal=True, precision="fast")


def too_many_sequences(device):
    x, offsets = repeated(device, 1, 2**10, 8), torch.zeros(2**20, dtype=torch.int32, device=device)
    sageattn_varlen(x, x, x, offsets, offsets, None, None, precision="fast")


def too_many_tokens_to_regroup(device):
    q, k = repeated(device, 1, 1, 1, 8), repeated(device, 1, 1, 2**24 + 1, 8)
    sparse(q, k, k, topk=0.5, regroup=True, precision="fast")


def too_many_blocks_to_choose_from(device):
    skip_unless_free(device, 8)
    x = repeated(device, 1, 1, 6_000_000, 8)
    sparse(x, x, x, topk=0.5, regroup=False, precision="fast")


def too_many_rows_to_decode(device):
    """Its output would take a terabyte, so the refusal must come before the allocation."""
    q, cache = repeated(device, 2**15, 1, 2**15 + 1, 512), repeated(device, 2**15, 16, 1, 512)
    attention_with_kvcache(q, cache, cache, cache_seqlens=16)


def too_many_rows_to_merge(device):
    """Likewise."""
    out = repeated(device, 1, 2**15, 2**15 + 1, 512)
    lse = torch.zeros(1, device=device).expand(out.shape[:3])
    merge_attention_states([out, out], [lse, lse])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (too_many_mask_blocks, "mask is too large"),
        (too_many_sequences, "too many heads or rows"),
        (too_many_tokens_to_regroup, r"more than 2\^24 tokens"),
        (too_many_blocks_to_choose_from, "too many, to choose from"),
        (too_many_rows_to_decode, "too many rows to decode"),
        (too_many_rows_to_merge, "too many rows to merge"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_past_a_limit_the_refusal_comes_before_any_kernel(gpu, call, message):
    refusal = pytest.raises((RuntimeError, ValueError), match=message)
    with kernels_run(gpu) as kernels, refusal:
        call(gpu)
    assert not kernels


def too_many_rows_in_a_second_half(device):
    out = repeated(device, 1, 2**15, 2**16 + 2, 512)
    lse, half = torch.zeros(1).expand(out.shape[:3]), slice(2**15 + 1)
    merge_attention_states([out, out[:, :, half]], [lse, lse[:, :, half]], second_half=True)


def too_many_rows_in_a_graph(device):
    torch.compile(too_many_rows_to_merge, backend="eager", fullgraph=True)(device)


@needs_llvm
@pytest.mark.parametrize("target", runtime.GENERATIONS)
@pytest.mark.parametrize(
    "call",
    [
        too_many_rows_to_decode,
        too_many_rows_to_merge,
        too_many_rows_in_a_second_half,
        too_many_rows_in_a_graph,
    ],
    ids=lambda call: call.__name__,
)
def test_too_many_rows_are_refused_before_their_terabyte_is_allocated(target, call):
    refusal = pytest.raises(RuntimeError, match=f"too many rows to .* got {2**30 + 2**15}")
    with machine.emulating(target, with_self_check=False), refusal:
        call("cpu")
