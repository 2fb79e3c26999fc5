"""Bad arguments get an error that names the argument, what came and what is accepted."""

import inspect

import numpy
import pytest
import torch

from sageattn import explain, sageattn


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
    ({"attn_mask": None}, TypeError, r"attn_mask"),
    ({"k": None}, TypeError, r"k must be a torch.Tensor.*NoneType"),
    ({"v": tensor(dtype=torch.int8)}, TypeError, r"v must.*bfloat16.*int8"),
    ({"v": tensor(dtype=torch.float16)}, TypeError, r"one dtype.*bfloat16.*float16"),
    ({"k": tensor(device="meta")}, ValueError, r"one device.*cpu.*meta"),
    ({"q": tensor().to_sparse()}, NotImplementedError, r"q must be a dense.*sparse"),
    ({"q": tensor(2, 8, 64)}, ValueError, r"number of dimensions.*\(2, 8, 64\)"),
    ({"q": tensor(3, 2, 8, 64)}, ValueError, r"batch size.*\(3, 2, 8, 64\)"),
    ({"v": tensor(1, 2, 9, 64)}, ValueError, r"k and v.*length.*\(1, 2, 9, 64\)"),
    ({"q": tensor(1, 2, 8, 32)}, ValueError, r"head dim.*\(1, 2, 8, 32\)"),
    (all_three(tensor(1, 2, 8, 0)), ValueError, r"head dim, at least 1"),
    ({"q": tensor(1, 3, 8, 64)}, ValueError, r"multiple.*\(1, 3, 8, 64\)"),
    ({"q": tensor(1, 2, 9, 64), "tensor_layout": "NHD"}, ValueError, r"multiple.*NHD"),
]

BEYOND_THE_RECIPES = [
    (all_three(tensor(dtype=torch.float32)), r"float16 or bfloat16, got torch.float32"),
    (all_three(tensor(2, 8, 64)), r"4 dimensions, got 3"),
    (all_three(tensor(1, 2, 8, 384)), r"head dim of at most 128, got 384"),
    ({"v": tensor(1, 2, 8, 32)}, r"v to have q's head dim of 64, got 32"),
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
        "precision": "auto",
    }
    assert list(parameters)[:4] == ["q", "k", "v", "tensor_layout"]
    assert inspect.signature(explain).parameters == parameters
