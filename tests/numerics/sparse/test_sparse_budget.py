"""`max_error`, the rows that the default must not ruin, and plans."""

import pytest
import torch
from torch.nn.functional import normalize

from sageattn import sparse_sageattn
from sageattn._core.sparsity import COMPUTED
from support import cases
from support.hard_inputs import MOST_BAD_ROWS, errors
from support.oracle import exact
from support.sparse_cases import attend, check, clustered

pytestmark = pytest.mark.emulated(count=1)


def smooth(device, queries, keys, dim=64, seed=0, **shape):
    """Tokens lie on a circle, and each query attends to an arc. Nearer keys weigh more."""
    q, k, v = (x.float() for x in cases.gaussian(device, queries, keys, dim, seed=seed, **shape))
    for x in (q, k):
        x[..., :2] = normalize(x[..., :2], dim=-1) * (6 * dim**0.5) ** 0.5
        x[..., 2:] *= 0.4
    v += k[..., :1] * 0.05
    return [x.bfloat16() for x in (q, k, v)]


def density(result):
    return (result.blocks == COMPUTED).float().mean((2, 3))


def assert_no_ruined_rows(out, q, k, v):
    head_errors, bad_rows = errors(out, exact(q, k, v)[0])
    assert head_errors.max() <= 0.04 and bad_rows.max() <= MOST_BAD_ROWS


@pytest.mark.parametrize("dim", [64, 128, 256, 72])
def test_each_head_spends_its_own_budget(device, quantized, dim):
    if (device, quantized, dim) == ("cuda", "fp8", 256):
        pytest.skip("the fp8 tensor cores truncate these large scores, and the reference does not")
    budgets = [0.01, 0.1]
    q, k, v = smooth(device, 800, 2100, dim, heads=2, kv_heads=1)
    result = check(q, k, v, quantized, regroup=True, max_error=budgets)
    assert density(result)[0, 1] < density(result)[0, 0] < 0.9
    in_order = [x.take_along_dim(result.order[1].long()[..., None], 2) for x in (k, v)]
    added = cases.relative_l1(result.out, cases.attend(q, *in_order, quantized)[0], (2, 3))
    shares = added[0].cpu() / torch.tensor(budgets)
    assert shares.min() > 0.1 and shares.max() <= 1.25


def test_a_budget_adds_to_topk_and_none_computes_everything(device):
    q, k, v = smooth(device, 600, 1024, heads=3)
    rule = {"topk": [0.75, 0, 0], "max_error": [1, 1, 0]}
    first, second, third = density(check(q, k, v, "accurate", regroup=True, **rule))[0]
    assert first == 0.75 and second < 0.5 and third == 1


def test_a_budget_under_a_causal_mask_with_tails(device):
    q, k, v = clustered(device, 1300, 1300, 64, in_runs=True, heads=1)
    result = check(2 * q, k, v, "accurate", max_error=0.02, is_causal=True)
    assert (result.blocks == 1).any()
    assert cases.relative_l1(result.out, exact(2 * q, k, v, is_causal=True)[0]) <= 0.03


def test_a_diffuse_head_is_neither_regrouped_nor_estimated(device):
    diffuse, sparse = (
        cases.gaussian(device, 600, 1024, 64, heads=1),
        smooth(device, 600, 1024, heads=1),
    )
    q, k, v = (torch.cat(x, 1) for x in zip(diffuse, sparse, strict=True))
    result = attend(q, k, v, "fast", regroup=True)
    assert density(result)[0, 0] == 1 > density(result)[0, 1]
    assert [x.diff().eq(1).all(2).tolist() for x in result.order] == [[[True, False]]] * 2
    assert torch.equal(result.out[:, 0], cases.attend(q, k, v, "fast")[0][:, 0])
    _, plan = sparse_sageattn(q, k, v, regroup=True, precision="fast", return_plan=True)
    again = attend(q, k, v, "fast", plan=plan)
    assert torch.equal(again.out[:, 0], result.out[:, 0]) and density(again)[0, 1] < 1


@pytest.mark.parametrize("share", [1, 0.05])
def test_queries_that_each_need_a_key_that_no_pool_reveals(device, share):
    """Each of them has a key of its own, and the smooth part keeps the head from being diffuse."""
    tokens = 8192 if device == "cuda" else 1536
    q, k, v = smooth(device, tokens, tokens, heads=1)
    own = normalize(cases.gaussian(device, tokens, 1, 62, heads=1, seed=1)[0], dim=-1)
    k[..., 2:] += 4 * own
    q[:, :, : int(share * tokens), 2:] += 36 * own[:, :, : int(share * tokens)]
    assert_no_ruined_rows(attend(q, k, v, "accurate", regroup=True).out, q, k, v)


