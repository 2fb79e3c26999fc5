"""The `sageattention` distribution: what hosts probe for, and what its names promise."""

import importlib.metadata
import inspect
import sys
from functools import partial

import pytest
import torch

import sageattn
from support.cases import gaussian, relative_l1
from support.host_calls import (
    DENSE_NAMES,
    assert_like_sdpa,
    check_dense,
    key_padding,
    nhd,
    recipe_of,
)
from support.oracle import exact_output
from support.witness import recipes_run

# SageAttention 2.2's positional parameters, after q, k and v.
POSITIONALS = {
    "sageattn": "tensor_layout is_causal sm_scale return_lse",
    "sageattn_varlen": "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k is_causal sm_scale "
    "smooth_k",
    "sageattn_qk_int8_pv_fp16_triton": "tensor_layout quantization_backend is_causal attn_mask "
    "sm_scale smooth_k return_lse",
    "sageattn_qk_int8_pv_fp16_cuda": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k return_lse",
}
FP16_NAMES = [name for name in DENSE_NAMES if "fp16" in name]


def test_the_distribution(sageattention):
    installed = importlib.metadata.distribution("sageattention")
    assert installed.version == sageattention.__version__ == "2.2.0+sageattn"
    assert installed.requires == [f"sageattn=={sageattn.__version__}"]
    assert "Tag: py3-none-any" in installed.read_text("WHEEL")
    assert installed.locate_file("sageattention/__init__.py").samefile(sageattention.__file__)


@pytest.mark.parametrize("name", POSITIONALS)
def test_diffusers_probe_finds_each_name(diffusers, sageattention, name):
    dispatch = importlib.import_module("diffusers.models.attention_dispatch")
    assert dispatch._CAN_USE_SAGE_ATTN
    assert getattr(dispatch, name) is getattr(sageattention, name)


def test_public_names(sageattention):
    public = {name for name in sageattention.__all__ if not name.startswith("_")}
    assert public == {"core", *POSITIONALS}
    assert all(getattr(sageattention.core, x) is getattr(sageattention, x) for x in POSITIONALS)


@pytest.mark.parametrize("name", POSITIONALS)
def test_signature(sageattention, name):
    function = getattr(sageattention, name)
    assert inspect.isfunction(function) and function.__name__ == name
    parameters = inspect.signature(function).parameters
    positionals = [x.name for x in parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert positionals == ["q", "k", "v", *POSITIONALS[name].split()]
    assert ("attn_mask" in parameters) == (name in DENSE_NAMES)


@pytest.mark.parametrize(
    "statement",
    [
        "from sageattention import sageattn_blackwell",
        "from sageattn import sageattn_blackwell",
    ],
)
def test_what_hosts_must_not_find(sageattention, statement):
    with pytest.raises(ImportError):
        exec(statement)


@pytest.mark.parametrize("error", ["ImportError", "OSError", "AttributeError"])
def test_a_broken_sageattn_is_an_import_error(sageattention, tmp_path, monkeypatch, error):
    (tmp_path / "sageattn.py").write_text(f"raise {error}('the cause')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("sageattn", "sageattention", "sageattention.core"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match="the cause"):
        importlib.import_module("sageattention")


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("name", DENSE_NAMES)
def test_every_argument_by_position(sageattention, device, name):
    function, mask = getattr(sageattention, name), key_padding(device, 300, [100])
    given = {"tensor_layout": "NHD", "is_causal": True, "sm_scale": 0.06, "return_lse": True}
    given["attn_mask"] = mask
    parameters = inspect.signature(function).parameters
    arguments = [given.pop(x, parameters[x].default) for x in POSITIONALS[name].split()]

    def call(q, k, v):
        out, lse = function(q, k, v, *arguments, **given)
        assert lse.shape == (1, 2, 300)
        return out

    visible = mask & torch.ones(300, 300, dtype=torch.bool, device=device).tril()
    tensors = nhd(gaussian(device, 300, 300))
    check_dense(call, tensors, "NHD", recipe_of(name), mask=visible, scale=0.06)


@pytest.mark.usefixtures("auto_quantizes")
def test_varlen_by_position_with_mixed_dtypes(sageattention, device):
    q, k, v = gaussian(device, 300, 300, dtype=torch.float16)
    packed = [x[0] for x in nhd((q, k, v.bfloat16()))]
    offsets = torch.tensor([0, 300], dtype=torch.int32, device=device)
    with recipes_run(device) as recipes:
        out, lse = sageattention.sageattn_varlen(
            *packed, offsets, offsets, 300, 300, True, 0.06, False, return_lse=True
        )
    assert recipes == ["fast"] and out.dtype == q.dtype and lse.shape == (2, 300)
    expected = exact_output(q, k, v, is_causal=True, scale=0.06)
    assert_like_sdpa(out.transpose(0, 1), expected[0], "fast")


@pytest.mark.parametrize("name", DENSE_NAMES)
@pytest.mark.parametrize("keyword", [{"softcap": 30.0}, {"attention_mask": None}], ids=str)
def test_no_keyword_is_dropped(sageattention, name, keyword):
    with pytest.raises((TypeError, NotImplementedError), match=next(iter(keyword))):
        getattr(sageattention, name)(*gaussian("cpu", 8, 8), **keyword)


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("name", DENSE_NAMES)
@pytest.mark.parametrize("variable", ["fast", "accurate", "exact"])
def test_the_precision_variable(sageattention, device, monkeypatch, name, variable):
    monkeypatch.setenv("SAGEATTN_PRECISION", variable)
    recipe = {"fast": recipe_of(name), "accurate": "accurate", "exact": None}[variable]
    check_dense(getattr(sageattention, name), gaussian(device, 200, 300), "HND", recipe)


@pytest.mark.parametrize("name", FP16_NAMES)
def test_an_fp16_name_refuses_8_bit_values(sageattention, name):
    with pytest.raises(TypeError, match="precision"):
        getattr(sageattention, name)(*gaussian("cpu", 8, 8), precision="fast")


@pytest.mark.usefixtures("auto_quantizes")
def test_mixed_dtypes_keep_bfloat16_s_range(sageattention, device):
    q, k, v = gaussian(device, 200, 300)
    call = partial(sageattention.sageattn, sm_scale=2**-24)
    check_dense(call, (q.half(), k * 2**20, v), "HND", scale=2**-24)


def test_float32_in_a_mix_is_not_rounded(sageattention, device):
    q, k, v = gaussian(device, 200, 300, dtype=torch.float32)
    out = check_dense(sageattention.sageattn, (q, k, v.bfloat16()), "HND", recipe=None)
    assert relative_l1(out, exact_output(q, k, v.bfloat16())) < 1e-4


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("name", DENSE_NAMES)
def test_gradients(sageattention, device, name):
    q, k, v = gaussian(device, 50, 70)
    q.requires_grad_()
    outs = getattr(sageattention, name)(q, k, v), exact_output(q, k, v)
    assert relative_l1(*(torch.autograd.grad(out.square().sum(), q)[0] for out in outs)) < 0.02


@pytest.mark.parametrize("name", DENSE_NAMES)
def test_out(sageattention, device, name):
    (q, k, v), call = gaussian(device, 70, 150, dtype=torch.float16), getattr(sageattention, name)
    expected = call(q, k, v)
    with pytest.raises(TypeError, match="share a dtype"):
        call(q, k, v.bfloat16(), out=q)
    assert call(q, k, v, out=q) is q and torch.equal(q, expected)
