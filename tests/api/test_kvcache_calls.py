"""`attention_with_kvcache` as a function: its errors, plans, fallbacks, tracing and graphs."""

import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from sageattn import attention_with_kvcache
from sageattn._core import targets
from sageattn._core.types import Hardware
from sageattn._ops import dispatch
from sageattn._plan import kvcache as kvcache_planner
from support import cases
from support.cache_cases import Case, assert_close, expected, filled
from support.tracing import captured, check_op, compile_whole, without_waiting
from support.witness import kernels_run

Q, CACHE = torch.zeros(2, 1, 4, 64).half(), torch.zeros(2, 32, 2, 64).half()
LENGTHS, TABLE = torch.tensor([3, 4]), torch.tensor([[0], [1]])


def both(cache):
    return {"k_cache": cache, "v_cache": cache}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "4-D"),
        ({"q": Q.float()}, TypeError, "one dtype"),
        ({"q": Q.to("meta")}, ValueError, "one device"),
        ({"q": Q[..., :32]}, ValueError, "same head dim"),
        ({"q": Q[:, :, :3]}, ValueError, "multiple"),
        ({"q": Q.clone().requires_grad_()}, NotImplementedError, "forward only"),
        ({"v_cache": CACHE[:, :5]}, ValueError, "one 4-D shape"),
        ({"v_cache": None}, TypeError, "v_cache must be a torch.Tensor"),
        (both(CACHE[:1]), ValueError, "q's batch size"),
        (both(CACHE[:, :1].expand(-1, 2**30 + 1, -1, -1)), NotImplementedError, r"2\^30"),
        (
            {"q": Q.repeat(1, 1, 1, 9), **both(CACHE.repeat(1, 1, 1, 9))},
            NotImplementedError,
            "at most 512; got 576",
        ),
        ({"cache_seqlens": 33}, ValueError, "between 0 and 32"),
        ({"cache_seqlens": [3, 4]}, TypeError, "a tensor, an integer or None"),
        ({"cache_seqlens": True}, TypeError, "got a bool"),
        ({"cache_seqlens": LENGTHS.float()}, TypeError, "int32 or int64"),
        ({"cache_seqlens": LENGTHS[:1]}, ValueError, "with batch 2"),
        ({"cache_seqlens": LENGTHS.to("meta")}, ValueError, "q's device"),
        ({"block_table": LENGTHS}, ValueError, r"\(batch, columns\)"),
        ({"block_table": TABLE.bool()}, TypeError, "int32 or int64"),
        ({"num_splits": -1}, ValueError, "between 0 and 1024"),
        ({"num_splits": 2.0}, TypeError, "an integer"),
        ({"causal": 1}, TypeError, "True or False"),
        ({"softmax_scale": torch.nan}, ValueError, "finite"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"softcap": 30.0}, NotImplementedError, "softcap is not supported"),
        ({"cache_batch_idx": LENGTHS * 0}, NotImplementedError, "cache_batch_idx is not"),
        ({"precision": "best"}, ValueError, "precision"),
        ({"block_table": TABLE, "page_table": TABLE}, TypeError, "give one"),
        ({"cu_seqlens_q": LENGTHS}, NotImplementedError, "cu_seqlens_q is not"),
        ({"is_causal": True}, TypeError, "unexpected keyword argument 'is_causal'"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        attention_with_kvcache(**{"q": Q, **both(CACHE), "cache_seqlens": LENGTHS} | changes)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.emulated(kernel="decode")
def test_the_defaults_of_flash_attention_are_accepted(device, page):
    case = filled(device, [32, 32], 2, page=page)
    full = (
        case._replace(table=case.table[:, :2])
        if page
        else case._replace(k=case.k[:, :32], v=case.v[:, :32])
    )
    absent = "k", "v", "rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad"
    of_3 = "page_table", "cu_seqlens_q", "cu_seqlens_k_new", "max_seqlen_q", "rotary_seqlens"
    defaults = dict.fromkeys(
        (*absent, *of_3, "scheduler_metadata", "cache_seqlens", "alibi_slopes")
    )
    assert_close(full.attend(**defaults, softcap=0.0, rotary_interleaved=True), expected(case))


@pytest.mark.filterwarnings("ignore:attention_with_kvcache copies")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_autocast_changes_nothing(device, dtype):
    case = filled(device, [40, 7], 2, dim=100, dtype=dtype)
    plain = attention_with_kvcache(*case[:3], cache_seqlens=case.lengths)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(attention_with_kvcache(*case[:3], cache_seqlens=case.lengths), plain)


def test_empty_calls(device):
    case = filled(device, [5, 6], 2, page=16)
    for empty in ({"cache_seqlens": 0}, {"block_table": case.table[:, :0]}):
        out, lse = case.attend(**empty)
        assert out.shape == case.q.shape and not out.any() and lse.isneginf().all()
    out, lse = case._replace(q=case.q[:, :0]).attend()
    assert (out.shape, lse.shape) == ((2, 0, 4, 128), (2, 4, 0))


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"dtype": torch.float32}, "float16 or bfloat16"),
        ({"dim": 100}, "multiple of 8"),
        ({"page": 8}, "multiple of 16"),
        ({"dim": 72}, "aligned"),
    ],
)
@pytest.mark.emulated(kernel=None)
def test_a_shape_with_no_kernel_falls_back_with_one_warning(device, shape, reason):
    case = filled(device, [40, 7], 2, **shape)
    if reason == "aligned":
        case = case._replace(v=torch.nn.functional.pad(case.v, (1, 7))[..., 1:-7])
    dispatch.notice.cache_clear()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        out, lse = [case.attend(causal=True) for _ in range(2)][1]
    torch.testing.assert_close((out.float(), lse), expected(case, True), atol=1e-3, rtol=1e-3)
    on_a_gpu = cases.architecture_of(case.q) is not None
    assert [reason in str(each.message) for each in heard] == [True] * on_a_gpu
    assert all(each.filename.endswith("cache_cases.py") for each in heard)  # the caller's


