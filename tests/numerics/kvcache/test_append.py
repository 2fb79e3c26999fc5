"""`attention_with_kvcache` with new keys and values to write, and with a `precision`."""

import pytest
import torch

from sageattn import attention_with_kvcache
from support import cases
from support.bounds import LSE_TOLERANCE, RELATIVE_L1
from support.cache_cases import assert_close, expected, filled
from support.tracing import captured, compile_whole, without_waiting
from support.witness import recipes_run

pytestmark = pytest.mark.emulated(count=1, kernel="")


def before_the_last(device, lengths, count, **options):
    """A whole case, the same without each sample's last tokens, and those as keywords."""
    whole = filled(device, lengths, count, **options)
    shorter = filled(device, lengths, count, **options)
    for i, length in enumerate(lengths):
        for place in range(length - count, length):
            page, slot = divmod(place, whole.k.shape[1])
            where = (i if whole.table is None else whole.table[i, page]), slot
            shorter.k[where] = shorter.v[where] = torch.nan
    k, v = torch.stack([sample[:, -count:] for sample in whole.samples], 1)
    return whole, shorter._replace(lengths=whole.lengths - count), {"k": k, "v": v}


def assert_same_caches(case, other):
    cases.assert_same_bits((case.k, case.v), (other.k, other.v), allows_nan=True)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("lengths", [[20, 70, 33], [48, 48]], ids=["tensor", "int"])
def test_new_tokens_are_written_and_seen(device, page, count, lengths):
    whole, case, new = before_the_last(device, lengths, count, page=page)
    given = case.lengths if len(set(lengths)) > 1 else lengths[0] - count
    result = case.attend(
        **new, cache_seqlens=given, block_table=None, page_table=case.table, causal=True
    )
    assert_close(result, expected(whole, causal=True))
    assert_same_caches(case, whole)
    assert torch.equal(case.lengths, whole.lengths - count)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("length", [-1, 63, 64, 2**31 - 1])
@pytest.mark.parametrize("full", [[0], [1], [0, 1]], ids=str)
def test_a_sample_with_no_room_writes_nothing_and_shows_nan(device, page, length, full):
    whole, case, new = before_the_last(device, [40, 43], 2, page=page)
    if len(full) == 1:
        others = torch.tensor([1 - full[0]], device=device)
        table = None if page is None else case.table[others]
        after = before_the_last(device, [40, 43], 2, page=page)[1]
        caches = (x if page else x[others[0], None] for x in (after.k, after.v))
        own = (x[others] for x in new.values())
        attention_with_kvcache(
            case.q[others], *caches, *own, cache_seqlens=case.lengths[others], block_table=table
        )
    else:
        after = before_the_last(device, [40, 43], 2, page=page)[1]
    case.lengths[full] = length
    out, lse = case.attend(**new)
    assert_same_caches(case, after)
    assert out[full].isnan().all() and lse[full].isnan().all()
    for i in {0, 1} - set(full):
        assert_close((out[i], lse[i]), [x[i] for x in expected(whole)])


@pytest.mark.emulated(count=0)
def test_a_missing_page_is_no_room_either(device):
    _, case, new = before_the_last(device, [33], 2, page=16)
    before = case._replace(k=case.k.clone(), v=case.v.clone())
    case.table[0, 2] = len(case.k)
    assert case.attend(**new)[0].isnan().all()
    assert_same_caches(case, before)


NEW = torch.ones(2, 3, 2, 128).half()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": None}, TypeError, "both or neither"),
        ({"k": NEW.bfloat16()}, TypeError, "one dtype"),
        ({"k": NEW[:, :2]}, ValueError, "one shape"),
        ({"k": NEW[:1], "v": NEW[:1]}, ValueError, "batch size 2"),
        ({"k": NEW[0], "v": NEW[0]}, ValueError, "last two sizes"),
        ({"k": NEW.repeat(1, 20, 1, 1), "v": NEW.repeat(1, 20, 1, 1)}, ValueError, "no room"),
        ({"cache_seqlens": 29}, ValueError, "between 0 and 28, to leave room"),
        ({"cache_seqlens": None}, ValueError, "to leave room"),
        ({"k": NEW.clone().requires_grad_()}, NotImplementedError, "forward only"),
    ],
)
def test_a_bad_call_leaves_the_cache_as_it_was(changes, error, message):
    case, before = filled("cpu", [10, 5]), filled("cpu", [10, 5])
    with pytest.raises(error, match=message):
        case.attend(**{"k": NEW, "v": NEW} | changes)
    assert_same_caches(case, before)


def test_a_precision_that_cannot_serve_is_refused_before_the_write():
    _, case, new = before_the_last("cpu", [30], 16, dtype=torch.float32)
    before = case._replace(k=case.k.clone(), v=case.v.clone())
    with pytest.raises(NotImplementedError, match="float16 or bfloat16"):
        case.attend(**new, precision="fast")
    assert_same_caches(case, before)


@pytest.mark.emulated(count=0)
def test_a_compiled_call_writes_too(device):
    whole, case, new = before_the_last(device, [20, 70], 2, page=16)
    compiled = compile_whole(attention_with_kvcache, dynamic=True)
    options = {"cache_seqlens": case.lengths, "block_table": case.table, "return_softmax_lse": True}
    assert_close(compiled(*case[:3], **new, **options), expected(whole))
    assert_same_caches(case, whole)


@pytest.mark.gpu
def test_one_graph_appends_step_after_step():
    whole, case, new = before_the_last("cuda", [20, 70], 4, page=16)
    step = {name: x[:, :1].clone() for name, x in new.items()}
    with without_waiting():
        case.attend(**step)
    graph, result = captured(lambda: case.attend(**step))
    for i in range(4):
        for name in step:
            step[name].copy_(new[name][:, i : i + 1])
        graph.replay()
        case.lengths.add_(1)
    assert_close(result, expected(whole))


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("lengths", [[200, 330], [300, 300]], ids=["tensor", "int"])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window_size": (100, 5)}], ids=str)
def test_many_queries_take_the_precision(device, precision, page, lengths, band):
    case = filled(device, lengths, 40, page=page)
    given = case.lengths if lengths[0] != lengths[1] else lengths[0]
    with recipes_run(device) as ran:
        out, lse = case.attend(cache_seqlens=given, precision=precision, **band)
    exact, exact_lse = expected(case, **band)
    assert ran == [precision] and out.is_contiguous() and lse.is_contiguous()
    assert cases.relative_l1(out, exact) <= RELATIVE_L1[precision]
    assert (lse - exact_lse).abs().max() <= LSE_TOLERANCE[precision]


@pytest.mark.parametrize(("queries", "asked"), [(8, "fast"), (40, "auto")])
def test_few_queries_and_short_calls_stay_exact(device, queries, asked):
    case = filled(device, [200, 330], queries)
    cases.assert_same_bits(case.attend(precision=asked), case.attend())
