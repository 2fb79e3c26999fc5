"""diffusers' ring attention in two processes over gloo, both on the CPU or both on one GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from sageattn import sageattn
from support import ROOT, cases
from support.bounds import RELATIVE_L1

EXAMPLES = ROOT / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TIMEOUT = 240  # seconds


def torchrun(device, *arguments):
    """What the two processes printed."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else "",
        "SAGEATTN_PRECISION": "fast" if device == "cuda" else "",  # whatever a trial would find
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), *sys.path]),
    }
    command = [*TORCHRUN, *ON_LOOPBACK, *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            printed, _ = launcher.communicate(timeout=TIMEOUT)
        finally:
            launcher.terminate()  # it then stops its processes, which a kill would leave running
    assert launcher.returncode == 0, printed
    return printed


@pytest.fixture(scope="module")
def ranks(sageattention, device, tmp_path_factory):
    """Each process's results. One launch serves every test, because importing is most of it."""
    folder = tmp_path_factory.mktemp("ring")
    torchrun(device, Path(__file__).with_name("ring_process.py"), folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_ring_matches_one_process(ranks, precision):
    for result in (rank[precision] for rank in ranks):
        assert result["recipes"] == [precision] * 2  # its own keys, then the other's
        assert result["error"] <= RELATIVE_L1[precision]
        assert result["error"] <= 1.1 * result["error_alone"]


def test_shards_that_go_to_sdpa_merge_too(ranks):
    for result in (rank["exact"] for rank in ranks):
        assert not result["recipes"] and result["error"] <= RELATIVE_L1["exact"]


@pytest.mark.parametrize("fault", ["of_centred_keys", "in_base_2"])
def test_a_planted_wrong_lse_fails(ranks, fault):
    for result in (rank[fault] for rank in ranks):
        assert result["recipes"] == ["fast"] * 2
        assert result["error"] > 2 * RELATIVE_L1["fast"]
        assert result["error"] > 2 * result["error_alone"]


def test_a_transformer_with_parallelism_enabled(ranks):
    for result in (rank["wan"] for rank in ranks):
        assert result["recipes"] == ["fast"] * 3  # two shards, and the prompt
        assert result["error"] <= RELATIVE_L1["fast"] and result["cosine"] >= 0.999


@pytest.mark.parametrize(
    ("kind", "kinds", "exact_tokens"),
    [
        ("ring", ["sparse"] * 2 + ["SDPA"] * 2, [[0, 64], [89, 153]]),
        ("ulysses", ["sparse", "SDPA"], [[0, 64], [89, 217], [242, 306]]),
    ],
)
def test_an_enabled_model_keeps_its_schedule(ranks, device, kind, kinds, exact_tokens):
    if device == "cuda":
        pytest.skip("two processes that share a GPU cannot exchange their heads")
    for result in (rank[kind] for rank in ranks):
        assert (result["kinds"], result["exact_tokens"]) == (kinds, exact_tokens)
        assert result["error"] <= RELATIVE_L1["fast"]


def test_the_example(sageattention, device):
    printed = torchrun(device, EXAMPLES / "ring_attention.py")
    recipe = "fast" if device == "cuda" else "exact"
    rows = re.findall(rf"rank (\d) on {device}\S* over gloo runs (\w+) .*\n.* ring (\S+),", printed)
    assert sorted(row[:2] for row in rows) == [("0", recipe), ("1", recipe)], printed
    assert all(0 < float(error) <= RELATIVE_L1[recipe] for *_, error in rows), printed


@pytest.mark.parametrize("precision", ["fast", "accurate", "exact"])
def test_keys_and_values_as_nccl_delivers_them(device, precision):
    """Views of a wrapper with no memory of its own, which a GPU never gets through gloo."""
    q, k, v = cases.gaussian(device, 300, 300)
    gathered = AsyncCollectiveTensor(torch.stack([k, v]))
    cases.assert_same_bits(
        sageattn(q, gathered[0], gathered[1], return_lse=True, precision=precision),
        sageattn(q, k, v, return_lse=True, precision=precision),
    )
