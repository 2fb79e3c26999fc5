"""The node pack in the real ComfyUI, whose checkout `--comfyui` names."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch

from comfyui import SageAttnModel
from support import ROOT, comfyui_models
from support.cases import cosine
from support.comfyui_workflows import WORKFLOWS, prompt_of
from support.schedules import assert_counts_match, further_rounds, self_attention, sparse_calls
from support.witness import kernels_run

TIMEOUT = 240  # seconds
SEEDED_TEXT = """
import torch

class SeededText:
    INPUT_TYPES = classmethod(lambda _: {"required": {"text": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "encode"

    def encode(self, text):
        return ([[torch.randn(1, 64, 4096, generator=torch.manual_seed(len(text))), {}]],)

NODE_CLASS_MAPPINGS = {"SeededText": SeededText}
"""


@pytest.fixture(scope="module")
def checkout(request):
    if not (path := request.config.getoption("--comfyui")):
        pytest.skip("needs --comfyui PATH")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(path)
        from comfy.cli_args import args

        args.cpu = not torch.cuda.is_available()
        yield Path(path).resolve()


@pytest.mark.parametrize("name", comfyui_models.MODELS)
def test_a_model_class_through_the_node(checkout, device, name):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("ComfyUI chooses one device for the process")
    heads, side = (24, 160) if device == "cuda" else (1, 18)
    model = comfyui_models.build(name, device, heads)
    expected = comfyui_models.sample(name, model, side, 3)
    precision = "auto" if device == "cuda" else "fast"
    settings = precision, "topk", 0.02, 0.9, 0.2, 1.0, "0", "", 4, side**2, True, True
    (patched,) = SageAttnModel().patch(model, *settings)
    with kernels_run(device) as kernels, sparse_calls() as calls, further_rounds() as further:
        latent = comfyui_models.sample(name, patched, side, 3)

    report = patched.get_attachment("sageattn").report
    print(report)
    kinds = [(x, y, "sparse" if x and y else "fast") for x in range(3) for y in range(2)]
    assert sorted(set(self_attention(report, side**2))) == kinds
    assert_counts_match(report, kernels, device, further)
    assert cosine(latent, expected) >= 0.999 and calls[-1].plan is not None
    text = calls[0].tokens - side**2
    assert calls[0].exact_keys == [(0, text), (side**2, side**2 + text)] * bool(text)
    assert torch.equal(comfyui_models.sample(name, model, side, 3), expected)


@contextlib.contextmanager
def serving(checkout, folder):
    """ComfyUI on the CPU and on loopback, with its files in `folder`. Gives two ways to ask it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable, checkout / "main.py", "--cpu", "--bf16-unet", "--disable-api-nodes",
        "--listen", "127.0.0.1", "--port", str(port), "--base-directory", folder,
        "--front-end-root", folder, "--database-url", "sqlite:///:memory:",
    ]  # fmt: skip
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        data = body and json.dumps(body).encode()
        with direct.open(f"http://127.0.0.1:{port}/{route}", data, TIMEOUT) as reply:
            return json.load(reply)

    def wait_for(route):
        deadline = time.monotonic() + TIMEOUT
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if reply := ask(route):
                    return reply
            time.sleep(0.5)
        pytest.fail(f"ComfyUI gave no {route}")

    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment) as server:
        try:
            yield ask, wait_for
        finally:
            server.terminate()


def test_the_server_runs_an_example_workflow(checkout, tmp_path, capfd):
    from safetensors.torch import save_file

    for folder in ("custom_nodes", "models/diffusion_models"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "custom_nodes/ComfyUI-sageattn").symlink_to(ROOT / "comfyui")
    (tmp_path / "custom_nodes/seeded_text.py").write_text(SEEDED_TEXT)
    weights = comfyui_models.build("WAN21_T2V", "cpu", 1).model.diffusion_model.state_dict()
    save_file(weights, tmp_path / "models/diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors")

    with serving(checkout, tmp_path) as (ask, wait_for):
        object_info = wait_for("object_info")
        prompt = [prompt_of(path, object_info) for path in WORKFLOWS][-1]
        assert {*ask("workflow_templates")["ComfyUI-sageattn"]} == {x.stem for x in WORKFLOWS}
        # The text encoder and the VAE cannot be made small, so they are left out.
        for number in ("2", "3", "12", "13"):
            del prompt[number]
        for number in ("6", "7"):
            prompt[number] = {"class_type": "SeededText", "inputs": {"text": number * int(number)}}
        prompt["14"] = {
            "class_type": "ModelComputeDtype",
            "inputs": {"model": ["1", 0], "dtype": "bf16"},
        }
        prompt["4"]["inputs"]["model"] = ["14", 0]
        prompt["5"]["inputs"] |= {"precision": "fast", "sparsity": "topk", "min_tokens": 512}
        prompt["8"]["inputs"] |= {"width": 256, "height": 256, "length": 5}
        prompt["9"]["inputs"]["steps"] = 5
        run = ask("prompt", {"prompt": prompt})["prompt_id"]
        result = wait_for(f"history/{run}")[run]

    assert result["status"]["status_str"] == "success", result["status"]
    assert "sparse fast on reference" in result["outputs"]["11"]["text"][0]
    (picture,) = result["outputs"]["10"]["images"]
    saved = (tmp_path / "output" / picture["subfolder"] / picture["filename"]).with_suffix(".json")
    calls = json.loads(saved.read_text())["calls"]
    assert {(x["step"], x["layer"]) for x in calls if x["density"]} == {(x, 1) for x in range(1, 5)}
    assert "sageattn is on" in capfd.readouterr().err
