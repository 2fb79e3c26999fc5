"""The one Linux wheel on old and new Pythons and torches, with no compiler."""

import pytest

from installs import LINUX_WHEEL, NEWEST, OLDEST, linux_python, released


@pytest.mark.parametrize(("version", "torch"), [OLDEST, NEWEST])
def test_the_wheel_installs_and_runs(tmp_path, version, torch):
    python = linux_python(tmp_path / "python", version, torch)
    python.pip("install", "--no-deps", released(LINUX_WHEEL))
    python.assert_runs_sageattn()
