"""The node pack's contracts with ComfyUI and with saved workflows, against a stand-in host."""

import ast
import contextlib
import runpy
import shutil
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import comfyui
import sageattn
from sageattn._integrations import schedule
from support import ROOT, comfyui_stand_in
from support.bounds import RELATIVE_L1
from support.cases import gaussian, random_mask, relative_l1
from support.comfyui_stand_in import Container, Patcher, attention
from support.comfyui_workflows import WORKFLOWS, saved_nodes, widgets_of
from support.oracle import exact_output
from support.schedules import kind_of, self_attention, sparse_calls

pytestmark = pytest.mark.usefixtures("auto_quantizes")
MODEL_NODE, REPORT_NODE = map(comfyui.NODE_CLASS_MAPPINGS.get, ("SageAttnModel", "SageAttnReport"))
# Users' files hold these names in this order. The table may only grow at its end.
DEFAULTS = {
    "precision": "auto", "sparsity": "off", "max_error": 0.01, "topk": 0.5,
    "sparse_start": 0.2, "sparse_end": 1.0,
    "dense_layers": "", "exact_layers": "", "plan_steps": 4, "min_tokens": 8192,
    "free_inputs": True, "report": False,
}  # fmt: skip
SPARSE = {"sparsity": "topk", "sparse_start": 0, "min_tokens": 256}


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    for name, module in comfyui_stand_in.modules(tmp_path).items():
        monkeypatch.setitem(sys.modules, name, module)
    sys.modules.pop("comfyui.model_patch", None)  # it may hold the real ComfyUI's modules
    yield
    sys.modules.pop("comfyui.model_patch", None)


def patched(model=None, **inputs):
    return MODEL_NODE().patch(model or Patcher(), **DEFAULTS | {"report": True} | inputs)[0]


def report_of(model):
    return model.get_attachment("sageattn").report


def attend(options, tokens=256, keys=None, **keywords):
    inputs = gaussian("cpu", tokens, keys or tokens, 64, heads=1)
    return attention(*inputs, 1, options, skip_reshape=True, **keywords)


def test_the_inputs_keep_their_names_order_and_defaults():
    inputs = MODEL_NODE.INPUT_TYPES()["required"]
    assert [(name, x[1].get("default")) for name, x in inputs.items()][1:] == [*DEFAULTS.items()]
    assert inputs["precision"][0] == ["auto", "fast", "accurate", "exact"]
    assert inputs["sparsity"][0] == ["off", "auto", "topk"]
    of_report = REPORT_NODE.INPUT_TYPES()["required"]
    assert [*of_report] == ["model", "latent"]
    assert all(details["tooltip"] for _, details in (*inputs.values(), *of_report.values()))
    assert patched().get_attachment("sageattn").schedule.settings == sageattn.Schedule().settings


@pytest.mark.parametrize(
    ("workflow", "expected"), [*zip(WORKFLOWS, [(False, set()), (True, {0})], strict=True)]
)
def test_the_saved_workflows_mean_what_they_did(workflow, expected):
    (node,) = (x for x in saved_nodes(workflow) if x["type"] == "SageAttnModel")
    model = MODEL_NODE().patch(Patcher(), **widgets_of(node, MODEL_NODE.INPUT_TYPES()))[0]
    settings = model.get_attachment("sageattn").schedule.settings
    assert (settings.sparse, settings.dense_layers, settings.sparse_steps) == (*expected, (0.2, 1))


def test_exact_switches_sparsity_off():
    assert (
        not patched(precision="exact", **SPARSE).get_attachment("sageattn").schedule.settings.sparse
    )


@pytest.mark.parametrize("precision", ["auto", "exact"])
@pytest.mark.parametrize(("has_heads", "keeps_heads"), [(False, False), (True, True)])
def test_layouts_masks_scales_and_grouped_heads(device, precision, has_heads, keeps_heads):
    inputs = gaussian(device, 200, 300, 64, batch=2, heads=2, kv_heads=1)
    mask = random_mask(device, 2, 1, 300)
    given = inputs if has_heads else [x.transpose(1, 2).flatten(2) for x in inputs]
    keywords = {"skip_reshape": has_heads, "skip_output_reshape": keeps_heads, "mask": mask}
    model = patched(precision=precision)
    out = model.sample(lambda x: attention(*given, 2, x, scale=0.1, enable_gqa=True, **keywords))
    expected = exact_output(*inputs, mask[:, None], scale=0.1)
    expected = expected if keeps_heads else expected.transpose(1, 2).flatten(2)
    assert out.shape == expected.shape and relative_l1(out, expected) <= RELATIVE_L1["fast"]
    assert [*map(kind_of, report_of(model).calls)] == ["fast" if precision == "auto" else "SDPA"]


@pytest.mark.parametrize(
    "plea", [{"low_precision_attention": False}, {"attn_precision": torch.float32}]
)
def test_a_model_that_asks_for_full_precision_gets_it(plea):
    (model := patched()).sample(lambda options: attend(options, **plea))
    assert [(x.path, x.reason) for x in report_of(model).calls] == [
        ("SDPA", "the model asks for it")
    ]


@pytest.mark.parametrize("frees", [True, False])
def test_containers_are_freed_before_the_output_is_made(device, monkeypatch, frees):
    containers = [*map(Container, gaussian(device, 256, 256, 64))]
    references, alive = [weakref.ref(x.held[0]) for x in containers], []

    def second_call(quantized, **options):
        alive.extend(each() is not None for each in references)
        return sageattn.attend(quantized, **options)

    monkeypatch.setattr(schedule, "attend", second_call)
    model = patched(min_tokens=256, free_inputs=frees)
    model.sample(lambda options: attention(*containers, 2, options, skip_reshape=True))
    assert alive == [False] * 3 * frees and len(report_of(model).calls) == 1


