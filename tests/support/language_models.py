"""Small language models of transformers, with seeded weights, and their inputs."""

import torch
import transformers

SIZE = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
}


def language_model(device, kind="llama", implementation="sdpa", **config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZE, **config),
        attn_implementation=implementation,
    )
    return model.to(device, torch.bfloat16).eval().requires_grad_(False)


def prompts(device, padding=100):
    ids = torch.randint(1, 64, (2, 300), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(300) >= torch.tensor([[0], [padding]])
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
