"""The host library's use of the CUDA driver, against a mock. wheels/tests does this on Windows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sageattn
from mock_cuda.checks import HERE, TARGET_OF, DriverChecks, compile_mock
from native_build.toolchain import find_cxx


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    mocks = [
        compile_mock(folder / name, *find_cxx().command, f"-Wl,-soname,{name}")
        for name in ("libcuda.so.1", "libtorch_cuda.so")
    ]
    variables = {"PYTHONPATH": str(Path(sageattn.__file__).parents[1]), "SAGEATTN_ARCH": ""}
    command = [sys.executable, HERE / "calls.py", *mocks, *TARGET_OF]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


@pytest.mark.skipif(
    bool(torch.version.cuda or torch.version.hip), reason="this torch loads the real libraries"
)
class TestLinux(DriverChecks):
    pass
