"""The distribution in wheels/spas_sage_attn, and SpargeAttn's rule."""

import importlib.util
import math
import os
import subprocess
import sys

import pytest
import torch

from sageattn import sparse_sageattn
from support import cases
from support.bounds import RELATIVE_L1
from support.oracle import exact
from support.sparse_cases import clustered, error
from support.witness import recipes_run

BY_RULE = [f"spas_sage{two}_attn_meansim{by}_cuda" for two in ("", "2") for by in ("", "_topk")]


def kept_by_rule(q, k, is_causal, scale, theta, tau=None, rho=None):
    """One head's blocks, one at a time, with the Gram matrices that the package avoids."""
    rows, columns = q.double().split(128), (k.double() - k.double().mean(0)).split(64)

    def is_predictable(x):
        return torch.cosine_similarity(x[:, None], x[None], -1).mean() > theta

    predictable = [is_predictable(x) for x in columns]
    kept = torch.zeros(len(rows), len(columns), dtype=torch.bool)
    for i, row in enumerate(rows):
        seen = [j for j in range(len(columns)) if not is_causal or 64 * j < 128 * i + len(row)]
        ranked = [j for j in seen if predictable[j] and is_predictable(row)]
        kept[i, [j for j in seen if j not in ranked or (is_causal and j >= 2 * i)]] = True
        if ranked:
            scores = torch.stack([row.mean(0) @ columns[j].mean(0) * scale for j in ranked])
            shares, order = scores.softmax(0).sort(descending=True)
            count = int((shares.cumsum(0) <= tau).sum()) if tau else math.floor(rho * len(columns))
            kept[i, torch.tensor(ranked)[order[: max(1, count)]]] = True
    return kept


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", BY_RULE[2:])
def test_the_rule(spas_sage_attn, device, name, is_causal):
    q, k, v = clustered("cpu", 700, 700, 64, clusters=3, in_runs=True, heads=4, kv_heads=2)
    noise = cases.gaussian("cpu", 128, 64, 64, heads=4, kv_heads=2, seed=5)
    q[:, :, 256:384], k[:, :, 64:128] = noise[0], 3 * noise[1]
    shares, by_topk = [0.3, 0.5, 0.7, 0.9], "topk" in name
    rules = [{"rho" if by_topk else "tau": share} for share in shares]
    kept = torch.stack(
        [kept_by_rule(q[0, h], k[0, h // 2], is_causal, 0.03, 0.2, **rules[h]) for h in range(4)]
    )
    q, k, v, kept = (x.to(device) for x in (q, k, v, kept))
    out, sparsity = getattr(spas_sage_attn.core, name)(
        *(x.transpose(1, 2) for x in (q, k, v)),
        is_causal=is_causal,
        scale=0.03,
        simthreshd1=0.2,
        tensor_layout="NHD",
        return_sparsity=True,
        **{"topk" if by_topk else "cdfthreshd": torch.tensor(shares)},
    )
    expected = sparse_sageattn(q, k, v, block_mask=kept, is_causal=is_causal, sm_scale=0.03)
    assert torch.equal(out.transpose(1, 2), expected)
    assert 0 < sparsity == pytest.approx(1 - int(kept.sum()) / (4 * (41 if is_causal else 66)))


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("name", BY_RULE)
def test_each_name_has_its_recipe_and_can_keep_everything(spas_sage_attn, device, name):
    q, k, v = cases.gaussian(device, 300, 300, dtype=torch.float32)
    with recipes_run(device) as recipes:
        out = getattr(spas_sage_attn, name)(q, k, v, simthreshd1=-1, cdfthreshd=1, pvthreshd=20)
    assert recipes == ["fast" if "sage2" in name else "accurate"] and out.dtype == torch.float16
    assert error(out, q, k, v) < RELATIVE_L1[recipes[0]]


def test_a_mask_and_a_sink_are_honoured(spas_sage_attn, device):
    q, k, v = clustered(device, 512, 512, 64, in_runs=True)
    attend, mask = spas_sage_attn.spas_sage2_attn_meansim_topk_cuda, torch.arange(512) < 100
    out = attend(q, k, v, mask.to(device), topk=0.1, output_dtype=torch.float32)
    assert out.dtype == torch.float32 and error(out, q, k, v, attn_mask=mask.to(device)) < 0.01
    v[..., 0] = (torch.arange(512, device=device) < 64).to(v.dtype)
    without, with_sink = (attend(q, k, v, topk=0.1, attention_sink=x) for x in (False, True))
    assert with_sink[..., 0].all() and not without[:, :, 384:, 0].any()


@pytest.mark.parametrize("dim", [2, 3])
def test_mask_id_in_both_geometries(spas_sage_attn, device, dim):
    q, k, v = cases.gaussian(device, 1000, 1000, 64)
    blocks = cases.random_mask(device, 1, 2, 8, 8)
    mask = blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :1000, :1000]
    attend = spas_sage_attn.block_sparse_sage2_attn_cuda
    out, sparsity = attend(q, k, v, blocks.repeat_interleave(2, dim).char(), return_sparsity=True)
    assert error(out, q, k, v, attn_mask=mask) < 0.01
    assert sparsity == pytest.approx(1 - float(blocks.float().mean()))
    with pytest.raises(ValueError, match="shape must end in"):
        attend(q, k, v, blocks[..., :5])


def test_tuning_keeps_to_its_limit_and_survives_a_checkpoint(spas_sage_attn, device):
    autotune = spas_sage_attn.autotune
    q, k, v = clustered(device, 768, 768, 64, clusters=3, in_runs=True)
    q[:, 0] *= 2
    tuned, fresh = (
        torch.nn.ModuleDict({"layer": autotune.SparseAttentionMeansim(l1=0.1)}) for _ in range(2)
    )
    assert error(tuned.layer(q, k, v), q, k, v) < 0.01
    assert error(tuned.layer(q, k, v, tune_mode=True), q, k, v) < 0.01
    out, sparsity = tuned.layer(q, k, v, return_sparsity=True)
    assert sparsity > 0.05 and cases.relative_l1(out, exact(q, k, v)[0], (2, 3)).max() < 0.105

    before = tuned.layer.cdfthreshd
    tuned.layer(q, k, torch.ones_like(v), tune_mode=True)  # any threshold would do for this one
    assert torch.equal(tuned.layer.cdfthreshd, before)
    saved = autotune.extract_sparse_attention_state_dict(tuned)
    assert torch.equal(autotune.load_sparse_attention_state_dict(fresh, saved).layer(q, k, v), out)
    with pytest.raises(ValueError, match="no saved threshold"):
        autotune.load_sparse_attention_state_dict(fresh, {"other.cdfthreshd": before})


YUNCHANG = """
import torch
from spas_sage_attn.autotune import SparseAttentionMeansim
from yunchang.kernels import AttnType, select_flash_attn_impl

attend = select_flash_attn_impl(AttnType.SPARSE_SAGE, "fwd-only", SparseAttentionMeansim())
q, k, v = torch.randn(3, 1, 2, 200, 64).bfloat16()
out, _ = attend(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, softmax_scale=0.2)
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)
torch.testing.assert_close(out.transpose(1, 2), expected)
"""


def test_yunchang_imports_and_calls_it(spas_sage_attn, sageattention):
    if importlib.util.find_spec("yunchang") is None:
        pytest.skip("needs yunchang")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", YUNCHANG], env=environment, check=True)
