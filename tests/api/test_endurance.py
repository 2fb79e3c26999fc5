"""Every kind of call in a long-lived server: short of memory, on many threads, and many times."""

import ctypes
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sageattn
from support import every_call
from support.cases import assert_same_bits, gaussian
from support.memory import room_for
from support.witness import kernels_run

pytestmark = pytest.mark.gpu

CALLS = list(every_call.KERNELS)


def all_results(tensors, recipe):
    return [x for call in CALLS for x in call(*tensors, recipe)]


def assert_all_run_kernels(tensors, recipe):
    with kernels_run("cuda") as kernels:
        all_results(tensors, recipe)
    every_call.assert_ran(kernels, *CALLS)


@pytest.mark.filterwarnings("ignore:sageattn leaves")
@pytest.mark.parametrize("function", [sageattn.sageattn, sageattn.scaled_dot_product_attention])
@pytest.mark.parametrize(("spare_mib", "is_quantized"), [(0, False), (44, True)])
def test_auto_fits_where_sdpa_does(function, spare_mib, is_quantized):
    """The output takes 64 MiB, the whole call's scratch as much again, and one head's 8 MiB."""
    tensors = [x.repeat(1, 8, 1, 1) for x in gaussian("cuda", 32768, 32768, heads=1)]
    quantized = function(*tensors)
    exact = torch.nn.functional.scaled_dot_product_attention(*tensors)
    assert not torch.equal(quantized, exact)
    with room_for((64 + 4 + spare_mib) * 2**20):
        out = function(*tensors)
    assert torch.equal(out, quantized if is_quantized else exact)


@pytest.mark.parametrize(
    "name", ["additive_mask", "packed", "two_calls", "sparse", "block_mask", "prefill"]
)
def test_a_call_works_after_running_out_of_memory_at_each_step(name):
    call = getattr(every_call, name)
    tensors = [x.repeat(1, 64, 1, 1) for x in gaussian("cuda", 1000, 1000)]  # 31 MiB each
    with kernels_run("cuda") as kernels:
        expected = call(*tensors, "fast")
    every_call.assert_ran(kernels, call)
    result, failures = None, 0
    while result is None:
        try:
            with room_for(failures * 24 * 2**20):
                result = call(*tensors, "fast")
        except torch.OutOfMemoryError:
            failures += 1
            assert failures < 40
    assert failures > 0
    assert_same_bits(result, expected)


def test_eight_threads_on_eight_streams_give_the_bits_of_one():
    jobs = [
        (gaussian("cuda", 300 + 50 * i, 900 - 70 * i, 64 << i % 3, 2, 4, 1, seed=i), recipe)
        for i, recipe in enumerate(["fast", "accurate"] * 4)
    ]
    assert_all_run_kernels(*jobs[0])
    expected = [all_results(*job) for job in jobs]
    torch.cuda.synchronize()
    start = threading.Barrier(len(jobs), timeout=60)

    def on_a_stream(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            return [all_results(*job) for _ in range(3)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(on_a_stream, jobs))
    torch.cuda.synchronize()
    for rounds, of_one_thread in zip(results, expected, strict=True):
        for result in rounds:
            assert_same_bits(result, of_one_thread)


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2, which is exact where the resident size moves by pages."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "in_heap", "_8", "_9")
    ]


def memory_in_use(mallinfo):
    torch.cuda.synchronize()
    gc.collect()
    heap = mallinfo()
    return heap.mapped + heap.in_heap, sys.getallocatedblocks(), torch.cuda.memory_allocated()


def test_ten_thousand_calls_leak_nothing():
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("needs glibc 2.33 or later")
    mallinfo.restype = MallocInfo
    tensors = gaussian("cuda", 70, 300, 64)

    rounds, readings = 2000 // len(CALLS) + 1, [memory_in_use(mallinfo)]
    for _ in range(5):
        for _ in range(rounds):
            all_results(tensors, "fast")
        readings.append(memory_in_use(mallinfo))

    # Caches and the driver's queues grow now and then. A leak, even in one kind of call, grows in
    # every stretch, by at least one allocation for each round.
    heap_bytes, python_objects, gpu_bytes = (
        min(after - before for before, after in itertools.pairwise(each))
        for each in zip(*readings, strict=True)
    )
    assert heap_bytes < 24 * rounds and python_objects < rounds and gpu_bytes <= 0, readings
    assert_all_run_kernels(tensors, "fast")
