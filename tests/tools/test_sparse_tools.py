"""scripts/plot_sparse.py."""

import sys

import pytest
import torch

import plot_sparse
from support.sparse_cases import clustered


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
