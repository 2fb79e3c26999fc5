"""benchmarks/bench_peers.py, with a stand-in that has FlashAttention's layout and keyword."""

import json
import sys
from types import SimpleNamespace

import pytest
from torch.nn.functional import scaled_dot_product_attention

import bench_peers


def test_the_peer_gets_the_same_problem_in_its_own_layout(monkeypatch, capsys):
    seen = set()

    def flash_attn_func(q, k, v, *, causal):
        seen.add((q.shape, causal))
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)

    stand_in = SimpleNamespace(flash_attn_func=flash_attn_func)
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", stand_in)
    assert bench_peers.main(["--json", "1,2,200,200,64,causal"]) == 0
    rows = {row["call"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    assert seen == {((1, 200, 2, 64), True)}
    assert rows["fa3"]["relative_l1"] < rows["accurate"]["relative_l1"]


def test_a_peer_has_no_row_for_a_shape_that_it_cannot_serve(monkeypatch, capsys):
    kitchen = SimpleNamespace(int8_attention=scaled_dot_product_attention)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace())
    assert bench_peers.main(["--json", "--peer=comfy-kitchen", "1,2,9,8,64"]) == 0
    assert '"int8_attention"' in capsys.readouterr().out
    both = ["--peer=comfy-kitchen", "--peer=fa3"]
    assert bench_peers.main(["--json", *both, "1,2,9,8,64,causal"]) == 0
    calls = {row["call"] for row in json.loads(capsys.readouterr().out)["results"]}
    assert "fast" in calls and not calls & set(bench_peers.PEERS)


def test_a_missing_peer_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", None)
    with pytest.raises(SystemExit):
        bench_peers.main(["flux"])
    assert "fa3 is not installed" in capsys.readouterr().err
