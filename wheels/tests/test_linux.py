"""The one Linux wheel on old and new Pythons and torches, with no compiler."""

import pytest

from installs import LINUX_WHEEL, linux_python, released


@pytest.mark.parametrize(("version", "torch"), [("3.10", "torch==2.10.0"), ("3.13", "torch")])
def test_the_wheel_installs_and_runs(tmp_path, version, torch):
    python = linux_python(tmp_path / "python", version, torch)
    python.pip("install", "--no-index", released(LINUX_WHEEL))
    python.assert_runs_sageattn()