@pytest.mark.parametrize(("queries", "sign"), [(2048, 1), (1100, -1)])
def test_a_few_queries_keep_the_keys_of_their_own_tokens(device, queries, sign):
    """Those keys lie far away on the circle, and nothing else tells these queries from the rest."""
    q, k, v = smooth(device, queries, 2048, heads=2, kv_heads=1)
    own = normalize(cases.gaussian(device, 4, 1, 62, heads=1, seed=1)[0], dim=-1)
    few_queries, few_keys = q[:, :, -901::300], k[:, :, -901::300]
    few_queries[..., 2:], few_keys[..., 2:] = 12 * own, 14 * own
    few_queries[..., :2] = -few_keys[..., :2]
    result = attend(sign * q, k, v, "accurate", regroup=True, sm_scale=sign / 8)
    assert density(result).max() < 0.85
    assert_no_ruined_rows(result.out, q, k, v)


@pytest.mark.parametrize("strays", [3, 40])
def test_stray_queries_get_their_blocks_in_a_sparse_head(device, strays):
    """They lie among the others on the circle, but attend to a few keys that nobody else does."""
    q, k, v = smooth(device, 1536, 2048, heads=1)
    q[..., 2] = 0
    q[:, :, 7 : 7 + strays, 2] = 10
    k[:, :, :128, :3] = torch.tensor([0, 0, 12], device=device)
    v[:, :, :128] *= 1 + k[:, :, :128, 3:4]
    k[:, :, :128, 3:] *= 6
    result = attend(q, k, v, "accurate", regroup=True)
    assert density(result) < 0.85
    assert_no_ruined_rows(result.out, q, k, v)


@pytest.mark.parametrize("rule", [{"topk": 0.5}, {"max_error": 0.02}], ids=["topk", "budget"])
def test_a_plan_repeats_its_call_follows_drift_and_survives_going_stale(device, rule):
    options = {"precision": "accurate", "return_density": True}
    q, k, v = smooth(device, 800, 2048)
    *first, plan = sparse_sageattn(q, k, v, regroup=True, return_plan=True, **rule, **options)
    assert first[1].max() < 0.8
    again = sparse_sageattn(q, k, v, plan=plan, **options)
    if "topk" in rule:  # a budget's suspects are named anew, and may ask for more
        cases.assert_same_bits(again, first)
    assert (first[1] <= again[1]).all() and (again[1] <= first[1] + 0.1).all()

    noise = cases.gaussian(device, 800, 2048, 64, seed=5)
    drifted = [x + 0.05 * each for x, each in zip((q, k, v), noise, strict=True)]
    out, kept = sparse_sageattn(*drifted, plan=plan, **options)
    assert (kept <= first[1] + 0.1).all()
    assert_no_ruined_rows(out, *drifted)

    for x, other in zip((q, k, v), smooth(device, 800, 2048, seed=9), strict=True):
        x[:, 1] = other[:, 1]
    out, kept = sparse_sageattn(q, k, v, plan=plan, **options)
    assert kept[0, 0] == again[1][0, 0] and kept[0, 1] > 0.95
    assert_no_ruined_rows(out, q, k, v)


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_notices_a_few_queries_that_have_strayed_since(device, seed):
    q, k, v = smooth(device, 2048, 2048, seed=seed, heads=1)
    options = {"precision": "accurate", "return_density": True}
    _, kept, plan = sparse_sageattn(q, k, v, regroup=True, return_plan=True, **options)
    assert kept < 0.8
    q[:, :, seed::700, :2] *= -1
    assert_no_ruined_rows(sparse_sageattn(q, k, v, plan=plan, **options)[0], q, k, v)


def test_a_plan_for_other_blocks_of_queries_is_not_misread(device):
    q, k, v = smooth(device, 800, 2048)
    options = {"precision": "accurate", "return_density": True}
    *_, plan = sparse_sageattn(q, k, v, topk=0.25, regroup=True, return_plan=True, **options)
    plan._ranking.head_plans[:, 1, 3] += 64  # as another precision or head dim may have
    first, second = sparse_sageattn(q, k, v, plan=plan, **options)[1][0]
    assert first == 0.25 and second == 1


def test_a_plan_obeys_the_mask_of_the_call_that_reuses_it(device):
    q, k, v = smooth(device, 400, 1280)
    _, plan = sparse_sageattn(q, k, v, topk=0.5, regroup=True, precision="fast", return_plan=True)
    seen = torch.arange(1280, device=device) % 5 > 0
    v[:, :, ~seen] = torch.nan
    result = attend(q, k, v, "accurate", plan=plan, attn_mask=seen)
    cases.assert_close_to_exact(result[:2], q, k, v.nan_to_num(0), "accurate", attn_mask=seen)
