"""SpargeAttn's private kernels and `utils`, called as SLA, SGLang and Wan2GP's FlashVSR do."""

import importlib

import pytest
import torch

from sageattn import sparse_sageattn
from support import cases
from support.oracle import exact_output
from support.private_formats import in_e4m3, in_int8, through_buffers, uneven
from support.sparse_cases import clustered
from support.witness import recipes_run

FP16 = "qk_int8_sv_f16_accum_f16_block_sparse_attn_inst_buf_with_pv_threshold"
FP8 = "qk_int8_sv_f8_accum_{}_block_sparse_attn_inst_buf_fuse_v_scale_{}".format
HOPPER = FP8("f32", "sm90")


@pytest.fixture
def spas(spas_sage_attn, sageattention, monkeypatch):
    """Imports its modules by name. Even these small calls are cut into parts."""
    monkeypatch.setattr(sageattention._kernels, "_LEAST_ENTRIES", 1)
    return lambda name: importlib.import_module(f"spas_sage_attn.{name}")


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize(
    ("module", "name", "size"),
    [
        ("_qattn_sm80", FP16, (128, 64)),
        ("_qattn_sm89", FP8("f16", "with_pv_threshold"), (128, 64)),
        ("_qattn_sm89", FP8("f32", "with_pv_threshold"), (128, 64)),
        ("_qattn_sm90", FP8("f32", "with_pv_threshold_sm90"), (64, 128)),
        ("_qattn_sm90", FP8("f32", "with_pv_threshold_sm90"), (128, 64)),  # as FlashVSR does
        ("_qattn", HOPPER, (64, 128)),
    ],
)
def test_a_given_map_gets_the_public_call_s_bits(spas, device, module, name, size):
    q, k, v = cases.gaussian(device, 500, 500, 64, heads=3)
    blocks, utils = cases.random_mask(device, 1, 3, 512 // size[0], 512 // size[1]), spas("utils")
    recipe = "accurate" if name == FP16 else "fast"
    expected = sparse_sageattn(q, k, v, block_mask=blocks, sm_scale=0.1, precision=recipe)

    q8, q_scale, k8, k_scale = utils.get_vanilla_qk_quant(q, k, k.mean(2, keepdim=True), *size)
    lut, counts = utils.block_map_lut_triton(blocks.char())
    v8, *v_scale = [v] if name == FP16 else through_buffers(spas("_fused"), v)
    arguments = q_scale, k_scale, *v_scale, 1, False, 1, 0.1
    if name != HOPPER:
        arguments = utils.hyperparameter_check(50, 3, q.device), *arguments, 0
    with recipes_run(device) as recipes:
        getattr(spas(module), name)(q8, k8, v8, q, lut, counts, *arguments)
    assert recipes == [recipe] * 3 and torch.equal(q, expected)
    assert lut.shape == blocks.shape and torch.equal(counts, blocks.sum(3).int())


def test_the_original_s_table_and_formats_are_read_exactly(spas, device):
    q, k, v = map(uneven, cases.gaussian(device, 100, 500, 64))
    (q8, q_scale, q), (k8, k_scale, k) = in_int8(q, 64), in_int8(k, 128)
    (v8, v_scale, v), out = in_e4m3(v, 448), torch.empty_like(q)
    steps = torch.tensor([[1, 2, 0, 0], [0, 1, 1, 9]], dtype=torch.int32, device=device)
    lut, counts = steps.expand(1, 2, 2, 4), steps.new_tensor([2, 3]).expand(1, 2, 2)
    kernel = getattr(spas("_qattn"), HOPPER)
    kernel(q8, k8, v8, out, lut, counts, q_scale, k_scale, v_scale, 1, False, 1, 0.1)
    blocks = torch.tensor([[0, 1, 0, 1], [1, 1, 1, 0]], device=device).bool()
    mask = blocks.repeat_interleave(64, 0).repeat_interleave(128, 1)[:100, :500]
    assert cases.relative_l1(out, exact_output(q, k, v, mask=mask, scale=0.1)) < 1e-4


@pytest.mark.parametrize("size", [(128, 64), (64, 128)])
def test_the_rule_picks_each_cluster_s_own_blocks(spas, device, size):
    q, k, v = cases.gaussian(device, 512, 512, 64)
    cluster = torch.arange(512, device=device) // 128
    q, k = (x + 8 * torch.eye(4, 64).to(x)[cluster] for x in (q, k))
    options = {"BLKQ": size[0], "BLKK": size[1], "cdfthreshd": None, "topk": 0.25}
    choose = spas("utils").get_block_map_meansim_fuse_quant
    assert torch.equal(
        choose(q, k, **options)[0][0, 1], cluster[:: size[0], None] == cluster[:: size[1]]
    )

    lut, counts, q8, q_scale, k8, k_scale = choose(q, k, is_causal=True, return_lut=True, **options)
    out, kernel = torch.empty_like(q), getattr(spas("_qattn"), FP16)
    kernel(q8, k8, v, out, lut, counts, None, q_scale, k_scale, 1, 1, 1, 0.125, 0)
    mask = lut.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)
    assert mask.diagonal(0, 2, 3).all()
    assert cases.relative_l1(out, exact_output(q, k, v, mask=mask.tril())) < 0.005
    with pytest.raises(NotImplementedError, match="return_pv_count"):
        kernel(q8, k8, v, out, lut, counts, None, q_scale, k_scale, 1, 1, 1, 0.125, 1)
    with pytest.raises(TypeError, match="one of cdfthreshd and topk"):
        choose(q, k, topk=0.5)


def test_the_triton_example_has_its_own_defaults(spas, device):
    q, k, v = clustered(device, 512, 512, 64, in_runs=True)
    out, sparsity = spas("triton_kernel_example").spas_sage_attn_meansim(
        q, k, v, return_sparsity=True
    )
    expected = spas("core").spas_sage_attn_meansim_cuda(q, k, v, simthreshd1=0.3, cdfthreshd=0.96)
    assert sparsity > 0 and torch.equal(out, expected)
