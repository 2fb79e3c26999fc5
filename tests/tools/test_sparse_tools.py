"""examples/wan_sparse.py and scripts/plot_sparse.py."""

import runpy
import sys

import pytest
import torch
import torch.nn.functional as F

import plot_sparse
from sageattn import patch_sdpa
from support import ROOT
from support.sparse_cases import clustered


@pytest.mark.parametrize(("share", "dense_steps"), [(0.25, 3), (0, 0), (1, 10)])
def test_the_example_keeps_the_first_steps_and_the_vae_dense(share, dense_steps):
    generate = runpy.run_path(ROOT / "examples" / "wan_sparse.py")["generate"]
    settings, before = {}, F.scaled_dot_product_attention
    for sparse in (False, 0.3):
        with patch_sdpa(sparse=sparse):
            settings[F.scaled_dot_product_attention] = sparse

    def pipeline(num_inference_steps, callback_on_step_end):
        for step in range(num_inference_steps):
            seen.append(settings[F.scaled_dot_product_attention])
            callback_on_step_end(None, step, None, {})
        seen.append(settings[F.scaled_dot_product_attention])

    seen = []
    generate(pipeline, 10, 0.3, share)
    assert seen == [False] * dense_steps + [0.3] * (10 - dense_steps) + [False]
    assert F.scaled_dot_product_attention is before


def test_the_plot_script(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    saved, picture = tmp_path / "qkv.pt", tmp_path / "out.png"
    torch.save(dict(zip("qkv", clustered("cpu", 256, 512, 64, heads=1), strict=True)), saved)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["", str(saved), "--output", str(picture)])
    plot_sparse.main()
    rows = [row.split() for row in capsys.readouterr().out.splitlines()]
    densities = [row[1] for row in rows if row[0] == "regrouped"]
    assert densities == ["0.25", "0.25", "0.25", "0.50", "0.75"]
    assert picture.read_bytes().startswith(b"\x89PNG")
