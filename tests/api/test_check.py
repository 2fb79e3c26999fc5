"""What `python -m sageattn check` says of masked, packed and sparse calls, and of packages."""

import sys

import pytest
import torch

import sageattn
from sageattn._cli import check, check_decoding, check_patterns


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the verdict on each kind of call, and all the text. The slow checks are left out."""
    monkeypatch.setattr(check, "_SHAPES", [])
    monkeypatch.setattr(check_decoding, "CACHE_SHAPES", [])

    def run(status):
        assert check.run() == status
        text = capsys.readouterr().out
        lines = (line.split() for line in text.splitlines())
        return {x[1]: x[0] for x in lines if x[0] in ("ok", "FAILED")}, text

    return run


@pytest.fixture
def without_patterns(monkeypatch):
    monkeypatch.setattr(check_patterns, "CHECKS", {})


def test_every_pattern_and_package_passes(run, sageattention, spas_sage_attn):
    verdicts, text = run(0)
    kinds = {"mask", "bias", "packed", "blocks", "sparse", "sageattention", "spas_sage_attn"}
    assert kinds <= verdicts.keys() and "Another" not in text and "not installed" not in text


def test_a_lost_pattern_fails(run, sageattention, spas_sage_attn, monkeypatch):
    def as_one_sequence(q, k, v, *_, **options):
        return sageattn.sageattn(q, k, v, "NHD", **options)

    def in_the_given_order(*inputs, block_mask=None, **options):
        return sageattn.sparse_sageattn(*inputs, **options | {"regroup": False})

    def dense(q, k, v, *_, **__):
        return sageattn.sageattn(q, k, v)

    monkeypatch.setattr(check_patterns, "sageattn", dense)
    monkeypatch.setattr(check_patterns, "sageattn_varlen", as_one_sequence)
    monkeypatch.setattr(check_patterns, "sparse_sageattn", in_the_given_order)
    monkeypatch.setattr(sageattention, "sageattn", lambda *x, **_: 1.1 * dense(*x))
    monkeypatch.setattr(spas_sage_attn, "block_sparse_sage2_attn_cuda", dense)
    assert {kind for kind, verdict in run(1)[0].items() if verdict == "ok"} <= {
        "merge",
        "mend",
        "8-bit-cache",
    }


@pytest.mark.usefixtures("without_patterns")
@pytest.mark.parametrize(
    ("cuda", "advice"), [(None, "built without GPU support"), ("13.0", "Update the GPU's driver")]
)
def test_no_gpu_is_not_called_a_pass(run, monkeypatch, cuda, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    _, text = run(0)
    assert advice in text and "no kernel was tested" in text and "All checks passed" not in text


@pytest.mark.usefixtures("without_patterns", "sageattention")
def test_another_sageattention_is_named_and_not_imported(run, tmp_path, monkeypatch):
    (tmp_path / "sageattention").mkdir()
    (tmp_path / "sageattention" / "__init__.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sageattention")
    monkeypatch.delitem(check.check_packages.CHECKS, "spas_sage_attn")
    verdicts, text = run(0)
    assert f"Another sageattention is installed, in {tmp_path / 'sageattention'}" in text
    assert "pip uninstall sageattention" in text and "All checks passed" not in text
    assert "sageattention" not in verdicts


@pytest.mark.usefixtures("without_patterns", "sageattention")
def test_another_s_version_beside_our_files_is_named(run, tmp_path, monkeypatch):
    record = tmp_path / "sageattention-1.0.6.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: sageattention\nVersion: 1.0.6\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "mixed with version 1.0.6" in run(0)[1]


@pytest.mark.usefixtures("without_patterns")
def test_a_missing_package_is_only_mentioned(run, monkeypatch):
    for name in ("sageattention", "spas_sage_attn"):
        monkeypatch.setitem(sys.modules, name, None)
    text = run(0)[1]
    assert "sageattention is not installed" in text and "spas_sage_attn is not installed" in text
