"""`enable` on whole pipelines of diffusers, with seeded weights."""

import accelerate
import pytest
import torch
from torch._dynamo.utils import counters

import sageattn
from sageattn import Report
from support.cases import assert_same_bits, cosine
from support.diffusers_models import size_of, wan_pipeline
from support.schedules import assert_counts_match, self_attention, sparse_calls
from support.witness import kernels_run

STEPS, PASSES = 5, 2
SETTINGS = {"precision": "fast", "sparse": 0.5, "dense_layers": [0], "exact_layers": [2]}
SCHEDULE = [
    (step, layer, kind)
    for step in range(STEPS)
    for _ in range(PASSES)
    for layer, kind in enumerate(["fast", "sparse" if step else "fast", "SDPA"])
]


def enabled_wan(diffusers, device):
    pipeline, inputs = wan_pipeline(diffusers, device)
    tokens = size_of("wan", device).video_tokens
    assert sageattn.enable(pipeline, **SETTINGS, min_tokens=tokens) == [
        f"blocks.{i}" for i in range(3)
    ]
    return pipeline, inputs, tokens


def test_wan_runs_its_schedule_and_the_report_matches_the_profiler(diffusers, device):
    pipeline, inputs, tokens = enabled_wan(diffusers, device)
    inputs["output_type"] = "pt"
    with Report() as report, kernels_run(device) as kernels, sparse_calls() as calls:
        video = pipeline(**inputs).frames
    assert self_attention(report, tokens) == SCHEDULE
    assert len(report.calls) == 2 * len(SCHEDULE)  # with cross-attention, and without the VAE's
    assert_counts_match(report, kernels, device)
    assert [call.plan is None for call in calls] == [True] * 2 + [False] * 6
    assert not any(call.exact_keys for call in calls[:2])  # Wan's text is in no self-attention

    assert_same_bits(pipeline(**inputs).frames, video)
    sageattn.disable(pipeline)
    assert cosine(video - 0.5, pipeline(**inputs).frames - 0.5) >= 0.99


@pytest.mark.parametrize("part", ["model", "blocks"])
def test_compiled_wan_runs_the_same_schedule_and_compiles_once(diffusers, device, part):
    pipeline, inputs, tokens = enabled_wan(diffusers, device)
    expected = pipeline(**inputs).frames
    torch.compiler.reset()
    counters.clear()
    options = {"fullgraph": True, "backend": "inductor" if device == "cuda" else "aot_eager"}
    if part == "model":
        pipeline.transformer = torch.compile(pipeline.transformer, **options)
    else:
        pipeline.transformer.compile_repeated_blocks(**options)
    pipeline(**inputs | {"num_inference_steps": 2})
    with Report() as report, kernels_run(device) as kernels:
        latents = pipeline(**inputs).frames
    assert self_attention(report, tokens) == SCHEDULE and cosine(latents, expected) >= 0.999
    assert_counts_match(report, kernels, device)
    assert counters["stats"]["unique_graphs"] <= 2  # the hook that tells the step may have its own

    sageattn.disable(pipeline)
    with Report() as report:
        pipeline(**inputs | {"num_inference_steps": 1})
    assert not report.calls


@pytest.mark.gpu
def test_cuda_graphs_do_not_freeze_the_schedule(diffusers):
    pipeline, inputs, tokens = enabled_wan(diffusers, "cuda")
    torch.compiler.reset()
    pipeline.transformer.compile(mode="reduce-overhead", fullgraph=True)
    inputs["guidance_scale"] = 1.0  # a second pass would overwrite the first one's output
    pipeline(**inputs)
    with Report() as report:
        pipeline(**inputs)
    assert self_attention(report, tokens) == sorted(set(SCHEDULE))


@pytest.mark.parametrize("offloading", ["model", "sequential", "group"])
def test_offloading(diffusers, device, offloading):
    pipeline, inputs = wan_pipeline(diffusers, device, layers=1)
    inputs["num_inference_steps"], tokens = 2, size_of("wan", device).video_tokens
    if offloading == "group":
        pipeline.transformer.enable_group_offload(torch.device(device), num_blocks_per_group=1)
    elif offloading == "model":
        pipeline.enable_model_cpu_offload(device=device)
    else:  # what the pipeline's own method does, but for the buffers, on which that fails on a CPU
        for model in (pipeline.transformer, pipeline.vae):
            accelerate.cpu_offload(model, torch.device(device))
    sageattn.enable(pipeline, precision="fast", sparse=0.5, min_tokens=tokens)
    for _ in range(2):  # a pipeline makes its hooks again after each run
        with Report() as report:
            pipeline(**inputs)
        assert self_attention(report, tokens) == [(0, 0, "fast")] * 2 + [(1, 0, "sparse")] * 2


def test_each_of_wan_s_two_experts_has_its_own_plans(diffusers):
    pipeline, inputs = wan_pipeline(diffusers, "cpu", layers=2)
    pipeline.transformer_2 = wan_pipeline(diffusers, "cpu", layers=2)[0].transformer
    pipeline.register_to_config(boundary_ratio=0.75)  # after three steps
    sageattn.enable(pipeline, precision="fast", sparse=0.5, min_tokens=100)
    with sparse_calls() as calls:
        pipeline(**inputs, guidance_scale=1.0)
    assert [call.plan is None for call in calls[1::2]] == [True, False, True, False]


def test_a_unet_with_a_scheduler_that_counts_no_steps(diffusers):
    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(64,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        attention_head_dim=64,
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    sageattn.enable(pipeline, precision="accurate", sparse=0.5, min_tokens=256)
    with Report() as report, torch.autocast("cpu"):
        pipeline(num_inference_steps=3, output_type="np")
    assert self_attention(report, 256) == [(0, 0, "accurate"), (1, 0, "sparse"), (2, 0, "sparse")]


def test_a_model_that_another_pipeline_runs_warns(diffusers):
    (first, _), (second, inputs) = (wan_pipeline(diffusers, "cpu", layers=1) for _ in range(2))
    sageattn.enable(first, precision="fast", sparse=True, min_tokens=100)
    second.transformer = first.transformer
    with pytest.warns(UserWarning, match="stays at one step"):
        second(**inputs, guidance_scale=1.0)


def test_a_bad_call_leaves_the_pipeline_as_it_was(diffusers):
    pipeline, inputs, tokens = enabled_wan(diffusers, "cpu")
    for target, settings, error, message in [
        (pipeline, {"dense_layers": [3]}, ValueError, "has 3 layers"),
        (pipeline.transformer, {"sparse": True}, ValueError, "pass the pipeline"),
        (pipeline.scheduler, {}, ValueError, "no model with attention"),
        (torch.nn.Linear(1, 1), {}, TypeError, "patch_sdpa"),
    ]:
        with pytest.raises(error, match=message):
            sageattn.enable(target, **settings)
    with Report() as report:
        pipeline(**inputs | {"num_inference_steps": 2})
    assert self_attention(report, tokens) == SCHEDULE[:12]
