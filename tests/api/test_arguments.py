"""Bad arguments get an error that names the argument, what came and what is accepted."""

import inspect

import numpy
import pytest
import torch

from sageattn import explain, sageattn
from support.cases import gaussian


def tensor(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape or (1, 2, 8, 64), dtype=dtype, device=device)


def all_three(x):
    return {"q": x, "k": x, "v": x}


BAD_CALLS = [
    ({"tensor_layout": "BHLD"}, ValueError, r"tensor_layout.*HND.*NHD.*BHLD"),
    ({"tensor_layout": tensor()}, TypeError, r"tensor_layout.*HND.*Tensor"),
    ({"precision": "fp8"}, ValueError, r"precision.*auto.*fast.*fp8"),
    ({"is_causal": 0.1}, TypeError, r"is_causal.*True or False.*float"),
    ({"return_lse": "no"}, TypeError, r"return_lse.*True or False.*str"),
    ({"sm_scale": "1"}, TypeError, r"sm_scale.*number.*str"),
    ({"sm_scale": True}, TypeError, r"sm_scale.*number.*bool"),
    ({"sm_scale": float("nan")}, ValueError, r"sm_scale.*finite.*nan"),
    ({"sm_scale": float("-inf")}, ValueError, r"sm_scale.*finite.*-inf"),
    ({"sm_scale": numpy.float32("inf")}, ValueError, r"sm_scale.*finite.*inf"),
    ({"attn_mask": [True]}, TypeError, r"attn_mask must be a torch.Tensor.*list"),
    ({"attn_mask": tensor(8, 8, dtype=torch.int64)}, TypeError, r"attn_mask.*bool.*int64"),
    ({"attn_mask": tensor(8, 8, device="meta")}, ValueError, r"attn_mask.*cpu.*meta"),
    ({"attn_mask": tensor(8, 9)}, ValueError, r"attn_mask.*\(1, 2, 8, 8\).*\(8, 9\)"),
    ({"attn_mask": tensor(3, 1, 8, 8)}, ValueError, r"attn_mask must broadcast"),
    ({"attn_mask": tensor(1, 1, 1, 8, 8)}, ValueError, r"attn_mask must broadcast"),
    ({"attn_mask": tensor(8, 8), "tensor_layout": "NHD"}, ValueError, r"\(1, 8, 2, 2\)"),
    ({"window_size": 4}, TypeError, r"window_size.*pair.*4"),
    ({"window_size": (1, 2, 3)}, TypeError, r"window_size.*pair"),
    ({"window_size": (1.5, 2)}, TypeError, r"window_size.*integers.*float"),
    ({"window_size": (True, 2)}, TypeError, r"window_size.*integers.*bool"),
    ({"window_size": (4, -2)}, ValueError, r"window_size.*-1 for no limit.*-2"),
    ({"qk_dtype": "int4"}, ValueError, r"qk_dtype.*int8.*fp8.*int4"),
    ({"qk_dtype": "fp8", "precision": "fast"}, ValueError, r"fp8.*'accurate' or 'auto'.*fast"),
    ({"qk_dtype": "fp8", "precision": "exact"}, ValueError, r"fp8.*'accurate' or 'auto'.*exact"),
    ({"mask": None}, TypeError, r"unexpected keyword argument 'mask'"),
    ({"scale": "1"}, TypeError, r"^scale.*number.*str"),
    ({"scale": 0.1, "sm_scale": 0.2}, TypeError, r"scale=0.1 conflicts.*0.2"),
    ({"scale": 0.1, "softmax_scale": 0.2}, TypeError, r"softmax_scale=0.2 conflicts.*0.1"),
    ({"causal": False, "is_causal": True}, TypeError, r"causal=False conflicts.*is_causal"),
    ({"causal": "yes"}, TypeError, r"causal.*True or False"),
    ({"causal": True, "q": tensor(1, 2, 3, 64)}, ValueError, r"is_causal.*window_size=\(-1, 0\)"),
    ({"dropout_p": 1.5}, ValueError, r"dropout_p.*between 0 and 1.*1.5"),
    ({"dropout_p": 0.1, "precision": "fast"}, NotImplementedError, r"no dropout.*'auto'"),
    ({"enable_gqa": False, "q": tensor(1, 4, 8, 64)}, ValueError, r"enable_gqa=False.*heads"),
    ({"softcap": 30.0}, NotImplementedError, r"softcap.*30.0"),
    ({"alibi_slopes": torch.zeros(1)}, NotImplementedError, r"alibi_slopes.*Tensor"),
    ({"return_softmax": True}, NotImplementedError, r"return_softmax.*True"),
    ({"k": None}, TypeError, r"k must be a torch.Tensor.*NoneType"),
    ({"v": tensor(dtype=torch.int8)}, TypeError, r"v must.*bfloat16.*int8"),
    ({"v": tensor(dtype=torch.float16)}, TypeError, r"one dtype.*bfloat16.*float16"),
    ({"k": tensor(device="meta")}, ValueError, r"one device.*cpu.*meta"),
    ({"q": tensor().to_sparse()}, NotImplementedError, r"q must be a dense.*sparse"),
    ({"q": tensor(64)}, ValueError, r"at least 2 dimensions.*\(64,\)"),
    ({"q": tensor(3, 2, 8, 64), "k": tensor(2, 2, 8, 64)}, ValueError, r"batch size.*\(3, 2, 8,"),
    ({"v": tensor(1, 2, 9, 64)}, ValueError, r"k and v.*length.*\(1, 2, 9, 64\)"),
    ({"q": tensor(1, 2, 8, 32)}, ValueError, r"head dim.*\(1, 2, 8, 32\)"),
    (all_three(tensor(1, 2, 8, 0)), ValueError, r"head dim, at least 1"),
    ({"q": tensor(1, 3, 8, 64)}, ValueError, r"multiple.*\(1, 3, 8, 64\)"),
    ({"q": tensor(1, 2, 9, 64), "tensor_layout": "NHD"}, ValueError, r"multiple.*NHD"),
]

