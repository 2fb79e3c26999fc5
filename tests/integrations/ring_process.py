"""One of the processes of test_ring.py. It writes what it measured to FOLDER/RANK.json."""

import json
import math
import os
import sys
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models import attention_dispatch
from ring_attention import make_inputs, make_ring, shard, start

import sageattention
import sageattn
from support.cases import cosine, relative_l1
from support.diffusers_models import build
from support.host_fixtures import make_auto_quantize
from support.oracle import exact_output
from support.schedules import kind_of, sparse_calls
from support.witness import recipes_run


def of_centred_keys(lse, q, k):
    """As if K's mean were subtracted, and its share of the scores not given back."""
    return lse - torch.einsum("bqhd,bhd->bhq", q.float(), k.float().mean(1)) * q.shape[-1] ** -0.5


def in_base_2(lse, q, k):
    return lse / math.log(2)


def planted(fault):
    def attend(q, k, v, **options):
        out, lse = sageattention.sageattn(q, k, v, **options)
        return out, fault(lse, q, k)

    return mock.patch.object(attention_dispatch, "sageattn", attend)


def measure_attention(device, config):
    whole = make_inputs(device)
    for keys in whole[1].chunk(dist.get_world_size(), 1):
        keys += keys.mean(1, keepdim=True) / 2  # the shards' means, and so their LSEs, move apart
    q, k, v = (x.transpose(1, 2) for x in (shard(whole[0]), *whole[1:]))
    expected = exact_output(q, k, v).transpose(1, 2)

    def measure():
        with recipes_run(device.type) as recipes:
            out = attention_dispatch.dispatch_attention_fn(
                *map(shard, whole), backend="sage", parallel_config=config
            )
        alone = shard(sageattention.sageattn(*whole, "NHD"))
        return {
            "recipes": recipes,
            "error": float(relative_l1(out, expected)),
            "error_alone": float(relative_l1(alone, expected)),
        }

    results = {}
    for precision in ("fast", "accurate", "exact"):
        with mock.patch.dict(os.environ, SAGEATTN_PRECISION=precision):
            results[precision] = measure()
    for fault in (of_centred_keys, in_base_2):
        with planted(fault):
            results[fault.__name__] = measure()
    return results


def measure_wan(device, config):
    """The lines of docs/multi-gpu.md. Residual paths would hide a fault in the model's output."""
    model, inputs = build(diffusers, "wan", device.type)
    inputs["hidden_states"] = inputs["hidden_states"][:, :, 1:]  # an even number of tokens
    attended = []
    model.blocks[0].attn1.register_forward_hook(lambda _, __, out: attended.append(out))
    model.set_attention_backend("native")
    expected = model(**inputs).sample

    model.set_attention_backend("sage")
    ring = diffusers.ContextParallelConfig(ring_degree=2, mesh=config._mesh)
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        model.enable_parallelism(config=ring)
    with recipes_run(device.type) as recipes:
        (out,) = model(**inputs, return_dict=False)  # as pipelines do; its hooks refuse a dict
    return {
        "recipes": recipes,
        "error": float(relative_l1(attended[1], shard(attended[0]))),
        "cosine": float(cosine(out, expected)),
    }


def measure_enabled(device, degree):
    """Flux joins its text to each shard of the image. `degree` names the kind of parallelism."""
    model, inputs = build(diffusers, "flux", device.type)
    for name, dim in (("hidden_states", 1), ("img_ids", 0)):
        inputs[name] = inputs[name].narrow(dim, 0, inputs[name].shape[dim] // 2 * 2)
    attended = []
    attention = model.transformer_blocks[0].attn
    attention.register_forward_hook(lambda _, __, outs: attended.append(outs[0]))
    model(**inputs)

    sageattn.enable(model, sparse=0.99, sparse_steps=(0, 1), exact_layers=[1], min_tokens=100)
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**{degree: 2}))
    with sageattn.Report() as report, sparse_calls() as calls:
        model(**inputs, return_dict=False)
    return {
        "kinds": [kind_of(call) for call in report.calls],
        "exact_tokens": calls[0].exact_keys,
        "error": float(relative_l1(attended[1], shard(attended[0]))),
    }


@torch.no_grad()
def main(folder):
    device = start()
    make_auto_quantize(pytest.MonkeyPatch())
    config = make_ring(device)
    results = measure_attention(device, config) | {"wan": measure_wan(device, config)}
    if device.type == "cpu":  # gloo has no all-to-all for a GPU's tensors
        results |= {x: measure_enabled(device, f"{x}_degree") for x in ("ring", "ulysses")}
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
