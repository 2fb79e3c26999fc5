"""examples/paged_decoding.py on real architectures, with seeded weights."""

import runpy

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import ROOT, cases
from support.witness import kernels_run

EXAMPLE = runpy.run_path(ROOT / "examples/paged_decoding.py")
SMALL = {"vocab_size": 500, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}


@pytest.fixture(autouse=True)
def without_cudnn():
    """It would build a kernel for each new length."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        yield


def model_and_prompt(name, device, dtype):
    """The heads are those of GPT-2 and of SmolLM2-135M. A GPU takes more of the layers."""
    layers = 1 if device == "cpu" else 4
    if name == "gpt2":
        config = transformers.GPT2Config(n_layer=layers, n_inner=256, **SMALL)
    else:
        sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(
            num_hidden_layers=layers, intermediate_size=256, **sizes, **SMALL
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.to(device), torch.randint(500, (1, 20)).to(device)


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", torch.float16), ("llama", torch.bfloat16)])
@pytest.mark.emulated(count=1)
def test_64_steps_have_the_error_of_sdpa(device, name, dtype):
    model, prompt = model_and_prompt(name, device, dtype)
    with kernels_run(device) as names:
        _, ours, theirs = EXAMPLE["compare"](model, prompt, 64)
    assert ours <= 1.25 * theirs
    if cases.architecture_of(prompt):
        assert {name.split("_")[0] for name in names} >= {"attend", "decode"}


def test_one_lost_key_would_show(device, monkeypatch):
    attend = EXAMPLE["sageattn"].attention_with_kvcache

    def faulty(*tensors, cache_seqlens, **options):
        is_decoding = tensors[0].shape[1] == 1
        return attend(*tensors, cache_seqlens=cache_seqlens - is_decoding, **options)

    monkeypatch.setattr("sageattn.attention_with_kvcache", faulty)
    _, ours, theirs = EXAMPLE["compare"](*model_and_prompt("llama", device, torch.bfloat16), 8)
    assert ours > 2 * theirs
