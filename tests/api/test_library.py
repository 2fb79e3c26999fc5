"""Loading the native library where another copy of the package got there first."""

import shutil
from pathlib import Path

import sageattn
from api.test_processes import python


def test_a_second_copy_is_an_import_error(tmp_path):
    shutil.copytree(Path(sageattn.__file__).parent, tmp_path / "vendored")
    code = f"import sys, sageattn; sys.path.append({str(tmp_path)!r}); import vendored"
    last_line = python("-c", code).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and "keep only one" in last_line
