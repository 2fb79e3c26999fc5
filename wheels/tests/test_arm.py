"""The aarch64 wheel under qemu, with aarch64 builds of CPython and torch."""

import json

import pytest

from installs import ARM_WHEEL, OLDEST, TOOLCHAIN, arm_python, released
from mock_cuda.checks import HERE, TARGET_OF, DriverChecks, compile_mock
from native_build.systems import LINUX_ARM

NEWEST_WITHOUT_CUDA = ("3.13", "torch==2.10.0")  # The mock cannot stand in under a CUDA torch.


@pytest.fixture(scope="module", params=[OLDEST, NEWEST_WITHOUT_CUDA], ids=" ".join)
def python(request, tmp_path_factory):
    python = arm_python(tmp_path_factory.mktemp("arm"), *request.param)
    python.pip("install", "--no-index", "--no-deps", released(ARM_WHEEL))
    return python


@pytest.fixture(scope="module")
def report(python):
    compiler = TOOLCHAIN / f"bin/{LINUX_ARM.triple}-g++"
    mocks = [
        compile_mock(python.folder / name, compiler, f"-Wl,-soname,{name}")
        for name in ("libcuda.so.1", "libtorch_cuda.so")
    ]
    return json.loads(python.run(HERE / "calls.py", *mocks, *TARGET_OF).splitlines()[-1])


def test_the_wheel_installs_and_runs(python):
    python.assert_runs_sageattn()


class TestArm(DriverChecks):
    pass
