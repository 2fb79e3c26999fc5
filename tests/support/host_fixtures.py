"""Fixtures for tests that act as a host."""

import contextlib
import importlib
import importlib.metadata
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sageattn._backends.native import attention as native
from sageattn._backends.native import library
from sageattn._backends.native import sparse as native_sparse
from sageattn._core import targets
from sageattn._core.types import Hardware
from sageattn._ops import dispatch
from sageattn._plan import cost
from support import ROOT

WHEELS = ROOT / "wheels"
OFFLINE = ("--quiet", "--disable-pip-version-check", "--no-index", "--no-deps")


def is_shim_installed(name):
    """Whether this checkout's version is, and not an older one or the original."""
    try:
        site = importlib.metadata.distribution(name).locate_file("")
    except importlib.metadata.PackageNotFoundError:
        return False
    project = WHEELS / name
    copies = {path: site / path.relative_to(project) for path in (project / name).rglob("*.py")}
    return all(b.is_file() and a.read_bytes() == b.read_bytes() for a, b in copies.items())


def install_shim(folder, name):
    """Builds the wheel from a copy, since building litters, and returns where it is installed."""
    source = shutil.copytree(
        WHEELS / name, folder / "source", ignore=shutil.ignore_patterns("build")
    )
    pip = [sys.executable, "-m", "pip"]
    subprocess.run(
        [*pip, "wheel", *OFFLINE, "--no-build-isolation", "-w", folder, source], check=True
    )
    (wheel,) = folder.glob(f"{name}-*-py3-none-any.whl")
    subprocess.run([*pip, "install", *OFFLINE, "--target", folder / "site", wheel], check=True)
    return folder / "site"


def import_shim(tmp_path_factory, name):
    """A package from wheels/, really installed."""
    if not is_shim_installed(name):
        sys.path.insert(0, str(install_shim(tmp_path_factory.mktemp(name), name)))
    return importlib.import_module(name)


@pytest.fixture(scope="session")
def sageattention(tmp_path_factory):
    return import_shim(tmp_path_factory, "sageattention")


@pytest.fixture(scope="session")
def spas_sage_attn(tmp_path_factory):
    return import_shim(tmp_path_factory, "spas_sage_attn")


@pytest.fixture(scope="session")
def diffusers(sageattention):
    """It looks for sageattention once, as it is imported."""
    return importlib.import_module("diffusers")


def make_auto_quantize(monkeypatch):
    """Makes `auto` expect a gain at any size, and on the CPU take the reference for a kernel."""
    hardware_of, mend_target = library.hardware_of, dispatch._mend_target

    def always_paying(device):
        hardware = hardware_of(device)
        target = hardware.target or targets.TARGETS["sm90"]._replace(name="reference")
        return hardware._replace(target=target._replace(cost_model="always"))

    def where_a_kernel_mends(*call):
        return None if (target := mend_target(*call)) == "reference" else target

    monkeypatch.setattr(dispatch, "_mend_target", where_a_kernel_mends)
    monkeypatch.setitem(cost.MODELS, "always", cost.Model(lambda *_: True, "a test says so"))
    monkeypatch.setattr(library, "hardware_of", always_paying)
    dispatch.forget_plans()


@pytest.fixture
def auto_quantizes():
    with pytest.MonkeyPatch.context() as monkeypatch:  # its own, to end before an emulation does
        make_auto_quantize(monkeypatch)
        yield
    dispatch.forget_plans()


@contextlib.contextmanager
def pretend_to_be_hopper(monkeypatch, least_keys, **ops):
    """CPU tensors reach `ops`, as on a GPU that quantizes from so many keys on.

    An op may be given as the names of its arguments. Its calls then join the list that this gives.
    """
    noted = []

    def noting(op, names):
        def note(*values):
            noted.append(SimpleNamespace(op=op, **dict(zip(names.split(), values, strict=False))))

        return SimpleNamespace(default=note)

    ops = {op: noting(op, x) if isinstance(x, str) else x for op, x in ops.items()}
    target = targets.TARGETS["sm90"]
    pays = cost.Model(lambda work, _: work.mean_keys >= least_keys, "a test says so")
    monkeypatch.setitem(cost.MODELS, "hopper", pays)
    hardware = Hardware("sm90", target, 1, target.family.recipes)
    monkeypatch.setattr(library, "hardware_of", lambda _: hardware)
    for module in (native, native_sparse):
        monkeypatch.setattr(module, "ops", SimpleNamespace(**ops))
    monkeypatch.setattr(native, "_scratch_bytes", lambda *_: 16)
    for variable in ("SAGEATTN_PRECISION", "SAGEATTN_SPARSE"):
        monkeypatch.delenv(variable, raising=False)
    dispatch.forget_plans()
    yield noted
    dispatch.forget_plans()
