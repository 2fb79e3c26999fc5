"""examples/wan_step.py, at its tiny size."""

import runpy
import sys

import pytest
import torch

from support import ROOT
from support.witness import recipes_run

EXAMPLE = str(ROOT / "examples" / "wan_step.py")


@pytest.fixture
def run_example(diffusers, device, monkeypatch, capsys):
    """Returns the printed rows, by their first word."""
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, "--tiny", *arguments])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return {name: rest for name, *rest in map(str.split, capsys.readouterr().out.splitlines())}

    return run


@pytest.mark.usefixtures("auto_quantizes")
def test_each_precision_is_compared_with_sdpa(run_example, device):
    with recipes_run(device) as recipes:
        rows = run_example()
    assert recipes == ["fast"] * 16 + ["accurate"] * 16  # 4 steps of 2 layers, self and cross
    for name in ("auto", "accurate"):
        _, _, peak, cosine, *note = rows[name]
        assert float(cosine) >= 0.999 and not note
        assert (peak == "-") == (device == "cpu")


def test_a_checkpoint_and_a_row_that_was_not_quantized(run_example, diffusers, tmp_path):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=1, ffn_dim=8, num_layers=1, text_dim=8
    )
    model.save_pretrained(tmp_path / "transformer")
    rows = run_example("--weights", str(tmp_path), "--precision", "auto")
    assert f"({tmp_path})," in rows["Wan,"]
    assert " ".join(rows["auto"]).endswith("same bits as SDPA")
