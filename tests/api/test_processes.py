"""What only a fresh process shows: importing, first calls and the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sageattn
from sageattn import _cli
from support import cases

PACKAGE = Path(sageattn.__file__).parent


def python(*arguments, package=PACKAGE, status=0, **variables):
    environment = os.environ | {"PYTHONPATH": str(package.parent)} | variables
    result = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=package.parent,
        env=environment,
        timeout=600,
    )
    assert result.returncode == status, result.stderr
    return result


def import_error(code, package=PACKAGE):
    last_line = python("-c", code, package=package, status=1).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    return last_line


def test_public_names():
    assert {name for name in vars(sageattn) if not name.startswith("_")} == set(sageattn.__all__)


def test_import_needs_no_gpu_and_no_compiler_stack():
    code = """
import sys, torch, sageattn
assert not torch.cuda.is_initialized()
assert not {"torch._dynamo", "triton"} & set(sys.modules)
"""
    python("-c", code, CUDA_VISIBLE_DEVICES="")


def test_first_calls_import_no_compiler_stack(device):
    code = f"""
import sys, torch, sageattn
q, k, v = torch.ones(2, 30, 3, 2, 64, device="{device}").half().unbind(2)
sageattn.sageattn(q, k, v)
sageattn.sageattn(q, k[:1], v[:1, ..., :32], "NHD", return_lse=True)
sageattn.sageattn(q, k, v, attn_mask=torch.ones(2, dtype=torch.bool, device="{device}"))
sageattn.scaled_dot_product_attention(q, k, v)
assert not {{"sympy", "torch._dynamo"}} & set(sys.modules)
"""
    python("-c", code)


def test_a_patch_made_before_the_compiler_is_imported():
    code = """
import torch, torch.nn.functional as F, sageattn
patch = sageattn.patch_sdpa()
graphs, q = [], torch.ones(1, 2, 30, 64)
def record(graph, _): return graphs.append(graph.code) or graph
@torch.compile(backend=record, fullgraph=True)
def call(): return F.scaled_dot_product_attention(q, q, q)
call(), patch.restore(), call()
assert ["sageattn._attention" in graph for graph in graphs] == [True, False], graphs
"""
    python("-c", code)


@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "unloadable"])
def test_a_broken_library_is_an_import_error(tmp_path, content):
    package = Path(shutil.copytree(PACKAGE, tmp_path / "sageattn"))
    library = package / "_native" / "libsageattn.so"
    library.write_bytes(content) if content else library.unlink()
    assert "reinstall" in import_error("import sageattn", package=package)


def test_a_second_copy_is_an_import_error(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "vendored")
    code = f"import sys, sageattn; sys.path.append({str(tmp_path)!r}); import vendored"
    assert "keep only one" in import_error(code)


def test_an_old_torch_is_an_import_error():
    code = "import torch; torch.__version__ = type(torch.__version__)('2.8.0'); import sageattn"
    assert "upgrade torch" in import_error(code)


FIRST_CALLS = {
    "compiled": "out = torch.compile(call, fullgraph=True, dynamic=True)()",
    "in a thread": "out = ThreadPoolExecutor().submit(call).result()",
    "in a graph": "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): out = call()\n"
    "graph.replay()",
}


@pytest.mark.parametrize(
    ("device", "first"),
    [
        ("cpu", "compiled"),
        *(pytest.param("cuda", first, marks=pytest.mark.gpu) for first in FIRST_CALLS),
    ],
)
def test_the_first_call_ever(device, first):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
import torch, sageattn
q, k, v = (torch.randn(1, 2, 300, 64, device="{device}").half() for _ in range(3))
def call(): return sageattn.sageattn(q, k, v, precision="fast")
{FIRST_CALLS[first]}
assert torch.equal(out, call())
"""
    python("-c", code)


def test_demo_without_a_gpu_says_so():
    result = python("-m", "sageattn", CUDA_VISIBLE_DEVICES="")
    assert "No GPU" in result.stdout and "fast on reference" in result.stdout


def test_info(capsys):
    assert _cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert "_d128" in printed and "_decode" in printed and torch.__version__ in printed


def test_check_passes_and_can_fail(capsys, monkeypatch):
    assert _cli.main(["check"]) == 0
    assert "FAILED" not in capsys.readouterr().out

    def with_a_wrong_scale(*tensors, **options):
        return sageattn.sageattn(*tensors, **options, sm_scale=0.1)

    monkeypatch.setattr(_cli.check, "sageattn", with_a_wrong_scale)
    assert _cli.main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    passed = {line.split()[1] for line in lines if line.startswith("ok")}
    assert passed >= {"cache", "merge"} and not passed & {"fast", "accurate", "fp8", "exact"}


def test_check_names_a_broken_sdpa_and_blames_no_kernel(capsys, monkeypatch):
    def zeros(q, *_, **__):
        return torch.zeros_like(q)

    monkeypatch.setattr("sageattn._core.torch_private.sdpa", zeros)
    monkeypatch.setattr(torch.ops.aten, "scaled_dot_product_attention", zeros)
    monkeypatch.setattr(_cli.check, "_SHAPES", _cli.check._SHAPES[:1])
    assert _cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    failed = {line.split()[3] for line in printed.splitlines() if line.startswith("FAILED")}
    assert failed == {"sdpa"} and "torch's own SDPA is broken" in printed


def test_bench_prints_progress_and_json(capsys):
    assert _cli.main(["bench", "--json", "1,2,300,200,64,causal"]) == 0
    printed = capsys.readouterr()
    rows = {row["call"]: row for row in json.loads(printed.out)["results"]}
    quantized = cases.quantized_recipes_of(cases.gpu_architecture())
    assert list(rows) == ["sdpa", "auto", *quantized] and "[1/1]" in printed.err
    assert rows["sdpa"]["relative_l1"] < rows["accurate"]["relative_l1"]
    assert rows["accurate"]["relative_l1"] < rows["fast"]["relative_l1"] < 0.05


def test_bench_refuses_an_unknown_shape(capsys):
    with pytest.raises(SystemExit):
        _cli.main(["bench", "1,2,3"])
    assert "BATCH,HEADS" in capsys.readouterr().err
