"""CUDA graphs, streams, threads, devices and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sageattn import sageattn
from sageattn._cli import measure, shapes
from support import every_call
from support.cases import assert_same_bits, attend, check, gaussian
from support.tracing import captured

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_same_input_same_bits(recipe, dim):
    tensors = gaussian("cuda", 3000, 3000, dim, heads=24)
    first = attend(*tensors, recipe, is_causal=True)
    for _ in range(20):
        assert_same_bits(attend(*tensors, recipe, is_causal=True), first)


def test_graph_replays_on_new_values(precision):
    tensors = gaussian("cuda", 3000, 700, heads=16)
    graph, result = captured(lambda: attend(*tensors, precision))
    for seed in (1, 2):
        for x, new in zip(tensors, gaussian("cuda", 3000, 700, heads=16, seed=seed), strict=True):
            x.copy_(new)
        graph.replay()
        assert_same_bits(result, attend(*tensors, precision))


def test_waits_for_its_own_stream(precision):
    q, k, v = gaussian("cuda", 500, 700)
    expected = attend(q, k, v, precision)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = attend(late.copy_(q), k, v, precision)
        assert not torch.cuda.current_stream().query()  # the host did not wait
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("call", ["dense", "bool_mask", "two_calls", "queries_later", "sparse"])
def test_a_chain_of_calls_reads_nothing_stale(precision, call):
    """Hopper's kernels start before the last has ended, and each call reuses the last's memory."""

    def chain(pause):
        q, k, v = tensors
        for fed_back in "kq" * 5 + "vvv":  # V last, as each mean of it is more alike in all rows
            out = getattr(every_call, call)(q, k, v, precision)[0]
            pause()
            q, k, v = {"q": (out, k, v), "k": (q, out, v), "v": (q, k, out)}[fed_back]
        return out

    q, k, v = gaussian("cuda", 700, 700, heads=3)
    tensors = q, k, 16 * v  # so that outputs are large enough to steer the next call
    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(100_000_000)  # so that all launches wait in the queue
    assert torch.equal(chain(lambda: None), expected)


def test_fresh_threads_on_their_own_streams(precision):
    tensors = gaussian("cuda", 2000, 700, heads=16)
    expected = attend(*tensors, precision)
    torch.cuda.synchronize()

    def on_stream(stream):
        with torch.cuda.stream(stream):
            return [attend(*tensors, precision) for _ in range(5)][-1]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(on_stream, [None, *(torch.cuda.Stream() for _ in range(7))]))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_tensors_on_another_device(precision):
    with torch.cuda.device(0):
        assert check(*gaussian("cuda:1", 500, 700), precision).device.index == 1
        assert torch.cuda.current_device() == 0


def test_memory_beyond_the_output(precision):
    q, k, v = shapes.NAMED["wan1.3b"].inputs("cuda")
    extra = measure.extra_bytes(lambda: sageattn(q, k, v, precision=precision))
    assert 0 < extra <= {"fast": 105, "accurate": 155}[precision] * 2**20


def test_out_of_memory_is_torch_s_error_and_harms_nothing(precision):
    q, k, v = gaussian("cuda", 100, 1)
    with pytest.raises(torch.OutOfMemoryError):
        sageattn(q, *(x.expand(1, 2, 2**30, 128) for x in (k, v)), precision=precision)
    check(*gaussian("cuda", 100, 200), precision)
