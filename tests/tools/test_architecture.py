"""What keeps the package easy to port to a new torch, and a call easy to follow."""

import ast
import re
import traceback
from pathlib import Path
from types import SimpleNamespace

import sageattn
from support.cases import gaussian
from support.host_fixtures import pretend_to_be_hopper

PACKAGE = Path(sageattn.__file__).parent


def names_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)


def test_one_module_has_every_private_name_of_torch():
    is_private = re.compile(r"torch(?!\.ops\.sageattn)(\.\w+)*\._(?!_\w+__)").match
    users = [path for path in PACKAGE.rglob("*.py") if any(map(is_private, names_in(path)))]
    assert users == [PACKAGE / "_core/torch_private.py"]


def test_a_plain_call_passes_through_at_most_five_modules(monkeypatch):
    stack = []
    op = SimpleNamespace(default=lambda *_: stack.extend(traceback.extract_stack()))
    with pretend_to_be_hopper(monkeypatch, 100, _attend=op):
        sageattn.sageattn(*gaussian("cpu", 200, 200))
    modules = {frame.filename for frame in stack if PACKAGE in Path(frame.filename).parents}
    assert 0 < len(modules) <= 5, modules
