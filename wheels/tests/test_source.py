"""Installing from source under pip's build isolation, beside a torch that must stay as it is."""

import os
import subprocess
import tarfile
import zipfile

import pytest

from installs import LINUX_WHEEL, OLDEST, ROOT, SDIST, TOOLCHAIN, linux_python, released
from native_build.ninja_file import code_objects
from native_build.targets import TARGETS

COMPILERS = {
    "PATH": os.pathsep.join([os.defpath, str(TOOLCHAIN / "bin")]),
    "CUDA_HOME": str(TOOLCHAIN),
    "NVCC_CCBIN": str(TOOLCHAIN / "bin/x86_64-conda-linux-gnu-g++"),
}


@pytest.fixture
def python(tmp_path):
    return linux_python(tmp_path / "python", *OLDEST)


def install(python, source, **variables):
    before = set(python.pip("list", "--format=freeze").split())
    log = python.pip("install", "--verbose", source, **COMPILERS, **variables)
    assert "Collecting torch" not in log
    (change,) = set(python.pip("list", "--format=freeze").split()) ^ before
    assert change.startswith("sageattn==")
    python.assert_runs_sageattn()


def test_a_git_url_installs(python):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    install(python, f"git+{ROOT.as_uri()}@{commit}", SAGEATTN_TARGETS="sm90")


def test_a_folder_installs(python, tmp_path):
    with tarfile.open(released(SDIST)) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    install(python, *tmp_path.glob("source/*"), SAGEATTN_TARGETS="sm90")


def test_the_sdist_installs_and_reproduces_every_code_object(python):
    install(python, released(SDIST))
    (native,) = python.folder.glob(f"lib/python{OLDEST[0]}/site-packages/sageattn/_native")
    with zipfile.ZipFile(released(LINUX_WHEEL)) as wheel:
        different = [
            path.name
            for path in code_objects(TARGETS, native)
            if path.read_bytes() != wheel.read(f"sageattn/_native/{path.name}")
        ]
    assert different == []
