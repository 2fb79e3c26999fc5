"""`QuantizedKVCache` with bad arguments, under tracers, and in CUDA graphs."""

import pickle
import runpy

import pytest
import torch

from sageattn import QuantizedKVCache
from support import ROOT
from support.byte_caches import assert_close, cache_of, exact_for
from support.cases import assert_same_bits, gaussian, relative_l1
from support.tracing import captured, check_op, compile_whole, without_waiting

pytestmark = pytest.mark.emulated(count=1, kernel="narrow")

BAD_CALLS = {
    "is full": (ValueError, lambda c, q, k: c.append(k, k)),
    "to make room for 20": (ValueError, lambda c, q, k: c.append(k, k, evict=True)),
    "cannot evict 17": (ValueError, lambda c, q, k: c.evict(17)),
    "cannot drop 21": (ValueError, lambda c, q, k: c.drop([1, 21])),
    "cannot drop 1099": (ValueError, lambda c, q, k: c.drop(2**40)),
    "cannot overwrite 40": (ValueError, lambda c, q, k: c.overwrite(*[k.repeat(1, 1, 2, 1)] * 2)),
    "negative": (ValueError, lambda c, q, k: c.append(k, k, [1, -1])),
    "exceed the 1 tokens": (ValueError, lambda c, q, k: c.append(k[:, :, :1], k[:, :, :1], 2)),
    "2 entries": (ValueError, lambda c, q, k: c.evict([1])),
    "counts must be an integer": (TypeError, lambda c, q, k: c.evict(1.0)),
    "int32 or int64": (TypeError, lambda c, q, k: c.evict(k[:, 0, 0, 0])),
    "one length": (ValueError, lambda c, q, k: c.overwrite(k, k[:, :, :2])),
    "k must be 4-D": (ValueError, lambda c, q, k: c.overwrite(k.transpose(1, 2), k)),
    "v must be 4-D": (ValueError, lambda c, q, k: c.overwrite(k, k[..., :16])),
    "a multiple of 2": (ValueError, lambda c, q, k: c.attend(q[:, :1])),
    "batch 2": (ValueError, lambda c, q, k: c.attend(q[0])),
    "dtype": (TypeError, lambda c, q, k: c.overwrite(k, k.half())),
    "device": (ValueError, lambda c, q, k: c.overwrite(k, k.to("meta"))),
    "forward only": (NotImplementedError, lambda c, q, k: c.attend(q.requires_grad_())),
    "must be bool": (TypeError, lambda c, q, k: c.attend(q, attn_mask=k[0, 0, :, 0])),
    "20 columns": (ValueError, lambda c, q, k: c.attend(q, attn_mask=k[0, 0, 1:, 0] > 0)),
    "between 0 and 1": (ValueError, lambda c, q, k: c.attend(q, topk=2)),
    "below 2": (ValueError, lambda c, q, k: c.select([2])),
    "pickled": (TypeError, lambda c, q, k: pickle.dumps(c)),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_call_is_an_error_that_changes_nothing(device, words):
    q, k, v = gaussian(device, 2, 20, 32, batch=2)
    cache, (error, call) = cache_of(k, v, 22, sinks=4), BAD_CALLS[words]
    before = *cache.read(), cache.attend(q)
    with pytest.raises(error, match=words):
        call(cache, q.clone(), k)
    assert cache.lengths == [20, 20]
    assert_same_bits((*cache.read(), cache.attend(q)), before)


@pytest.mark.parametrize(
    ("error", "words", "changes"),
    [
        (ValueError, "capacity must be at least 1", {"capacity": 0}),
        (ValueError, "sinks must be fewer", {"sinks": 8}),
        (ValueError, "tensor_layout", {"tensor_layout": "BHSD"}),
        (TypeError, "heads must be an integer", {"heads": 2.0}),
        (TypeError, "dtype", {"dtype": torch.float32}),
        (NotImplementedError, "at most 256", {"head_dim": 257}),
        (NotImplementedError, r"2\^30", {"capacity": 2**40}),
    ],
)
def test_bad_sizes(error, words, changes):
    with pytest.raises(error, match=words):
        QuantizedKVCache(**{"batch": 1, "heads": 2, "capacity": 8, "head_dim": 64} | changes)


def test_autocast_inference_mode_and_no_queries(device):
    q, k, v = gaussian(device, 20, 30, 64)
    expected = cache_of(k, v).attend(q)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        cache = QuantizedKVCache(1, 2, 30, 64, device=device)
        cache.append(k.float(), v)
        assert_same_bits([cache.attend(q.float())], [expected])
    assert cache.attend(q[:, :, :0]).shape == (1, 2, 0, 64)
    cache.clear()
    assert not cache.attend(q).any()


def step(cache, q, k, v, counts=None):
    cache.append(k, v, counts, evict=True)
    return cache.attend(q, causal=True, precision="accurate", return_lse=True)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_a_growing_cache(device, queries, backend):
    q, k, v = gaussian(device, queries, 100, 64)
    cache, eager = (QuantizedKVCache(1, 2, 70, 64, sinks=3, device=device) for _ in range(2))
    compiled = compile_whole(step, backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for new in zip(k.split(25, 2), v.split(25, 2), strict=True):
            assert_same_bits(compiled(cache, q, *new), step(eager, q, *new))
    assert cache.lengths == [70]
    with pytest.raises(ValueError, match="is full"):
        cache.append(k, v, 1)


def test_an_edit_that_a_graph_cannot_refuse_is_not_lost_silently(device):
    q, k, v = gaussian(device, 2, 20, 64, batch=2)
    cache = cache_of(k, v, 30, [5, 20])
    compile_whole(lambda: cache.append(k, v))()
    assert cache.lengths == [25, 20]
    assert cache.attend(q, wait=False).isnan().flatten(1).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"did not fit the samples \[1\]"):
        cache.attend(q)
    with pytest.raises(ValueError, match="did not fit"):
        cache.read()
    cache.clear()
    assert_close(step(cache, q, k, v), exact_for(q, k, v, causal=True))


@pytest.mark.parametrize("queries", [2, 20])
def test_a_narrow_mask_is_refused_where_the_host_lacks_the_lengths(device, queries):
    q, k, v = gaussian(device, queries, 50, 64)
    cache, mask = cache_of(k, v, 60, 0), torch.ones(49, dtype=torch.bool, device=device)
    compile_whole(lambda: cache.append(k, v))()
    assert cache.attend(q, attn_mask=mask, wait=False).isnan().all()
    with pytest.raises(ValueError, match="needs 50 columns; got 49"):
        cache.attend(q, attn_mask=mask)


@pytest.mark.filterwarnings("ignore:QuantizedKVCache repeats")
@pytest.mark.parametrize("believed", [0, 40, 55])
def test_lengths_that_the_host_has_wrong_give_no_wrong_row(device, believed):
    """A strictly exported program edits the tensors, and leaves the object alone."""
    q, k, v = gaussian(device, 20, 50, 64)
    cache = cache_of(k, v, 60)
    cache._lengths = [believed]
    assert cache.attend(q, wait=False).isnan().all() and cache.read()[0].shape == k.shape
    assert_close(cache.attend(q, return_lse=True), exact_for(q, k, v))


@pytest.mark.parametrize("queries", [2, 20])
def test_the_ops_describe_themselves(device, queries):
    q, k, v = gaussian(device, queries, 20, 64)
    state, ops = cache_of(k, v, 50)._cache, torch.ops.sageattn
    state.scales.nan_to_num_()
    check_op(ops._byte_cache_edit, *state, 0, k, v, 3, None)
    options = None, None, None, 0, -1, 0, None, "fast", False, True
    check_op(
        ops._byte_cache_attention, q.transpose(1, 2).contiguous().transpose(1, 2), *state, *options
    )


def test_the_example_of_a_rolling_video_cache(device):
    stream = runpy.run_path(ROOT / "examples/rolling_video_cache.py")["stream"]
    torch.manual_seed(0)
    with torch.no_grad():
        tokens, errors, shares = zip(*stream(device, 1, 6, chunks=9), strict=True)
    assert tokens == (*range(18, 127, 18), 126, 126) and max(shares) < 0.53
    assert min(errors) > 0 and max(errors) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 40])