BEYOND_THE_RECIPES = [
    (all_three(tensor(dtype=torch.float32)), r"float16 or bfloat16, got torch.float32"),
    (all_three(tensor(1, 2, 8, 384)), r"head dim of at most 256, got 384"),
    ({"v": tensor(1, 2, 8, 32)}, r"v to have q's head dim, got 32 beside 64"),
    (all_three(tensor(1, 1, 1, 64).expand(1, 1, 2**31, 64)), r"2\^30 tokens.*2147483648"),
    ({"q": tensor(1, 1, 1, 64).expand(1, 2**30, 1, 64)}, r"2\^30 blocks.*1073741824 heads"),
]


@pytest.mark.parametrize("function", [sageattn, explain])
@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS)
def test_bad_call(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**all_three(tensor()) | change)


@pytest.mark.parametrize(("change", "message"), BEYOND_THE_RECIPES)
def test_a_named_recipe_never_falls_back(precision, change, message):
    call = all_three(tensor()) | change
    with pytest.raises(NotImplementedError, match=f"precision='{precision}'.*{message}.*'auto'"):
        sageattn(**call, precision=precision)
    assert explain(**call).backend == "sdpa"


def test_signature_is_sageattention_s():
    assert inspect.isfunction(sageattn)
    parameters = inspect.signature(sageattn).parameters
    assert {name: each.default for name, each in list(parameters.items())[3:]} == {
        "tensor_layout": "HND",
        "is_causal": False,
        "sm_scale": None,
        "return_lse": False,
        "attn_mask": None,
        "window_size": (-1, -1),
        "precision": "auto",
        "qk_dtype": "int8",
        "out": None,
        "keywords": inspect.Parameter.empty,
    }
    assert list(parameters)[:4] == ["q", "k", "v", "tensor_layout"]
    assert inspect.signature(explain).parameters == parameters


FLASH_ATTENTION_DEFAULTS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "return_softmax": False,
    "deterministic": True,
}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (FLASH_ATTENTION_DEFAULTS, {}),
        ({"attn_mask": None, "window_size": None, "scale": None, "enable_gqa": True}, {}),
        ({"smooth_k": False, "qk_quant_gran": "per_warp", "pv_accum_dtype": "fp32+fp16"}, {}),
        ({"smooth_v": True, "quantization_backend": "triton"}, {}),
        ({"scale": 0.3}, {"sm_scale": 0.3}),
        ({"softmax_scale": 0.3, "sm_scale": 0.3}, {"sm_scale": 0.3}),
        ({"causal": True}, {"is_causal": True}),
        ({"window_size": [numpy.int64(3), None]}, {"window_size": (3, -1)}),
        ({"window_size": (10**30, 3)}, {"window_size": (-1, 3)}),
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_other_spellings(device, theirs, ours):
    q, k, v = gaussian(device, 20, 20, 64, heads=4, kv_heads=2)
    out = sageattn(q, k, v, **theirs)
    assert torch.equal(out, sageattn(q, k, v, **ours))
    assert torch.equal(out, sageattn(q, k, v)) == (not ours)


@pytest.mark.gpu
def test_a_deterministic_backward_pass_is_torch_s_to_give():
    q, k, v = gaussian("cuda", 20, 20, 64)
    with pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
        sageattn(q.requires_grad_(), k, v, deterministic=True)