@pytest.mark.parametrize(
    ("q", "kv_heads", "capacity", "left", "splits"),
    [
        ((1, 1, 32, 128), 8, 32768, -1, 12),
        ((1, 1, 32, 64), 8, 32768, -1, 12),
        ((1, 8, 32, 128), 8, 32768, -1, 6),
        ((1, 1, 32, 128), 8, 32768, 511, 2),
        ((1, 1, 32, 128), 8, 100, -1, 1),
        ((8, 1, 32, 128), 32, 4096, -1, 1),
        ((64, 1, 32, 128), 32, 32768, -1, 4),
        ((1, 1, 8, 128), 1, 2**30, -1, 128),
        ((1, 4096, 8, 512), 1, 2**20, -1, 1),
    ],
)
def test_splits_fill_an_h100(q, kv_heads, capacity, left, splits):
    problem = kvcache_planner.CacheProblem(torch.float16, q, kv_heads, capacity, None, True)
    h100 = Hardware("sm90", targets.TARGETS["sm90"], 132)
    assert kvcache_planner.splits(h100, problem, left) == splits


@pytest.mark.parametrize("page", [None, 16])
def test_compiled_whole_with_dynamic_shapes(device, page):
    compiled = compile_whole(attention_with_kvcache, dynamic=True)
    for lengths, queries in (([30, 70], 2), ([9, 100, 50], 11)):
        case = filled(device, lengths, queries, page=page)
        for given in (case.lengths, min(lengths)):
            options = {"cache_seqlens": given, "causal": True, "window_size": (20, -1)}
            options |= {"softcap": 0.0, "k": None}
            result = compiled(*case[:3], block_table=case.table, return_softmax_lse=True, **options)
            cases.assert_same_bits(result, case.attend(**options))


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.emulated(kernel="decode")
def test_a_growing_integer_length_compiles_twice(device, page):
    case, counter = filled(device, [70, 70], dim=64, page=page), CompileCounter()
    compiled = compile_whole(attention_with_kvcache, backend=counter)
    for length in (1, 2, 16, 17, 70):
        out = compiled(*case[:3], cache_seqlens=length, block_table=case.table)
        assert torch.equal(out, case.attend(cache_seqlens=length)[0])
    assert counter.frame_count <= 2


@pytest.mark.emulated(kernel="decode")
def test_an_exported_program_follows_the_lengths(device):
    class Step(torch.nn.Module):
        def forward(self, *tensors):
            return Case(*tensors, samples=None).attend(causal=True)

    case = filled(device, [30, 70], 2, page=16)
    program = torch.export.export(Step(), (*case[:3], case.lengths // 8, case.table))
    cases.assert_same_bits(program.module()(*case[:5]), case.attend(causal=True))


def test_the_op_describes_its_results(device):
    case = filled(device, [30, 70], 2, page=16)
    q, k, v = case.q.mT.contiguous().mT, case.k.nan_to_num(), case.v.nan_to_num()
    op = torch.ops.sageattn._kvcache_attention
    check_op(op, q, k, v, case.lengths, case.table, -1, 0, None, 0, "exact", None, True)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("page", [None, 16])
def test_one_graph_follows_growing_lengths(queries, page):
    case = filled("cuda", [5000, 5000], queries, page=page)
    case.attend(causal=True)
    graph, result = captured(lambda: case.attend(causal=True))
    for lengths in ([0, 1], [16, 17], [700, 129], [5000, 4097]):
        case.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        samples = [kv[:, :length] for kv, length in zip(case.samples, lengths, strict=True)]
        assert_close(result, expected(case._replace(samples=samples), causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 20])
def test_a_call_never_waits_for_the_gpu_and_repeats_its_bits(queries):
    case = filled("cuda", [3000, 77], queries, page=16)
    with without_waiting():
        results = [case.attend(block_table=case.table.long()) for _ in range(2)]
    cases.assert_same_bits(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 20])
def test_pages_beyond_2_to_the_32_elements(queries):
    case = filled("cuda", [100], queries, page=16)
    pool = case.k.new_empty(2**32 // case.k[0].numel() + 2 * len(case.k), *case.k.shape[1:])
    k, v = pool[: -len(case.k)], pool[len(case.k) :]
    k[-len(case.k) :], v[-len(case.k) :] = case.k, case.v
    far = case._replace(k=k, v=v, table=case.table.long() + len(k) - len(case.k))
    with kernels_run(case.q.device) as names:
        cases.assert_same_bits(far.attend(), case.attend())
    assert names