def test_one_cuda_graph_serves_a_growing_cache(queries):
    q, k, v = gaussian("cuda", queries, 400, 128, batch=2)
    cache, eager = (QuantizedKVCache(2, 2, 300, 128, sinks=3, device="cuda") for _ in range(2))
    new = k[:, :, :50].clone(), v[:, :, :50].clone(), torch.tensor([50, 41], device="cuda")
    step(eager.select([0, 1]), q, *new)
    graph, result = captured(lambda: step(cache, q, *new))
    for keys, values in zip(k.split(50, 2), v.split(50, 2), strict=True):
        new[0].copy_(keys), new[1].copy_(values)
        graph.replay()
        expected = step(eager, q, *new)
        assert cache.lengths == eager.lengths and relative_l1(result[0], expected[0]) < 0.015
    assert_same_bits(cache.read(), eager.read())


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 40])
def test_nothing_need_wait_and_memory_is_flat(queries):
    q, k, v = gaussian("cuda", queries, 50, 128)
    cache = cache_of(k, v, 300, sinks=3)
    cache.attend(q, precision="fast")
    before = torch.cuda.memory_allocated()
    with without_waiting():
        for _ in range(100):
            cache.append(k, v, evict=True)
            cache.attend(q, precision="fast", wait=False)
    assert torch.cuda.memory_allocated() <= before