def test_steps_and_the_numbers_of_double_and_single_blocks():
    def forward(options):
        for kind, count in (("double", 2), ("single", 1)):
            for index in range(count):
                attend(options | {"block_type": kind, "total_blocks": count, "block_index": index})

    model = patched(
        **SPARSE | {"sparse_start": 0.2, "sparse_end": 0.6}, dense_layers="0", exact_layers="2"
    )
    with sparse_calls() as calls:
        model.sample(forward, 5, torch.zeros(1, 7, 1))
    kinds = [["fast", "sparse" if step in (1, 2) else "fast", "SDPA"] for step in range(5)]
    assert self_attention(report_of(model), 256) == [
        (step, layer, kind) for step in range(5) for layer, kind in enumerate(kinds[step])
    ]
    assert [call.plan is None for call in calls] == [True, False]
    assert calls[0].exact_keys == [(0, 7), (249, 256)]


def test_blocks_without_numbers_are_counted():
    def forward(options):
        for _ in range(2):  # video, its cross-attention, and audio
            attend(options), attend(options, keys=9), attend(options, 20)

    (model := patched()).sample(forward)
    assert [call.layer for call in report_of(model).calls] == [0, 0, 0, 1, 1, 1]


def test_minimax_h3_s_layout_and_plans_outside_the_host_s_allocation_graph(monkeypatch):
    segments = [(0, 9, "text"), (9, 50, "ref_img"), (50, 60, "audio"), (60, 256, "video")]
    layout, made_while_paused = SimpleNamespace(seq_len=256, segments=segments), []

    @contextlib.contextmanager
    def pause():
        yield
        made_while_paused.append(len(calls))

    monkeypatch.setitem(
        sys.modules, "comfy.model_prefetch", SimpleNamespace(pause_malloc_graph=pause)
    )
    with sparse_calls() as calls:
        patched(**SPARSE).sample(attend, minimax_h3_layout=layout)
    assert calls[0].exact_queries == [(0, 9), (50, 60)] and made_while_paused == [1]


def test_another_node_s_override_keeps_its_effect_or_is_named(caplog):
    def doubling(function, *arguments, **keywords):
        return 2 * function(*arguments, **keywords)

    plain = (model := patched()).sample(attend)
    assert torch.equal(model.sample(attend, optimized_attention_override=doubling), 2 * plain)
    assert len(report_of(model).calls) == 1 and "no effect" not in caplog.text
    model.sample(attend, optimized_attention_override=lambda *_, **__: None)
    assert "The sageattn node has no effect" in caplog.text


def test_a_second_node_replaces_the_first_in_its_own_clone():
    first = patched(precision="exact")
    second = patched(first, precision="accurate")
    for model, kind in ((first, "SDPA"), (second, "accurate")):
        model.sample(attend)
        assert [*map(kind_of, report_of(model).calls)] == [kind]


def test_the_report_node(tmp_path):
    (model := patched()).sample(attend, 2)
    shown = REPORT_NODE().show(model, latent := object())
    assert shown["result"] == (latent, str(report_of(model))) and "2 x fast" in shown["result"][1]
    (picture,) = shown["ui"]["images"]
    assert (tmp_path / picture["subfolder"] / picture["filename"]).with_suffix(".json").is_file()
    for other in (Patcher(), patched(report=False)):
        assert "Switch on `report`" in REPORT_NODE().show(other, latent)["result"][1]


@pytest.mark.parametrize(
    ("layers", "message"),
    [("first", "numbers and ranges"), ("3-1", "numbers and ranges"), ("0, 0-1,", "no layer 1")],
)
def test_bad_layers(layers, message):
    with pytest.raises(ValueError, match=message):
        patched(exact_layers=layers).sample(attend)


def test_a_missing_package_gives_one_message_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattn", None)
    with pytest.raises(ImportError, match=r"missing.*-m pip install.*--no-deps") as caught:
        patched()
    assert sys.executable in str(caught.value) and caught.value.__suppress_context__


def test_the_pack_uses_public_names_alone():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "comfyui").glob("*.py")]
    imports = [x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)]
    ours = [x for x in imports if x.module.startswith("sageattn")]
    assert {x.module for x in ours} == {"sageattn"}
    assert {alias.name for x in ours for alias in x.names} <= set(sageattn.__all__)


def test_the_release_s_archive_needs_only_unpacking(tmp_path, monkeypatch):
    (tmp_path / "contents").mkdir()
    (tmp_path / "contents" / "from_the_wheel.py").write_text("VALUE = 7")
    wheel = tmp_path / "sageattn-1.2-py3-none-win_amd64.whl"
    shutil.move(shutil.make_archive(tmp_path / "wheel", "zip", tmp_path / "contents"), wheel)
    archive = runpy.run_path(ROOT / "wheels" / "node_pack.py")["pack_nodes"](wheel, tmp_path)
    assert archive.name == "ComfyUI-sageattn-1.2-windows.zip"
    shutil.unpack_archive(archive, tmp_path / "custom_nodes")
    monkeypatch.syspath_prepend(tmp_path / "custom_nodes")
    assert [*__import__("ComfyUI-sageattn").NODE_CLASS_MAPPINGS] == [*comfyui.NODE_CLASS_MAPPINGS]
    assert __import__("from_the_wheel").VALUE == 7
